import contextlib
import dataclasses
import itertools
import json
import random
import re
import resource
import shutil
import subprocess
import sys
import types

import numpy as np
import pytest
from helpers import (
    COMMAND,
    ONE_EVALUATOR,
    REFERENCE,
    TINY,
    TINY_TEXT,
    flip,
    opened,
    puzzles,
    read_curves,
    result_file,
    run,
    saved_steps,
    scalars,
    snapshot,
    trainer_of,
    weights,
    write_pairs,
)
from kauldron.utils import chrono_utils
from reports import Page, check_result, check_sweep, page_of

from diffcanvas.common.errors import UserError
from diffcanvas.common.storage import checksums, lock
from diffcanvas.data.tokenizing.template import Template
from diffcanvas.evaluation.session import Session
from diffcanvas.model.engine.engine import Engine
from diffcanvas.training.checkpointer import Saver
from diffcanvas.training.logs.events import Writer
from diffcanvas.training.logs.means import IntervalMeans
from diffcanvas.training.weights.stored import Weights
from diffcanvas.workdir.folder import Workdir

PAIRS = puzzles(5, seed=9)


@pytest.fixture(scope="module")
def train(puzzle_data):
    flags = [*TINY, ONE_EVALUATOR, f"--cfg.aux.data={puzzle_data}", "--cfg.log_metrics_every=2"]
    flags += ["--cfg.num_train_steps=7", "--cfg.checkpointer.save_interval_steps=3"]
    return lambda workdir, *more: run("train", *flags, f"--cfg.workdir={workdir}", *more)


@pytest.fixture(scope="module")
def finished(tmp_path_factory, train):
    train(workdir := tmp_path_factory.mktemp("run"))
    return workdir


@pytest.fixture
def workdir(finished, tmp_path):
    (tmp_path / "puzzles.txt").write_text("\n".join(puzzle for puzzle, _ in PAIRS))
    return shutil.copytree(finished, tmp_path / "run")


def test_the_last_step_is_saved_evaluated_logged_and_reported(finished, puzzle_data):
    assert saved_steps(finished) == [3, 6, 7]
    count = json.loads((puzzle_data / "manifest.json").read_text())["splits"]["eval"]["count"]
    metrics = result_file(finished / "eval/step_7")["margin"]
    assert (metrics["sudoku_count"], metrics["denoising_steps"], metrics["layout"]) == (count, 4, 1)
    assert metrics["tokens_per_forward"] == 81 / 4
    assert 0 < read_curves(finished)[-1]["perf_stats/input_wait_share"] < 1
    assert {"metrics/sudoku_accuracy", "samples", "grids"} <= scalars(finished / "margin").keys()
    page = Page(finished / "report.html")
    check_result(page, next(finished.glob("eval/step_7/*")), finished.name)
    assert page.cards[0]["data"].startswith(f"{puzzle_data.name} · {count} examples · #")


def test_training_speed_is_over_the_steps_own_time(train, tmp_path, monkeypatch):
    """On a clock by which a step takes a second, once it is waited for, and all else takes ages."""
    clock = types.SimpleNamespace(now=0.0, perf_counter=lambda: clock.now)
    monkeypatch.setattr(chrono_utils, "time", clock)

    def slow(kind, name, seconds):
        real = getattr(kind, name)

        def method(self, *args, **options):
            clock.now += seconds(self)
            return real(self, *args, **options)

        monkeypatch.setattr(kind, name, method)

    slow(IntervalMeans, "wait", lambda means: len(means._waiting))
    slow(Saver, "save", lambda _: 100)
    slow(Writer, "write_scalars", lambda _: 10)
    train(tmp_path, "--cfg.log_metrics_every=3", "--cfg.evaluate_at_end=False")
    (line,) = page_of(tmp_path).chart("Training speed").lines.values()
    assert (line["x"], line["y"]) == ([3, 6], [4 * (82 + 81)] * 2)


