"""Attention over several runs of keys, so that a KV cache is read in place and never copied."""

import functools
import importlib.util
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, cast

import jax
import jax.numpy as jnp
from jax import Array

from ...common.shapes import Bool, Float, Int
from ..chips import Kind
from ..sharding import current

_MASKED = -1e30
_LONG, _BLOCK = 256, 128  # A CPU reads a cache that is longer than the first in blocks.

type Queries = Float[Array, "batch queries heads size"]  # The result has this shape too.


class Keys(NamedTuple):
    """One run of keys and values: the cache's, or those of the tokens being read."""

    k: Float[Array, "batch keys kv_heads size"]
    v: Float[Array, "batch keys kv_heads size"]
    mask: Bool[Array, "#batch #queries keys"] | None = None
    bias: Float[Array, "heads queries keys"] | None = None  # Added to the scores.


def attend(q: Queries, runs: Sequence[Keys]) -> Queries:
    """Attends with one softmax over all runs. The caller must already have scaled the queries."""
    devices = current()
    if devices.sampling and devices.kind is Kind.CPU and not devices.plain:
        long = [run for run in runs if run.k.shape[1] > _LONG and run.mask is not None]
        if len(long) == 1 < len(runs) and all(run.bias is None for run in runs):
            return attend_in_blocks(q, long[0], [run for run in runs if run is not long[0]])
    return kernel_for(q, runs)(q, runs)


def kernel_for(q: Queries, runs: Sequence[Keys]) -> Callable[[Queries, Sequence[Keys]], Queries]:
    devices, size = current(), q.shape[-1]
    if devices.plain or any(run.bias is not None for run in runs):
        return attend_plain
    if devices.kind is Kind.CPU and q.shape[1] == 1:
        return attend_as_one_head
    if devices.kind not in (Kind.GPU, Kind.HOPPER) or q.dtype.itemsize != 2:
        return attend_plain
    lengths = [q.shape[1], *(run.k.shape[1] for run in runs)]
    regular = size in (64, 128, 256) and all(length % 64 == 0 for length in lengths)
    if devices.kind is Kind.HOPPER and regular and importlib.util.find_spec("tokamax"):
        return attend_mosaic
    # cuDNN cannot compile without a GPU driver, so a plan for absent devices uses the plain form.
    # It does not support a single key, which is what each autoregressive pass adds.
    if not devices.absent_device and min(lengths[1:]) > 1 and _cudnn_accepts(q, runs):
        return attend_fused
    return attend_plain


class _Sums(NamedTuple):
    """A softmax that is not yet normalised. Its weights are `exp(score - top)`."""

    top: Float[Array, "batch kv_heads rows 1"]
    total: Float[Array, "batch kv_heads rows 1"]
    mixed: Float[Array, "batch kv_heads rows size"]

    def joined(self, other: "_Sums") -> "_Sums":
        top = jnp.maximum(self.top, other.top)
        own, others = jnp.exp(self.top - top), jnp.exp(other.top - top)
        total = own * self.total + others * other.total
        return _Sums(top, total, own * self.mixed + others * other.mixed)

    def result(self, q: Queries) -> Queries:
        batch, queries, _, size = q.shape
        by_head = jnp.divide(self.mixed, self.total).reshape(batch, -1, queries, size)
        return by_head.swapaxes(1, 2).astype(q.dtype)


def attend_plain(q: Queries, runs: Sequence[Keys], keys_first: bool = False) -> Queries:
    return _sums(q, runs, keys_first).result(q)


def _sums(q: Queries, runs: Sequence[Keys], keys_first: bool) -> _Sums:
    (batch, queries, _, size), kv_heads = q.shape, runs[0].k.shape[2]
    # The heads that share a key head become more rows of one matrix, which a CPU multiplies faster.
    rows = q.swapaxes(1, 2).reshape(batch, kv_heads, -1, size)
    einsum = functools.partial(jnp.einsum, preferred_element_type=jnp.float32)
    scores = []
    for k, _, mask, bias in runs:
        if keys_first:  # A CPU then transposes the queries and not the keys. XLA would swap back.
            columns = jax.lax.optimization_barrier(rows.mT)
            score = jax.lax.optimization_barrier(einsum("bskh,bkhq->bksq", k, columns)).mT
        else:
            score = einsum("bkqh,bskh->bkqs", rows, k)
        if bias is not None:
            score += bias.reshape(score.shape[1:])
        if mask is not None:
            by_head = score.reshape(batch, -1, queries, k.shape[1])
            score = jnp.where(mask[:, None], by_head, _MASKED).reshape(score.shape)
        scores.append(score)
    # The runs share one maximum and one total, which equals a softmax over them joined. Joining
    # them would copy the cache at every pass.
    top = functools.reduce(jnp.maximum, [s.max(-1, keepdims=True) for s in scores])
    weights = [jnp.exp(s - jax.lax.stop_gradient(top)) for s in scores]
    mixed: Any = sum(
        einsum("bkqs,bskh->bkqh", w.astype(q.dtype), run.v)
        for w, run in zip(weights, runs, strict=True)
    )
    total: Any = sum(w.sum(-1, keepdims=True) for w in weights)
    return _Sums(top, total, mixed)


