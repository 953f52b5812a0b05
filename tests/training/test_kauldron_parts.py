"""Kauldron's own parts work in our configs."""

import dataclasses
import json
import os
import pathlib
import re
import shutil
import subprocess
import sys
import textwrap

import grain
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from absl import flags as absl_flags
from helpers import (
    REFERENCE,
    TINY,
    TINY_TEXT,
    read_curves,
    record_of,
    result_file,
    run,
    scalars,
    trainer_of,
)
from kauldron import kd, konfig

from diffcanvas.data import CanvasDataset
from diffcanvas.training.cfg import files, references
from diffcanvas.training.weights.stored import Weights
from diffcanvas.workdir.folder import Workdir

ROOT = pathlib.Path(__file__).parents[2]


@pytest.fixture(scope="module")
def documented(tmp_path_factory, sums_data):
    """A run of the config in the manual."""
    folder = tmp_path_factory.mktemp("kauldron")
    code = re.search(r"```python\n(.*?)```", (ROOT / "docs/kauldron.md").read_text(), re.DOTALL)
    (folder / "config.py").write_text(code[1])
    flags = [f"--cfg={folder}/config.py", *TINY_TEXT[1:], f"--cfg.aux.data={sums_data}"]
    flags += [f"--cfg.workdir={folder}/run", "--cfg.log_metrics_every=30"]
    flags += ["--cfg.evals.validation.run.n=30", "--cfg.eval_ds.batch_size=5"]
    run("train", *flags, "--cfg.num_train_steps=60")
    return folder / "run"


def test_a_stock_metric_and_a_loss_with_its_own_mask_read_the_per_token_outputs(documented):
    first, _, last = read_curves(documented)
    assert first["metrics/canvas"] < 0.2 < 0.5 < last["metrics/canvas"]
    assert last["losses/mine"] < 0.5 * first["losses/mine"]
    parts = [last[f"losses/{name}"] for name in ("canvas", "encoder", "mine")]
    assert last["losses/total"] == pytest.approx(sum(parts))


def test_a_stock_evaluator_runs_in_the_loop_at_the_end_and_from_eval(documented, tmp_path):
    losses = scalars(documented / "validation")["losses/canvas"]
    assert list(losses) == [0, 30, 60]
    assert losses[60] < 0.5 * losses[0]
    metrics = result_file(documented)
    assert list(metrics) == ["entropy_bound", "validation"]
    assert metrics["validation"]["losses/canvas"] == pytest.approx(losses[60])
    run("eval", f"--cfg.workdir={documented}", "--eval_names=validation", f"--out={tmp_path}")
    assert result_file(tmp_path) == {"validation": pytest.approx(metrics["validation"])}
    with pytest.raises(ValueError, match="validation samples no answers"):
        run("predict", f"--cfg.workdir={documented}", "--eval_name=validation", "-")


def test_a_stock_evaluator_scores_each_token_once_whatever_the_batch_size(documented, tmp_path):
    flags = [f"--cfg.workdir={documented}", "--eval_names=validation", f"--out={tmp_path}"]
    run("eval", *flags, "--cfg.eval_ds.batch_size=64")
    found, expected = (result_file(x)["validation"] for x in (tmp_path, documented))
    for name in ("losses/mine", "metrics/encoder"):  # These draw no noise.
        assert found[name] == pytest.approx(expected[name], abs=1e-5)


def test_the_seed_of_the_config_is_the_sampler_s(documented, tmp_path, capsys):
    (tmp_path / "a.jsonl").write_text("".join(f'{{"prompt": "{i}?"}}\n' for i in range(20)))
    hot = ["--cfg.evals.entropy_bound.sampler.first_temperature=9.0", tmp_path / "a.jsonl"]
    answers = []
    for seed in ([], ["--cfg.seed=0"], ["--cfg.seed=1"]):
        run("predict", f"--cfg.workdir={documented}", *hot, *seed)
        answers.append(capsys.readouterr().out)
    assert answers[0] == answers[1] != answers[2]


