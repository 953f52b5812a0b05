"""The bundled recipes."""

import ast
import json

import jax
import numpy as np
import optax
import pytest
from helpers import ROOT, record_of, result_file, run, trainer_of

from diffcanvas.common.trees import by_name
from diffcanvas.training.cfg import files, references

# `distill` and `rl` are made from a run, and have tests of their own.
RECIPES = sorted({path.stem for path in (ROOT / "configs").glob("[a-z]*.py")} - {"distill", "rl"})


def flat(name, **flags):
    return by_name(references.to_json(files.load(name, flags)))


@pytest.mark.parametrize("name", RECIPES)
def test_a_recipe_stands_alone_with_named_optimizer_parts_and_its_real_rate(name):
    source = ast.parse((ROOT / f"configs/{name}.py").read_text())
    imports = [node for node in ast.walk(source) if isinstance(node, ast.ImportFrom)]
    own = [alias.name for node in imports if "configs" in node.module for alias in node.names]
    assert set(own) <= {"is_quick"}
    fields = flat(name)
    assert not [x for x in fields if x.startswith("optimizer.") and x.split(".")[1].isdigit()]
    assert fields["aux.learning_rate"] == fields["schedules.learning_rate.peak"] > 0


@pytest.mark.parametrize("name", RECIPES)
def test_the_number_of_steps_changes_only_the_schedules(name):
    usual, short = flat(name), flat(name, num_train_steps="7")
    changed = {field for field in usual if usual[field] != short[field]} - {"num_train_steps"}
    assert changed
    assert all(field.startswith(("schedules.", "optimizer.")) for field in changed)


def test_a_quick_trial_is_short_and_has_a_workdir_of_its_own():
    quick = flat("configs/sudoku.py:quick")
    assert (quick["num_train_steps"], quick["evals.search.sampler.steps"]) == (200, 32)
    assert quick["workdir"] == "runs/sudoku_quick"
    for name in ("sudoku:quik", "text:quick"):
        with pytest.raises(ValueError, match="takes no argument 'qui"):
            flat(name)


@pytest.mark.parametrize("name", ["sudoku", "sudoku_plain"])
def test_the_large_recipe_changes_both_datasets_and_the_optimizer_s_view_of_the_network(name):
    large = flat(f"{name}:large")
    assert large["workdir"] == f"runs/{name}_large"
    assert large["schedules.learning_rate.steps"] == large["num_train_steps"] == 80_000
    assert large["schedules.learning_rate.peak"] == 3e-3
    assert large["train_ds.default_data.climb"] == large["eval_ds.default_data.climb"] == 30
    assert large["optimizer.muon.backbone.config.embed_dim"] == 128


def test_a_user_s_config_that_starts_from_a_large_recipe_has_its_own_workdir(tmp_path):
    (tmp_path / "mine.py").write_text("from diffcanvas.configs.sudoku import get_config\n")
    assert flat(f"{tmp_path}/mine.py:large")["workdir"] == "runs/mine_large"


def test_a_user_s_workdir_that_only_ends_like_a_large_recipe_s_is_kept(tmp_path):
    (tmp_path / "mine.py").write_text(
        "from diffcanvas.configs import countdown\n"
        "def get_config():\n"
        "    cfg = countdown.get_config()\n"
        "    cfg.workdir = 'runs/countdown_large'\n"
        "    return cfg\n"
    )
    assert flat(f"{tmp_path}/mine.py")["workdir"] == "runs/countdown_large"


def test_each_head_has_its_own_key_head_whatever_their_number():
    trainer = trainer_of("--cfg=sudoku", "--cfg.model.backbone.config.num_heads=4")
    assert trainer.model.backbone.config.heads(0).kv_heads == 4


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--cfg.model.objective=Denoising", "recurrence.carry=False"),
        ("--cfg.train_losses.doubt.values=preds.canvas", "doubt would stay untrained"),
    ],
)
def test_a_recurrence_that_nothing_trains_is_refused(flag, message):
    with pytest.raises(ValueError, match=message):
        trainer_of("--cfg=sudoku", flag).check_fit()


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


@pytest.mark.slow
@pytest.mark.ci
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
    config = record_of(tmp_path).config
    samplers = [evaluator["sampler"] for evaluator in config["evals"].values()]
    assert "sudoku" not in json.dumps([config["model"], config["train_losses"], samplers]).lower()
    for metrics in result_file(tmp_path).values():
        assert (metrics["layout"], metrics["answer_tokens_only"]) == (0, 0)
        assert metrics["sudoku_exact_mask_accuracy"] == 0  # No clue is pinned.
