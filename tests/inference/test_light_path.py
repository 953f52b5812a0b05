"""Answering and refusing without Kauldron's trainer, and without compiling twice."""

import dataclasses
import inspect
import json
import os
import pkgutil
import subprocess
import sys

import pytest
from helpers import copy_fixtures, opened

from diffcanvas import data, evaluation, training
from diffcanvas.training.cfg import stand_ins

HEAVY = ("tensorflow", "kauldron.train", "diffcanvas.training.trainer")
PUZZLE = "53..7....6..195....98....6.8...6...34..8.3..17...2...6.6....28....419..5....8..79"


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    return copy_fixtures(tmp_path_factory.mktemp("stored")) / "format_2"


def in_a_new_process(script, folder, **environment):
    """Returns what it printed. It fails if it imported the trainer."""
    check = f"\nimport sys; assert not (found := set({HEAVY}) & set(sys.modules)), found"
    inherited = {k: x for k, x in os.environ.items() if "_CACHE_" not in k or "XDG" in k}
    done = subprocess.run(
        [sys.executable, "-c", script + check],
        cwd=folder,
        env=inherited | environment,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    return done


def test_predict_and_export_import_no_trainer_and_a_second_call_compiles_no_sampler(runs, tmp_path):
    (tmp_path / "q.txt").write_text(PUZZLE)
    script = f"""
import jax.monitoring, json
from diffcanvas import cli
events = []
jax.monitoring.register_event_listener(lambda name, **_: events.append(name.rpartition("/")[2]))
flags = ["--cfg.eval_ds.skip_long=True", "--sampler=Margin(steps=2)", "--step=best"]
cli.main(["predict", "--cfg=sudoku", "--cfg.workdir=sudoku", "{tmp_path}/q.txt", *flags])
print(json.dumps(events))
"""
    export = f'cli.main(["export", "--cfg.workdir=adapt", "--out={tmp_path}/out"])'
    cache = {"XDG_CACHE_HOME": str(tmp_path)}
    first = in_a_new_process(script + export, runs, **cache).stdout.splitlines()
    second = in_a_new_process(script, runs, **cache).stdout.splitlines()
    assert first[:-2] == second[:-1] and (tmp_path / "out/config.json").exists()
    written, read = json.loads(first[-2]), json.loads(second[-1])
    assert (
        read.count("cache_hits") >= written.count("cache_misses") > 0 == written.count("cache_hits")
    )
    assert (tmp_path / "diffcanvas/compiled").stat().st_mode & 0o077 == 0


def test_load_imports_no_trainer_and_prints_nothing_of_other_libraries(runs):
    script = """
import diffcanvas, jax
print(diffcanvas.load("adapt").generate(["a"], evaluator="autoregressive", max_tokens=2))
assert jax.config.jax_compilation_cache_max_size == 2**30
"""
    done = in_a_new_process(script, runs, TF_CPP_MIN_LOG_LEVEL="1")  # JAX's own default.
    assert done.stdout.startswith("[")
    assert [line for line in done.stderr.splitlines() if " so far" not in line] == []


def test_a_bad_path_or_flag_is_refused_before_the_trainer_is_imported(runs):
    mistakes = {
        "train --cfg=adapt --cfg.aux.checkpoint=/no/such": "no checkpoint folder",
        "train --cfg=sudoku --cfg.aux.data=nowhere": "nowhere is missing",
        "train --cfg=sudok": "no config 'sudok'",
        "train --cfg=sudoku --cfg.num_steps=3": "Unknown config field.*num_train_steps",
        "train --cfg=adapt --cfg.train_ds.batchsize=3": "Unknown config field.*batch_size",
        "plan --cfg=adapt --cfg.evals.diffusion.dtyp=3": "Unknown config field.*dtype",
        "eval --cfg.workdir=nowhere": "no checkpoint",
        "eval --cfg.workdir=sudoku --step=3": "no checkpoint for step 3",
        "eval --cfg.workdir=sudoku --examples=none.csv": "none.csv is missing",
        "eval --cfg.workdir=sudoku --eval_names=serch": "no evaluator 'serch'",
        "eval --cfg.workdir=sudoku --cfg.evals.margin=None": "must be an evaluator",
        "predict --cfg.workdir=sudoku none.csv": "none.csv is missing",
    }
    script = f"""
import re
from diffcanvas import cli
for command, message in {mistakes!r}.items():
    try:
        cli.run(command.split())
    except ValueError as error:
        assert re.search(message, str(error)), error
        print(command)
"""
    assert in_a_new_process(script, runs).stdout.splitlines() == list(mistakes)


@pytest.mark.parametrize("real", [training.Trainer, data.CanvasDataset, evaluation.Evaluator])
def test_a_stand_in_and_the_fields_that_it_lacks_make_up_the_real_class(real):
    qualname, lacks = stand_ins.STAND_INS[real.__name__]
    light = pkgutil.resolve_name(qualname)

    def names(kind):
        return [f.name for f in dataclasses.fields(kind) if f.init and f.name[0] != "_"]

    assert sorted([*names(light), *lacks]) == sorted(names(real))


def test_a_user_s_own_function_still_gets_the_real_dataset():
    ds = {"__qualname__": "diffcanvas.data:CanvasDataset", "num_workers": 2, "__id__": 0}
    light = stand_ins.replace({"train_ds": {"__qualname__": "mine:wrap", "0": ds}, "eval_ds": ds})
    assert light["train_ds"]["0"] == ds
    assert "num_workers" not in light["eval_ds"] and light["eval_ds"]["__id__"] != 0


@pytest.mark.parametrize("name", ["sudoku", "adapt"])
def test_the_light_parts_are_those_of_the_trainer(runs, name):
    run = opened(runs / name)
    light, whole = run.parts, run.scoring.recipe
    assert light.model == whole.model
    assert light.weight_shapes.trained == whole.weight_shapes.trained
    assert light.weight_shapes.frozen == whole.weight_shapes.frozen
    for key, each in light.evals.items():
        assert (each.decoder(), each.seed) == (whole.evals[key].decoder(), whole.evals[key].seed)
    for field in inspect.signature(type(light.eval_ds)).parameters.keys() - {"tokenizer"}:
        assert getattr(light.eval_ds, field) == getattr(whole.eval_ds, field), field
