"""The mixture of experts: routing, and two ways to run each token through its own experts."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from ...common.shapes import Float, Int
from .layers import gated, rms_norm
from .projection import Quantized, Weight, project


@jax.named_scope("experts")
def mixture(
    params: dict[str, Any],
    residual: Float[Array, "batch length embed"],
    x: Float[Array, "batch length embed"],
    top_k: int,
    eps: float,
) -> Float[Array, "batch length embed"]:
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


def _sort_by_expert(
    chosen: Int[Array, "tokens top_k"], w: Weight
) -> tuple[Int[Array, "pairs"], Int[Array, "experts"]]:
    """The order that sorts the (token, choice) pairs by expert, and each expert's count."""
    experts = len(jax.tree.leaves(w)[0])
    return jnp.argsort(chosen.ravel()), jnp.bincount(chosen.ravel(), length=experts)


def run_ragged(
    gating: Weight,
    linear: Weight,
    x: Float[Array, "tokens embed"],
    chosen: Int[Array, "tokens top_k"],
) -> Float[Array, "tokens top_k embed"]:
    """Each chosen expert's output for each token, by XLA's grouped matmul."""
    order, counts = _sort_by_expert(chosen, gating)

    def contract(
        rows: Float[Array, "pairs inputs"],
        w: Float[Array, "experts *weight"],
        axes: tuple[int, ...],
    ) -> Float[Array, "pairs *outputs"]:
        w = jnp.moveaxis(w, axes[0], 1).astype(rows.dtype)
        y = jax.lax.ragged_dot(
            rows, w.reshape(*w.shape[:2], -1), counts, preferred_element_type=jnp.float32
        )
        return y.reshape(len(rows), *w.shape[2:])

    def apply(
        rows: Float[Array, "pairs inputs"], w: Weight, axis: int
    ) -> Float[Array, "pairs *outputs"]:
        return project(rows, jax.tree.map(scale_by_row, w, is_leaf=is_quantized), (axis,), contract)

    def scale_by_row(w: Any) -> Any:
        return w._replace(scale=w.scale[chosen.ravel()[order]]) if is_quantized(w) else w

    def is_quantized(w: Any) -> bool:
        return isinstance(w, Quantized)

    y = apply(gated(apply(x[order // chosen.shape[1]], gating, -1)), linear, -2)
    return y[jnp.argsort(order)].reshape(*chosen.shape, -1)


def run_in_tiles(
    gating: Weight,
    linear: Weight,
    x: Float[Array, "tokens embed"],
    chosen: Int[Array, "tokens top_k"],
) -> Float[Array, "tokens top_k embed"]:
    """The same by plain matmuls, each on a tile of one expert's tokens.

    On a CPU, `ragged_dot` multiplies every token by every expert and masks the result.
    """
    order, counts = _sort_by_expert(chosen, gating)
    pairs, experts = chosen.size, len(counts)
    tile = min(128, max(16, pairs // experts // 16 * 16))
    # Each expert's pairs are padded to whole tiles, which wastes less than one tile an expert.
    tiles = pairs // tile + experts
    padded = -(-counts // tile) * tile
    ends = jnp.cumsum(padded)
    # A pair's row is its place in the sorted order, plus the padding of all earlier experts.
    shift = (ends - padded) - (jnp.cumsum(counts) - counts)
    row_of_pair = jnp.zeros_like(order).at[order].set(jnp.arange(pairs)) + shift[chosen.ravel()]
    token_of_row = jnp.zeros(tiles * tile, jnp.int32)
    token_of_row = token_of_row.at[row_of_pair].set(jnp.arange(pairs) // chosen.shape[1])
    # A tile past the last expert's gets the owner `experts`, and is skipped.
    owners = (jnp.arange(tiles)[:, None] * tile >= ends).sum(1)

    @jax.checkpoint  # Or the backward pass would keep a copy of an expert for every tile.
    def run_tile(
        expert: Int[Array, ""], rows: Float[Array, "tile embed"]
    ) -> Float[Array, "tile embed"]:
        def transform() -> Float[Array, "tile embed"]:
            up, down = jax.tree.map(lambda w: w[expert], (gating, linear))
            return project(gated(project(rows, up, (-1,))), down, (-2,))

        return jax.lax.cond(expert < experts, transform, lambda: rows)

    y = jax.lax.map(lambda args: run_tile(*args), (owners, x[token_of_row.reshape(tiles, tile)]))
    return y.reshape(tiles * tile, -1)[row_of_pair].reshape(*chosen.shape, -1)
