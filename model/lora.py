"""Low-rank adapters on a backbone's projections."""

import dataclasses
import math
import re

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ..common.errors import UserError
from ..common.ranges import Count, check_fields
from ..common.shapes import Float, Key
from ..common.trees import flatten, nest
from .backbone import Backbone, Params
from .ops.projection import LowRank, widen

_EXPERTS = r"layer_\d+/mlp/(gating_einsum|linear)/w"
TARGETS = {
    "attention": r"layer_\d+/attn/.*",
    "mlp": r"layer_\d+/mlp2?/(gating_einsum|linear)",
    "self_conditioner": r"self_conditioner/.*",
    "router": r"layer_\d+/mlp/router_logits/w",
    "experts": _EXPERTS,
}


@dataclasses.dataclass(frozen=True, kw_only=True)
class LoRA:
    """Trains `a @ b`, unscaled, beside each frozen weight. Every expert gets its own pair.

    Attributes:
      rank: the inner size of `a @ b`.
      targets: names from `TARGETS`, or regular expressions for whole weight paths.
      base_dtype: "int8" keeps the frozen projections and experts in 8 bits, with a scale for each
        output. None keeps them as they are stored.
    """

    rank: Count = 8
    targets: tuple[str, ...] = ("attention", "mlp", "self_conditioner", "router")
    base_dtype: str | None = None

    def __post_init__(self) -> None:
        check_fields(self)
        if self.base_dtype not in (None, "int8"):
            raise UserError(f"LoRA.base_dtype must be int8 or None, not {self.base_dtype!r}.")

    def init(self, backbone: Backbone, key: Key[Array, ""]) -> Params:
        weights = flatten(jax.eval_shape(backbone.init, key))
        factors = {}
        for index, path in enumerate(self._matches([p for p in weights if backbone.input_axes(p)])):
            shape, axes = weights[path].shape, backbone.input_axes(path)
            experts = shape[:1] if re.fullmatch(_EXPERTS, path) else ()
            inputs = tuple(shape[axis] for axis in axes)
            outputs = [shape[i] for i in range(len(experts) - len(shape), 0) if i not in axes]
            a = jax.random.normal(jax.random.fold_in(key, index), (*experts, *inputs, self.rank))
            factors[f"{path}/a"] = a * math.prod(inputs) ** -0.5
            factors[f"{path}/b"] = jnp.zeros((*experts, self.rank, *outputs))
        return nest(factors)

    def _matches(self, paths: list[str]) -> list[str]:
        found: set[str] = set()
        for target in [self.targets] if isinstance(self.targets, str) else self.targets or [""]:
            matched = {path for path in paths if re.fullmatch(TARGETS.get(target, target), path)}
            if not matched:
                raise UserError(
                    f"The LoRA target {target!r} matches no weight of this model. Use "
                    f"{', '.join(TARGETS)}, or a pattern for paths such as {paths[-1]!r}."
                )
            found |= matched
        return sorted(found)


def attach(frozen: Params, factors: Params) -> Params:
    weights, pairs = flatten(frozen), flatten(factors)
    for path in {name.rpartition("/")[0] for name in pairs}:
        weights[path] = LowRank(weights[path], pairs[f"{path}/a"], pairs[f"{path}/b"])
    return nest(weights)


def fuse(weight: LowRank, axes: tuple[int, ...]) -> Float[np.ndarray, "*weight"]:
    """The one float32 weight that computes the same, on the host."""
    base, a, b = (np.asarray(x, np.float32) for x in (widen(weight.base, axes), *weight[1:]))
    experts = a.shape[: a.ndim - len(axes) - 1]
    rank = a.shape[-1]
    delta = a.reshape(*experts, -1, rank) @ b.reshape(*experts, rank, -1)
    delta = delta.reshape(*a.shape[:-1], *b.shape[len(experts) + 1 :])
    return base + np.moveaxis(delta, range(len(experts), len(experts) + len(axes)), axes)
