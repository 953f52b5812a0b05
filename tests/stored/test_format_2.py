"""What the second release wrote still works. Never regenerate these fixtures."""

import json
import pathlib

import numpy as np
import pytest
import safetensors.numpy
from helpers import (
    FIXTURES,
    copy_fixtures,
    read_curves,
    read_results,
    record_of,
    run,
    scalars,
)
from reports import check_sweep, page_of

from diffcanvas import model
from diffcanvas.data import BagzSource, Task
from diffcanvas.data.store.source import read_examples
from diffcanvas.training.cfg import recorded
from diffcanvas.workdir import migrations
from diffcanvas.workdir.folder import Workdir
from diffcanvas.workdir.migrations.checkpoints import interval_sums

COMMANDS = json.loads((FIXTURES / "format_2/commands.json").read_text())


@pytest.fixture(autouse=True)
def in_a_copy(tmp_path, monkeypatch):
    monkeypatch.chdir(copy_fixtures(tmp_path) / "format_2")


def stored(name):
    return json.loads(pathlib.Path(name).read_text())


@pytest.mark.parametrize("name", COMMANDS)
def test_a_workdir_answers_as_it_did_and_resumes_from_its_record_alone(name, capsys):
    (before,) = read_results(name)
    evaluators = list(before.sampled)[:2]
    run("eval", f"--cfg.workdir={name}", "--out=now", f"--eval_names={','.join(evaluators)}")
    (now,) = read_results("now")
    for each in evaluators:
        if (name, each) == ("sudoku", "search"):  # It had an `inherit`; see the changelog.
            assert len(now.rows(each)) == len(before.rows(each))
            continue
        rows = [{k: x for k, x in row.items() if k != "finish_reason"} for row in now.rows(each)]
        assert rows == before.rows(each)

    flags = [
        "--cfg.num_train_steps=6",
        "--cfg.evaluate_at_end=False",
        "--cfg.validation_examples=0",
    ]
    run("train", f"--cfg.workdir={name}", *flags)
    assert "Warning" not in capsys.readouterr().err
    last, expected = read_curves(name)[-1], stored("resumed_curves.json")[name]
    assert {key: last[key] for key in expected} == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("name", COMMANDS)
def test_the_command_that_began_a_run_finds_nothing_changed(name, capsys):
    flags = [f"--cfg.workdir={name}", "--cfg.num_train_steps=4", "--cfg.evaluate_at_end=False"]
    earlier = {  # These recipes have changed, and these are the changelog's flags.
        "adapt": ("encoder_weight=3.0", "cut=False", "falloff=0.8", "streak=1.0"),
        "sudoku": ("max_clean=0.3", "max_steps=28", "max_dead_steps=12"),
    }
    flags += [f"--cfg.model.objective.{each}" for each in earlier.get(name, ())]
    run("train", *COMMANDS[name], *flags)
    assert "already trained to step 4" in capsys.readouterr().err


def test_a_run_with_no_fingerprint_of_its_data_is_still_not_extended_on_other_data():
    run("generate", "--count=12", "--seed=1", "--out=other")
    with pytest.raises(ValueError, match="the training data"):
        run("train", "--cfg.workdir=sudoku", "--cfg.aux.data=other", "--cfg.num_train_steps=6")


def test_results_and_the_sweep_are_reported_with_the_real_learning_rate():
    page = page_of(*map(pathlib.Path, ("sudoku", "out", "adapt")))
    assert len(page.cards) == 3
    check_sweep(page, pathlib.Path("sudoku"))
    rates = next(x for x in page.table("Settings that differ") if "learning_rate" in str(x))
    assert (rates["sudoku"], rates["out"], rates["adapt"]) == ("0.01", "0.01", "0.005")


def test_a_new_evaluation_leaves_the_stored_result_and_its_events_alone():
    (before,), events = read_results("sudoku"), list(pathlib.Path("sudoku/margin").iterdir())
    run("eval", "--cfg.workdir=sudoku", "--eval_names=margin", "--cfg.evals.margin.sampler.steps=1")
    assert read_results("sudoku")[0] == before
    assert list(pathlib.Path("sudoku/margin").iterdir()) == events
    assert scalars("sudoku/margin")["metrics/denoising_steps"] == {4: 3}


