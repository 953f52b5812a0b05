"""What the report says. `test_report_in_a_browser.py` has how it looks."""

import collections
import dataclasses
import itertools
import json
import math
import pathlib
import re
import shutil

import pytest
import scipy.stats
from helpers import examples
from hypothesis import given
from hypothesis import strategies as st
from reports import (
    GPU,
    SOLVED,
    assert_shows,
    check_result,
    check_sweep,
    page_of,
    revealing,
    save,
    save_sweep,
    save_training,
    sudokus,
    words,
)

from diffcanvas.common.errors import UserError
from diffcanvas.common.storage.files import write_lines
from diffcanvas.common.trees import short_hash
from diffcanvas.data import Task
from diffcanvas.evaluation import (
    CountdownScorer,
    Scorer,
    Scores,
    TaskScorer,
    TextScorer,
    provenance,
    terminal,
    tracing,
)
from diffcanvas.evaluation.report import axes, folders, tables
from diffcanvas.evaluation.report.paired import Pairs
from diffcanvas.evaluation.report.sections import accuracy
from diffcanvas.workdir.folder import Workdir

PUZZLES = sudokus([17 + i % 33 for i in range(99)])
TEXTS = [(f"question {i}", f"the answer to it is {i}") for i in range(40)]

RELEASED = pathlib.Path(__file__).parents[1] / "fixtures/format_1"


def test_every_figure_is_that_of_metrics_json_and_sweep_json(tmp_path):
    a, b = tmp_path / "a", tmp_path / "b"
    unparsed = ["1 2 3", *(answer for _, answer in PUZZLES[1:])]
    results = [
        (save(a, PUZZLES, {"search512": unparsed, "margin": range(70), "margin4": range(9)}), "a"),
        (save(a, TEXTS, {"margin": range(25)}, source="/data/q.jsonl", step=50), "a"),
        (save(b, PUZZLES, {"margin": range(5, 90)}, hardware=GPU, parameters=25 * 10**9), "b"),
    ]
    save_sweep(b)
    page = page_of(a, b)
    for result in results:
        check_result(page, *result)
    check_sweep(page, b)
    assert page.section("k.csv").table("Evaluators")[3]["Run"] == f"b step 100, {GPU}"
    assert "their speeds do not compare" in page.chart("Accuracy against speed").text


def test_runs_are_compared_by_their_settings_and_on_the_same_examples(tmp_path):
    a, b = tmp_path / "a", tmp_path / "b"
    save_training(a, 0.01, seed=0, model={"__qualname__": "m:Gemma"})
    save_training(b, 0.003, seed=0, model={"__qualname__": "m:Lattice", "rounds": 2})
    save(a, PUZZLES, {"margin": range(50), "margin4": range(10)})
    save(b, PUZZLES, {"margin4": range(1, 14), "margin": range(2, 62)})
    page = page_of(a, b)
    assert [list(row.values()) for row in page.table("Settings that differ")] == [
        ["aux.learning_rate", "0.01", "0.003"],
        ["model", "m:Gemma", "m:Lattice"],
        ["model.rounds", "not set", "2"],
    ]
    headlines, short, long = page.table("On the same examples")
    assert (headlines["From"], headlines["To"]) == (
        "a margin, step 100, steps=64",
        "b margin4, step 100, steps=4",
    )
    assert (long["From"], long["To"]) == ("a margin, step 100", "b margin, step 100")
    assert_shows(long["Accuracy"], 50 / 99, 60 / 99)
    assert_shows(long["Gained, lost"], 12, 2, 2 * (1 + 14 + 91) / 2**14)
    assert long["Change"].startswith("+10.1 beyond noise")
    assert_shows(short["Gained, lost"], 4, 1, 2 * (1 + 5) / 2**5)
    assert short["Change"].startswith("+3.0 noise")
    assert page.table("Evaluators")[1]["Change"] == "-40.4 beyond noise p < 0.001"