def test_a_stock_evaluator_gives_rollout_its_own_examples(puzzle_data):
    stock = "py::kauldron.kd:evals.Evaluator(run=kauldron.kd:evals.Once(0))"
    trainer = trainer_of(
        *TINY,
        f"--cfg.aux.data={puzzle_data}",
        "--cfg.model.objective=py::diffcanvas.model.Rollout(encoder_weight=0.0)",
        "--cfg.train_metrics.seen=py::kauldron.kd:metrics.Accuracy("
        "labels='batch.canvas', pred_labels='preds.tokens.canvas.target')",
        f"--cfg.evals.stock={stock}",
    )
    evaluator, state = trainer.evals["stock"], trainer.init_state()
    state.collections["kept"]["objective"]["ended"] = jnp.zeros(4, bool)
    aux = evaluator.step(step_nr=0, state=state, batch=next(iter(evaluator.ds_iter)))
    assert aux.compute().metric_values == {"metrics/seen": 1}


@pytest.mark.slow
@pytest.mark.ci
def test_kauldron_s_own_main_trains_and_follows_and_records_absolute_paths(tmp_path, sums_data):
    shutil.copytree(sums_data, tmp_path / "data")
    flags = [f"--cfg={ROOT}/configs/text.py", *TINY_TEXT[1:], "--cfg.aux.data=data"]
    flags += ["--cfg.workdir=run", "--cfg.num_train_steps=1", "--cfg.evaluate_at_end=False"]
    done = subprocess.run(
        [sys.executable, "-m", "kauldron.main", *flags],
        cwd=tmp_path,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    config = record_of(tmp_path / "run").config
    assert config["aux"]["data"] == config["eval_ds"]["bagz_path"] == str(tmp_path / "data")
    # What `kauldron.main --eval_names` calls, from another folder.
    places = [f"--cfg.aux.data={tmp_path}/data", f"--cfg.workdir={tmp_path}/run"]
    trainer_of(*flags, *places).continuous_eval(["entropy_bound"])
    assert result_file(tmp_path / "run/eval/step_1")["entropy_bound"]["text_count"] > 0


def test_every_kind_of_path_is_recorded_absolute(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(REFERENCE, "base")
    overrides = {"aux.checkpoint": "base", "aux.data": "train@2.bagz", "aux.tokenizer": "cells"}
    text = json.dumps(references.to_json(files.load("sudoku_lora", overrides)))
    assert set(re.findall(r'"([^"]*(?:base|bagz|cells))"', text)) == {
        f"{tmp_path}/base",
        f"{tmp_path}/train@2.bagz",
        "cells",
    }


def test_overrides_mean_what_they_mean_to_konfig_s_own_flag(tmp_path, monkeypatch):
    code = """
        import dataclasses
        from diffcanvas.configs import sudoku_lora

        @dataclasses.dataclass
        class ConfigArgs:
            rank: int = 1
            steps: int = 1

        def get_config(args):
            cfg = sudoku_lora.get_config()
            cfg.model.lora.rank, cfg.num_train_steps = args.rank, args.steps
            return cfg
    """
    (tmp_path / "config.py").write_text(textwrap.dedent(code))
    overrides = {
        "__args__.steps": "7",
        "workdir": "here",
        "aux.learning_rate": "3e-4",
        "evaluate_at_end": "false",
        "model.lora.targets": "('mlp', 'router')",
        "model.objective.noise": "py::diffcanvas.model.MaskingNoise(mask_token=3)",
        "evals.entropy_bound.sampler.steps": "5",
        "eval_ds.slice_stop": "None",
    }
    name, values = f"{tmp_path}/config.py:rank=3", absl_flags.FlagValues()
    argv = ["main", f"--cfg={name}", *(f"--cfg.{k}={v}" for k, v in overrides.items())]
    monkeypatch.setattr(sys, "argv", argv)
    monkeypatch.setattr(sys, "path", list(sys.path))
    flag = konfig.DEFINE_config_file("cfg", flag_values=values)
    values(argv)
    ours = files.load(name, overrides)
    assert json.loads(ours.to_json()) == json.loads(flag.value.to_json())
    assert (ours.model.lora.rank, ours.num_train_steps) == (3, 7)
    for argument, message in (
        ("rank=big", "Cannot read 'rank=big'"),
        ("rnak=1", "no field 'rnak'"),
    ):
        with pytest.raises(ValueError, match=message):
            files.load(f"{tmp_path}/config.py:{argument}", {})


@pytest.mark.parametrize("name", ["sudoku", "sudoku_lora", "text"])
def test_the_evaluation_s_data_follows_the_training_s_and_never_the_reverse(name):
    def paths(**overrides):
        cfg = files.load(name, {"aux.data": "a"} | overrides)
        return cfg.train_ds.bagz_path, cfg.eval_ds.bagz_path

    assert paths() == ("a", "a")
    assert paths(**{"train_ds.bagz_path": "b"}) == ("b", "b")
    assert paths(**{"eval_ds.bagz_path": "b"}) == ("a", "b")


def test_a_config_may_compute_with_a_field_that_only_an_override_sets(tmp_path):
    code = """
        from kauldron import konfig
        from diffcanvas.configs import sudoku

        def get_config():
            cfg = sudoku.get_config()
            cfg.aux.epochs = konfig.required(int)
            cfg.num_train_steps = cfg.ref.aux.epochs * 2
            return cfg
    """
    (tmp_path / "config.py").write_text(textwrap.dedent(code))
    settings = references.to_settings(files.load(f"{tmp_path}/config.py", {"aux.epochs": "2"}))
    assert settings.config["num_train_steps"] == 4
    assert "num_train_steps" in settings.links["aux.epochs"]


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("evals.validation.cache=True", "needs num_batches"),
        ("evals.validation.num_batches=0", "num_batches must be"),
        ("evals.validation.ds=None", "Eval dataset missing"),
    ],
)
def test_a_stock_evaluator_that_cannot_run_is_refused(documented, flag, message):
    with pytest.raises(ValueError, match=message):
        run("eval", f"--cfg.workdir={documented}", f"--cfg.{flag}")


