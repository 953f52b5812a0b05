"""A run is its record: what a later job may change, and what a workdir passes on."""

import json
import shutil

import numpy as np
import pytest
from helpers import (
    FIXTURES,
    ONE_EVALUATOR,
    SUMS,
    TINY,
    TINY_TEXT,
    flip,
    read_curves,
    read_held_out,
    read_results,
    record_of,
    run,
    saved_steps,
    snapshot,
    weights,
    write_pairs,
)
from reports import Page

from diffcanvas import model

QUIET = ["--cfg.evaluate_at_end=False", "--cfg.validation_examples=0"]
OTHER_PAIRS = [(answer, prompt) for prompt, answer in SUMS]


def adapt_flags(folder):
    sizes = ["--cfg.aux.num_canvases=2", "--cfg.aux.canvas_size=4", "--cfg.aux.prompt_len=64"]
    small = [
        "--cfg.model.backbone.dtype=float32",
        "--cfg.model.lora.rank=1",
        "--sampler=Autoregressive",
    ]
    return ["--cfg=adapt", f"--cfg.aux.checkpoint={folder}/base", *sizes, *small, *QUIET]


@pytest.fixture(scope="module")
def adapted(tmp_path_factory):
    folder = tmp_path_factory.mktemp("adapted")
    shutil.copytree(FIXTURES / "format_2/base", folder / "base")
    write_pairs(folder / "a", SUMS)
    flags = [f"--cfg.aux.data={folder}/a", f"--cfg.workdir={folder}/runs/adapt"]
    run("train", *adapt_flags(folder), *flags, "--cfg.num_train_steps=2")
    return folder


@pytest.fixture
def adapt(adapted, tmp_path, monkeypatch):
    """Runs `train` beside a copy of a run that was trained on the data `a`."""
    shutil.copytree(adapted, tmp_path, dirs_exist_ok=True)
    record = tmp_path / "runs/adapt/run.json"
    record.write_text(record.read_text().replace(str(adapted), str(tmp_path)))
    monkeypatch.chdir(tmp_path)
    return lambda *flags: run("train", *adapt_flags(tmp_path), "--cfg.num_train_steps=2", *flags)


@pytest.mark.parametrize("steps", [2, 3])
@pytest.mark.parametrize("how", ["another folder", "overwritten"])
def test_other_training_data_is_refused(adapt, tmp_path, how, steps):
    data = "b" if how == "another folder" else "a"
    lines = [json.dumps({"prompt": prompt, "response": answer}) for prompt, answer in OTHER_PAIRS]
    (tmp_path / "b.jsonl").write_text("\n".join(lines))
    run("convert", "b.jsonl", f"--out={data}", "--overwrite")
    before = snapshot("runs")
    remedies = r"(?s)the training data: #\w+ at \S+/a -> .*new --cfg.workdir.*--cfg.warm_start"
    with pytest.raises(ValueError, match=remedies):
        adapt(f"--cfg.aux.data={data}", f"--cfg.num_train_steps={steps}")
    assert snapshot("runs") == before


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--cfg.seed=1", "seed: 0 -> 1"),
        (
            "--cfg.aux.learning_rate=0.001",
            r"no effect:\n  schedules.learning_rate.peak: 0.005 -> 0.001",
        ),
        ("--cfg.train_ds.batch_size=4", "no effect:\n  train_ds.batch_size: 8 -> 4"),
        ("--cfg.aux.system_prompt=add", "system_prompt: unset -> add"),
        ("--cfg.train_ds.slice_stop=9", "slice_stop: unset -> 9"),
    ],
)
def test_a_finished_run_is_not_reported_under_other_settings(adapt, flag, message):
    with pytest.raises(ValueError, match=message):
        adapt("--cfg.aux.data=a", flag)


def test_a_config_without_data_extends_the_run_on_its_own_data(adapt, tmp_path):
    before = record_of("runs/adapt")
    adapt("--cfg.num_train_steps=3")
    after = record_of("runs/adapt")
    assert saved_steps("runs/adapt") == [2, 3]
    assert after.config["train_ds"]["bagz_path"] == str(tmp_path / "a")
    assert after.fingerprints == before.fingerprints


