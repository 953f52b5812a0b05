"""Schedules that stay valid for any number of steps, and Muon for projections and for LoRAs."""

import collections
import re
from typing import Any

import jax
import jax.numpy as jnp
import optax

from ..common.ranges import NonNegative, Rate, Share, check_value
from ..common.trees import flatten, nest
from ..model.backbone import Backbone
from ..model.lora import factor_axes
from ..model.networks.transformer import draft_mlp


def trapezoid(peak: float, steps: int, warm_up: int = 50, decay: float = 0.6) -> optax.Schedule:
    """Rises, holds, and falls linearly to zero over the last `decay` of the steps."""
    _check(peak, warm_up)
    check_value("The schedule's decay", decay, Share)
    hold = int(steps * (1 - decay))
    warm_up = max(1, min(warm_up, hold))
    rise = optax.linear_schedule(peak / warm_up, peak, warm_up)
    return optax.join_schedules(
        [rise, optax.linear_schedule(peak, 0, max(1, steps - hold))], [hold]
    )


def cosine(peak: float, steps: int, warm_up: int) -> optax.Schedule:
    """Falls to a tenth. A short run spends at most half of its steps warming up."""
    _check(peak, warm_up)
    steps = max(steps, 1)
    return optax.warmup_cosine_decay_schedule(0, peak, min(warm_up, steps // 2), steps, peak / 10)


def _check(peak: float, warm_up: int) -> None:
    check_value("The learning_rate", peak, Rate)
    check_value("The schedule's warm_up", warm_up, NonNegative)


def chain(**parts: optax.GradientTransformation) -> optax.GradientTransformation:
    """Applies named parts in order, so that a flag can say `--cfg.optimizer.muon.beta=0.95`.

    Unlike `optax.named_chain`, it keeps the names out of the state, and so out of checkpoints.
    """
    return optax.chain(*parts.values())


def muon(rate: optax.Schedule, backbone: Backbone, **options: Any) -> optax.GradientTransformation:
    """Gives the projections orthogonalised updates, and every other weight Adam's."""

    def as_matrices(params: Any) -> Any:
        def axes(path: str, ndim: int) -> Any:
            inputs = tuple(axis % ndim for axis in backbone.input_axes(path))
            outputs = tuple(axis for axis in range(ndim) if axis not in inputs)
            return optax.contrib.MuonDimensionNumbers(inputs, outputs) if inputs else None

        return nest(
            {path: axes(path, getattr(w, "ndim", 0)) for path, w in flatten(params).items()}
        )

    return optax.contrib.muon(rate, muon_weight_dimension_numbers=as_matrices, **options)


def lora_muon(
    rate: optax.Schedule, backbone: Backbone, **options: Any
) -> optax.GradientTransformation:
    """Gives a LoRA's factors and any whole projections orthogonalised updates of Adam's size."""

    def as_matrices(stacks: dict[str, Any]) -> dict[str, Any]:
        def axes(name: str) -> Any:
            path, ndim = name.partition(" ")[0], getattr(stacks[name], "ndim", 0) - 1
            sides = factor_axes(backbone, path, ndim)
            if inputs := backbone.input_axes(path):
                sides = inputs, tuple(axis for axis in range(-ndim, 0) if axis not in inputs)
            return sides and optax.contrib.MuonDimensionNumbers(*sides)

        return {name: axes(name) for name in stacks}

    settings = {"consistent_rms": 0.2, "muon_weight_dimension_numbers": as_matrices}
    return _stacked(optax.contrib.muon(rate, **settings | options))


def drafts_only(inner: optax.GradientTransformation) -> optax.GradientTransformation:
    """Trains only the `draft_mlp` and the mask's embedding. XLA then computes no other gradient."""

    def own(tree: Any) -> Any:
        return nest({p: x for p, x in flatten(tree).items() if draft_mlp.serves_only_drafts(p)})

    def update(updates: Any, state: Any, params: Any = None) -> tuple[Any, Any]:
        found, state = inner.update(own(updates), state, params and own(params))
        return nest(flatten(optax.tree.zeros_like(updates)) | flatten(found)), state

    return optax.GradientTransformation(lambda params: inner.init(own(params)), update)


def skip_zero_gradients(inner: optax.GradientTransformation) -> optax.GradientTransformation:
    """Leaves the weights alone in a step whose gradient is 0, as when no attempt earns a reward.

    Muon normalises its momentum, so it would repeat its last update at full size in such steps.
    """

    def update(updates: Any, state: Any, params: Any = None) -> tuple[Any, Any]:
        is_zero = optax.tree.norm(updates) == 0
        found, state = inner.update(updates, state, params)
        return jax.tree.map(lambda x: jnp.where(is_zero, 0, x), found), state

    return optax.GradientTransformation(inner.init, update)


def _stacked(inner: optax.GradientTransformation) -> optax.GradientTransformation:
    """Stacks the layers' like weights for `inner`. Hundreds of arrays would compile slowly."""

    def groups(weights: dict[str, Any]) -> dict[str, list[str]]:
        paths = collections.defaultdict(list)
        for path, weight in weights.items():
            paths[re.sub(r"^layer_\d+", "layer_0", path) + f" {weight.shape}"].append(path)
        return paths

    def stack(tree: Any) -> dict[str, Any]:
        weights = flatten(tree)
        return {
            name: jnp.stack([weights[p] for p in paths]) for name, paths in groups(weights).items()
        }

    def update(updates: Any, state: Any, params: Any = None) -> tuple[Any, Any]:
        stacks, state = inner.update(stack(updates), state, params and stack(params))
        # Without the barrier, XLA compiles the schedule into each weight's own update.
        stacks = jax.lax.optimization_barrier(stacks)
        by_path: dict[str, Any] = {}
        for name, paths in groups(flatten(updates)).items():
            by_path |= dict(zip(paths, jnp.unstack(stacks[name]), strict=True))
        return nest(by_path), state

    return optax.GradientTransformation(lambda params: inner.init(stack(params)), update)