def test_sets_that_overlap_are_compared_on_what_they_share_in_any_order(tmp_path):
    a, b, c, d = (tmp_path / name for name in "abcd")
    save(a, TEXTS[:30], {"margin": range(25)})
    save(b, TEXTS[:19:-1], {"search": range(12)})  # Questions 39 to 28 are right.
    save(c, [("other", "1")], {"margin": [""]})
    save(d, TEXTS[:30], {"margin": range(30)}, scorer=TextScorer("final_number_match"))
    page = page_of(a, b, c, d)
    (row,) = page.table("On the same examples")
    assert "10 shared" in row["Examples"] and "sampler=Search" in row["To"]
    assert_shows(row["Gained, lost"], 2, 5, 2 * (1 + 7 + 21) / 2**7)
    assert re.findall(r"(\w): margin on k.csv", page.text) == ["c", "d"]


def test_each_evaluator_finds_its_namesake_in_any_earlier_run_and_repeats_count_once(tmp_path):
    a, b, c = (tmp_path / name for name in "abc")
    twice = TEXTS[:2] * 10
    save(a, twice, {"margin": (), "own": ()})
    save(b, twice, {"margin": range(0, 20, 2), "search": ()})
    save(c, twice, {"margin": (), "search": ()})
    rows = (page := page_of(a, b, c)).table("On the same examples")
    assert [(x["From"][:8], x["To"][:8]) for x in rows] == [
        ("a margin", "b margin"),
        ("a margin", "c margin"),
        ("b search", "c search"),
    ]
    assert rows[0]["Gained, lost"] == "1, 0 p = 1.000" and "2 distinct" in rows[0]["Examples"]
    assert re.search(r"No paired test[^:]*: a: own on k.csv[^;]*?\.\s", page.text)


@given(st.integers(0, 3000), st.integers(0, 3000), st.integers(1, 3000))
def test_the_paired_test_is_the_exact_binomial_one(lost, gained, agreed):
    pairs = Pairs(lost + gained + agreed, lost, gained)
    expected = scipy.stats.binomtest(lost, lost + gained).pvalue if lost + gained else 1
    assert pairs.p == pytest.approx(expected, rel=1e-6)
    assert pairs.interval[0] < (gained - lost) / pairs.count < pairs.interval[1]


def test_the_interval_of_a_change_covers_the_true_one():
    count, lost, gained = 60, 0.05, 0.15
    chances = scipy.stats.multinomial(count, [lost, gained, 1 - lost - gained])
    covered = sum(
        chances.pmf([x, y, count - x - y])
        for x in range(15)
        for y in range(25)
        if (ends := Pairs(count, x, y).interval)[0] <= gained - lost <= ends[1]
    )
    assert 0.94 < covered < 0.97


def test_a_set_is_named_by_its_source_size_and_fingerprint(tmp_path):
    save(tmp_path, TEXTS[:20], {"margin": ()}, source="/home/first/k.csv")
    save(tmp_path, TEXTS[20:], {"margin": ()}, source="/home/second/k.csv")
    save(tmp_path, TEXTS[1:21], {"margin": ()}, source="/home/first/k.csv")  # It was edited.
    save(tmp_path, TEXTS[:20], {"margin2": ()}, source="/home/copy.csv")
    page = page_of(tmp_path)
    labels = [card["data"].split(" · ") for card in page.cards]
    assert [label[:2] for label in labels] == [
        [f"{folder}/k.csv", "20 examples"] for folder in ("first", "second", "first")
    ]
    assert len({label[2] for label in labels}) == 3
    assert "From /home/first/k.csv; /home/copy.csv." in page.section(labels[0][2]).text


