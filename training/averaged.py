"""The average of the weights that `kd.optim.ema_params` keeps in the optimizer's state."""

from typing import Any

import optax
from etils import epath
from kauldron import kd

from ..common.errors import UserError
from ..common.trees import flatten, nest
from .saved import restore_part, stored_shapes

_FIELD = "/ema_params/"


class _WithAverage(optax.GradientTransformationExtraArgs):
    """Its own type, since a trainer is wired again each time that it is copied."""


def with_average(optimizer: Any, decay: float | None) -> Any:
    if decay is None or isinstance(optimizer, _WithAverage):
        return optimizer
    return _WithAverage(*optax.chain(optimizer, kd.optim.ema_params(decay=decay)))


def restore(workdir: epath.PathLike, step: int, shapes: Any) -> Any:
    """It is found in the checkpoint, so the config need not have the run's optimizer."""
    wanted, stored = flatten(shapes), stored_shapes(workdir, step)
    split = (name.rpartition(_FIELD) for name, shape in stored.items() if shape is not None)
    found = [(place, path) for place, _, path in split if place and path in wanted]
    places = sorted({place for place, _ in found})
    if not places:
        raise UserError(
            f"Step {step} of {workdir} has no average of its weights. To keep one, train with "
            "--cfg.ema_decay=0.999, or end the optimizer with kd.optim.ema_params."
        )
    if len(places) > 1:
        raise UserError(f"Step {step} of {workdir} has several averages: {', '.join(places)}.")
    averaged = {path: wanted.pop(path) for _, path in found}
    weights = flatten(restore_part(workdir, step, f"{places[0]}/ema_params", nest(averaged)))
    if wanted:  # `kd.optim.partial_updates` has neither trained these nor averaged them.
        weights |= flatten(restore_part(workdir, step, "params", nest(wanted)))
    return nest(weights)
