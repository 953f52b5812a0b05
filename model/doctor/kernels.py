"""Runs each kernel that this device would use against a plain float32 form, and times a pass."""

import dataclasses
import functools
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ...common.errors import first_line
from ..chips import KERNELS, Kind, fastest_dtype
from ..networks.transformer.config import GemmaConfig
from ..networks.transformer.gemma import Gemma
from ..ops import attention, grouped
from ..sharding import AXIS, Arrangement

# A GPU or TPU rounds the operands of a float32 matmul too, so one limit serves both types. Rounding
# gives up to 0.01, and a wrong kernel about 1.
_TOLERANCE = 0.02
# Queries, cached keys and the size of a head: a canvas in both usual sizes, a draft, and one token.
_ATTENTION = ((256, 256, 128), (256, 256, 256), (8, 100, 64), (1, 100, 64))
_ROWS_BY_EXPERT = (0, 131, 3, 0, 16, 64, 200, 98)
_CANVAS = 256
_SMALL_MODEL = GemmaConfig(
    num_embed=4096,
    embed_dim=512,
    hidden_dim=1024,
    num_heads=4,
    head_dim=128,
    num_kv_heads=2,
    attention_types="LG",
    num_experts=8,
    expert_dim=256,
    top_k_experts=2,
)


class Case(NamedTuple):
    """`ours` and `plain` compute the same function of `arguments`."""

    name: str
    ours: Callable[..., jax.Array]
    plain: Callable[..., jax.Array]
    arguments: tuple[jax.Array, ...]


def report(say: Callable[[str], None] = print) -> bool:
    """Says a line for each check. Returns whether all of them passed."""
    device = jax.local_devices()[0]
    arrangement = Arrangement(jax.sharding.Mesh([device], (AXIS,)))
    dtype = fastest_dtype(device.device_kind)
    say(f"Kernels on {device.device_kind} in {dtype}, with their relative errors:")
    with arrangement.tracing():
        cases = [*_attention_cases(dtype), *_expert_cases(dtype)]
        passed = [_attempt(case.name, functools.partial(_compare, case), say) for case in cases]
    timing = functools.partial(_time_a_pass, arrangement, dtype)
    passed.append(_attempt(f"a small model's pass over {_CANVAS} tokens", timing, say))
    if not all(passed):
        say(f"Set {KERNELS}=plain to use the plain kernels everywhere.")
    return all(passed)


def _attempt(name: str, check: Callable[[], tuple[bool, str]], say: Callable[[str], None]) -> bool:
    try:
        passed, found = check()
    except Exception as error:  # A kernel's library may fail in any way, and the rest still run.
        passed, found = False, f"{type(error).__name__}: {first_line(error)}"
    say(f"  {'ok    ' if passed else 'FAILED'}  {name}: {found}")
    return passed


def _attention_cases(dtype: str) -> Iterator[Case]:
    for queries, cached, size in _ATTENTION:
        # The second row's cache is empty, as it is for an idle slot.
        seen = np.arange(cached) < np.array([cached - 7, 0])[:, None, None]

        def runs(k: jax.Array, v: jax.Array, seen: Any = seen) -> list[attention.Keys]:
            (k, own_k), (v, own_v) = (jnp.split(x, [seen.shape[-1]], 1) for x in (k, v))
            return [attention.Keys(k, v, seen), attention.Keys(own_k, own_v)]

        q = _normal(0, (2, queries, 4, size), dtype) * size**-0.5
        k, v = (_normal(seed, (2, cached + queries, 2, size), dtype) for seed in (1, 2))
        kernel = attention.kernel_for(q, runs(k, v)).__name__.removeprefix("attend_")
        whole = np.pad(seen, ((0, 0), (0, 0), (0, queries)), constant_values=True)[:, None]
        yield Case(
            f"attention ({kernel}), {queries} by {cached + queries} tokens, heads of {size}",
            lambda q, k, v, runs=runs: attention.attend(q, runs(k, v)),
            functools.partial(jax.nn.dot_product_attention, mask=whole, scale=1.0),
            (q, k, v),
        )


def _expert_cases(dtype: str) -> Iterator[Case]:
    counts = np.array(_ROWS_BY_EXPERT, np.int32)
    owner = np.eye(len(counts), dtype=np.float32).repeat(counts, 0)
    for transposed, equation in ((False, "rg,ri,gio->ro"), (True, "rg,ri,goi->ro")):
        x = _normal(0, (len(owner), 256), dtype)
        w = _normal(1, (len(counts), 128, 256) if transposed else (len(counts), 256, 128), dtype)
        kernel = grouped.kernel_for(x.dtype, w).__name__.rpartition(".")[2]
        yield Case(
            f"experts ({kernel}), weights stored by {'output' if transposed else 'input'}",
            lambda x, w, transposed=transposed: grouped.matmul(x, w, counts, transposed),
            functools.partial(jnp.einsum, equation, owner),
            (x, w),
        )


def _compare(case: Case) -> tuple[bool, str]:
    def results(function: Callable[..., jax.Array], arguments: Any) -> list[jax.Array]:
        def gradients(*arguments: jax.Array) -> Any:
            output, backward = jax.vjp(function, *arguments)
            return backward(_normal(3, output.shape, output.dtype))

        # They are compiled apart, since a kernel may use another forward pass under a gradient.
        return [jax.jit(function)(*arguments), *jax.jit(gradients)(*arguments)]

    ours = results(case.ours, case.arguments)
    with jax.default_matmul_precision("highest"):
        expected = results(case.plain, [x.astype(jnp.float32) for x in case.arguments])
    forward, *backward = map(_error, ours, expected)
    worst = np.max(backward)  # Unlike `max`, it keeps a NaN.
    passed = forward <= _TOLERANCE and worst <= _TOLERANCE
    return bool(passed), f"forward {forward:.0e}, backward {worst:.0e}"


def _time_a_pass(arrangement: Arrangement, dtype: str) -> tuple[bool, str]:
    backbone = Gemma(config=_SMALL_MODEL, dtype=dtype, self_conditioning=False)
    shapes = jax.eval_shape(backbone.init, jax.random.key(0))
    params = jax.tree.map(lambda x: _normal(x.size, x.shape, dtype) * 0.05, shapes)
    tokens = np.random.default_rng(0).integers(0, backbone.vocab_size, (1, _CANVAS), np.int32)

    def milliseconds(plain: bool) -> float:
        with dataclasses.replace(arrangement, sampling=True, plain=plain).tracing():
            cache = jax.jit(backbone.encode)(params, tokens, np.full(1, _CANVAS, np.int32))[1]
            denoise, times = jax.jit(backbone.denoise), []
            for _ in range(6):
                began = time.perf_counter()
                jax.block_until_ready(denoise(params, tokens, cache, ()))
                times.append(time.perf_counter() - began)
        return 1000 * float(np.median(times[1:]))  # The first one compiles.

    found = f"{milliseconds(arrangement.plain):.3g} ms"
    if not arrangement.plain and arrangement.kind not in (Kind.CPU, Kind.OLD_GPU):
        found += f", and {milliseconds(True):.3g} ms with the plain kernels"
    return True, found


def _normal(seed: int, shape: tuple[int, ...], dtype: Any) -> jax.Array:
    return jnp.asarray(np.random.default_rng(seed).standard_normal(shape).astype(jnp.dtype(dtype)))


def _error(found: jax.Array, expected: jax.Array) -> float:
    difference = np.asarray(found, np.float32) - np.asarray(expected)
    return float(np.linalg.norm(difference) / np.linalg.norm(expected))