def test_every_wrong_sudoku_is_listed_and_an_unparsed_one_says_so(tmp_path):
    texts = [answer if i > 28 else SOLVED[::-1] for i, (_, answer) in enumerate(PUZZLES)]
    save(tmp_path / "a", PUZZLES, {"margin": ["12", *texts[1:]], "margin4": range(98)})
    first, second = (wrong := page_of(tmp_path / "a").wrong).values()
    assert list(wrong) == ["a: margin, 29 wrong of 99", "a: margin4, 1 wrong of 99"]
    assert (list(first), list(second)) == (list(range(1, 30)), [99])
    assert first[1]["Prediction"].startswith("unparsed")
    puzzle = PUZZLES[28][0].replace(" ", "")
    assert first[29] == {"Puzzle": puzzle, "Reference": SOLVED, "Prediction": SOLVED[::-1]}


def test_right_and_wrong_texts_are_listed_apart_and_stay_text(tmp_path):
    pairs = [("p", "yes"), ("</dd><script>x", "a &amp; b"), ("q\n  r", "c"), ("s", "d")]
    save(tmp_path / "a", pairs, {"margin": ["yes ", "<img src=x>", "", "\x00\u202e\ud800"]})
    page = page_of(tmp_path / "a")
    assert page.wrong["a: margin, 3 wrong of 4"] == {
        2: {"Prompt": "</dd><script>x", "Reference": "a &amp; b", "Prediction": "<img src=x>"},
        3: {"Prompt": "q\n  r", "Reference": "c", "Prediction": "empty"},
        4: {"Prompt": "s", "Reference": "d", "Prediction": r"\x00\u202e\ud800"},
    }
    assert page.answers["a: margin, 1 right of 4"] == {
        1: {"Prompt": "p", "Reference": "yes", "Prediction": "yes "}
    }
    assert "a: margin, a right answer" in page.text and "a: margin, a wrong answer" in page.text


class Lengths(Scorer):
    """Its headline is no rate, and its rows do not have their examples."""

    def score(self, examples, texts):
        rows = [{"id": i, "prediction": text, "correct": False} for i, text in enumerate(texts)]
        interval = {"length": 12.5, "length_low": 11, "length_high": 14}
        return Scores(interval | {"odd": math.nan, "odd_low": 3}, rows)


@pytest.mark.parametrize(
    ("scorer", "more", "tested"),
    [
        (CountdownScorer(), {"fault"}, "Accuracy"),
        (TaskScorer(Task(features=("sum", "way"))), set(), "Accuracy"),
        (Lengths(), {"id"}, "Right answers"),
    ],
)
def test_any_scorer_s_rows_are_listed_and_compared(tmp_path, scorer, more, tested):
    for name, target in zip("abc", "667", strict=True):
        example = (f"1,2,3,{target}", "1+2=3,3+3=6", "1*2=2,2*3=6")
        save(tmp_path / name, [example], {"margin": ["7"]}, scorer=scorer)
    page = page_of(*(tmp_path / name for name in "abc"))
    row = page.section(page.cards[0]["data"]).wrong["a: margin, 1 wrong of 1"][1]
    assert list(row.values())[:4] == ["1,2,3,6", "1+2=3,3+3=6", "7", "1*2=2,2*3=6"]
    assert set(row) == {"Prompt", "Reference", "Prediction", "Other references"} | more
    (compared,) = page.table("On the same examples")
    assert compared[tested] == "0.0% → 0.0%"
    if isinstance(scorer, Lengths):
        assert page.cards[0]["headline"] == "12.5 Length 95% interval 11 to 14"
        assert page.cards[0]["Odd low"] == "3"


def test_earlier_results_with_unknown_examples_are_never_taken_for_one_set(tmp_path):
    for name in "ab":
        save(tmp_path / name, TEXTS, {"margin": ()}, scorer=Lengths(), first_release=True)
    page = page_of(tmp_path / "a", tmp_path / "b")
    assert page.cards[0]["data"] != page.cards[1]["data"]
    assert "On the same examples" not in page.text and len(page.wrong) == 2


def test_a_further_reference_changes_the_fingerprint():
    plain = examples(["p"], ["a"])
    more = dataclasses.replace(plain, other_answers=[("b",)])
    assert len({short_hash(provenance.listed(each)) for each in (plain, more)}) == 2


