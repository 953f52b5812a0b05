"""Folders of runs, groups of seeds, and the summary table in each format."""

import csv
import dataclasses
import itertools
import json
import re
import shutil
import statistics
import subprocess

import lxml.html
import markdown_it
import numpy as np
import pytest
import scipy.stats
from reports import GPU, SPEED, Page, assert_shows, page_of, save, save_training

from diffcanvas import cli
from diffcanvas.common.errors import UserError
from diffcanvas.common.storage.files import write_lines
from diffcanvas.evaluation import report
from diffcanvas.evaluation.report import across_seeds
from diffcanvas.workdir.checkpoints import Checkpoints
from diffcanvas.workdir.folder import Workdir

TEXTS = [(f"question {i}", f"the answer to it is {i}") for i in range(40)]
RIGHT = {0.01: (10, 14, 12), 0.003: (30, 33, 36)}  # By learning rate, for seeds 1 to 3.
HOSTILE = "=1+1 a_b *c* <i>&amp;|#$%{}~^\\[x](y) é中 --"


def save_run(folder, right, seed, rate=0.01, config=(), **details):
    save_training(folder, rate, seed=seed, **dict(config))
    settings = {"seed": str(seed)} | details.pop("settings", {})
    return save(folder, TEXTS, {"margin": range(right)}, settings=settings, seconds=seed, **details)


@pytest.fixture(scope="module")
def sweep(tmp_path_factory):
    """The folder, and each learning rate's metrics as `metrics.json` has them."""
    root, metrics = tmp_path_factory.mktemp("runs") / "sweep", {}
    for index, (rate, counts) in enumerate(RIGHT.items()):
        for seed, right in enumerate(counts, 1):
            result = save_run(root / f"{8 + 3 * index + seed}_seed-{seed}", right, seed, rate)
            own = json.loads((result / "metrics.json").read_text())["margin"]
            metrics.setdefault(f"learning_rate={rate}", []).append(own)
    return root, metrics


def mean_and_spread(seeds, name):
    values = [each[name] for each in seeds]
    return statistics.fmean(values), statistics.stdev(values)


def assert_row(row, seeds):
    mean, spread = mean_and_spread(seeds, "exact_match")
    assert row["Seeds"] == "3"
    assert_shows(row["Exact match"], mean, 100 * spread)
    assert_shows(row["Tokens/s"], *mean_and_spread(seeds, SPEED))
    assert_shows(row["Examples/s"], *mean_and_spread(seeds, "examples_per_second"))
    assert_shows(row["Tokens/pass"], seeds[0]["tokens_per_forward"])


def test_a_folder_s_runs_that_differ_only_in_their_seed_are_one_row(sweep):
    root, metrics = sweep
    page = page_of(root)
    rows = page.table("Evaluators")
    assert [row["Run"] for row in rows] == [f"{name} step 100" for name in metrics]
    for row, card, seeds in zip(rows, page.cards, metrics.values(), strict=True):
        assert_row(row, seeds)
        assert card["headline"].startswith(row["Exact match"])
    each = page.table("Each seed")
    assert [row["Exact match"].split()[0] for row in each[:3]] == ["25.0%", "35.0%", "30.0%"]
    assert [list(row.values()) for row in page.table("Settings that differ")] == [
        ["aux.learning_rate", "0.01", "0.003"]
    ]
    assert len(page.wrong) == 6


def test_two_groups_are_compared_over_their_seeds(sweep, tmp_path):
    (row,) = page_of(sweep[0]).table("On the same examples")
    assert row["Exact match"] == "30.0% → 82.5%" and row["Seeds"].startswith("3, 3 p")
    assert row["Change"].startswith("+52.5 beyond noise")

    # The first seeds alone differ beyond noise, but the seeds differ as much among themselves.
    for rate, counts in {0.1: (5, 35, 20), 0.2: (38, 10, 24)}.items():
        for seed, right in enumerate(counts, 1):
            save_run(tmp_path / f"{rate}_{seed}", right, seed, rate)
    (row,) = page_of(tmp_path).table("On the same examples")
    assert row["Change"].startswith("+10.0 noise")
    (row,) = page_of(tmp_path / "0.1_1", tmp_path / "0.2_1").table("On the same examples")
    assert "beyond noise" in row["Change"]


