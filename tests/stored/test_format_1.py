"""What the first release wrote and offered still works. Never regenerate these fixtures."""

import json
import pathlib
import runpy

import numpy as np
import pytest
import safetensors.numpy
from helpers import (
    FIXTURES,
    answers_in,
    copy_fixtures,
    opened,
    read_curves,
    record_of,
    run,
    saved_steps,
    snapshot,
    write_sentencepiece,
)

from diffcanvas.data import load_tokenizer
from diffcanvas.data.tokenizing.template import Prompt

COMMANDS = json.loads((FIXTURES / "format_1/commands.json").read_text())
NO_EVALUATION = ["--cfg.evaluate_at_end=False", "--cfg.validation_examples=0"]


@pytest.fixture(autouse=True)
def in_a_copy(tmp_path, monkeypatch):
    monkeypatch.chdir(copy_fixtures(tmp_path) / "format_1")


def test_the_small_gemma_and_its_dataset_evaluate_as_they_did_and_resume():
    run("eval", "--cfg.workdir=run", "--cfg.aux.data=data", "--out=now")
    assert answers_in("now") == answers_in("run")
    run("report", "run")
    run(
        "train",
        "--cfg.workdir=run",
        "--cfg.aux.data=data",
        "--cfg.num_train_steps=3",
        *NO_EVALUATION,
    )
    assert saved_steps("run") == [2, 3]


@pytest.mark.parametrize("name", COMMANDS)
def test_a_workdir_evaluates_as_it_did_and_resumes_from_its_record_with_the_same_loss(name, capsys):
    before = answers_in(name)
    run("report", name)
    run("eval", f"--cfg.workdir={name}", "--out=now")
    assert answers_in("now") == before

    flags = [f"--cfg.workdir={name}"]
    flags += [] if name == "lattice" else ["--cfg.validation_examples=0"]  # It compiles for long.
    run("train", *flags, "--cfg.num_train_steps=5", "--cfg.evaluate_at_end=False")
    assert "Warning" not in capsys.readouterr().err
    assert saved_steps(name) == [4, 5]
    assert json.loads(pathlib.Path(name, "run.json").read_text())["format_version"] == 3
    losses = [row["losses/canvas"] for row in read_curves(name)[4:]]
    expected = json.loads(pathlib.Path("resumed_losses.json").read_text())[name]
    # Format 1's encoder loss lacked a target, so with that loss the next update is another.
    same = 2 if name == "lattice" else 1
    assert losses[:same] == pytest.approx(expected[:same], abs=1e-4)


def test_a_config_whose_recipe_has_changed_is_refused_and_the_record_is_offered():
    before, flags = snapshot("run"), pathlib.Path("flags.txt").read_text().splitlines()
    with pytest.raises(ValueError, match=r"(?s)Denoising -> Rollout.*train --cfg.workdir="):
        run("train", *flags, "--cfg.num_train_steps=3")
    assert snapshot("run") == before


def test_a_run_keeps_the_bos_and_mask_that_its_tokenizer_would_no_longer_give():
    assert load_tokenizer("chatml_tokenizer").special_ids.bos is None
    flags = [*COMMANDS["chatml"], "--cfg.workdir=chatml", *NO_EVALUATION]
    for steps in (5, 6):  # From a record of format 1, then from the one that takes its place.
        run("train", *flags, f"--cfg.num_train_steps={steps}")
        special = record_of("chatml").special_tokens
        assert (special["bos"], special["mask"]) == (1, 4)


def test_a_run_keeps_the_prompt_that_its_config_would_no_longer_give():
    began_with = json.loads(pathlib.Path("lora/run.json").read_text())["config"]["train_ds"]
    recipe = opened("lora").parts
    prompts = {ds.prompt for ds in (recipe.train_ds, *(e.ds for e in recipe.evals.values()))}
    assert prompts == {Prompt(began_with["prompt_template"])}


def test_a_run_on_any_sentencepiece_file_keeps_gemma_s_ids():
    path = pathlib.Path("text/tokenizer.model")
    write_sentencepiece(path, unk_id=0, bos_id=1, eos_id=2, pad_id=-1)
    fields = json.loads(path.with_name("run.json").read_text())
    path.with_name("run.json").write_text(json.dumps(fields | {"tokenizer": path.name}))
    tokenizer = load_tokenizer(path).with_special(record_of("text").special_tokens)
    assert (tokenizer.pad, tokenizer.eos, tokenizer.bos, tokenizer.mask) == (0, 1, 2, 4)


def test_the_lora_exports_the_folder_that_it_did():
    run("export", "--cfg.workdir=lora", "--out=now")
    for path in pathlib.Path("export").iterdir():
        now = pathlib.Path("now", path.name)
        if path.suffix == ".json":
            new, old = json.loads(now.read_text()), json.loads(path.read_text())
            if path.name == "config.json":  # The release left the base's canvas size there.
                assert "<|turn>user {text}" in new.pop("diffcanvas")["prompt"]["template"]
                old["canvas_length"] = 96
            if path.name == "generation_config.json":  # The release left the stop tokens out.
                old["eos_token_id"] = [1, 6]
            assert new == old
            continue
        new, old = map(safetensors.numpy.load_file, (now, path))
        assert new.keys() == old.keys()
        for name in old:
            np.testing.assert_allclose(new[name], old[name], atol=1e-6)


def test_a_program_written_against_the_release_prints_what_it_did(capsys):
    runpy.run_path("program.py")
    found = json.loads(capsys.readouterr().out)
    expected = json.loads(pathlib.Path("program_output.json").read_text())
    assert found.keys() == expected.keys()
    del found["mask"][0], expected["mask"][0]  # `MaskingNoise().mask_token`; see CHANGELOG.md.
    # By default, `Rollout` no longer fills in blanks at the start. That is in the changelog too.
    assert found["lattice loss"] == pytest.approx(expected.pop("lattice loss"), abs=0.05)
    for name, values in expected.items():
        np.testing.assert_allclose(found[name], values, atol=1e-4, err_msg=name)


@pytest.mark.parametrize(
    "pattern", ["run/run.json", "data/manifest.json", "run/eval/*/*/details.json"]
)
def test_a_later_format_is_refused(pattern):
    (path,) = pathlib.Path().glob(pattern)
    path.write_text(json.dumps(json.loads(path.read_text()) | {"format_version": 99}))
    with pytest.raises(ValueError, match="format version 99; upgrade"):
        run("report", "run")
        run("eval", "--cfg.workdir=run", "--cfg.aux.data=data")
