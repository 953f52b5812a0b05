import importlib.util
import json
import re
import shutil
import subprocess

import jax
import numpy as np
import pytest
from helpers import COMMAND, DECODERS, TINY, run

from diffcanvas.model.ops import grouped
from diffcanvas.model.planning.costs import collective_bytes, matmul_flops
from diffcanvas.training.cfg import building, files
from diffcanvas.training.step import sizing

GIB = 2**30
# Lines as XLA prints them for a GPU, cut down to what matters here.
PROGRAM = """HloModule jit_step, is_scheduled=true

%add (a: f32[], b: f32[]) -> f32[] {
  ROOT %sum = f32[] add(%a, %b)
}

%scatter (p: bf16[64,4]) -> bf16[8,4] {
  %p = bf16[64,4]{1,0} parameter(0)
  ROOT %reduce-scatter.1 = bf16[8,4]{1,0} reduce-scatter(%p), channel_id=3, to_apply=%add
}

%body.2 (state: (s32[], f32[10])) -> (s32[], f32[10]) {
  %all-reduce-start = (f32[10]{0}, /*index=1*/pred[3]{0}) all-reduce-start(%x, %y), to_apply=%add
  %all-reduce-done = (f32[10]{0}, /*index=1*/pred[3]{0}) all-reduce-done(%all-reduce-start)
}

ENTRY %main.9 (w: s8[2,5]) -> f32[] {
  %all-gather-start = (s8[2,5]{1,0}, s8[16,5]{1,0}) all-gather-start(%w), dimensions={0}
  %all-gather-done = s8[16,5]{1,0:T(8,128)(4,1)} all-gather-done(%all-gather-start)
  %while = (s32[], f32[10]{0}) while(), body=%body.2, backend_config={"known_trip_count":{"n":"7"}}
  %start = ((bf16[64,4]{1,0}), bf16[8,4]{1,0}) async-start(%g), calls=%scatter
  %done = bf16[8,4]{1,0} async-done(%start), calls=%scatter
}
"""


def test_collectives_count_once_each_and_as_often_as_their_loop_turns():
    assert collective_bytes(PROGRAM) == 16 * 5 + 7 * (10 * 4 + 3) + 64 * 4 * 2


def test_a_grouped_matmul_counts_each_row_once_and_a_frozen_weight_has_no_gradient():
    def total(x, w):
        return grouped.matmul(x, w, np.array([1, 0, 9])).var()

    x, w = np.ones((10, 4), np.float32), np.ones((3, 4, 6), np.float32)
    for trained, products in ((0, 2), ((0, 1), 3)):
        jaxpr = jax.make_jaxpr(jax.grad(total, trained))(x, w).jaxpr
        assert matmul_flops(jaxpr) == products * 2 * 10 * 4 * 6


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--target=h100", "such as h100:8 or v6e:2x4"),
        ("--target=b200:1", "The chips are t4, "),
        ("--target=h100:0", "Cannot read"),
        ("--target=", "Cannot read"),
        ("--target=h100:2x4", "h100 needs a number"),
        ("--target=v6e:8", "v6e needs a slice's shape"),
        ("--target=h100:12", "whole hosts of 8"),
        ("--target=v5p:64x64x64", "the limit is 1024"),
        ("--slots=2", "--slots needs --target"),
    ],
)
def test_a_target_that_makes_no_sense_is_refused(flag, message):
    with pytest.raises(ValueError, match=message):
        run("plan", *TINY, flag)


@pytest.mark.parametrize(("target", "extra"), [("H100:8", "cuda"), ("v6e:2x4", "tpu")])
def test_without_its_compiler_a_target_says_how_to_install_it(monkeypatch, target, extra):
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    with pytest.raises(ValueError, match=re.escape(f'pip install ".[{extra}]"')):
        run("plan", *TINY, f"--target={target}")


def test_sampling_counts_the_prefill_and_the_originals_beside_a_fused_copy():
    def sampling(value, field="fuse_lora"):
        flags = {"aux.checkpoint": str(DECODERS / "llama"), f"evals.diffusion.{field}": value}
        recipe = building.for_planning(files.load("adapt", flags), "Tesla T4")
        assert recipe.model.backbone.dtype == "float32"
        return sizing.sampling(recipe, 1, jax.devices())

    fused, apart = sampling("True"), sampling("False")
    # Two layers of q, kv, o, the gate and up, and down: each weight, and its factors of rank 16.
    shapes = [(16, 32), (16, 32), (32, 16), (16, 48), (24, 16)]
    assert fused.original_bytes == 4 * 2 * sum(i * o + 16 * (i + o) for i, o in shapes)
    assert apart.original_bytes == 0
    assert fused.prefill_bytes > 4 * 4 * 1024**2 > fused.one_pass.total_bytes  # Four heads' scores.
    assert fused.total_bytes == fused.prefill_bytes + fused.original_bytes
    narrow, tables = sampling("int8", "quantize"), 2 * 64 * 16
    assert narrow.original_bytes == fused.original_bytes + 4 * tables
    assert narrow.one_pass.argument_bytes < fused.one_pass.argument_bytes


def test_a_config_alone_is_enough_and_the_slots_are_those_of_evaluation(tmp_path):
    shutil.copy(DECODERS / "llama/config.json", tmp_path)
    recipe = building.for_planning(files.load("adapt", {"aux.checkpoint": str(tmp_path)}))
    assert sizing.sampling(recipe, None, jax.devices()).slots == 16


def plan(folder, target, *flags):
    if not importlib.util.find_spec("libtpu" if target.startswith("v") else "tokamax"):
        pytest.skip("needs the target's compiler")
    command = [*COMMAND, "plan", f"--target={target}", "--json", f"--dump={folder}", *flags]
    command.append("--slots=1")
    figures = json.loads(subprocess.check_output(command))
    assert (figures["target"], figures["layers_compiled"], figures["fits"]) == (target, 30, True)
    return figures


@pytest.mark.slow
def test_the_26b_lora_job_fits_one_h100_and_has_no_product_over_all_experts(tmp_path):
    assert plan(tmp_path, "h100:1", "--cfg=sudoku_lora")["total_bytes"] <= 56 * GIB
    for name in ("train_step", "sampler_pass"):
        text = (tmp_path / f"{name}.txt").read_text()
        assert "mosaic_gpu" in text
        # The experts' weights as one matrix, or in float32.
        assert not re.search(r"\b(360448|180224|90112)[,\]]|f32\[128,(2,704|704|1408),2816", text)


@pytest.mark.slow
def test_in_8_bits_it_fits_one_a100(tmp_path):
    figures = plan(tmp_path, "a100:1", "--cfg=sudoku_lora", "--cfg.model.lora.base_dtype=int8")
    assert max(figures["total_bytes"], figures["sampler"]["total_bytes"]) <= 34 * GIB


@pytest.mark.slow
@pytest.mark.parametrize(
    ("config", "target"), [("lora", "h100:8"), ("full", "h100:8"), ("lora", "v6e:2x4")]
)
def test_on_eight_chips_a_pass_moves_no_weights_and_repeats_little_work(tmp_path, config, target):
    sampler = plan(tmp_path, target, f"--cfg=sudoku_{config}")["sampler"]
    assert 0 < sampler["collective_bytes"] <= 0.01 * 47 * GIB
    assert 0.8 * 2.7e12 <= sampler["flops"] <= 1.5 * 2.7e12