def test_the_conversations_keep_their_earlier_turns():
    found = read_examples(BagzSource("conversations", "eval"), Task(), [1])
    assert found.turns(0) == (("user", "7+1"), ("assistant", "8"), ("user", "+2"))
    assert found.answers == ["10"]


def test_the_export_gives_the_logits_that_it_did():
    logits = model.from_pretrained("export").denoise(np.array([[1, 5, 9]]), np.array([[7, 64, 64]]))
    np.testing.assert_allclose(logits[0, :, :4], stored("export_logits.json"), atol=1e-4)


def test_the_run_exports_the_adapter_that_it_did():
    run("export", "--cfg.workdir=adapt", "--adapter", "--out=now")
    for name in ("adapter_config.json", "diffcanvas_mask.json"):
        assert stored(f"now/{name}") == stored(f"adapter/{name}")
    own, before = (stored(f"{x}/diffcanvas.json") for x in ("now", "adapter"))
    assert own.pop("prompt").items() >= before.pop("prompt").items()  # Both have more fields now.
    assert own.items() >= before.items()
    new, old = (
        safetensors.numpy.load_file(f"{x}/adapter_model.safetensors") for x in ("now", "adapter")
    )
    np.testing.assert_equal(new, old)


def test_what_the_trainer_used_to_rewrite_is_written_into_the_record():
    fields = stored("sudoku/run.json")
    noise = {"__qualname__": "diffcanvas.model:UniformNoise"}
    fields["config"]["model"]["objective"] = {
        "__qualname__": "diffcanvas.model:Denoising",
        "noise": noise,
    }
    for part in ("carry", "doubt"):
        fields["identity"][f"model.backbone.recurrence.{part}"] = "False"
    untouched = json.dumps(fields)
    config = migrations.record_from_2(fields)["config"]
    assert json.dumps(fields) == untouched
    assert list(config["train_losses"]) == ["canvas", "encoder"]
    assert config["model"]["backbone"]["recurrence"]["doubt"] is False
    assert "search" not in config["evals"]
    assert "search" in record_of("sudoku").config["evals"]


def test_a_search_and_a_rollout_lose_only_the_settings_that_no_longer_exist():
    before, now = stored("sudoku/run.json")["config"], record_of("sudoku").config
    old, new = (config["evals"]["search"]["sampler"] for config in (before, now))
    assert old.keys() - new.keys() == {"trust", "inherit", "keep_best"}
    assert new.items() <= old.items()
    old, new = (config["model"]["objective"] for config in (before, now))
    assert old.keys() - new.keys() == {"guess_rate", "eased", "coached", "spoiled"}
    assert (new["teacher_forcing"], new["near_miss_rate"]) == (old["coached"], old["spoiled"])


def test_the_sums_of_a_logging_interval_get_their_names_and_total():
    old = {"[0]['canvas']": [3.0, 2], "[0]['doubt']": [1.0, 2], "[1]['right']": [0.5, 2]}
    assert interval_sums(old) == {
        "losses/canvas": [3.0, 2],
        "losses/doubt": [1.0, 2],
        "losses/total": [4.0, 2],
        "metrics/right": [0.5, 2],
    }


@pytest.mark.parametrize("field", ["aux.data", "train_ds.bagz_path"])
def test_data_that_was_named_in_the_dataset_s_own_field_can_move(field):
    record = stored("sudoku/run.json")
    record["links"]["data"], record["config"]["aux"]["data"] = ["aux.data"], None
    pathlib.Path("sudoku/run.json").write_text(json.dumps(record))
    flags = {field: "gs://a/new", "schedules.learning_rate.peak": "0.5"}
    cfg = recorded.from_record(Workdir("sudoku"), flags)
    assert (cfg.train_ds.bagz_path, cfg.eval_ds.bagz_path) == ("gs://a/new", "gs://a/new")
    assert max(map(recorded.resolve(cfg.schedules.learning_rate), range(4))) == 0.5