def test_eval_scores_a_file_in_order_with_the_recorded_model_and_overwrites_nothing(workdir):
    flags = [f"--cfg.workdir={workdir}", f"--examples={workdir}/../puzzles.txt"]
    run(
        "eval",
        "--cfg=sudoku",
        *flags,
        "--cfg.eval_ds.batch_size=2",
        "--cfg.evals.margin.sampler.steps=4",
    )
    run("eval", *flags, "--step=3", f"--out={workdir}/../out")
    assert len(list(workdir.glob("eval/step_7/*/metrics.json"))) == 2
    rows = result_file(workdir.parent / "out", "predictions.jsonl")
    assert [(row["puzzle"], row["solution"]) for row in rows] == PAIRS
    page = Page(workdir / "report.html")
    assert page.cards[1]["data"].startswith("puzzles.txt · 5 examples · #")
    assert f"From {workdir.parent}/puzzles.txt." in page.text


def test_a_side_experiment_and_a_repeat_leave_the_headline_as_it_was(workdir):
    run("eval", f"--cfg.workdir={workdir}", "--cfg.evals.margin.sampler.steps=1")
    run("eval", f"--cfg.workdir={workdir}")
    page = Page(workdir / "report.html")
    assert [x["Evaluator"] for x in page.table("Evaluators")] == [
        "margin (steps=4)",
        "margin (steps=1)",
    ]


def test_predict_draws_grids_and_tokenizes_each_puzzle_once(workdir, capsys, monkeypatch):
    texts, encode = [], Template.encode
    monkeypatch.setattr(
        Template, "encode", lambda self, text: texts.append(text) or encode(self, text)
    )
    run("predict", f"--cfg.workdir={workdir}", workdir / "../puzzles.txt")
    assert [texts.count(" ".join(puzzle)) for puzzle, _ in PAIRS] == [1] * 5
    assert capsys.readouterr().out.count("------+-------+------") == 5 * 4


def test_bench_runs_every_variant_and_the_report_compares_runs(workdir, finished, tmp_path):
    run("bench", f"--cfg.workdir={workdir}", "--concurrency=2", "--rates=500", "--requests=4")
    sweep = result_file(workdir, "sweep.json")
    assert [(p["variant"], p.get("concurrency"), p.get("rate")) for p in sweep["points"]] == [
        (variant, *level)
        for variant in ("default", "fp8", "int8", "chunked_prefill")
        for level in ((2, None), (None, 500))
    ]
    assert (
        sweep["summary"]["int8"]["bytes_saved"]
        > 0
        == sweep["summary"]["chunked_prefill"]["bytes_saved"]
    )
    run("report", workdir, finished, f"--out={tmp_path}/both.html")
    check_sweep(page := Page(tmp_path / "both.html"), workdir)
    assert page.cards[0]["data"].partition(" · ")[2] in page.section("Load sweep: run").text
    assert page.table("On the same examples")[0]["Gained, lost"] == "0, 0 p = 1.000"


def test_a_finished_run_is_not_trained_again_but_more_steps_extend_it(workdir, train, capsys):
    before = read_curves(workdir)
    train(workdir)
    assert read_curves(workdir) == before
    assert "Warning" not in capsys.readouterr().err
    train(workdir, "--cfg.num_train_steps=9", "--cfg.evaluate_at_end=False")
    assert saved_steps(workdir) == [3, 6, 7, 9]
    assert "Resuming from step 7.\n  num_train_steps: 7 -> 9" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--cfg.model.backbone.config.hidden_dim=8", "model.backbone.config.hidden_dim: 128 -> 8"),
        ("--cfg.num_trian_steps=1", "Unknown config field cfg.num_trian_steps"),
        ("--cfg.aux.dta=x", "Unknown config field cfg.aux.dta"),
        ("--cfg.modle.x=1", "Unknown config field cfg.modle.x"),
        ("--cfg.train_ds.btach_size=1", "btach_size"),
        ("--cfg.num_train_steps=many", "wrong type"),
        ("--cfg.aux.data=nowhere.bagz", "nowhere.bagz is missing"),
        (
            "--cfg.train_ds.prompt_template=Solve {text}",
            r"train_ds.prompt_template: unset -> Solve",
        ),
        ("--cfg.evals.margin.sampler=py::diffcanvas.model.DDIM()", "DDIM sampler does not work"),
        ("--cfg.model.backbone.layout=None", r"model.backbone.layout\(\): layout -> unset"),
        ("--cfg.optimizer=py::optax.sgd(0.1)", r"optimizer\(\): adam -> sgd"),
        ("--cfg.optimizer=py::optax.adamw(0.1)", "adam -> adamw"),
        ("--cfg.optimizer=py::optax.adam(", "Cannot apply --cfg.optimizer"),
        ("--cfg.model.objective=py::diffcanvas.model.Denoising()", "Rollout -> Denoising"),
        ("--cfg.train_ds.batch_size=8", "episodes"),
        ("--cfg.train_losses.canvas.values=preds.canvs", "preds.canvas -> preds.canvs"),
        ("--cfg.seed=1", "seed: 0 -> 1"),
        ("--cfg.model.objective.max_steps=3", "max_steps: 40 -> 3"),
        ("--cfg.train_ds.augment=False", "augment: True -> False"),
        ("--cfg.ema_decay=0.9", "ema_decay: unset -> 0.9"),
        ("--cfg.train_ds.prompt_len=80", "the prompt has 82 tokens"),
        ("--cfg.checkpointer=None", "cfg.checkpointer must be a Checkpointer"),
        ("--cfg.log_metrics_every=0", "log_metrics_every must be a whole number, at least 1"),
    ],
)
def test_a_mistake_is_named_and_changes_nothing(workdir, train, flag, message):
    before = snapshot(workdir)
    with pytest.raises(ValueError, match=message):
        train(workdir, "--cfg.num_train_steps=9", flag)
    assert snapshot(workdir) == before


