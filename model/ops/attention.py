"""Attention over several runs of keys, so that a cache is read where it lies."""

import functools
from collections.abc import Sequence
from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from ...common.shapes import Bool, Float

_MASKED = -1e30


class Keys(NamedTuple):
    """One run of keys and values: the cache's, or those of the tokens being read."""

    k: Float[Array, "batch keys kv_heads size"]
    v: Float[Array, "batch keys kv_heads size"]
    mask: Bool[Array, "#batch #queries keys"] | None = None


def attend(
    q: Float[Array, "batch queries heads size"], runs: Sequence[Keys]
) -> Float[Array, "batch queries heads size"]:
    """One softmax over all runs. The scores are not scaled: Gemma's query norm does that."""
    if jax.default_backend() == "gpu" and _cudnn_accepts(q, runs):
        return attend_fused("cudnn", q, runs)
    return attend_plain(q, runs)


def attend_plain(
    q: Float[Array, "batch queries heads size"], runs: Sequence[Keys]
) -> Float[Array, "batch queries heads size"]:
    batch, queries, _, size = q.shape
    grouped = q.reshape(batch, queries, runs[0].k.shape[2], -1, size)
    einsum = functools.partial(jnp.einsum, preferred_element_type=jnp.float32)
    scores = []
    for k, _, mask in runs:
        score = einsum("bqkgh,bskh->bkgqs", grouped, k)
        scores.append(score if mask is None else jnp.where(mask[:, None, None], score, _MASKED))
    # The runs share one maximum and one total, which equals a softmax over them joined. Joining
    # them would copy the cache at every pass.
    top = functools.reduce(jnp.maximum, [s.max(-1, keepdims=True) for s in scores])
    weights = [jnp.exp(s - jax.lax.stop_gradient(top)) for s in scores]
    mixed = sum(
        einsum("bkgqs,bskh->bkgqh", w.astype(q.dtype), run.v)
        for w, run in zip(weights, runs, strict=True)
    )
    total = sum(w.sum(-1, keepdims=True) for w in weights)
    return jnp.moveaxis(jnp.divide(mixed, total), 3, 1).reshape(q.shape).astype(q.dtype)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def attend_fused(
    kernel: Literal["xla", "cudnn"],
    q: Float[Array, "batch queries heads size"],
    runs: Sequence[Keys],
) -> Float[Array, "batch queries heads size"]:
    """A fused kernel on each run, with the results weighted by their softmax totals."""
    outputs, log_totals = [], []
    for k, v, mask in runs:
        if mask is not None:
            mask = jnp.broadcast_to(mask, (len(q), q.shape[1], k.shape[1]))[:, None]
        output, log_total = jax.nn.dot_product_attention(
            q, k, v, mask=mask, scale=1.0, implementation=kernel, return_residual=True
        )
        outputs.append(output)
        log_totals.append(log_total.astype(jnp.float32))
    shares = jax.nn.softmax(jnp.stack(log_totals), 0)[..., None]
    return (shares * jnp.stack(outputs)).sum(0).astype(q.dtype)


@attend_fused.defjvp
def _attend_fused_jvp(kernel: str, primals: tuple, tangents: tuple) -> tuple:
    # JAX gives the softmax totals no gradient, so derivatives come from the plain form.
    return jax.jvp(attend_plain, primals, tangents)


def _cudnn_accepts(q: Float[Array, "batch queries heads size"], runs: Sequence[Keys]) -> bool:
    """JAX checks the dtype, the head size and the card while it traces."""
    try:
        jax.eval_shape(functools.partial(attend_fused, "cudnn"), q, runs)
    except (NotImplementedError, RuntimeError, ValueError):
        return False
    return True
