"""The commands on LLaDA, Dream, SDAR and LLaDA2, with no setting but the checkpoint."""

import json
import os
import shutil
import subprocess
import sys

import numpy as np
import pytest
import tiny_masked
from helpers import (
    MASKED,
    opened,
    result_file,
    run,
    start_without_training,
    trainer_of,
    write_pairs,
)

import diffcanvas
from diffcanvas import model
from diffcanvas.common.errors import UserError

NAMES = ["llada", "dream", "sdar", "llada2_moe"]
_FOUR_DEVICES = {"JAX_NUM_CPU_DEVICES": "4"}
# Each answer is its prompt's first letter twice, so that held-out prompts can be answered.
PAIRS = [(f"{a}{b}{c}", a * 2) for a in "abcd" for b in "012345" for c in "012345"]


@pytest.fixture(scope="module")
def bases(tmp_path_factory):
    return {name: tiny_masked.write(name, tmp_path_factory.mktemp(name)) for name in NAMES}


@pytest.fixture(scope="module")
def pairs(tmp_path_factory):
    return write_pairs(tmp_path_factory.mktemp("letters"), PAIRS)


@pytest.mark.parametrize(
    ("config", "name", "canvas", "objective", "sampler"),
    [
        ("text", "llada", 32, "inverse_rate", model.MostConfident()),
        (
            "sudoku_lora",
            "dream",
            32,
            "context",
            model.MostConfident(by_entropy=True, whole_answer=True),
        ),
        ("sudoku_full", "sdar", 4, "inverse_rate", model.MostConfident(threshold=0.85)),
        ("sudoku_lora", "llada2_moe", 32, "uniform", model.MostConfident(threshold=0.95)),
    ],
)
def test_a_checkpoint_brings_its_family_s_parts(bases, config, name, canvas, objective, sampler):
    sizes = ["--cfg.aux.num_canvases=8"] if config == "text" else []
    trainer = trainer_of(f"--cfg={config}", f"--cfg.aux.checkpoint={bases[name]}", *sizes)
    trainer.check_fit()
    own, ds = trainer.model.objective, trainer.train_ds
    assert (own.weighting, own.noise.mask_token, own.fill_token) == (objective, 121, 112)
    assert (ds.canvas_size, ds.num_canvases * ds.canvas_size) == (canvas, 256)
    assert [each.sampler for each in trainer.evals.values()] == [sampler]
    assert list(trainer.train_losses) == ["canvas"]


def test_a_flag_changes_those_parts_wherever_it_stands(bases):
    flags = ["--cfg.model.objective.min_rate=0.5", "--cfg.evals.diffusion.sampler.threshold=0.7"]
    flags += ["--cfg.aux.canvas_size=8", f"--cfg.aux.checkpoint={bases['sdar']}"]
    trainer = trainer_of("--cfg=text", *flags)
    assert (trainer.model.objective.min_rate, trainer.model.backbone.block_length) == (0.5, 8)
    assert trainer.evals["diffusion"].sampler.threshold == 0.7


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("backbone.mask_token=65", "uses for 'b'"),
        ("backbone.mask_token=112", "uses for '<.endoftext"),
        ("objective.noise.mask_token=120", "Set only"),
        ("objective.fill_token=121", "fill_token is 121"),
    ],
)
def test_a_wrong_mask_or_fill_is_refused(bases, flag, message):
    flags = [f"--cfg.aux.checkpoint={bases['llada']}", f"--cfg.model.{flag}"]
    with pytest.raises(UserError, match=message):
        trainer_of("--cfg=text", *flags).check_fit()


def test_a_run_follows_its_base_to_a_new_place_and_is_not_distilled(bases, pairs, tmp_path):
    base, workdir = shutil.copytree(bases["sdar"], tmp_path / "base"), tmp_path / "run"
    flags = [f"--cfg.aux.data={pairs}", f"--cfg.workdir={workdir}"]
    start_without_training("--cfg=text", f"--cfg.aux.checkpoint={base}", *flags)
    moved = base.rename(tmp_path / "moved")
    found = opened(workdir, **{"aux.checkpoint": str(moved)}).parts.model
    assert (found.pretrained.source, found.backbone.block_length) == (str(moved), 4)
    with pytest.raises(UserError, match="distill has no recipe for its objective, MaskedBlocks"):
        run("train", "--cfg=distill", f"--cfg.warm_start={workdir}")


