"""Low-rank adapters on a backbone's projections."""

import dataclasses
import math
import re
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ..common.errors import UserError
from ..common.ranges import Count, check_fields
from ..common.shapes import Float, Key
from ..common.trees import flatten, nest
from .backbone import Backbone, Params
from .networks import recurrence
from .networks.transformer import draft_mlp
from .ops.projection import LowRank
from .ops.quantized import widen

_EXPERTS = r"layer_\d+/mlp/(gating_einsum|linear)/w"
TARGETS = {
    "attention": r"layer_\d+/attn/.*",
    "mlp": r"layer_\d+/mlp2?/(gating_einsum|linear)",
    "self_conditioner": r"self_conditioner/.*",
    "router": r"layer_\d+/mlp/router_logits/w",
    "experts": _EXPERTS,
}
_USUAL = ("attention", "mlp", "self_conditioner", "router")


@dataclasses.dataclass(frozen=True, kw_only=True)
class LoRA:
    """Low-rank adaptation: each targeted weight becomes `w + a @ b`, and `w` stays frozen.

    The product has no `alpha / rank` scale, and every expert gets its own `a` and `b`. Weights that
    the base checkpoint lacks are trained in full: an autoregressive model's mask embedding and its
    `draft_mlp`, and the weights of a `Recurrence`.

    Attributes:
      rank: the inner dimension of `a @ b`.
      targets: names from `TARGETS`, or regular expressions that match whole weight paths. With the
        default targets, those that the model lacks are skipped.
      base_dtype: "int8" quantizes the frozen projections and experts, with one scale per output
        channel. None keeps their stored dtype.
    """

    rank: Count = 8
    targets: tuple[str, ...] = _USUAL
    base_dtype: str | None = None

    def __post_init__(self) -> None:
        check_fields(self)
        if self.base_dtype not in (None, "int8"):
            raise UserError(f"LoRA.base_dtype must be int8 or None, not {self.base_dtype!r}.")

    def init(self, backbone: Backbone, key: Key[Array, ""]) -> Params:
        weights = flatten(jax.eval_shape(backbone.init, key))
        factors = {}
        projections = [p for p in weights if backbone.input_axes(p) and not is_added(p)]
        for index, path in enumerate(self._matches(projections)):
            shape, axes = weights[path].shape, backbone.input_axes(path)
            experts = shape[:1] if re.fullmatch(_EXPERTS, path) else ()
            inputs = tuple(shape[axis] for axis in axes)
            outputs = [shape[i] for i in range(len(experts) - len(shape), 0) if i not in axes]
            a = jax.random.normal(jax.random.fold_in(key, index), (*experts, *inputs, self.rank))
            factors[f"{path}/a"] = a * math.prod(inputs) ** -0.5
            factors[f"{path}/b"] = jnp.zeros((*experts, self.rank, *outputs))
        for path in filter(is_added, weights):
            factors[path] = jnp.zeros(weights[path].shape)  # An offset from the frozen value.
        return nest(factors | draft_mlp.initial(weights, key))

    def _matches(self, paths: list[str]) -> list[str]:
        found: set[str] = set()
        for target in [self.targets] if isinstance(self.targets, str) else self.targets or [""]:
            matched = {path for path in paths if re.fullmatch(TARGETS.get(target, target), path)}
            if not matched and not (found and tuple(self.targets) == _USUAL):
                raise UserError(
                    f"The LoRA target {target!r} matches no weight of this model. Use "
                    f"{', '.join(TARGETS)}, or a pattern for paths such as {paths[-1]!r}."
                )
            found |= matched
        return sorted(found)


def is_added(path: str) -> bool:
    """Whether a weight is the diffusion adapter's own, which no published checkpoint has."""
    return draft_mlp.serves_only_drafts(path) or recurrence.owns(path)


def factor_axes(
    backbone: Backbone, path: str, ndim: int
) -> tuple[tuple[int, ...], tuple[int, ...]] | None:
    """Returns a LoRA factor's input and output axes as negative indices; None for other weights."""
    weight, _, factor = path.rpartition("/")
    if factor not in ("a", "b") or not backbone.input_axes(weight):
        return None
    axes = tuple(range(bool(re.fullmatch(_EXPERTS, weight)) - ndim, 0))
    return (axes[:-1], axes[-1:]) if factor == "a" else (axes[:1], axes[1:])


def attach(frozen: Params, factors: Params) -> Params:
    weights, pairs = flatten(frozen), flatten(factors)
    for path in list(filter(is_added, pairs)):
        weights[path] += pairs.pop(path)
    for path in {name.rpartition("/")[0] for name in pairs}:
        weights[path] = LowRank(weights[path], pairs[f"{path}/a"], pairs[f"{path}/b"])
    return nest(weights)


def attached_shapes(frozen: Params, factors: Params) -> Params:
    """Does for shapes what `attach` does for arrays. An offset changes no shape."""
    pairs = {path: x for path, x in flatten(factors).items() if not is_added(path)}
    return attach(frozen, nest(pairs))


def fuse(weight: LowRank, axes: tuple[int, ...], xp: Any = np) -> Float[Any, "*weight"]:
    """Merges the LoRA factors into their base weight in float32: on the host, or with `jnp`."""
    base, a, b = (xp.asarray(x, np.float32) for x in (widen(weight.base, axes), *weight[1:]))
    experts = a.shape[: a.ndim - len(axes) - 1]
    rank = a.shape[-1]
    delta = a.reshape(*experts, -1, rank) @ b.reshape(*experts, rank, -1)
    delta = delta.reshape(*a.shape[:-1], *b.shape[len(experts) + 1 :])
    return base + xp.moveaxis(delta, range(len(experts), len(experts) + len(axes)), axes)
