"""Loads a run's weights: a saved step, and the frozen base beneath a LoRA."""

import contextlib
import functools
from typing import Any, NamedTuple, Protocol

from ...common.errors import CheckpointError, UserError
from ...common.phases import Phase
from ...model.backbone import Params
from ...model.checkpoints.fingerprint import Fingerprint
from ...model.checkpoints.pretrained import Pretrained, stored_weights
from ...workdir.folder import Workdir
from ...workdir.record import Record
from ..logs.messages import say
from ..module import FROZEN
from ..warm_start import Origin
from .placed_shapes import WeightShapes


class Setup(Protocol):
    """What loading needs from a built config."""

    @property
    def weight_shapes(self) -> WeightShapes: ...

    @property
    def warm_start(self) -> str | None: ...

    @property
    def seed(self) -> int: ...

    def initial_params(self) -> Params: ...


class Base(NamedTuple):
    """A LoRA's frozen weights. A workdir does not hold them, but knows their fingerprint."""

    collections: dict[str, Params]  # As in a `TrainState`. It is empty without a LoRA.
    fingerprint: str | None = None


class Weights:
    """`run` is the record whose base the weights need: the workdir's own, or a warm start's."""

    def __init__(self, setup: Setup, workdir: Workdir, run: Record | None) -> None:
        self._setup, self._shapes, self._run = setup, setup.weight_shapes, run
        self.checkpoints = workdir.checkpoints

    @functools.cached_property
    def base(self) -> Base:
        """Loads the frozen weights, and compares their fingerprint with the run's."""
        pretrained, run = self._shapes.model.pretrained, self._run
        if not (pretrained and self._shapes.model.lora):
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
        with Phase("loading the weights"):
            if self.is_saved(step):
                return self.checkpoints.restore_weights(step, self._shapes.trained, ema=ema)
            if ema:
                raise UserError("Step 0 is the untuned model, which has no average. Drop --ema.")
            if origin := Origin.of(self._setup.warm_start, self._run):
                return origin.weights(self._shapes, self._setup.seed)
            return self._setup.initial_params()

    def is_saved(self, step: int) -> bool:
        """Whether a step is read from a checkpoint. Step 0 can also be made anew."""
        return step != 0 or step in self.checkpoints.steps()

    def _load(self, pretrained: Pretrained) -> Base:
        fingerprint, shapes = Fingerprint(), self._shapes.frozen[FROZEN]

        def watch(path: str, weight: Any) -> None:
            fingerprint.add(path, weight)
            phase.advance()

        with Phase("loading the base", len(stored_weights(shapes)), "tensors") as phase:
            return Base({FROZEN: pretrained.load(shapes, watch)}, fingerprint.hexdigest())