def attend_in_blocks(q: Queries, cache: Keys, others: Sequence[Keys]) -> Queries:
    """Reads a cache only as far as any query sees it, so that unused room costs no time.

    The loop's length depends on the mask, and so this has no gradient.
    """
    mask, capacity = cast(Array, cache.mask), cache.k.shape[1]
    used = jnp.where(mask.any((0, 1)), jnp.arange(1, capacity + 1), 0).max()

    def block(index: Any) -> Keys:
        start = jnp.minimum(index * _BLOCK, capacity - _BLOCK)  # The last may overlap another.
        part = functools.partial(jax.lax.dynamic_slice_in_dim, start_index=start, slice_size=_BLOCK)
        unread = start + jnp.arange(_BLOCK) >= index * _BLOCK
        return Keys(part(cache.k, axis=1), part(cache.v, axis=1), part(mask, axis=2) & unread)

    def read(index: Int[Array, ""], sums: _Sums) -> _Sums:
        return sums.joined(_sums(q, [block(index)], False))

    # A block is copied in any case. Joined to the other keys, the first costs no further matmul.
    sums = _sums(q, [_joined(q, [block(0), *others])], False)
    with jax.named_scope(f"flops={4 * q.size * (capacity - _BLOCK)}"):  # For `matmul_flops`.
        sums = jax.lax.fori_loop(1, -(-used // _BLOCK), read, sums)
    return sums.result(q)


def _joined(q: Queries, runs: Sequence[Keys]) -> Keys:
    k, v = jnp.concatenate([run.k for run in runs], 1), jnp.concatenate([run.v for run in runs], 1)
    return Keys(k, v, jnp.concatenate([_whole_mask(q, run)[:, 0] for run in runs], -1))


def attend_as_one_head(
    q: Float[Array, "batch 1 heads size"], runs: Sequence[Keys]
) -> Float[Array, "batch 1 heads size"]:
    """Attends from a single token, for which transposing the cache would cost more than the math.

    The key heads are treated as one wide head. Each query is zero outside its own head's slice.
    """
    heads, kv_heads = q.shape[2], runs[0].k.shape[2]
    own = jnp.eye(kv_heads, dtype=q.dtype).repeat(heads // kv_heads, 0)[..., None]
    wide = [
        Keys(k.reshape(*k.shape[:2], 1, -1), v.reshape(*v.shape[:2], 1, -1), mask)
        for k, v, mask, _ in runs
    ]
    mixed = attend_plain((q[..., None, :] * own).reshape(*q.shape[:3], -1), wide, keys_first=True)
    return (mixed.reshape(*q.shape[:3], kv_heads, -1) * own).sum(-2)


def attend_mosaic(q: Queries, runs: Sequence[Keys]) -> Queries:
    """Calls tokamax's flash attention. It takes one run of keys, so the runs are concatenated."""
    import tokamax

    k, v, mask, _ = _joined(q, runs)
    mask = cast(Array, mask)[:, None]
    return tokamax.dot_product_attention(q, k, v, mask=mask, scale=1.0, implementation="mosaic")


@jax.custom_jvp
def attend_fused(q: Queries, runs: Sequence[Keys]) -> Queries:
    """Runs cuDNN's kernel on each run of keys, and weights the results by their softmax totals.

    The kernel returns log-totals, which reach 30 and more. There bfloat16 has a spacing of 1/8, so
    they must stay in float32.
    """
    outputs, log_totals = zip(*(_by_cudnn(q, run) for run in runs), strict=True)
    shares = jax.nn.softmax(jnp.stack(log_totals), 0)[..., None]
    return (shares * jnp.stack(outputs)).sum(0).astype(q.dtype)


def _by_cudnn(q: Queries, run: Keys) -> tuple[Queries, Float[Array, "batch queries heads"]]:
    # `jax.nn.dot_product_attention` calls this, and rounds the logarithms to the output's type.
    from jax._src.cudnn.fused_attention_stablehlo import dot_product_attention

    mask = None if run.mask is None else _whole_mask(q, run)
    output, log_total = dot_product_attention(
        q, run.k, run.v, mask=mask, scale=1.0, return_residual=True
    )
    return output, log_total.swapaxes(1, 2)


def _whole_mask(q: Queries, run: Keys) -> Bool[Array, "batch 1 queries keys"]:
    mask = True if run.mask is None else run.mask
    return jnp.broadcast_to(mask, (*q.shape[:2], run.k.shape[1]))[:, None]


@attend_fused.defjvp
def _attend_fused_jvp(primals: tuple, tangents: tuple) -> tuple:
    # JAX gives the softmax totals no gradient, so derivatives come from the plain form.
    return jax.jvp(attend_plain, primals, tangents)


def _cudnn_accepts(q: Queries, runs: Sequence[Keys]) -> bool:
    """JAX checks the dtype and the head size while it traces, but not the card's age."""
    try:
        jax.eval_shape(attend_fused, q, runs)
    except (NotImplementedError, RuntimeError, ValueError):
        return False
    return True