def test_a_refused_first_job_leaves_no_workdir(tmp_path, train):
    with pytest.raises(ValueError, match="cannot read its input"):  # The last of the checks.
        train(tmp_path / "runs/new", "--cfg.train_losses.canvas.values=preds.canvs")
    assert snapshot(tmp_path) == {}


def test_a_default_that_is_spelt_out_is_no_change(workdir, train, capsys):
    train(workdir, "--cfg.model.backbone.config.norm_eps=1e-6", "--cfg.evaluate_at_end=False")
    assert "already trained to step 7" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--cfg.model.backbone.config.embed_dim=64", "embed_dim: 16 -> 64"),
        ("--cfg.eval_ds.canvas_size=9", "layout needs"),
        ("--cfg.eval_ds.special_tokens={'bos': None}", "differ in their tokenizer"),
    ],
)
def test_an_override_under_which_the_weights_cannot_answer_is_refused(workdir, flag, message):
    with pytest.raises(ValueError, match=message):
        run("eval", f"--cfg.workdir={workdir}", flag)


@pytest.mark.parametrize(
    ("flag", "warns"),
    [
        ("--cfg.aux.learning_rate=0.5", True),
        ("--cfg.eval_ds.slice_stop=2", True),  # The file takes the dataset's place.
        ("--cfg.eval_ds.seed=7", True),
        ("--cfg.train_ds.batch_size=8", True),
        ("--cfg.train_ds.batch_size=4", False),  # As it was trained.
        ("--cfg.eval_ds.batch_size=3", False),
        ("--cfg.evals.margin.sampler.steps=2", False),
        ("--cfg.seed=5", False),
    ],
)
@pytest.mark.parametrize("config", [[], ["--cfg=sudoku"]])
def test_an_override_that_a_command_does_not_use_is_named(workdir, capsys, config, flag, warns):
    (workdir / "empty.txt").touch()  # Refused after the warnings, and before any compiling.
    with pytest.raises(ValueError, match="has no puzzles"):
        run("predict", *config, f"--cfg.workdir={workdir}", flag, workdir / "empty.txt")
    assert (f"{flag.partition('=')[0]} has no effect" in capsys.readouterr().err) == warns


def test_200_flipped_bits_across_a_checkpoint_s_files_are_each_refused(workdir):
    stored = Weights(opened(workdir).parts, Workdir(workdir), None)
    files = sorted(path for path in (workdir / "checkpoints/ckpt_7").rglob("*") if path.is_file())
    rng = random.Random(0)
    for path in itertools.islice(itertools.cycle(files), 200):
        flip(path, bit := rng.randrange(8 * path.stat().st_size))
        with pytest.raises(UserError, match=r"ckpt_7.* (is damaged|has format version)"):
            stored.params(7)
        flip(path, bit)
    assert stored.params(7)


