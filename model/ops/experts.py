"""The mixture of experts: routing, and running each token through its own experts."""

import dataclasses
import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from ...common.errors import UserError
from ...common.ranges import Count, Positive, check_fields
from ...common.shapes import Float, Int
from ..arrays import Hidden, RowMask
from ..sharding import MODEL, current
from . import grouped
from .layers import gated, rms_norm
from .projection import Weight, project, shape_of
from .quantized import Quantized

_HEADROOM = 1.5  # A device handles up to this multiple of the mean load in one loop iteration.


class Routes(NamedTuple):
    """Each token's experts, and the weights of their outputs."""

    chosen: Int[Array, "tokens top_k"]
    shares: Float[Array, "tokens top_k"]


@dataclasses.dataclass(frozen=True, kw_only=True)
class GroupedRouter:
    """DeepSeek-V3's router, which scores by sigmoids. It picks groups, and then experts in them.

    Attributes:
      groups, top_groups: the experts form so many equal groups, and a token may use so many. A
        group's score is the sum of its two best.
      scale: what the weights of a token's experts add up to.
    """

    groups: Count = 1
    top_groups: Count = 1
    scale: Positive = 1.0

    def __post_init__(self) -> None:
        check_fields(self)

    def check(self, experts: int, top_k: int) -> None:
        size, left_over = divmod(experts, self.groups)
        if left_over or self.top_groups > self.groups or top_k > size * self.top_groups:
            raise UserError(f"{self} cannot pick {top_k} of {experts} experts.")

    def __call__(self, params: dict[str, Any], x: Float[Array, "tokens embed"], k: int) -> Routes:
        logits = project(x.astype(jnp.float32), params["router_logits"]["w"], (-2,))
        scores = jax.nn.sigmoid(logits)
        # The bias balances the load. It takes part in the choice, and not in the weights.
        grouped = (scores + params["router_bias"]).reshape(len(x), self.groups, -1)
        by_group = jax.lax.top_k(grouped, min(2, grouped.shape[-1]))[0].sum(-1)
        best = jax.lax.top_k(by_group, self.top_groups)[1]
        is_open = (best[..., None] == jnp.arange(self.groups)).any(1)
        candidates = jnp.where(is_open[..., None], grouped, -jnp.inf).reshape(scores.shape)
        chosen = jax.lax.top_k(candidates, k)[1]
        shares = jnp.take_along_axis(scores, chosen, 1)
        if k > 1:
            shares /= shares.sum(1, keepdims=True) + 1e-20
        return Routes(chosen, self.scale * shares)


@jax.named_scope("experts")
def mixture(
    params: dict[str, Any], residual: Hidden, x: Hidden, live: RowMask, top_k: int, eps: float
) -> Hidden:
    """Gemma 4's mixture. Its router reads the residual stream, which it normalises itself."""
    width = x.shape[-1]
    routed = rms_norm(residual.reshape(-1, width).astype(jnp.float32), eps, params["router_scale"])
    scores = project(routed * width**-0.5, params["router_logits"]["w"], (-2,))
    top, chosen = jax.lax.top_k(scores, top_k)
    shares = jax.nn.softmax(top) * params["per_expert_scale"][chosen]
    return dispatch(params, x, Routes(chosen, shares), live, "gelu")