def test_the_same_records_may_move_and_be_sharded_anew(adapt, tmp_path):
    lines = [json.dumps({"prompt": prompt, "response": answer}) for prompt, answer in SUMS]
    (tmp_path / "a.jsonl").write_text("\n".join(lines))
    run("convert", "a.jsonl", "--out=moved", "--shards=2", "--eval_fraction=0.25")
    shutil.rmtree("a")
    run("train", "--cfg.workdir=runs/adapt", "--cfg.aux.data=moved", *QUIET)
    assert record_of("runs/adapt").config["eval_ds"]["bagz_path"] == str(tmp_path / "moved")


@pytest.mark.parametrize("command", [["eval"], ["export", "--out=out"], ["train"]])
@pytest.mark.parametrize(
    ("file", "old", "new", "message"),
    [
        ("config.json", '"rope_theta": 500.0', '"rope_theta": 9.0', "base_frequency: 500.0 -> 9.0"),
        ("tokenizer_config.json", "be of use", "be brief", "base.chat_template"),
    ],
)
def test_an_edited_base_checkpoint_is_refused(adapt, tmp_path, command, file, old, new, message):
    path = tmp_path / "base" / file
    path.write_text(path.read_text().replace(old, new))
    with pytest.raises(ValueError, match=message):
        run(*command, "--cfg.workdir=runs/adapt")


def test_results_of_other_evaluator_settings_do_not_replace_each_other(adapt):
    for option in ("fuse_lora", "cache_opening"):
        run("eval", "--cfg.workdir=runs/adapt", f"--cfg.evals.autoregressive.{option}=False")
    found = [x.details["setups"]["autoregressive"]["settings"] for x in read_results("runs/adapt")]
    assert [(x["fuse_lora"], x["cache_opening"]) for x in found] == [
        ("False", "True"),
        ("True", "False"),
    ]


def test_an_export_s_mask_embedding_is_checked_like_its_other_weights(adapt, tmp_path):
    run("export", "--cfg.workdir=runs/adapt", "--out=out")
    mask = tmp_path / "out/diffcanvas_mask.json"
    flip(mask, 8 * (mask.read_text().index(".") + 1))  # It is still a list of numbers.
    with pytest.raises(ValueError, match=r"diffcanvas_mask\.json has changed"):
        model.from_pretrained("out")
    mask.unlink()
    (tmp_path / "out/diffcanvas_checksums.json").unlink()
    with pytest.raises(ValueError, match=r"diffcanvas_mask\.json is missing"):
        model.from_pretrained("out")


def write_config(folder, length):
    code = f"""
from kauldron import konfig
from diffcanvas.configs import text

with konfig.imports():
    import optax

def get_config():
    cfg = text.get_config()
    schedule = optax.linear_schedule(cfg.ref.aux.learning_rate, 0.0, {length})
    cfg.schedules = {{"learning_rate": schedule}}
    cfg.optimizer = optax.sgd(cfg.ref.schedules["learning_rate"])
    return cfg
"""
    (folder / "mine.py").write_text(code)
    sizes = [flag for flag in TINY_TEXT[1:] if "optimizer" not in flag]
    return [f"--cfg={folder}/mine.py", *sizes, "--cfg.log_metrics_every=1", *QUIET]


def test_the_record_alone_extends_a_run_as_its_config_would(tmp_path, sums_data):
    flags = [*write_config(tmp_path, "cfg.ref.num_train_steps"), f"--cfg.aux.data={sums_data}"]
    run("train", *flags, f"--cfg.workdir={tmp_path}/a", "--cfg.num_train_steps=2")
    shutil.copytree(tmp_path / "a", tmp_path / "b")
    more = ["--cfg.num_train_steps=4", "--cfg.aux.learning_rate=0.4"]
    run("train", *flags, f"--cfg.workdir={tmp_path}/b", *more)
    (tmp_path / "mine.py").unlink()
    run("train", f"--cfg.workdir={tmp_path}/a", *more, *QUIET)

    rates = [row["schedules/learning_rate"] for row in read_curves(tmp_path / "a")]
    assert rates == pytest.approx([0.005, 0.0025, 0.2, 0.1, 0.0], abs=1e-7)
    np.testing.assert_equal(weights(tmp_path / "a", 4), weights(tmp_path / "b", 4))
    changes = {
        x["field"]: (x["step"], x["old"], x["new"]) for x in record_of(tmp_path / "a").changes
    }
    assert changes["num_train_steps"] == (2, 2, 4)
    assert changes["schedules.learning_rate.init_value"] == (2, 0.005, 0.4)


