"""Loads a run's weights: a saved step, and the frozen base beneath a LoRA."""

import contextlib
import functools
from typing import NamedTuple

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
from .step.train_step import join_frozen
from .warm_start import Origin


class Base(NamedTuple):
    """A LoRA's frozen weights. A workdir does not hold them, but knows their fingerprint."""

    collections: dict[str, Params]  # As in a `TrainState`. It is empty without a LoRA.
    fingerprint: str | None = None


class Weights:
    """`run` is the record whose base the weights need: the workdir's own, or a warm start's."""

    def __init__(self, recipe: Recipe, workdir: Workdir, run: Record | None) -> None:
        self._recipe, self._step, self._run = recipe, recipe.trainstep, run
        self._checkpoints = workdir.checkpoints

    @functools.cached_property
    def base(self) -> Base:
        """Loads the frozen weights, and compares their fingerprint with the run's."""
        pretrained, run = self._recipe.model.pretrained, self._run
        if not (pretrained and self._recipe.model.lora):
            return Base({})
        expected, place = (run.fingerprints.get("base"), run.base_source) if run else (None, None)
        if run and place and not expected and place != pretrained.source:
            with contextlib.suppress(CheckpointError):
                expected = self._load(Pretrained(place, run.revision)).fingerprint
            if not expected:
                say(
                    f"Warning: this run recorded no fingerprint of its base, and {place} cannot be "
                    f"read. Only the config and shapes of {pretrained.source} are checked."
                )
        if expected not in (None, (base := self._load(pretrained)).fingerprint):
            raise UserError(
                f"{pretrained.source} has other weights than the checkpoint that this LoRA was "
                f"trained on, which was at {place}. Give its place with --cfg.aux.checkpoint."
            )
        return base

    def params(self, step: int, *, ema: bool = False) -> Params:
        """Returns a step's trained weights, or their average. Step 0 needs no checkpoint."""
        if self._needs_checkpoint(step):
            return self._checkpoints.restore_weights(step, self._step.weight_shapes[0], ema=ema)
        if ema:
            raise UserError("Step 0 is the untuned model, which has no average. Drop --ema.")
        if origin := Origin.of(self._recipe.warm_start, self._run):
            return origin.weights(self._step.weight_shapes[0])
        return self._step.init(frozen={}, skip_optimizer=True).params

    def for_training(self, step: int | None, origin: Origin | None) -> kd.train.TrainState:
        """Returns the whole state of a saved step or, for None, that of a new run."""
        if step is not None:
            state = self._checkpoints.restore_state(step, self._step.saved_shapes)
            return join_frozen(state, self.base.collections)
        params = origin.weights(self._step.weight_shapes[0]) if origin else None
        return self._step.init(params=params, frozen=self.base.collections)

    def for_session(
        self, step: int, session: Session, params: Params | None = None
    ) -> kd.train.TrainState:
        """Returns as much of a step's state as a session's evaluators read."""
        params, opt_state = params or self.params(step, ema=session.ema), None
        if session.needs_optimizer and self._needs_checkpoint(step):
            shapes = self._step.state_shapes.opt_state
            opt_state = self._checkpoints.restore(step, "opt_state", shapes)
        elif session.needs_optimizer:
            opt_state = self._step.initial_opt_state(params)
        frozen = self.base.collections
        return kd.train.TrainState(
            step=jnp.int32(step), params=params, collections=frozen, opt_state=opt_state
        )

    def _needs_checkpoint(self, step: int) -> bool:
        return step != 0 or step in self._checkpoints.steps()

    def _load(self, pretrained: Pretrained) -> Base:
        fingerprint = Fingerprint()
        weights = pretrained.load(self._step.weight_shapes[1][FROZEN], fingerprint.add)
        return Base({FROZEN: weights}, fingerprint.hexdigest())