@jax.named_scope("experts")
def dispatch(
    params: dict[str, Any], x: Hidden, routes: Routes, live: RowMask, activation: str
) -> Hidden:
    """Sums the weighted outputs of each token's experts.

    Rows that are not `live` go to no expert. `params` may hold only this device's experts.
    """
    (batch, length, width), (chosen, shares), top_k = x.shape, routes, routes.chosen.shape[1]
    gating, linear = params["gating_einsum"]["w"], params["linear"]["w"]
    held = shape_of(gating)[0]
    if (devices := shape_of(params["router_logits"]["w"])[-1] // held) > 1:
        chosen -= held * jax.lax.axis_index(MODEL)
    here = (chosen >= 0) & (chosen < held) & jnp.repeat(live, length)[:, None]
    pairs = Pairs.sort(jnp.where(here, chosen, held), shares, held)
    tokens = x.reshape(-1, width)
    run = functools.partial(run_experts, gating, linear, tokens, pairs, activation=activation)

    if current().sampling and devices > 1:
        # Any one device might get every pair, but arrays of that size would be mostly empty.
        size = min(chosen.size, math.ceil(_HEADROOM * chosen.size / devices / 128) * 128)
        y = jax.lax.fori_loop(
            0,
            (pairs.counts.sum() + size - 1) // size,
            lambda turn, y: y + run(turn * size, size),
            jnp.zeros((len(chosen), width), jnp.float32),
        )
    elif current().sampling and current().kind.is_gpu:
        # On a GPU the work follows the size of the input, even where that is empty. So there is a
        # program for each power of two of live rows.
        rows = sorted({min(batch, 2**power) for power in range(batch.bit_length() + 1)})
        programs = [functools.partial(run, 0, count * length * top_k) for count in rows]
        y = jax.lax.switch((live.sum() > jnp.array(rows)).sum(), programs)
    else:
        y = run(0, chosen.size)
    y = jax.lax.psum(y, MODEL) if devices > 1 else y
    return y.astype(x.dtype).reshape(x.shape)


class Pairs(NamedTuple):
    """The (token, expert) pairs that the router chose, sorted by expert."""

    token: Int[Array, "pairs"]
    expert: Int[Array, "pairs"]
    counts: Int[Array, "experts"]
    place: Int[Array, "tokens top_k"]  # Each pair's index in the sorted order.
    shares: Float[Array, "tokens top_k"]

    @classmethod
    def sort(
        cls, chosen: Int[Array, "tokens top_k"], shares: Float[Array, "tokens top_k"], experts: int
    ) -> "Pairs":
        """Sorts the pairs. The index `experts` means none: it sorts last, and is not counted."""
        flat = chosen.ravel()
        order = jnp.argsort(flat)
        place = jnp.zeros_like(order).at[order].set(jnp.arange(flat.size), unique_indices=True)
        counts = (flat[:, None] == jnp.arange(experts)).sum(0)
        return cls(
            order // chosen.shape[1], flat[order], counts, place.reshape(chosen.shape), shares
        )


def run_experts(
    gating: Weight,
    linear: Weight,
    x: Float[Array, "tokens embed"],
    pairs: Pairs,
    first: Int[Array, ""] | int,
    size: int,
    activation: str = "gelu",
) -> Float[Array, "tokens embed"]:
    """Runs the sorted pairs `first : first + size`, and sums their weighted outputs by token."""
    rows = jnp.minimum(first + jnp.arange(size), len(pairs.token) - 1)
    counts = jnp.diff(jnp.clip(jnp.cumsum(pairs.counts) - first, 0, size), prepend=0)

    def contract(
        inputs: Float[Array, "size inputs"],
        w: Float[Array, "experts *weight"],
        axes: tuple[int, ...],
    ) -> Float[Array, "size *outputs"]:
        if transposed := axes == (-1,):
            outputs, w = w.shape[1:-1], w.reshape(len(w), -1, w.shape[-1])
        else:
            outputs, w = w.shape[2:], w.reshape(*w.shape[:2], -1)
        return grouped.matmul(inputs, w, counts, transposed).reshape(size, *outputs)

    def is_quantized(w: Any) -> bool:
        return isinstance(w, Quantized)

    def scaled_by_row(w: Any) -> Any:
        if not is_quantized(w):
            return w
        return dataclasses.replace(w, scale=w.scale[pairs.expert[rows]])

    gating, linear = jax.tree.map(scaled_by_row, (gating, linear), is_leaf=is_quantized)
    hidden = gated(project(x[pairs.token[rows]], gating, (-1,), contract), activation)
    y = project(hidden, linear, (-2,), contract)
    place = pairs.place - first
    done = (place >= 0) & (place < counts.sum())  # Other rows may hold NaN.
    y = jnp.where(done[..., None], y[jnp.clip(place, 0, size - 1)], 0)
    return (y * pairs.shares[..., None]).sum(1)
