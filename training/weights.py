"""Loads a run's weights: a saved step, and the frozen base beneath a LoRA."""

import contextlib
import dataclasses

import jax.numpy as jnp
from kauldron import kd

from ..common.errors import CheckpointError, UserError
from ..evaluation.session import Session
from ..model.backbone import Params
from ..model.checkpoints.fingerprint import Fingerprint
from ..model.checkpoints.pretrained import Pretrained
from ..workdir.folder import Workdir
from ..workdir.record import Record
from .logs.messages import say
from .module import FROZEN
from .recipe import Recipe
from .warm_start import Origin


@dataclasses.dataclass(frozen=True)
class Base:
    """A LoRA's frozen weights. A workdir does not hold them, and knows them by their fingerprint.

    Attributes:
      collections: the part of a `TrainState`'s collections that has them. Without a LoRA it is
        empty.
    """

    collections: dict[str, Params]
    fingerprint: str | None = None


def load_base(recipe: Recipe, run: Record | None) -> Base:
    """Loads the frozen weights, and compares their fingerprint with the run's."""
    pretrained, shapes = recipe.model.pretrained, recipe.trainstep.weight_shapes[1]
    if not (pretrained and shapes):
        return Base({})
    expected, place = (run.fingerprints.get("base"), run.base_source) if run else (None, None)
    if run and place and not expected and place != pretrained.source:
        with contextlib.suppress(CheckpointError):
            expected = _load(Pretrained(place, run.revision), shapes[FROZEN]).fingerprint
        if not expected:
            say(
                f"Warning: this run recorded no fingerprint of its base, and {place} cannot be "
                f"read. Only the config and shapes of {pretrained.source} are checked."
            )
    base = _load(pretrained, shapes[FROZEN])
    if expected not in (None, base.fingerprint):
        raise UserError(
            f"{pretrained.source} has other weights than the checkpoint that this LoRA was trained "
            f"on, which was at {place}. Give that one's place with --cfg.aux.checkpoint."
        )
    return base


def initial_state(recipe: Recipe, origin: Origin | None, base: Base) -> kd.train.TrainState:
    params = origin.weights(recipe.trainstep.weight_shapes[0]) if origin else None
    return recipe.trainstep.init(params=params, frozen=base.collections)


def params_at(recipe: Recipe, workdir: Workdir, step: int, *, ema: bool = False) -> Params:
    """Returns a step's trained weights, or their average. Step 0 needs no checkpoint."""
    trainstep = recipe.trainstep
    if _needs_checkpoint(workdir, step):
        return workdir.checkpoints.restore_weights(step, trainstep.weight_shapes[0], ema=ema)
    if ema:
        raise UserError("Step 0 is the untuned model, which has no average. Drop --ema.")
    if origin := Origin.of(recipe.warm_start, workdir.run):
        return origin.weights(trainstep.weight_shapes[0])
    return trainstep.init(frozen={}, skip_optimizer=True).params


def state_at(
    recipe: Recipe, workdir: Workdir, step: int, params: Params, base: Base, session: Session
) -> kd.train.TrainState:
    """Completes a step's weights with as much of its state as a session's evaluators read."""
    trainstep, opt_state = recipe.trainstep, None
    if session.needs_optimizer and _needs_checkpoint(workdir, step):
        opt_state = workdir.checkpoints.restore(step, "opt_state", trainstep.state_shapes.opt_state)
    elif session.needs_optimizer:
        opt_state = trainstep.initial_opt_state(params)
    return kd.train.TrainState(
        step=jnp.int32(step), params=params, collections=base.collections, opt_state=opt_state
    )


def _needs_checkpoint(workdir: Workdir, step: int) -> bool:
    return step != 0 or step in workdir.checkpoints.steps()


def _load(pretrained: Pretrained, shapes: Params) -> Base:
    fingerprint = Fingerprint()
    return Base({FROZEN: pretrained.load(shapes, fingerprint.add)}, fingerprint.hexdigest())