def test_the_budget_s_points_are_the_evaluators_own(tmp_path):
    answers = {"margin": range(36), "margin16": range(20), "search500": range(39)}
    save(tmp_path / "a", TEXTS, answers)
    chart = page_of(tmp_path / "a").chart("Accuracy against the budget")
    assert {label: (line["x"], line["y"]) for label, line in chart.lines.items()} == {
        "a: margin16, margin": ([16, 64], [0.5, 0.9]),
        "a: search500": ([500], [0.975]),
    }
    assert chart.encoding["x"]["axis"]["values"] == [16, 64, 500]


def test_one_evaluation_gives_accuracy_against_passes_and_seconds(tmp_path):
    """The 40 examples take 1 to 40 passes, or 1 to 4 under `margin4`, which is too even to draw."""
    place = save(tmp_path / "a", TEXTS, {"search500": range(0, 40, 2), "margin4": range(9)})
    page = page_of(tmp_path / "a")
    (passes,) = page.chart("Test-time compute, in passes").lines.values()
    assert passes["x"] == [1, 2, 4, 8, 16, 32, 40]
    assert passes["y"] == [n / 40 for n in (1, 1, 2, 4, 8, 16, 20)]

    (seconds,) = page.chart("Test-time compute, in seconds").lines.values()
    rate = json.loads((place / "metrics.json").read_text())["search500"]["examples_per_second"]
    spent = [40, 79, 154, 292, 520, 784, 820]
    assert seconds["x"] == pytest.approx([n / 820 / rate for n in spent], rel=1e-6)
    assert seconds["y"] == passes["y"]


def test_one_name_with_two_settings_is_told_apart_and_a_repeat_stands_once(tmp_path):
    for steps, right in ((64, 30), (8, 10), (64, 30)):
        save(
            tmp_path,
            TEXTS,
            {"m": range(right)},
            samplers={"m": f"Margin(steps={steps})"},
            first_release=True,
        )
    rows = page_of(tmp_path).table("Evaluators")
    assert [row["Evaluator"] for row in rows] == ["m (steps=64)", "m (steps=8)"]


def test_every_puzzle_is_in_a_range_of_clues(tmp_path):
    save(tmp_path / "a", PUZZLES, {"margin": {i for i in range(99) if 17 + i % 33 >= 27}})
    chart = page_of(tmp_path / "a").chart("Accuracy by clue count")
    line, sizes = (
        chart.lines["a: margin"],
        dict(x[::-1] for x in re.findall(r"(\d+) with ([\d-]+)", chart.text)),
    )
    ranges = [[*map(int, name.split("-")), int(sizes[name])] for name in line["x"]]
    assert [n for low, high, _ in ranges for n in range(low, high + 1)] == list(range(17, 50))
    for (low, high, count), rate in zip(ranges, line["y"], strict=True):
        assert count == 3 * (high - low + 1)
        assert rate * count == pytest.approx(3 * sum(n >= 27 for n in range(low, high + 1)))


@given(st.lists(st.integers(0, 81) | st.integers(22, 25), min_size=1, max_size=400))
def test_ranges_are_few_and_none_is_small_or_shares_a_puzzle(clues):
    ranges = accuracy.clue_ranges(collections.Counter(clues))
    sizes = [sum(low <= n <= high for n in clues) for low, high in ranges]
    assert sum(sizes) == len(clues) and len(ranges) <= 5
    assert min(sizes) >= min(10, len(clues))