def test_over_very_many_examples_the_test_is_welch_s():
    rng, rates = np.random.default_rng(0), [(0.3, 0.4, 0.42), (0.5, 0.45, 0.7, 0.6)]
    a, b = ((rng.random((len(x), 50_000)) < np.array(x)[:, None]).astype(float) for x in rates)
    welch = scipy.stats.ttest_ind(b.mean(1), a.mean(1), equal_var=False)
    found = across_seeds.estimate(a, b, same_runs=False)
    assert (found.p, found.low, found.high) == pytest.approx(
        (welch.pvalue, *welch.confidence_interval()), rel=1e-2
    )


@pytest.mark.parametrize("seeds", [(3, 3), (1, 4), "two runs' own"])
@pytest.mark.parametrize(("by_seed", "by_example"), [(0.6, 0), (0, 2), (0.3, 1)])
def test_equally_good_recipes_seldom_differ_beyond_noise(seeds, by_seed, by_example):
    rng = np.random.default_rng(0)

    def side(count):
        """Each seed has its luck, and the recipe has examples that suit it."""
        odds = by_seed * rng.normal(size=(count, 1)) + by_example * rng.normal(size=100)
        return (rng.logistic(size=odds.shape) < odds).astype(float)

    same = isinstance(seeds, str)
    trials = [map(side, (2, 2) if same else seeds) for _ in range(400)]
    alarms = [across_seeds.estimate(*each, same_runs=same).p < 0.05 for each in trials]
    assert statistics.fmean(alarms) < 0.075


def test_seeds_that_agree_do_not_make_one_example_certain():
    first = np.zeros((3, 100))
    second = first + (np.arange(100) == 0)
    assert across_seeds.estimate(first, second, same_runs=False).p > 0.3


def test_seeds_are_one_curve_with_a_band_as_far_as_each_came(tmp_path):
    for seed, losses in {1: (4, 2, 1), 2: (6, 3)}.items():
        save_run(folder := tmp_path / "s" / str(seed), 10 * seed, seed)
        save(folder, TEXTS, {"margin": range(4 * seed)}, step=50)
        write_lines(
            folder / "training.jsonl",
            [{"step": n, "losses/total": x} for n, x in enumerate(losses)],
        )
    page = page_of(tmp_path / "s")
    line = page.chart("Loss").lines["s"]
    assert [line[key] for key in ("y", "low", "high", "note", "band")] == [
        [5, 2.5, 1],
        [4, 2, 1],
        [6, 3, 1],
        ["2 seeds", "2 seeds", "1 seed"],
        True,
    ]
    (line,) = page.chart("Accuracy by checkpoint").lines.values()
    assert (line["y"], line["low"], line["band"]) == ([0.15, 0.375], [0.1, 0.25], True)


def save_on_data(folder, mark, right=20, seed=2):
    save_run(folder, right, seed)
    workdir = Workdir(folder)
    workdir.write_record(dataclasses.replace(workdir.record, fingerprints={"data": mark}))


@pytest.mark.parametrize(
    "second",
    [
        pytest.param(lambda x: save_run(x, 20, 1), id="the same seed"),
        pytest.param(lambda x: save_run(x, 20, 2, step=50), id="an earlier step"),
        pytest.param(lambda x: save_run(x, 20, 2, settings={"steps": "8"}), id="another sampler"),
        pytest.param(lambda x: save_run(x, 20, 2, config={"ema_decay": 0.9}), id="another setting"),
        pytest.param(lambda x: save_on_data(x, "edited"), id="other data at the same path"),
    ],
)
def test_what_differs_in_more_than_its_seed_is_a_row_of_its_own(tmp_path, second):
    save_on_data(tmp_path / "a", "first", 10, 1)
    second(tmp_path / "b")
    rows = page_of(tmp_path).table("Evaluators")
    assert [row["Exact match"].split()[0] for row in rows] == ["25.0%", "50.0%"]
    assert len({(row["Run"], row["Evaluator"]) for row in rows}) == 2