class Coin(grain.transforms.RandomMap):
    def random_map(self, example, rng):
        return example | {"coin": rng.random()}


class Short(kd.data.FilterTransform):
    def filter(self, example):
        return example["prompt_length"] < 4


def test_transforms_see_one_example_and_a_random_one_follows_from_the_step(sums_data):
    def ds(*transforms):
        sizes = {"batch_size": 3, "prompt_len": 8, "num_canvases": 1, "canvas_size": 4, "seed": 0}
        return CanvasDataset(bagz_path=sums_data, training=True, transforms=transforms, **sizes)

    mapped = ds(kd.data.Gather(key={"prompt": "first"}, axis=0, indices=(0,)), Coin())
    first, second = (mapped.training_batch(step) for step in (0, 1))
    assert first["first"].tolist() == [[2]] * 3
    assert len({*first["coin"], *second["coin"]}) == 6
    np.testing.assert_equal(next(mapped.training_batches(1)), second)
    assert {k: x.shape for k, x in mapped.element_spec.items()} == jax.tree.map(np.shape, first)
    with pytest.raises(ValueError, match="Short is not a map"):
        ds(Short())
    with pytest.raises(ValueError, match="dropped prompt_length"):
        ds(kd.data.Elements(drop=["prompt_length"])).training_batch(0)


@dataclasses.dataclass(frozen=True)
class Ones(kd.ckpts.InitTransform):
    def transform(self, state):
        assert state.opt_state is None
        return state.replace(params=jax.tree.map(lambda x: np.ones(x.shape, x.dtype), state.params))

    def transform_after_optimizer(self, state):
        return state.replace(opt_state=jax.tree.map(lambda x: x + 1, state.opt_state))


