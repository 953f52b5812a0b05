"""Each chip's kernels, run in interpret mode, against the obvious computation."""

import contextlib
import dataclasses
import functools
import importlib.util
import re

import hypothesis
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import collate, mesh_of, small_config
from hypothesis import strategies as st
from jax._src.pallas.mosaic_gpu.interpret.params import force_gpu_interpret_mode
from jax.experimental.pallas import tpu as pltpu

from diffcanvas import model
from diffcanvas.common.trees import flatten
from diffcanvas.model import sharding
from diffcanvas.model.chips import CHIPS, Kind
from diffcanvas.model.ops import attention, experts, grouped
from diffcanvas.model.ops.projection import LowRank, project
from diffcanvas.model.ops.quantized import quantize_weight, widen
from diffcanvas.model.sampling_weights import quantize

TOKAMAX = importlib.util.find_spec("tokamax")


@contextlib.contextmanager
def kernels_of(kind, **changes):
    interpret = {Kind.HOPPER: force_gpu_interpret_mode, Kind.TPU: pltpu.force_tpu_interpret_mode}
    arrangement = dataclasses.replace(sharding.for_training(), kernels=kind, **changes)
    with arrangement.tracing(), interpret.get(kind, contextlib.nullcontext)():
        yield


@pytest.fixture
def interpretable_tokamax(monkeypatch):
    """tokamax asks which GPU it is on, even to interpret.

    Neither cuDNN nor its flash attention can be interpreted, so its XLA version stands in.
    """

    class H100:
        device_kind, platform = CHIPS["h100"].device_kind, "gpu"
        compute_capability, core_count = "9.0", 4

    monkeypatch.setattr("jax.extend.backend.get_default_device", H100)
    monkeypatch.setattr(attention, "_cudnn_accepts", lambda q, runs: False)
    if TOKAMAX:
        import tokamax

        real = tokamax.dot_product_attention

        def by_xla(*args, implementation, **options):
            return real(*args, implementation="xla", **options)

        monkeypatch.setattr(tokamax, "dot_product_attention", by_xla)


def normal(seed, *shape, dtype=np.float32):
    return np.random.default_rng(seed).normal(size=shape).astype(dtype)


def assert_close(ours, expected, share):
    ours, expected = np.float32(ours), np.float32(expected)
    assert np.linalg.norm(ours - expected) <= share * np.linalg.norm(expected)


@pytest.mark.parametrize(
    ("device_kind", "dtype", "stored", "kernel"),
    [
        ("NVIDIA H100 80GB HBM3", "bfloat16", "bfloat16", "hopper"),
        ("NVIDIA GH200 480GB", "bfloat16", "float32", "hopper"),
        ("NVIDIA H200", "float32", "bfloat16", "tiles"),
        ("NVIDIA H200", "bfloat16", "int8", "tiles"),
        ("NVIDIA A100-SXM4-40GB", "bfloat16", "bfloat16", "tiles"),
        ("TPU v6 lite", "bfloat16", "bfloat16", "tpu"),
        ("cpu", "bfloat16", "bfloat16", "tiles"),
    ],
)
def test_the_mesh_chooses_the_kernel_and_the_local_backend_does_not(
    device_kind, dtype, stored, kernel
):
    with jax.sharding.use_abstract_mesh(mesh_of(device_kind)):
        chosen = grouped.kernel_for(jnp.dtype(dtype), jax.ShapeDtypeStruct((4, 128, 64), stored))
    assert chosen is getattr(grouped, kernel)


