"""What a job takes from its data, and says about it, before the first step."""

import json
import re
import shutil
from unittest import mock

import pytest
from helpers import (
    FIXTURES,
    SUMS,
    TINY_TEXT,
    opened,
    record_of,
    run,
    start_without_training,
    write_pairs,
)

from diffcanvas.inference.run import Run
from diffcanvas.inference.source import Source
from diffcanvas.model import chips
from diffcanvas.model.checkpoints.tensors import Tensors
from diffcanvas.training import data_checks
from diffcanvas.training.cfg import building, recorded

UNSIZED = [flag for flag in TINY_TEXT if "num_canvases" not in flag]


def built(*flags):
    fields = dict(str(flag).removeprefix("--cfg").lstrip(".").split("=", 1) for flag in flags)
    name = fields.pop("", None)
    return building.for_training(recorded.for_job(name, fields), fields, is_recorded=not name)


@pytest.mark.parametrize("choice", [0, 1])
def test_long_records_are_refused_at_the_start_with_flags_that_work(tmp_path, capsys, choice):
    pairs = [*SUMS, ("a" * 20, "1"), ("b" * 1024, "1"), ("c", "1" * 9)]
    flags = [*TINY_TEXT, f"--cfg.aux.data={write_pairs(tmp_path / 'data', pairs, 0.4)}"]
    flags += [f"--cfg.workdir={tmp_path}/run"]
    with pytest.raises(ValueError, match="too long") as refusal:
        run("train", *flags)
    assert not (tmp_path / "run").exists()
    recipe, settings = built(*flags, *re.findall("add: (.*)", str(refusal.value))[choice].split())
    data_checks.admit(recipe, settings.links, list(recipe.evals.values()))
    recipe.check_fit()
    kept = len(recipe.train_ds.rows) + len(recipe.eval_ds.request().prompts)
    assert kept == len(pairs) - 1 if choice == 0 else kept < len(pairs) - 1
    assert capsys.readouterr().err.count("Skipped") <= 2


def test_unset_sizes_come_from_the_data_and_stay_with_the_run(tmp_path, capsys):
    data = write_pairs(tmp_path / "data", [*SUMS, ("long", "x" * 399)], 0)
    flags = [*UNSIZED, f"--cfg.aux.data={data}", "--cfg.evals={}", f"--cfg.workdir={tmp_path}/run"]
    start_without_training(*flags)
    tokens = sum(len(prompt) + len(answer) + 2 for prompt, answer in SUMS) + 4 + 399 + 2
    assert f"has 50 records and {tokens} tokens" in capsys.readouterr().err
    assert record_of(tmp_path / "run").config["aux"]["num_canvases"] == 1.25 * 400 / 4
    assert built(*flags)[0].model.objective.num_canvases == 125

    again = f"--cfg.workdir={tmp_path}/run"
    recipe, _ = built(again, "--cfg.aux.epochs=2.5")
    assert recipe.num_train_steps == 16  # 125 records, in batches of 8.
    assert recipe.schedules["learning_rate"](15) < recipe.schedules["learning_rate"](8)
    assert "16 steps of 8 will see 128 records" in data_checks.describe(recipe)
    assert "2.56 epochs" in data_checks.describe(recipe)
    with pytest.raises(ValueError, match="either"):
        built(again, "--cfg.aux.epochs=2", "--cfg.num_train_steps=3")


@pytest.fixture
def bare_file(tmp_path):
    """It is a training split, from which `convert`'s own hash would hold nothing more out."""
    return write_pairs(tmp_path / "data", [(f"a{i}", "b") for i in range(300)]) / "train.bagz"


def test_a_bare_file_is_not_both_trained_on_and_scored(tmp_path, bare_file):
    flags = [*TINY_TEXT, f"--cfg.aux.data={bare_file}", f"--cfg.workdir={tmp_path}/run"]
    fields = dict(flag.removeprefix("--cfg.").split("=", 1) for flag in flags[1:])
    untuned = Run(Source("text", fields), 0).parts
    start_without_training(*flags)
    for recipe in (untuned, built(*flags)[0], opened(tmp_path / "run").scoring.recipe):
        trained, scored = recipe.train_ds.rows, recipe.eval_ds.sliced
        assert 10 < len(scored) < 35
        assert sorted([*trained, *scored]) == list(range(len(recipe.train_ds.source)))
    other = opened(
        tmp_path / "run", **{"aux.data": str(bare_file.with_name("eval.bagz"))}
    ).scoring.recipe
    assert len(other.eval_ds.sliced) == len(other.eval_ds.source)


def test_slices_that_part_a_bare_file_stay_apart_on_a_resume(tmp_path, bare_file):
    flags = [*TINY_TEXT, f"--cfg.aux.data={bare_file}", f"--cfg.workdir={tmp_path}/run"]
    flags += ["--cfg.train_ds.slice_start=50", "--cfg.eval_ds.slice_stop=50"]
    start_without_training(*flags, "--cfg.eval_ds.random_slice=True")
    recipe, _ = built(*flags, "--cfg.eval_ds.random_slice=True")
    assert (recipe.eval_ds.sliced, recipe.train_ds.rows[0]) == (range(50), 50)


def test_a_run_takes_its_chip_s_type_and_keeps_it_on_another_chip(tmp_path, sums_data, monkeypatch):
    flags = ["--cfg=adapt", f"--cfg.workdir={tmp_path}", f"--cfg.aux.data={sums_data}"]
    flags += [f"--cfg.aux.checkpoint={FIXTURES}/format_2/base"]
    monkeypatch.setattr(chips, "_cpu_flags", lambda: {"amx_bf16"})
    start_without_training(*flags)
    assert record_of(tmp_path).config["model"]["backbone"]["dtype"] == "bfloat16"
    monkeypatch.setattr(chips, "_cpu_flags", set)
    assert built(*flags)[0].model.backbone.dtype == "bfloat16"
    assert built(*flags, f"--cfg.workdir={tmp_path}/new")[0].model.backbone.dtype == "float32"


def test_a_run_that_was_trained_with_a_tied_readout_keeps_it(tmp_path, sums_data):
    base = shutil.copytree(FIXTURES / "format_2/base", tmp_path / "base")
    config = json.loads((base / "config.json").read_text()) | {"tie_word_embeddings": True}
    (base / "config.json").write_text(json.dumps(config))
    flags = ["--cfg=adapt", f"--cfg.aux.data={sums_data}", f"--cfg.aux.checkpoint={base}"]
    with mock.patch.object(Tensors, "are_equal", return_value=True):  # As release 951cf96 assumed.
        start_without_training(*flags, f"--cfg.workdir={tmp_path}/tied")
    start_without_training(*flags, f"--cfg.workdir={tmp_path}/untied")
    tables = [set(opened(tmp_path / name).weights["embedder"]) for name in ("tied", "untied")]
    assert tables[1] - tables[0] == {"output_embedding"}
