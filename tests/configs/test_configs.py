"""`sudoku` takes the overrides that its first edition did, and its relatives train."""

import argparse
import json

import jax
import numpy as np
import optax
import pytest
from helpers import TINY, result_file, run, trainer_of

from diffcanvas import model
from diffcanvas.commands import runs
from diffcanvas.training import configuration, record, settings

UNIFORM = "--cfg.model.objective.noise=py::diffcanvas.model.UniformNoise()"
MARGINS = ["margin", "margin_steps16", "margin_steps4"]


def fields(value, prefix=""):
    if not isinstance(value, dict):
        return {prefix}
    return {path for key, inner in value.items() for path in fields(inner, f"{prefix}.{key}")}


def test_every_field_of_the_first_edition_is_still_there():
    first, latest = (
        fields(settings.to_json(configuration.load(name, {})))
        for name in ("sudoku_denoising", "sudoku")
    )
    assert ".model.objective.skew" in first
    assert first <= latest


@pytest.mark.parametrize(
    ("override", "expected"),
    [
        ("head_dim=8", (3, 3)),
        ("num_heads=4", (4, 4)),
        ("num_kv_heads=1", (3, 1)),
        ("num_kv_heads=2", (2, 2)),
        ("num_global_kv_heads=2", (2, 2)),
        ("num_global_kv_heads=None", (3, 3)),
    ],
)
def test_heads_and_key_heads_fit_whichever_is_overridden(override, expected):
    trainer = trainer_of("--cfg=sudoku", f"--cfg.model.backbone.config.{override}")
    heads = trainer.model.backbone.config.heads(0)
    assert (heads.queries, heads.kv_heads) == expected


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        ({}, "search"),
        ({"evals.margin.sampler.steps": "8"}, "margin"),
        ({"evals.*.sampler.sure": "2.0"}, "search"),
    ],
)
def test_a_command_takes_margin_if_its_flags_are_for_that(overrides, expected, puzzle_data):
    overrides |= {"aux.data": str(puzzle_data), "workdir": str(puzzle_data / "none")}
    args = argparse.Namespace(
        cfg="sudoku", overrides=overrides, prompt_column=None, response_column=None
    )
    session = runs.admit(args, runs.open_run(args), None, None, just_one=True)
    assert [evaluator.name for evaluator, _ in session.requests] == [expected]


def test_uniform_noise_needs_other_samplers_only_for_the_first_edition_s_evaluators():
    samplers = [f"--cfg.evals.{name}.sampler=py::diffcanvas.model.DDIM()" for name in MARGINS]
    assert list(trainer_of("--cfg=sudoku", UNIFORM, *samplers).evals) == MARGINS
    assert list(trainer_of("--cfg=sudoku").evals) == ["search", *MARGINS]


def test_an_objective_that_trains_no_state_or_doubt_leaves_only_the_loop():
    trainer = trainer_of("--cfg=sudoku", "--cfg.model.objective=py::diffcanvas.model.Denoising()")
    assert trainer.model.backbone.recurrence == model.Recurrence(rounds=2, carry=False, doubt=False)
    assert set(trainer.train_losses) == {"canvas", "encoder"}


def test_no_run_of_updates_takes_a_layer_s_output_scale_across_zero():
    optimizer, weights = (
        trainer_of("--cfg=sudoku").optimizer,
        {"layer_0": {"skip_scale": np.ones(1)}},
    )
    state, update, push = optimizer.init(weights), jax.jit(optimizer.update), weights
    for _ in range(300):
        step, state = update(push, state, weights)
        weights = optax.apply_updates(weights, step)
    assert 0 < weights["layer_0"]["skip_scale"][0] < 0.1


def test_a_run_of_the_first_edition_goes_on_in_it_and_a_new_run_does_not(tmp_path, puzzle_data):
    flags = [*TINY[1:], f"--cfg.aux.data={puzzle_data}", f"--cfg.workdir={tmp_path}"]
    overrides = dict(flag.removeprefix("--cfg.").split("=", 1) for flag in flags)
    assert configuration.load_for_workdir("sudoku", overrides).edition == 2
    run("train", "--cfg=sudoku_denoising", *flags, "--cfg.num_train_steps=1")
    resumed = configuration.resolve(configuration.load_for_workdir("sudoku", overrides))
    assert (resumed.model.backbone.recurrence, resumed.num_train_steps) == (None, 4500)
    trainer_of("--cfg=sudoku", *flags, "--cfg.num_train_steps=2").train()  # As `kauldron.main`.
    reopened = configuration.resolve(configuration.load_run(None, {"workdir": str(tmp_path)}))
    assert (reopened.edition, reopened.choose_step(None), reopened.model) == (1, 2, resumed.model)
    with pytest.raises(ValueError, match="backbone"):
        run("train", "--cfg=sudoku_plain", *flags)


@pytest.mark.slow
def test_the_plain_config_names_sudoku_only_in_its_data_and_scorers(tmp_path, puzzle_data):
    flags = [
        "--cfg=sudoku_plain",
        f"--cfg.workdir={tmp_path}",
        f"--cfg.aux.data={puzzle_data}",
        "--cfg.model.backbone.config.attention_types=G",
        "--cfg.model.backbone.config.embed_dim=16",
        "--cfg.optimizer=py::optax.adam(0.01)",
        "--cfg.num_train_steps=1",
        "--cfg.validation_examples=0",
        "--cfg.evals.search.sampler.steps=2",
        "--cfg.evals.margin.sampler.steps=2",
    ]
    run("train", *flags)
    config = record.read(tmp_path).config
    samplers = [evaluator["sampler"] for evaluator in config["evals"].values()]
    assert "sudoku" not in json.dumps([config["model"], config["train_losses"], samplers]).lower()
    for metrics in result_file(tmp_path).values():
        assert (metrics["layout"], metrics["answer_tokens_only"]) == (0, 0)
        assert metrics["sudoku_exact_mask_accuracy"] == 0  # No clue is pinned.