def test_each_evaluated_checkpoint_is_drawn_and_the_latest_is_the_headline(tmp_path):
    for step, right in ((300, 30), (100, 4), (200, 20)):
        save(tmp_path / "a", TEXTS, {"margin": range(right)}, step=step)
    save(tmp_path / "a", TEXTS, {"search": range(38)}, step=200)
    save(tmp_path / "a", TEXTS, {"margin": range(39)}, step=300, ema=True)
    page = page_of(tmp_path / "a")
    chart = page.chart("Accuracy by checkpoint")
    assert {label: (line["x"], line["y"]) for label, line in chart.lines.items()} == {
        "a: margin": ([100, 200, 300], [0.1, 0.5, 0.75]),
        "a: search": ([200], [0.95]),
        "a (averaged weights): margin": ([300], [0.975]),
    }
    assert [card["headline"].split()[0] for card in page.cards] == ["75.0%", "97.5%"]
    assert page.table("On the same examples")[0]["Change"].startswith("+22.5 beyond noise")
    assert page.table("Evaluators")[1]["Run"] == "a step 200"

    page = page_of(f"{tmp_path}/a@100", f"{tmp_path}/a@200")
    assert [card["name"] for card in page.cards] == ["a@100: margin", "a@200: margin"]
    assert page.table("On the same examples")[0]["Exact match"] == "10.0% → 50.0%"
    with pytest.raises(UserError, match=r"no results for step 7; it has \[100, 200, 300\]"):
        page_of(f"{tmp_path}/a@7")


def test_the_sweep_states_its_limit_and_requests_and_marks_noise(tmp_path):
    sweep = save_sweep(tmp_path)
    page = page_of(tmp_path)
    assert "with 8 to 48 requests" in page.text
    assert page.table("How much load it takes")[0]["Most within the SLO (p99 TTFT ≤ 250 ms)"] == (
        "concurrency 4 p99 180 ms"
    )
    assert page.chart("Time to first token (TTFT), p99").spec["layer"][0]["data"] == {
        "values": [{"y": 250}]
    }
    late = ["over limit" in row["TTFT p99 (ms)"] for row in page.table("Every level: default")]
    assert late == [False, False, True, False, False]
    changes = [
        "fp8",
        *["+49.0% beyond noise 400 → 596 at concurrency 32"] * 2,
        "+49.0% beyond noise 400 → 596",
        "-8.5% noise apart at 0 of 2 rates",
        "-26.7% noise apart at 1 of 2 rates",
        "-25.0 points noise 75.0% → 50.0% of 8 requests",
    ]
    assert list(page.table("Changes from the default")[0].values()) == changes
    marks = ["beyond" in row["Against the default"] for row in page.table("Every level: fp8")]
    assert marks == [False, False, True, False, False]

    sweep["settings"]["seeds"] = [0]
    Workdir(tmp_path).write_sweep(sweep)
    assert "+49.0% untested" in page_of(tmp_path).text

    # As the first release wrote it.
    sweep["settings"]["seeds"] = [0, 1, 2]
    for point in sweep["points"]:
        del point["accuracy_low"], point["accuracy_high"]
    sweep["summary"]["fp8"]["accuracy_overlaps"] = False
    del sweep["ema"], sweep["data"], sweep["sampling"]
    (tmp_path / "sweep.json").write_text(json.dumps(sweep | {"format_version": 1}))
    page = page_of(tmp_path)
    assert list(page.table("Changes from the default")[0].values()) == changes
    assert "margin (its settings were not recorded) at step 100" in page.text


def test_a_sweep_on_raw_text_shows_no_accuracy(tmp_path, capsys):
    Workdir(tmp_path).write_sweep(sweep := save_sweep(tmp_path) | {"has_references": False})
    page = page_of(tmp_path)
    for title in ("Changes from the default", "Every level: fp8"):
        assert not {"Accuracy", "Right goodput"} & page.table(title)[0].keys()
    terminal.print_sweep(sweep)
    printed = capsys.readouterr().out
    assert "75.0%" not in printed and "not reached" in printed and "steps=2" in printed


def with_speeds(folder, speeds, **figures):
    """Replaces each variant's tokens/s at the concurrencies 1, 4 and 32."""
    sweep = save_sweep(folder)
    for variant, own in speeds.items():
        levels = [p for p in sweep["points"] if p["variant"] == variant and "concurrency" in p]
        for point, speed in zip(levels, own, strict=True):
            for name, x in ({"output_tokens_per_second": speed} | figures).items():
                point[name] = {"median": x, "min": 0.85 * x, "max": 1.15 * x}
    Workdir(folder).write_sweep(sweep)
    return page_of(folder)