def test_training_goes_back_to_the_last_good_checkpoint(workdir, finished, train, capsys):
    def damage(step):
        files = (workdir / f"checkpoints/ckpt_{step}").glob("default/ocdbt*/d/*")
        flip(max(files, key=lambda path: path.stat().st_size), 4000)

    damage(7)
    with pytest.raises(UserError, match=r"(?s)ckpt_7 is damaged.*--step=6"):
        run("eval", f"--cfg.workdir={workdir}")
    (workdir / "checkpoints/ckpt_6/interval.json").unlink()
    train(workdir, "--cfg.evaluate_at_end=False")
    assert capsys.readouterr().err.count("Going back to step 3.") == 2
    assert len(list(workdir.glob("checkpoints/damaged_[67].*"))) == 2
    np.testing.assert_equal(weights(workdir, 7), weights(finished, 7))

    for step in saved_steps(workdir):
        damage(step)
    before = snapshot(workdir)
    with pytest.raises(UserError, match="no good checkpoint"):
        train(workdir)
    assert snapshot(workdir) == before


def test_a_checkpoint_without_checksums_is_named_if_it_cannot_be_read(workdir, train):
    (workdir / "checkpoints/ckpt_7" / checksums.NAME).unlink()
    for path in workdir.glob("checkpoints/ckpt_7/default/ocdbt*/d/*"):
        path.write_bytes(b"")
    with pytest.raises(UserError, match=r"Cannot read the checkpoint .*ckpt_7"):
        train(workdir, "--cfg.num_train_steps=8")


def test_two_runs_cannot_share_a_workdir(workdir, train):
    with lock.exclusive(workdir), pytest.raises(lock.BusyError):
        train(workdir)


@pytest.mark.parametrize("every", [1, 100])
def test_a_loss_that_is_not_finite_stops_the_run_at_the_last_good_checkpoint(workdir, train, every):
    flags = ["--cfg.optimizer=py::optax.adam(1e38)", f"--cfg.log_metrics_every={every}"]
    with pytest.raises(ValueError, match=r"not finite.*last good checkpoint is step 7"):
        train(
            workdir, "--cfg.num_train_steps=11", "--cfg.checkpointer.save_interval_steps=50", *flags
        )
    assert saved_steps(workdir)[-1] == 7
    assert "1e+38" not in (workdir / "run.json").read_text()


def test_the_follower_scores_each_step_and_gives_up_when_training_has_died(workdir):
    with pytest.raises(ValueError, match="has died before step 9"):
        run(
            "eval",
            f"--cfg.workdir={workdir}",
            "--follow",
            "--patience=0.1",
            "--cfg.num_train_steps=9",
        )
    assert sorted(path.name for path in workdir.glob("eval/*")) == ["step_3", "step_6", "step_7"]


def test_a_workdir_without_the_step_is_refused(workdir, tmp_path):
    with pytest.raises(ValueError, match=r"no checkpoint for step 5; it has \[3, 6, 7\]"):
        run("eval", f"--cfg.workdir={workdir}", "--step=5")
    with pytest.raises(ValueError, match="has no checkpoint"):
        run("eval", "--cfg=sudoku", f"--cfg.workdir={tmp_path}/new")
    assert not (tmp_path / "new").exists()


