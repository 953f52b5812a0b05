"""Exports and checkpoints as sources, in place of a workdir."""

import dataclasses
import json
import shutil

import jax
import numpy as np
import pytest
from helpers import FIXTURES, copy_fixtures, result_file, run, snapshot, start_without_training

import diffcanvas
from diffcanvas import model
from diffcanvas.data.sudoku import Sudoku
from diffcanvas.evaluation import SudokuScorer
from diffcanvas.model.sampling_weights import fuse_all

EXPORT = FIXTURES / "format_2/export"


def logits(loaded):
    backbone = loaded.sampling().decoder().backbone
    hidden = jax.jit(backbone.encode)(
        fuse_all(loaded.weights, backbone), np.int32([[5, 42, 7]]), np.int32([3])
    )[0]
    return backbone.readout(loaded.weights).logits(hidden)


def decoder(loaded, name=None):
    """Without the backbone's settings for training."""
    found = loaded.sampling(name).decoder()
    backbone = dataclasses.replace(found.backbone, remat=False, remat_matmuls=True)
    return dataclasses.replace(found, backbone=backbone)


@pytest.fixture(scope="module")
def adapted(tmp_path_factory):
    return copy_fixtures(tmp_path_factory.mktemp("stored")) / "format_2/adapt"


@pytest.mark.parametrize("form", ["--dtype=float32", "--adapter"])
def test_an_export_has_the_run_s_weights_prompt_and_samplers(adapted, tmp_path, form):
    changed = {"evals.diffusion.sampler.threshold": 0.4, "evals.diffusion.temperature": 0.7}
    flags = [f"--cfg.{field}={value}" for field, value in changed.items()]
    run("export", f"--cfg.workdir={adapted}", f"--out={tmp_path}/out", form, *flags)
    ours, exported = diffcanvas.load(adapted, overrides=changed), diffcanvas.load(tmp_path / "out")
    assert (exported.evaluators, exported.step) == (ours.evaluators, 4)
    np.testing.assert_allclose(logits(exported), logits(ours), atol=1e-5)
    for name in ours.evaluators:
        assert decoder(exported, name) == decoder(ours, name)
    assert exported.generate(["1+1"]) == ours.generate(["1+1"])
    assert diffcanvas.load(tmp_path / "out", overrides={"seed": 9}).sampling().seed == 9


def test_an_export_that_names_no_sampler_gets_the_three_rules_and_its_prompt():
    loaded = diffcanvas.load(EXPORT)
    assert loaded.evaluators == ["diffusion", "autoregressive", "speculative"]
    assert loaded.sampling().ds.prompt.template.startswith("<|im_start|>system\nbe of use")
    assert loaded.sampling().ds.canvas_size == 4


def test_a_sudoku_export_keeps_its_task_its_scorer_and_a_built_in_tokenizer(tmp_path):
    flags = ["--cfg=sudoku_lora", f"--cfg.aux.checkpoint={FIXTURES}/reference_checkpoint"]
    flags += [
        "--cfg.aux.tokenizer=cells",
        "--cfg.aux.system_prompt=",
        f"--cfg.workdir={tmp_path}/run",
    ]
    start_without_training(*flags, "--cfg.train_ds.default_data.count=20")
    run("export", f"--cfg.workdir={tmp_path}/run", f"--out={tmp_path}/out")
    first = diffcanvas.load(tmp_path / "out").sampling()
    assert (first.ds.task, first.scorer, first.sampler) == (
        Sudoku(),
        SudokuScorer(),
        model.DDIM(steps=32),
    )
    assert decoder(diffcanvas.load(tmp_path / "out")) == decoder(diffcanvas.load(tmp_path / "run"))


@pytest.mark.parametrize(
    "settings",
    [
        {"task": {"class": "Popen"}},
        {"prompt": {"template": "{text}", "variables": {"__qualname__": "os:getcwd"}}},
        {"evaluators": {"a": {"sampler": {"__const__": "os:environ"}}}},
        {"evaluators": [1]},
        {"step": "last"},
    ],
)
def test_an_export_s_settings_cannot_name_code(tmp_path, settings):
    path = shutil.copytree(EXPORT, tmp_path / "out") / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"diffcanvas": settings}))
    with pytest.raises(ValueError, match="settings in"):
        diffcanvas.load(path.parent)


def test_the_commands_take_a_checkpoint_and_write_nothing_into_it(
    chat_checkpoint, tmp_path, monkeypatch, capsys
):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "q.csv").write_text("prompt,response\nHi,a\nHo,b\n")
    before, short = snapshot(chat_checkpoint), "--max_tokens=6"
    run("predict", chat_checkpoint, "q.csv", short, "--json", "--temperature=2")
    printed = [json.loads(line)["prediction"] for line in capsys.readouterr().out.splitlines()]
    samples = "--cfg.evals.autoregressive.samples=3"
    run("eval", chat_checkpoint, "--examples=q.csv", short, "--temperature=2", samples)
    (home,) = (tmp_path / "runs/checkpoints").iterdir()
    assert [row["prediction"] for row in result_file(home, "predictions.jsonl")] == printed
    assert result_file(home)["autoregressive"]["distinct_answers"] == 3
    sweep = [
        "--concurrency=2",
        "--variants=default",
        "--requests=2",
        "--rates=100",
        "--temperature=2",
    ]
    run("bench", f"--cfg.workdir={chat_checkpoint}", "--examples=q.csv", short, *sweep)
    assert result_file(home, "sweep.json")["evaluator"] == "autoregressive"
    assert snapshot(chat_checkpoint) == before


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["eval", EXPORT], "no examples of its own"),
        (["bench", EXPORT], "no examples of its own"),
        (["eval", EXPORT, "--step=best"], "no steps to choose from"),
        (["eval", EXPORT, "--follow"], "needs the workdir"),
        (["eval", EXPORT, "--cfg=adapt"], "takes no --cfg=adapt"),
        (["eval", EXPORT, "--cfg.workdir=x"], "Give either"),
        (["chat", EXPORT, "--cfg.aux.system_prompt=Hi"], "its run's prompt"),
        (["chat", "runs/missing"], "has no checkpoint"),
        (["export", f"--cfg.workdir={EXPORT}", "--out=new"], "needs no export"),
    ],
)
def test_what_only_a_run_has_is_refused(tmp_path, monkeypatch, flags, message):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(ValueError, match=message):
        run(*flags)
    assert not list(tmp_path.iterdir())