def test_a_variant_s_change_is_also_given_at_the_fastest_levels(tmp_path):
    page = with_speeds(tmp_path, {"default": (200, 300, 100), "fp8": (500, 459, 78)})
    assert list(page.table("Changes from the default")[0].values())[1:4] == [
        "+53.0% beyond noise 300 → 459 at concurrency 4",
        "+150.0% beyond noise 200 → 500 at concurrency 1",
        "-22.0% noise 100 → 78",
    ]


@pytest.mark.parametrize(
    ("speeds", "saturation"),
    [
        ((100, 200, 362), "Not reached the last step up gained 81%"),
        ((100, 101, 200), "Not reached the last step up gained 98%"),
        ((100, 200, 205), "concurrency 4 200 tokens/s"),
    ],
)
def test_a_capacity_that_the_sweep_did_not_find_is_not_named(tmp_path, speeds, saturation):
    row = with_speeds(tmp_path, {"default": speeds}, goodput=0).table("How much load it takes")[0]
    assert (row["Saturation"], row["Best goodput"]) == (saturation, "none")


def test_a_sweep_is_headed_by_its_sampler_and_stands_only_under_its_own_step(tmp_path):
    for step in (100, 200):
        save(tmp_path / "a", TEXTS, {"margin": ()}, step=step)
    save_sweep(tmp_path / "a")
    page = page_of(f"{tmp_path}/a@100", f"{tmp_path}/a@200")
    assert [words(x) for x in page.root.xpath("//h2[contains(., 'Load sweep')]")] == [
        "Load sweep: a@100 margin (sampler=Margin, steps=2) at step 100"
    ]


def test_the_order_of_two_runs_does_not_change_their_tests(tmp_path):
    a, b = tmp_path / "a", tmp_path / "b"
    save(a, TEXTS, {"margin": range(30)})
    save(a, TEXTS, {"margin": range(10)}, settings={"steps": "8"})
    save(a, TEXTS, {"margin": range(33)}, ema=True)
    save(b, TEXTS, {"margin": range(20)})

    def tests(page):
        assert "No paired test" not in page.text
        rows = page.table("On the same examples")
        return sorted(
            sorted((x["From"], x["To"], x["Gained, lost"].partition("p")[2])) for x in rows
        )

    assert len(tests(page_of(a, b))) == 4 and tests(page_of(a, b)) == tests(page_of(b, a))


def test_a_run_that_only_a_later_one_overlaps_is_tested_and_missing_rows_are_blamed(tmp_path):
    for name, texts in zip("abcd", (TEXTS[:20], TEXTS[20:], TEXTS, TEXTS), strict=True):
        folder = save(tmp_path / name, texts, {"margin": ()})
    (folder / "predictions.jsonl").unlink()
    page = page_of(*(tmp_path / name for name in "abcd"))
    assert [x["From"][0] + x["To"][0] for x in page.table("On the same examples")] == ["ac", "bc"]
    assert re.findall(r"for want of ([^:]*): (\w):", page.text) == [
        ("their own saved predictions", "d")
    ]


@given(st.lists(st.tuples(st.booleans(), st.lists(st.sampled_from("ab"), max_size=4)), min_size=1))
def test_a_stored_trace_gives_back_every_pass_with_the_canvases_before_it(passes):
    canvases = itertools.accumulate(is_next for is_next, _ in passes)
    steps = [
        {"step": n, "canvas": canvas, "tokens": tokens, "doubt": None}
        | {"states": ["masked"] * len(tokens), "confidence": [None] * len(tokens)}
        for n, (canvas, (_, tokens)) in enumerate(zip(canvases, passes, strict=True))
    ]
    shown, finals = {}, {}
    for step, stored in zip(steps, tracing.stored(steps)["passes"], strict=True):
        shown |= {place: token for place, token, *_ in stored["changes"]}
        finals[step["canvas"]] = step["tokens"]
        assert [shown[i] for i in range(stored["size"])] == [*itertools.chain(*finals.values())]