def test_a_mistake_ends_in_one_line_and_light_commands_import_no_jax(tmp_path):
    done = subprocess.run(
        [*COMMAND, "convert", "no.csv", "--out=out"], cwd=tmp_path, capture_output=True, text=True
    )
    assert (done.returncode, done.stderr) == (1, "Error: The file no.csv is missing.\n")
    script = (
        "import sys, diffcanvas.evaluation.report, diffcanvas.data; print('jax' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "False\n"


def test_text_goes_from_a_file_to_a_report_and_a_bad_last_prompt_runs_nothing(
    tmp_path, monkeypatch, capsys
):
    def write(name, prompts):
        lines = [json.dumps({"prompt": prompt, "response": "</td><script>x"}) for prompt in prompts]
        (tmp_path / name).write_text("\n".join(lines))
        return tmp_path / name

    run(
        "convert",
        write("a.jsonl", [f"<script>{i}" for i in range(30)]),
        f"--out={tmp_path}/data",
        "--eval_fraction=0.2",
    )
    flags = [
        "--cfg=text",
        f"--cfg.aux.data={tmp_path}/data",
        f"--cfg.workdir={tmp_path}/run",
        "--cfg.aux.canvas_size=8",
    ]
    run("check", *flags)
    assert re.search(r"response +14 +14 +14 +14 +14 +2048", said := capsys.readouterr().out)
    assert re.search(r"prompt_len=\d+, and num_canvases=2 with canvas_size=8", said)
    with pytest.raises(ValueError, match="30 records would be refused"):
        run("check", *flags, "--cfg.aux.prompt_len=9")
    small = [
        "--cfg.model.backbone.config.attention_types=G",
        "--cfg.evals.entropy_bound.sampler.steps=2",
    ]
    run("train", *flags, *small, "--cfg.num_train_steps=2", "--cfg.optimizer=py::optax.adam(0.01)")
    assert {"exact_match", "bleu"} <= result_file(tmp_path / "run")["entropy_bound"].keys()
    page = Page(tmp_path / "run/report.html")
    check_result(page, next(tmp_path.glob("run/eval/*/*")), "run")
    (wrong,) = page.wrong.values()
    assert wrong[1]["Reference"] == "</td><script>x"

    capsys.readouterr()
    run(
        "predict",
        f"--cfg.workdir={tmp_path}/run",
        "--json",
        write("b.jsonl", ["short", "x" * 1023]),
    )
    assert [len(json.loads(line)["prompt"]) for line in capsys.readouterr().out.splitlines()] == [
        5,
        1023,
    ]
    monkeypatch.delattr(Engine, "__init__")
    with pytest.raises(ValueError, match=r"c.jsonl, line 2: the prompt has 1025 tokens"):
        run("predict", f"--cfg.workdir={tmp_path}/run", write("c.jsonl", ["short", "x" * 1024]))


@pytest.mark.parametrize(("fraction", "split"), [(1, "train"), (0, "eval")])
def test_check_refuses_an_empty_split_that_train_would(tmp_path, fraction, split):
    flags = [*TINY_TEXT, f"--cfg.aux.data={write_pairs(tmp_path, [('ab', 'c')], fraction)}"]
    with pytest.raises(ValueError, match=f"The {split} split .* is empty"):
        run("check", *flags)


def test_check_names_sizes_that_are_enough_and_no_more(tmp_path, capsys):
    data = write_pairs(tmp_path, [("abc", "d"), ("a", "12345")], 0)
    flags = [*TINY_TEXT, f"--cfg.aux.data={data}", "--cfg.evaluate_at_end=False"]
    run("check", *flags, "--cfg.aux.prompt_len=4", "--cfg.aux.num_canvases=2")
    assert "prompt_len=4, and num_canvases=2 with canvas_size=4" in capsys.readouterr().out
    with pytest.raises(ValueError, match="2 records would be refused"):
        run("check", *flags, "--cfg.aux.prompt_len=3")


def test_evaluators_with_datasets_of_their_own_score_those(sums_data):
    trainer = trainer_of(*TINY_TEXT, f"--cfg.aux.data={sums_data}")
    first = trainer.evals["entropy_bound"]
    others = [first.replace(name=n, ds=dataclasses.replace(first.ds, slice_stop=3)) for n in "ab"]
    whole, some, again = Session([first, *others]).requests.values()
    assert (len(some.examples), some is again) == (3, True)
    assert len(whole.examples) > 3


@pytest.mark.parametrize("command", ["convert", "export"])
def test_a_full_disk_gives_a_message_and_leaves_nothing(tmp_path, command):
    if command == "convert":
        rows = (f"{random.Random(i).random()},b" for i in range(5000))
        (tmp_path / "f").write_text("\n".join(["prompt,response", *rows]))
        arguments = [tmp_path / "f"]
    else:
        arguments = ["--cfg=text", f"--cfg.aux.checkpoint={REFERENCE}", "--cfg.aux.tokenizer=cells"]
        arguments += [f"--cfg.workdir={tmp_path}/run", "--step=0"]
    usual = resource.getrlimit(resource.RLIMIT_FSIZE)
    with contextlib.ExitStack() as stack, pytest.raises(UserError, match="Free some disk space"):
        stack.callback(resource.setrlimit, resource.RLIMIT_FSIZE, usual)
        resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, usual[1]))
        run(command, *arguments, f"--out={tmp_path}/out")
    assert not (tmp_path / "out").exists()