@pytest.mark.usefixtures("interpretable_tokamax")
@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("kind", Kind)
@pytest.mark.slow
def test_a_grouped_matmul_and_its_gradients_are_those_of_a_matrix_for_each_row(kind, transposed):
    counts = np.array([0, 131, 3, 0, 16], np.int32)
    x, dy = normal(0, 150, 128, dtype=jnp.bfloat16), normal(1, 150, 64, dtype=jnp.bfloat16)
    w = normal(2, 5, *((64, 128) if transposed else (128, 64)), dtype=jnp.bfloat16)

    def plain(x, w):
        each = w[np.repeat(np.arange(5), counts)]
        return jnp.einsum("ri,roi->ro" if transposed else "ri,rio->ro", x, each)

    def with_gradients(f, x, w, dy):
        y, back = jax.vjp(f, x, w)
        return y, *back(dy)

    with kernels_of(kind):
        ours = functools.partial(
            with_gradients, lambda x, w: grouped.matmul(x, w, counts, transposed)
        )
        ours = jax.jit(ours)(x, w, dy)
    expected = jax.jit(functools.partial(with_gradients, plain))(*map(np.float32, (x, w, dy)))
    for pair in zip(ours, expected, strict=True):
        assert_close(*pair, 2**-8)


@functools.partial(jax.jit, static_argnums=0)
def tiled(kind, x, w, counts):
    with kernels_of(kind):
        return grouped.tiles.matmul(x, w, counts, False), grouped.tiles.outer(x, x, counts)


@pytest.mark.parametrize("kind", [Kind.CPU, Kind.GPU])
@hypothesis.given(st.lists(st.integers(0, 400), min_size=7, max_size=7))
def test_tiles_take_any_group_sizes_and_ignore_the_rows_left_over(kind, ends):
    ends = np.sort(ends)
    x, w = normal(0, 400, 3), normal(1, 7, 3, 2)
    x[ends[-1] :] = np.nan
    y, outer = tiled(kind, x, w, np.diff(ends, prepend=0))
    for group, rows in enumerate(map(slice, [0, *ends], ends)):
        np.testing.assert_allclose(np.array(y)[rows], x[rows] @ w[group], atol=1e-4)
        np.testing.assert_allclose(np.array(outer)[group], x[rows].T @ x[rows], atol=1e-3)


@pytest.mark.parametrize("form", ["plain", "lora", "int8", "int8 lora"])
def test_experts_equal_a_loop_over_tokens_however_unevenly_they_are_chosen(form):
    shapes = ((50, 8), (5, 2, 6, 8), (5, 6, 8), (5, 8, 3), (5, 3, 2, 6), (50, 2))
    x, gating, linear, a, b, shares = (normal(i, *shape) / 3 for i, shape in enumerate(shapes))
    chosen = np.stack([np.zeros(50, int), np.random.default_rng(0).integers(2, 5, 50)], 1)
    weight = gating
    if "int8" in form:
        weight = quantize_weight(gating, (-1,), "int8")
        gating = np.array(weight.values * weight.scale[..., None])
    if "lora" in form:
        weight, gating = LowRank(weight, a, b), gating + np.einsum("edr,ercf->ecfd", a, b)

    def plain(x):
        gate, up = jnp.einsum("td,tkcfd->ctkf", x, gating[chosen])
        return jnp.einsum("tkf,tkfd,tk->td", jax.nn.gelu(gate) * up, linear[chosen], shares)

    def in_two_turns(x):
        pairs = experts.Pairs.sort(jnp.array(chosen), shares, 5)
        up = jax.tree.map(jnp.asarray, weight)
        return sum(experts.run_experts(up, jnp.array(linear), x, pairs, i, 64) for i in (0, 64))

    def with_gradient(f):
        return jax.jit(lambda x: (f(x), jax.grad(lambda x: f(x).var())(x)))(x)

    for pair in zip(with_gradient(in_two_turns), with_gradient(plain), strict=True):
        assert_close(*pair, 1e-5)


def expert_model(**changes):
    sizes = {"embed_dim": 64, "num_experts": 4, "expert_dim": 64, "top_k_experts": 2}
    config = small_config(**sizes | {"attention_types": "G"} | changes)
    return model.Gemma(config=config, dtype="bfloat16")