def test_a_trace_of_one_token_a_pass_grows_with_its_length():
    changes = [len(x["changes"]) for x in tracing.stored(revealing(["a"] * 300))["passes"]]
    assert changes == [300] + [2] * 299


@given(st.floats(1e-9, 1e9), st.floats(10, 1e12))
def test_a_logarithmic_axis_has_a_few_ticks_from_end_to_end(low, span):
    ticks = axes.log_ticks(low, low * span)
    assert ticks[0] <= low and ticks[-1] >= low * span and 2 <= len(ticks) <= 6


def test_captions_have_no_markup_and_their_terms_are_explained(tmp_path):
    save_training(tmp_path, model={"objective": {"__qualname__": "m:Rollout"}})
    for step in (1, 2):
        save(tmp_path, TEXTS, {"margin": (), "margin4": ()}, step=step)
    save_sweep(tmp_path)
    page = page_of(tmp_path)
    assert "Accuracy by checkpoint" in page.text and "`" not in page.text
    assert {"Rollout", "Held-out"} <= page.section("Training").terms
    assert {"Budget", "Canvas"} <= page.section("k.csv").terms


def test_an_earlier_release_s_training_speed_is_put_on_the_steps_own_time(tmp_path):
    def row(step, clock, **speed):
        times = {"total_training_time_hours": clock / 3600, "train/avg_time_sec": 0.5}
        return {"step": step} | {f"perf_stats/{k}": x for k, x in (times | speed).items()}

    # 1,000 tokens in ten steps, and then the same with a save of five seconds.
    rows = [row(0, 9), row(10, 14, tokens_per_second=200, input_wait_share=0.2)]
    rows.append(row(20, 24, tokens_per_second=100, input_wait_share=0.1))
    write_lines(tmp_path / "a/training.jsonl", rows)
    assert page_of(tmp_path / "a").chart("Training speed").lines["a"]["y"] == [200, 200]


def test_a_long_curve_is_averaged_and_says_so(tmp_path):
    save_training(tmp_path / "a", rate=0, steps=1000)
    page = page_of(tmp_path / "a")
    line = (chart := page.chart("Loss")).lines["a"]
    assert (line["x"][0], line["x"][-1], len(line["x"])) == (2, 999, 334)
    assert line["y"][0] == pytest.approx((1 + 1 / 2 + 1 / 3) / 3)
    assert "the mean of up to 3" in chart.text
    listed = [row for row in chart.figures if row["Line"] == "a"]
    assert len(listed) == 24 and "24 evenly spaced points" in chart.text
    assert_shows(" ".join(list(listed[-1].values())[1:]), 999, 1 / 1000)
    assert chart.lines["a, validation"]["y"] == [0.7]
    assert set(page.chart("metrics/own").lines["a"]["y"]) == {2}


def test_every_set_s_card_has_speed_size_and_each_metric(tmp_path):
    save(tmp_path, TEXTS, {"margin": range(25)})
    save(tmp_path, TEXTS[:9], {"margin": range(5)})
    cards = page_of(tmp_path).cards
    wanted = {"Tokens/s", "Parameters", "Final-answer accuracy", "ROUGE-L", "chrF", "BLEU"}
    assert [wanted <= card.keys() for card in cards] == [True, True]


def test_an_evaluator_that_samples_nothing_has_a_table(tmp_path):
    folder = save(tmp_path / "a", TEXTS, {}, step=7)
    (folder / "metrics.json").write_text('{"held_out": {"losses/total": 1.23456}}')
    assert page_of(tmp_path / "a").table("Evaluator held_out") == [
        {"Run": "a", "Step": "7", "losses/total": "1.235"}
    ]