def test_seeds_that_chose_their_own_thresholds_on_other_machines_share_a_score_but_no_speed(
    tmp_path,
):
    for seed, hardware in enumerate(("a CPU", GPU), 1):
        config = {"threshold_search": {"evaluator": "margin"}}
        config["evals"] = {"margin": {"sampler": {"threshold": 1 / seed}}}
        own = {"hardware": hardware, "settings": {"threshold": str(1 / seed)}}
        save_run(tmp_path / str(seed), 10 * seed, seed, config=config, **own)
    (row,) = page_of(tmp_path).table("Evaluators")
    assert (row["Exact match"], row["Tokens/s"]) == ("37.5% ± 17.7", "on mixed hardware")


def test_a_folder_stands_for_its_own_run_and_those_in_it_and_names_one_without_results(tmp_path):
    root = tmp_path / "runs/sudoku"
    save_run(root, 10, 1)
    save_run(root / "1_seed-2", 20, 2)
    save_training(root / "2_seed-3", seed=3)
    save_run(root / "abandoned/earlier", 40, 4)
    page = page_of(tmp_path / "runs")
    (row,) = page.table("Evaluators")
    assert (row["Seeds"], row["Exact match"][:5]) == ("2", "37.5%")
    assert "2_seed-3 has no results yet" in page.text
    (tmp_path / "empty").mkdir()
    with pytest.raises(UserError, match="holds no run"):
        page_of(tmp_path / "empty")


def test_a_seed_that_is_behind_has_a_row_and_no_test(tmp_path):
    for rate, seed in itertools.product((0.1, 0.2), (1, 2, 3)):
        behind = (rate, seed) == (0.1, 1)
        save_run(
            tmp_path / f"{rate}_{seed}", 5 if behind else 30, seed, rate, step=200 - 100 * behind
        )
    page = page_of(tmp_path)
    assert [(x["Run"][-3:], x["Seeds"]) for x in page.table("Evaluators")] == [
        ("200", "2"),
        ("100", "1"),
        ("200", "3"),
    ]
    assert "beyond noise" not in page.text and len(page.table("On the same examples")) == 1
    assert "0.1_1@200 has no results yet" in page_of(f"{tmp_path}@200").text


def test_runs_on_edited_data_are_not_said_to_be_the_same(tmp_path):
    for name in "ab":
        save_on_data(tmp_path / name, name)
    cause = "a and b have the same config, but differ in the content of their data."
    page = page_of(tmp_path)
    assert cause in page.text and "the same settings" not in page.text
    assert cause in written(tmp_path, ".md")


def test_links_copies_and_other_tools_folders_do_not_change_the_groups(tmp_path):
    for name, seed in {"a/1": 1, "a/2": 2, "eval/2": 2, "eval/3": 3}.items():
        save_run(tmp_path / name, len(name) * seed, seed)
    (tmp_path / "a/0_latest").symlink_to(tmp_path / "a/2")
    (tmp_path / "other").mkdir()
    (tmp_path / "other/metrics.json").write_text("{}")
    for folders in ([tmp_path], [tmp_path / "eval", tmp_path / "a"]):
        scores = sorted(x["Exact match"][:5] for x in page_of(*folders).table("Evaluators"))
        assert scores == ["22.5%", "30.0%"]  # 3, 6 and 18 of 40, and then the second seed 2.