@pytest.mark.slow
@pytest.mark.usefixtures("interpretable_tokamax")
@pytest.mark.parametrize("kind", [Kind.GPU, Kind.HOPPER, Kind.TPU])
def test_a_model_has_the_same_logits_loss_and_gradients_with_every_chip_s_kernels(kind):
    backbone, key = expert_model(num_embed=4096, head_dim=64, top_k_experts=4), jax.random.key(0)
    params, batch = backbone.init(key), collate([[2, 9, 7], [2, 8]], [[5] * 9, [6]], 64, 1, 64)

    def loss(params):
        cache = backbone.encode(params, batch["prompt"], batch["prompt_length"])[1]
        hidden = backbone.denoise(params, batch["canvas"][..., 0], cache, backbone.start(2, 64))[0]
        total = sum(model.Denoising()(backbone, params, batch, key, ())[0].values())
        return total, backbone.readout(params).logits(hidden)

    def results(kind):
        with kernels_of(kind):
            (total, logits), grads = jax.jit(jax.value_and_grad(loss, has_aux=True))(params)
        return {"loss": total, "logits": logits} | flatten(grads)

    expected = results(Kind.CPU)
    for name, ours in results(kind).items():
        if not name.endswith("skip_scale"):  # A norm follows it, so its gradient is only rounding.
            assert_close(ours, expected[name], 0.03)


@pytest.mark.parametrize("kind", [Kind.CPU, Kind.GPU])
def test_idle_rows_reach_no_expert_and_change_no_other_row(kind, monkeypatch):
    params = jax.jit(expert_model().init)(jax.random.key(0))["layer_0"]["mlp"]
    x, live, seen = normal(0, 4, 5, 64), np.array([False, True, False, False]), set()
    matmul = grouped.tiles.matmul

    def counting(x, w, counts, transposed):
        jax.debug.callback(lambda used: seen.add((int(used), len(x))), counts.sum())
        return matmul(x, w, counts, transposed)

    expected = jax.jit(experts.mixture, static_argnums=4)(params, x, x, np.ones(4, bool), 2, 1e-6)
    monkeypatch.setattr(grouped.tiles, "matmul", counting)
    with kernels_of(kind, sampling=True):
        ours = jax.block_until_ready(
            jax.jit(experts.mixture, static_argnums=4)(params, x, x, live, 2, 1e-6)
        )
    np.testing.assert_allclose(ours, expected * live[:, None, None], atol=1e-5)
    assert seen == {(10, 10 if kind is Kind.GPU else 40)}


def test_a_step_lowers_for_a_tpu_with_megablox_forward_and_backward():
    backbone = dataclasses.replace(expert_model(embed_dim=2816, expert_dim=704), remat=True)
    key, batch = jax.random.key(0), collate([[2, 9]], [[5]], 4, 1)

    def loss(params):
        return sum(model.Denoising()(backbone, params, batch, key, ())[0].values())

    shapes = jax.eval_shape(backbone.init, key)
    with jax.sharding.use_abstract_mesh(mesh_of(CHIPS["v6e"].device_kind)):
        text = jax.jit(jax.grad(loss)).trace(shapes).lower(lowering_platforms=("tpu",)).as_text()
    assert "tpu_custom_call" in text and "@tgmm" in text and "ragged_dot" not in text


@pytest.mark.parametrize(
    ("kind", "name", "operand"),
    [(Kind.CPU, "int8", "i8"), (Kind.HOPPER, "fp8", "f8E4M3FN"), (Kind.GPU, "fp8", "f32")],
)
def test_a_quantized_product_takes_8_bit_operands_where_the_chip_has_them(kind, name, operand):
    x, w = normal(0, 3, 2, 64) * np.array([1, 1e3, 1e-3])[:, None, None], normal(1, 2, 64, 9)
    weight = quantize({"w": w}, lambda _: (-3, -2), name)["w"]
    with kernels_of(kind):
        lowered = jax.jit(lambda x, w: project(x, w, (-3, -2))).lower(x, weight)
    *_, types = re.findall(  # A rotation may come first.
        r"dot_general.*: \(tensor<[\dx]+(\w+)>, tensor<[\dx]+(\w+)>", lowered.as_text()
    )
    assert types == (operand, operand)
    for ours, exact in zip(lowered.compile()(x, weight), np.tensordot(x, w, 2), strict=True):
        assert_close(ours, exact, 0.02 if name == "int8" else 0.08)