def test_a_run_has_one_colour_of_its_own_and_its_whole_name(tmp_path):
    folders = [tmp_path / f"{i}_{'with_a_long_name_' * 4}" for i in range(10)]
    for index, folder in enumerate(folders):
        save(folder, PUZZLES[:12], {"margin": range(index), "search4": ()})
        if index % 2:
            save_training(folder)
    save_sweep(folders[3])
    colours = collections.defaultdict(set)
    for chart in page_of(*folders).charts:
        assert chart.legend == list(chart.lines)
        for label, colour in chart.colours.items():
            colours[re.split("[:,]", label)[0]].add(colour)
    own = [colours[folder.name] for folder in folders]
    assert [len(each) for each in own] == [1] * 10 and len(set.union(*own)) == 10
    assert colours["default"] == own[3] and not colours["fp8"] & set.union(*own)


@given(st.sets(st.lists(st.sampled_from("ab"), min_size=1, max_size=4).map("/".join)))
def test_short_names_are_distinct_endings(paths):
    names = folders.short_names(paths)
    assert len(set(names.values())) == len(paths)
    assert all(f"/{path}".endswith(f"/{name}") for path, name in names.items())


@given(st.integers(2, 10**7), st.sampled_from([0, 1]))
def test_a_rate_near_all_or_none_is_not_rounded_to_it(count, end):
    assert 0 < float(tables.percent(abs(end - 1 / count))[:-1]) < 100


def test_terms_are_explained_in_the_section_that_uses_them(tmp_path):
    save(tmp_path, TEXTS, {"margin": ()})
    save_sweep(tmp_path)
    page = page_of(tmp_path)
    assert {"TTFT", "Goodput", "SLO", "Saturation", "p99", "fp8"} <= page.section("Load").terms
    assert {"Pass", "Logits", "Latency", "TPOT"} <= page.section("k.csv").terms
    assert {"Layout", "BLEU"} <= type(page)(page.root.get_element_by_id("summary")).terms


def test_a_released_result_is_in_the_same_set_as_a_new_one_of_its_examples(tmp_path):
    for name, keys in (("run", ("puzzle", "solution")), ("text", ("prompt", "response"))):
        old = shutil.copytree(RELEASED / name, tmp_path / name)
        lines = next(old.rglob("predictions.jsonl")).read_text().splitlines()
        join = " ".join if name == "run" else str
        pairs = [tuple(join(json.loads(line)[key]) for key in keys) for line in lines]
        save(tmp_path / f"new_{name}", pairs, {"margin": ()})
        page = page_of(old, tmp_path / f"new_{name}")
        assert page.cards[0]["data"] == page.cards[1]["data"]
        assert len(page.wrong[next(iter(page.wrong))]) == len(lines)


def test_missing_predictions_are_named_and_damaged_ones_refused(tmp_path):
    folder = save(tmp_path / "a", TEXTS, {"margin": (), "search": ()})
    (folder / "predictions.search.jsonl").unlink()
    assert "a: search has no saved predictions" in page_of(tmp_path / "a").text
    (folder / "predictions.jsonl").write_text('{"prompt": ')
    with pytest.raises(UserError, match=r"predictions\.jsonl is damaged"):
        page_of(tmp_path / "a")


def test_100_000_wrong_answers_make_a_small_page_that_says_what_it_left_out(tmp_path):
    folder = save(tmp_path / "a", PUZZLES, {"margin": (), "search": range(2, 99)})
    lines = (folder / "predictions.jsonl").read_text().splitlines(keepends=True)
    (folder / "predictions.jsonl").write_text("".join((lines * 1011)[:100_000]))
    many, few = page_of(tmp_path / "a").wrong.items()
    assert 5e6 < (tmp_path / "a/report.html").stat().st_size < 10e6
    assert_shows(many[0], 100_000, 100_000, 100_000 - len(many[1]))
    assert many[0].endswith("left out") and list(many[1]) == list(range(1, len(many[1]) + 1))
    assert list(few[1]) == [1, 2]
