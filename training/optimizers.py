"""Schedules that stay valid for any number of steps, and Muon for a backbone's projections."""

from typing import Any

import optax

from ..common.ranges import NonNegative, Rate, Share, check_value
from ..common.trees import flatten, nest
from ..model.backbone import Backbone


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


def muon(rate: optax.Schedule, backbone: Backbone, **options: Any) -> optax.GradientTransformation:
    """Orthogonalised updates for the projections, and Adam for every other weight."""

    def as_matrices(params: Any) -> Any:
        def axes(path: str, ndim: int) -> Any:
            inputs = tuple(axis % ndim for axis in backbone.input_axes(path))
            outputs = tuple(axis for axis in range(ndim) if axis not in inputs)
            return optax.contrib.MuonDimensionNumbers(inputs, outputs) if inputs else None

        return nest(
            {path: axes(path, getattr(w, "ndim", 0)) for path, w in flatten(params).items()}
        )

    return optax.contrib.muon(rate, muon_weight_dimension_numbers=as_matrices, **options)