@hypothesis.given(st.integers(0, 2**32 - 1), st.sampled_from([(-1,), (-2,), (-3, -2)]))
def test_int8_is_within_half_a_step_of_each_output_s_largest_weight(seed, axes):
    w = normal(seed, 3, 4, 5) * 10.0 ** normal(seed + 1, 3, 4, 5)
    error = abs(widen(quantize_weight(w, axes, "int8"), axes) - w)
    assert (error <= abs(w).max(axes, keepdims=True) / 253.9).all()


def attention_case(dtype=np.float32, queries=3, keys=9, size=8):
    q, k, v = (
        normal(i, 2, n, h, size, dtype=dtype)
        for i, (n, h) in enumerate([(queries, 4), (keys, 2), (keys, 2)])
    )
    cached = keys - queries
    mask = np.arange(keys) >= np.array([2, cached])[:, None, None]  # The second cache is empty.

    def runs(k, v):
        past = attention.Keys(k[:, :cached], v[:, :cached], mask[..., :cached])
        return [past, attention.Keys(k[:, cached:], v[:, cached:])]

    def whole(*qkv):
        wide = (x.astype(np.float32) for x in qkv)
        return jax.nn.dot_product_attention(*wide, mask=mask[:, None], scale=1.0)

    return (q, k, v), runs, whole


def value_and_gradients(f, args):
    grads = jax.grad(lambda *args: (f(*args).astype(np.float32) ** 2).sum(), (0, 1, 2))
    return jax.jit(lambda *args: (f(*args), *grads(*args)))(*args)


@pytest.fixture
def xla_for_cudnn(monkeypatch):
    def by_xla(q, run):
        wide, k, v = (x.astype(jnp.float32) for x in (q, run.k, run.v))
        output, log_total = jax.nn.dot_product_attention(
            wide, k, v, mask=attention._whole_mask(q, run), scale=1.0, return_residual=True
        )
        return output.astype(q.dtype), log_total

    monkeypatch.setattr(attention, "_by_cudnn", by_xla)


@pytest.mark.usefixtures("xla_for_cudnn")
def test_fused_attention_over_two_runs_equals_one_softmax_in_value_and_gradient():
    args, runs, whole = attention_case()
    ours = value_and_gradients(lambda q, k, v: attention.attend_fused(q, runs(k, v)), args)
    for pair in zip(ours, value_and_gradients(whole, args), strict=True):
        assert_close(*pair, 1e-5)


@pytest.mark.usefixtures("xla_for_cudnn")
def test_in_bfloat16_the_merge_of_two_runs_is_as_exact_as_its_output():
    (q, k, v), runs, whole = attention_case(jnp.bfloat16, 64, 128, 64)  # Scores reach 30.
    ours = jax.jit(lambda: attention.attend_fused(q, runs(k, v)))()
    assert_close(ours, jax.jit(whole)(q, k, v), 0.003)


def test_cudnn_gives_float32_totals_which_jax_s_public_function_still_rounds(monkeypatch):
    monkeypatch.setattr(
        "jax._src.cudnn.fused_attention_stablehlo.check_cudnn_version", lambda: 91200
    )
    (q, k, v), runs, _ = attention_case(jnp.bfloat16, 4, 12)
    total = jax.eval_shape(attention._by_cudnn, q, runs(k, v)[0])[1]
    assert (total.shape, total.dtype) == ((2, 4, 4), np.float32)
    public = functools.partial(
        jax.nn.dot_product_attention, implementation="cudnn", return_residual=True
    )
    assert jax.eval_shape(public, q, k, v)[1].dtype == jnp.bfloat16


@pytest.mark.skipif(not TOKAMAX, reason="needs the `cuda` extra")
@pytest.mark.usefixtures("interpretable_tokamax")
def test_the_runs_joined_for_tokamax_equal_one_softmax_in_value_and_gradient():
    (q, k, v), runs, whole = attention_case(jnp.bfloat16, 64, 128, 64)
    with kernels_of(Kind.HOPPER):
        ours = value_and_gradients(lambda q, k, v: attention.attend(q, runs(k, v)), (q / 8, k, v))
    for pair in zip(ours, value_and_gradients(whole, (q / 8, k, v)), strict=True):
        assert_close(*pair, 0.02)