@pytest.mark.parametrize("name", ["dream", "sdar"])
def test_an_untuned_checkpoint_answers_and_follows_a_skeleton_and_a_schema(bases, name):
    own = diffcanvas.load(bases[name], overrides={"eval_ds.batch_size": 1})
    prompt = [113, *(ord(x) - 33 for x in "ab"), 114, 113]
    (tokens,) = model.from_pretrained(bases[name]).generate([prompt], 6)
    steps = own.trace("ab", max_tokens=6)
    spelt = own.parts.train_ds.loaded_tokenizer.decode(tokens)
    assert own.generate(["ab"], max_tokens=6) == [spelt] == [steps[-1]["text"]]
    assert len(steps[0]["tokens"]) == {"dream": 6, "sdar": 3}[name]

    (filled,) = own.generate(["ab"], skeleton=["one:", 2, ",two:", 1, "."])
    assert filled.startswith("one:") and ",two:" in filled and filled.endswith(".")
    schema = {"enum": ["north", "south"]}
    steps = own.trace("ab", json_schema=schema, max_tokens=12)
    assert json.loads(steps[-1]["text"]) in schema["enum"] and len(steps) <= 8
    (bound,) = own.log_likelihood(["ab"], ["cde"])
    assert (bound.kind, bound.tokens) == ("bound", 3) and bound < 0


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", [pytest.param(x, marks=[pytest.mark.ci] if x in NAMES[1::2] else []) for x in NAMES]
)
def test_a_lora_learns_a_task_and_its_export_is_the_same_model(bases, pairs, tmp_path, name):
    workdir, out = tmp_path / "run", tmp_path / "export"
    run(
        *("train", "--cfg=text", f"--cfg.aux.checkpoint={bases[name]}"),
        *(f"--cfg.aux.data={pairs}", f"--cfg.workdir={workdir}", "--cfg.validation_examples=0"),
        *("--cfg.aux.num_canvases=1", "--cfg.aux.canvas_size=4", "--cfg.aux.prompt_len=8"),
        *("--cfg.aux.learning_rate=0.01", "--cfg.num_train_steps=400"),
        "--cfg.model.backbone.dtype=float32",  # On some CPUs it would choose bfloat16.
    )
    assert result_file(workdir)["diffusion"]["exact_match"] > 0.9
    run("export", f"--cfg.workdir={workdir}", f"--out={out}", "--dtype=float32")
    assert diffcanvas.load(out).generate(["c99", "a77"]) == ["cc", "aa"]
    trained, exported = opened(workdir), model.from_pretrained(out)
    text = np.array([[113, 66, 20, 114, 113]]), np.full((1, 4), 121)
    before = type(exported)(trained.parts.model.backbone, trained.weights).denoise(*text)
    np.testing.assert_allclose(exported.denoise(*text), before, atol=1e-3)


@pytest.mark.slow
def test_weights_that_are_split_over_four_devices_give_the_same_answers():
    script = f"""
import numpy
from diffcanvas import model
for name, options in (("llada", {{}}), ("llada2_moe", {{"block_length": 4}})):
    own = model.from_pretrained(f"{MASKED}/{{name}}", **options)
    assert not own.params["layer_1"]["attn"]["q_einsum"]["w"].sharding.is_fully_replicated
    stored = numpy.load(f"{MASKED}/{{name}}/expected.npz")
    found = own.generate([stored[f"{{x}}/prompt"] for x in "abc"], 8)
    assert found == [stored[f"{{x}}/answer"].tolist() for x in "abc"], name
"""
    subprocess.run([sys.executable, "-c", script], check=True, env=os.environ | _FOUR_DEVICES)
