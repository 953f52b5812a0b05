"""The mixture of experts: routing, and two ways to run each token through its own experts."""

from typing import Any

import jax
import jax.numpy as jnp

from .layers import gated, rms_norm
from .projection import Quantized, Weight, project


def mixture(
    params: dict[str, Any], residual: jax.Array, x: jax.Array, top_k: int, eps: float
) -> jax.Array:
    """Routes on the residual stream, which the router normalises itself, and transforms `x`."""
    width = x.shape[-1]
    routed = rms_norm(residual.reshape(-1, width).astype(jnp.float32), eps, params["router_scale"])
    scores = project(routed * width**-0.5, params["router_logits"]["w"], (-2,))
    top, chosen = jax.lax.top_k(scores, top_k)
    shares = jax.nn.softmax(top) * params["per_expert_scale"][chosen]
    outputs = jax.lax.platform_dependent(
        params["gating_einsum"]["w"],
        params["linear"]["w"],
        x.reshape(-1, width),
        chosen,
        cpu=run_in_tiles,
        default=run_ragged,
    )
    return (outputs * shares[..., None]).sum(1).astype(x.dtype).reshape(x.shape)


def _sort_by_expert(chosen: jax.Array, w: Weight) -> tuple[jax.Array, jax.Array]:
    """The order that sorts the (token, choice) pairs by expert, and each expert's count."""
    experts = len(jax.tree.leaves(w)[0])
    return jnp.argsort(chosen.ravel()), jnp.bincount(chosen.ravel(), length=experts)


def run_ragged(gating: Weight, linear: Weight, x: jax.Array, chosen: jax.Array) -> jax.Array:
    """`[tokens, top_k, width]`, by XLA's grouped matmul."""
    order, counts = _sort_by_expert(chosen, gating)

    def contract(rows: jax.Array, w: jax.Array, axes: tuple[int, ...]) -> jax.Array:
        w = jnp.moveaxis(w, axes[0], 1).astype(rows.dtype)
        y = jax.lax.ragged_dot(
            rows, w.reshape(*w.shape[:2], -1), counts, preferred_element_type=jnp.float32
        )
        return y.reshape(len(rows), *w.shape[2:])

    def apply(rows: jax.Array, w: Weight, axis: int) -> jax.Array:
        return project(rows, jax.tree.map(scale_by_row, w, is_leaf=is_quantized), (axis,), contract)

    def scale_by_row(w: Any) -> Any:
        return w._replace(scale=w.scale[chosen.ravel()[order]]) if is_quantized(w) else w

    def is_quantized(w: Any) -> bool:
        return isinstance(w, Quantized)

    y = apply(gated(apply(x[order // chosen.shape[1]], gating, -1)), linear, -2)
    return y[jnp.argsort(order)].reshape(*chosen.shape, -1)


def run_in_tiles(gating: Weight, linear: Weight, x: jax.Array, chosen: jax.Array) -> jax.Array:
    """The same by plain matmuls, each on a tile of one expert's tokens.

    On a CPU, `ragged_dot` multiplies every token by every expert and masks the result.
    """
    order, counts = _sort_by_expert(chosen, gating)
    pairs, experts = chosen.size, len(counts)
    tile = min(128, max(16, pairs // experts // 16 * 16))
    tiles = pairs // tile + experts
    padded = -(-counts // tile) * tile
    ends = jnp.cumsum(padded)
    shift = (ends - padded) - (jnp.cumsum(counts) - counts)
    row_of_pair = jnp.zeros_like(order).at[order].set(jnp.arange(pairs)) + shift[chosen.ravel()]
    token_of_row = jnp.zeros(tiles * tile, jnp.int32)
    token_of_row = token_of_row.at[row_of_pair].set(jnp.arange(pairs) // chosen.shape[1])
    owners = (jnp.arange(tiles)[:, None] * tile >= ends).sum(1)

    @jax.checkpoint
    def run_tile(expert: jax.Array, rows: jax.Array) -> jax.Array:
        def transform() -> jax.Array:
            up, down = jax.tree.map(lambda w: w[expert], (gating, linear))
            return project(gated(project(rows, up, (-1,))), down, (-2,))

        return jax.lax.cond(expert < experts, transform, lambda: rows)

    y = jax.lax.map(lambda args: run_tile(*args), (owners, x[token_of_row.reshape(tiles, tile)]))
    return y.reshape(tiles * tile, -1)[row_of_pair].reshape(*chosen.shape, -1)