def test_a_group_s_name_tells_its_settings_apart_and_a_small_spread_shows(tmp_path):
    for size, seed in itertools.product((8, 16), (1, 2)):
        config = {"train_ds": {"size": size}, "eval_ds": {"size": 1 / size}, "loss": {"0": size}}
        save_training(folder := tmp_path / f"{size}_{seed}", seed=seed, **config)
        result = save(folder, TEXTS, {"margin": ()})
        metrics = json.loads((result / "metrics.json").read_text())
        metrics["margin"] |= {"exact_match": 1 - seed / 2000, "exact_match_high": 1}
        (result / "metrics.json").write_text(json.dumps(metrics))
    row = in_markdown(tmp_path)[0]
    assert row["Run"] == "train_ds.size=8, eval_ds.size=0.125, loss.0=8"
    assert row["Exact match"] == "99.9% ± 0.04"


def test_best_takes_each_seed_s_own_best_step(tmp_path, monkeypatch):
    monkeypatch.setattr(Checkpoints, "steps", lambda self: [100, 200])
    for seed, best in {1: 100, 2: 200}.items():
        for step in (100, 200):
            save_run(
                tmp_path / "s" / str(seed), 30 + 2 * seed if step == best else 0, seed, step=step
            )
        losses = [{"step": n, "validation.losses/total": int(n != best)} for n in (100, 200)]
        write_lines(tmp_path / "s" / str(seed) / "validation.jsonl", losses)
    (row,) = page_of(f"{tmp_path}/s@best").table("Evaluators")
    assert (row["Run"], row["Exact match"]) == ("s@best step 100 to 200", "82.5% ± 3.5")
    (row,) = page_of(f"{tmp_path}/s/1@best").table("Evaluators")
    assert row["Run"] == "1@best step 100"


def test_the_seeds_of_an_evaluator_without_predictions_are_one_row_too(tmp_path):
    for seed in (1, 2):
        save_training(tmp_path / str(seed), seed=seed)
        result = save(tmp_path / str(seed), TEXTS, {})
        (result / "metrics.json").write_text(
            json.dumps({"likelihood": {"nats_per_byte": 1.0 * seed}})
        )
    assert page_of(tmp_path).table("Evaluator likelihood")[0]["nats_per_byte"] == "1.5 ± 0.71"
    (row,) = in_markdown(tmp_path)
    assert (row["Seeds"], row["Nats per byte"]) == ("2", "1.5 ± 0.71")
    later = save(tmp_path / "1", TEXTS, {}, step=200)
    (later / "metrics.json").write_text('{"likelihood": {"nats_per_byte": 0.5}}')
    rows = in_markdown(tmp_path)
    assert [(x["Step"], x["Nats per byte"]) for x in rows] == [("200", "0.5"), ("100", "2")]


def written(folder, suffix):
    cli.main(["report", str(folder), f"--out={folder}/table{suffix}"])
    return (folder / f"table{suffix}").read_text()


def in_markdown(folder):
    parser = markdown_it.MarkdownIt("commonmark").enable(["table", "strikethrough"])
    root = lxml.html.fromstring(parser.render(written(folder, ".md")))
    assert not root.xpath(".//td/*")
    return Page(root)._rows(root)


def test_the_csv_has_the_figures_of_metrics_json(sweep):
    root, metrics = sweep
    rows = list(csv.DictReader(written(root, ".CSV").splitlines()))
    assert [(row["run"], float(row["cfg.aux.learning_rate"])) for row in rows] == [
        *zip(metrics, RIGHT, strict=True)
    ]
    for row, seeds in zip(rows, metrics.values(), strict=True):
        assert (row["seeds"], row["metric"], row["step"]) == ("3", "exact_match", "100")
        for column in ("score", SPEED, "examples_per_second", "tokens_per_forward"):
            expected = mean_and_spread(seeds, "exact_match" if column == "score" else column)
            assert (float(row[column]), float(row[f"{column}_sd"])) == pytest.approx(expected)