def test_init_transforms_run_before_and_after_the_optimizer_starts(tmp_path):
    remembers = optax.GradientTransformation(lambda params: params, lambda g, s, _: (g, s))
    trainer = trainer_of(*TINY, f"--cfg.workdir={tmp_path}").replace(
        init_transform=Ones(), optimizer=remembers
    )
    state = trainer.init_state()
    assert {float(x.max()) for x in jax.tree.leaves(state.params)} == {1}
    assert {float(x.min()) for x in jax.tree.leaves(state.opt_state)} == {2}
    untuned = Weights(trainer, Workdir(tmp_path), None).params(0)
    assert {float(x.max()) for x in jax.tree.leaves(untuned)} == {1}
    assert trainer.init_state(skip_transforms=True, skip_optimizer=True).opt_state is None


def test_the_context_can_be_inspected_and_holds_no_logits():
    shapes = trainer_of(*TINY_TEXT).context_specs.preds
    assert shapes["tokens"]["canvas"].prediction.shape == (8, 4, 1)
    assert {x.shape[-1:] for x in jax.tree.leaves(shapes)} == {(), (1,)}


@pytest.mark.slow
def test_checkify_passes_sound_steps_and_stops_at_the_first_nan(tmp_path, puzzle_data):
    trainer = trainer_of(
        *TINY,
        f"--cfg.aux.data={puzzle_data}",
        f"--cfg.workdir={tmp_path}",
        "--cfg.log_metrics_every=1",
        "--cfg.checkify_error_categories=py::jax.experimental.checkify:float_checks",
    )
    with pytest.raises(ValueError, match="checkify_error_categories failed: nan generated"):
        trainer.replace(optimizer=optax.sgd(lambda step: 0.01 * jnp.sqrt(1.5 - step))).train()
    assert [row["step"] for row in read_curves(tmp_path)] == [0, 1]


def test_the_checks_that_jax_cannot_make_are_refused_by_name():
    with pytest.raises(ValueError, match="has index_checks"):
        trainer_of(
            *TINY, "--cfg.checkify_error_categories=py::jax.experimental.checkify:all_checks"
        )


@pytest.mark.slow
def test_the_optimizer_and_the_collections_are_sharded_as_the_config_says(puzzle_data):
    script = f"""
        import jax, json, helpers
        from kauldron import kd

        def placements(state):
            parts = (state.params, state.opt_state, state.collections)
            return [any(not x.is_fully_replicated for x in jax.tree.leaves(p)) for p in parts]

        trainer = helpers.trainer_of(
            *helpers.TINY,
            "--cfg.aux.data={puzzle_data}",
            "--cfg.model.objective=py::diffcanvas.model.Rollout(encoder_weight=0.0)",
        )
        found = [placements(trainer.init_state())]
        split, whole = kd.sharding.FSDPSharding(min_size_to_shard_mb=0), kd.sharding.REPLICATED
        strategy = kd.sharding.ShardingStrategy(opt_state=split, collections=whole)
        trainer = trainer.replace(sharding=strategy)
        batch = kd.sharding.device_put(next(iter(trainer.train_ds)), strategy.batch)
        found += [placements(trainer.trainstep.step(trainer.init_state(), batch)[0])]
        try:
            strategy = kd.sharding.ShardingStrategy(opt_state=kd.sharding.FIRST_DIM)
            trainer.replace(sharding=strategy).init_state()
        except ValueError as error:
            found += [str(error).partition(":")[0]]
        print(json.dumps(found))
    """
    env = os.environ | {"JAX_NUM_CPU_DEVICES": "2"}
    command = [sys.executable, "-c", textwrap.dedent(script)]
    assert json.loads(subprocess.check_output(command, cwd=ROOT / "tests", env=env)) == [
        [False, False, True],
        [False, True, False],
        "cfg.sharding.opt_state does not fit its arrays",
    ]