@pytest.mark.parametrize(
    ("length", "message"),
    [
        ("cfg.ref.num_train_steps - 1", "computed .*schedules.learning_rate"),
        ("2", "is 0 from step 3 on"),
    ],
)
def test_a_run_is_not_extended_at_a_rate_of_zero(tmp_path, sums_data, length, message):
    flags = [*write_config(tmp_path, length), f"--cfg.aux.data={sums_data}"]
    run("train", *flags, f"--cfg.workdir={tmp_path}/run", "--cfg.num_train_steps=3")
    with pytest.raises(ValueError, match=message):
        run("train", f"--cfg.workdir={tmp_path}/run", "--cfg.num_train_steps=9")


def test_a_job_inherits_nothing_from_one_that_died_before_its_first_save(tmp_path, puzzle_data):
    place = f"--cfg.workdir={tmp_path}"
    (tmp_path / "notes.txt").write_text("mine")
    scored = [ONE_EVALUATOR, "--cfg.evals.margin.run=py::kauldron.kd:evals.Once(9)"]
    dying = ["--cfg.train_ds.default_data.count=40", "--cfg.stop_after_steps=10", *scored]
    run("train", "--cfg=sudoku_4x4", *TINY[1:], place, *dying)
    assert (saved_steps(tmp_path), len(read_results(tmp_path))) == ([], 1)
    with pytest.raises(ValueError, match="has no checkpoint"):
        run("train", place)

    run(
        "train",
        *TINY,
        ONE_EVALUATOR,
        place,
        f"--cfg.aux.data={puzzle_data}",
        "--cfg.num_train_steps=2",
    )
    assert record_of(tmp_path).config["model"]["objective"]["__qualname__"].endswith("Rollout")
    assert [result.step for result in read_results(tmp_path)] == [2]
    assert [row["step"] for row in read_held_out(tmp_path)] == [2]
    (card,) = Page(tmp_path / "report.html").cards
    assert card["data"].startswith(puzzle_data.name)
    assert len(list(tmp_path.glob("margin/events.*"))) == 1
    assert len(list(tmp_path.glob("abandoned/*/eval/step_9/*/metrics.json"))) == 1
    assert (tmp_path / "notes.txt").exists()


def test_a_stop_after_some_steps_holds_for_one_job_only(tmp_path, sums_data):
    flags = [f"--cfg.workdir={tmp_path}", f"--cfg.aux.data={sums_data}", "--cfg.num_train_steps=4"]
    flags += ["--cfg.checkpointer.save_interval_steps=2", "--cfg.stop_after_steps=3"]
    run("train", *TINY_TEXT, *flags, *QUIET)
    assert saved_steps(tmp_path) == [2]
    run("train", f"--cfg.workdir={tmp_path}")
    assert (saved_steps(tmp_path), len(read_results(tmp_path))) == ([2, 4], 1)


def test_a_first_job_loses_none_of_a_user_s_files(adapt, tmp_path):
    home = tmp_path / "mine"
    shutil.copytree(tmp_path / "a", home / "data")
    (home / "notes").mkdir()
    for name in ("tokenizer.json", "data/series.json", "notes/events.out.tfevents.1"):
        (home / name).write_text("mine")
    adapt("--cfg.workdir=mine", "--cfg.aux.data=mine/data")
    (moved,) = (path for path in home.glob("abandoned/**/*") if path.is_file())
    assert (moved.name, moved.read_text(), saved_steps(home)) == ("tokenizer.json", "mine", [2])


def test_the_base_checkpoint_s_folder_is_refused_as_a_workdir(adapt):
    before = snapshot("base")
    with pytest.raises(ValueError, match="would overwrite the tokenizer"):
        adapt("--cfg.workdir=base", "--cfg.aux.data=a")
    assert snapshot("base") == before