def test_one_seed_has_its_interval_and_no_spread(sweep):
    folder, (own, *_) = sweep[0] / "9_seed-1", sweep[1]["learning_rate=0.01"]
    expected = [own[f"exact_match{end}"] for end in ("", "_low", "_high")]
    (row,) = csv.DictReader(written(folder, ".csv").splitlines())
    assert [float(row[f"score{end}"]) for end in ("", "_low", "_high")] == expected
    assert row["score_sd"] == ""
    assert_shows(in_markdown(folder)[0]["Exact match"], *expected)


def test_the_table_says_if_a_score_is_of_examples_that_were_trained_on(tmp_path):
    path = save_run(tmp_path, 10, 1) / "metrics.json"
    metrics = json.loads(path.read_text())["margin"] | {"trained_on": 7, "unfinished": 0}
    path.write_text(json.dumps({"margin": metrics}))
    (row,), (record,) = (
        in_markdown(tmp_path),
        csv.DictReader(written(tmp_path, ".csv").splitlines()),
    )
    assert row["Trained on"] == record["trained_on"] == "7" and "Unfinished" not in row


def test_the_markdown_has_the_figures_of_metrics_json(sweep):
    for row, (name, seeds) in zip(in_markdown(sweep[0]), sweep[1].items(), strict=True):
        assert row["Run"] == name
        assert_row(row, seeds)


def test_the_latex_has_the_figures_of_metrics_json(sweep):
    text = written(sweep[0], ".tex").replace(r"$\pm$", "±").replace(r"\%", "%")
    heading, *rows = (line.split(" & ") for line in re.findall(r"(.*) \\\\$", text, re.M))
    for row, seeds in zip(rows, sweep[1].values(), strict=True):
        assert_row(dict(zip(heading, row, strict=True)), seeds)


@pytest.fixture
def hostile(tmp_path):
    save_run(tmp_path / HOSTILE, 10, 1, config={"note": "@SUM(A1)\nx", "shift": -1})
    save_run(tmp_path / "[b]", 20, 1, config={"note": " -2+3", "shift": -2}, source="/d/$_%.csv")
    return tmp_path


def test_users_text_stays_text_in_a_spreadsheet_and_in_markdown(hostile):
    rows = list(csv.DictReader(written(hostile, ".csv").splitlines()))
    assert [(row["run"], row["cfg.note"], row["cfg.shift"]) for row in rows] == [
        (f"'{HOSTILE}", r"'@SUM(A1)\nx", "-1"),
        ("[b]", "' -2+3", "-2"),
    ]
    assert [row["Run"] for row in in_markdown(hostile)] == [HOSTILE, "[b]"]


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs pdflatex")
@pytest.mark.parametrize("main", ["table.tex", "paper.tex"])
def test_the_latex_compiles_by_itself_and_in_a_paper(hostile, main):
    assert r"=1+1 a\_b {*}c{*} \textless{}i" in written(hostile, ".tex")
    paper = r"\documentclass{article}\usepackage{graphicx}\begin{document}"
    paper += r"\input{table}\typeout{GOES ON}\end{document}"
    (hostile / "paper.tex").write_text(paper)
    command = ["pdflatex", "-interaction=nonstopmode", "-halt-on-error", "-draftmode", main]
    done = subprocess.run(command, cwd=hostile, capture_output=True, text=True, errors="replace")
    assert done.returncode == 0, done.stdout
    assert "Overfull" not in done.stdout
    assert ("GOES ON" in done.stdout) == (main == "paper.tex")


@pytest.mark.parametrize("name", ["table.xlsx", "table"])
def test_any_other_suffix_is_refused(sweep, tmp_path, name):
    with pytest.raises(UserError, match=r"\.html for the page, or with one of \.csv, \.md, \.tex"):
        report.write([sweep[0]], tmp_path / name)
    assert not (tmp_path / name).exists()
