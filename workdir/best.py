"""Which of a run's checkpoints is best, by a figure that the training job measured."""

import dataclasses
import math
import re
from collections.abc import Collection, Iterable, Sequence
from typing import Any

from ..common.errors import UserError
from ..common.trees import Json
from .folder import Workdir
from .logs import HELD_OUT, KEYS, VALIDATION, Row

DEFAULT = f"{VALIDATION}.loss"


@dataclasses.dataclass(frozen=True)
class Ranking:
    """Ranks a run's steps. It is also an Orbax preservation policy that keeps the best one.

    Orbax's own policy needs each figure before its step is saved, and would drop the latest step.

    Attributes:
      path: `EVALUATOR.METRIC`. The default is the validation loss.
      mode: `min` or `max`. By default a loss should be low, and anything else high.
    """

    workdir: Workdir
    path: str | None = None
    mode: str | None = None

    def __post_init__(self) -> None:
        check_mode(self.mode)

    @classmethod
    def of(cls, workdir: Workdir, config: Json) -> "Ranking":
        """Returns the ranking that a config's checkpointer asks for."""
        saving = config.get("checkpointer") or {}
        return cls(workdir, saving.get("best_metric_path"), saving.get("best_mode"))

    @property
    def evaluator(self) -> str:
        return re.split("[./]", self.path or DEFAULT)[0]

    @property
    def metric(self) -> tuple[str, ...]:
        """The parts of the metric's name. The total of the losses is `("total",)`."""
        return _spelling(self.path or DEFAULT)[1:]

    def is_among(self, names: Iterable[str]) -> bool:
        return _spelling(self.path or DEFAULT) in map(_spelling, names)

    def best_of(self, steps: Collection[int]) -> int | None:
        """A tie goes to the later step."""
        return _best(self._scores(), steps)

    def best_step(self) -> int:
        if (step := self.best_of(self.workdir.checkpoints.steps())) is None:
            raise UserError(
                f"No checkpoint of {self.workdir} has a figure for {self.path or DEFAULT}, so none "
                f"is the best. Choose a step, or a name from its {HELD_OUT} with "
                "--cfg.checkpointer.best_metric_path."
            )
        return step

    def should_preserve(self, checkpoints: Sequence[Any], *, context: Any) -> list[bool]:
        """A step with no figure stays too: it may be the best of an earlier job."""
        steps, scores = [checkpoint.step for checkpoint in checkpoints], self._scores()
        best = _best(scores, steps)
        return [step == best or step not in scores for step in steps]

    def _scores(self) -> dict[int, float]:
        """Returns a score for each step. Higher is better."""
        return {
            row["step"]: -math.inf if math.isnan(x) else -x if self._low_wins(name) else x
            for row in self._rows()
            for name, x in row.items()
            if self.is_among([name])
        }

    def _rows(self) -> list[Row]:
        """Leaves out figures that came from other examples or settings than the latest one."""
        if self.evaluator == "train":
            curves = self.workdir.curves()
            return [
                {f"train.{k}": x for k, x in row.items()} | {"step": row["step"]} for row in curves
            ]
        rows = self.workdir.held_out()
        keys = [row.get(KEYS, {}).get(self.evaluator) for row in rows]
        latest = next(filter(None, reversed(keys)), None)
        return [row for row, key in zip(rows, keys, strict=True) if key in (None, latest)]

    def _low_wins(self, name: str) -> bool:
        return self.mode == "min" if self.mode else "loss" in name.partition(".")[2]


def check_mode(mode: str | None) -> None:
    if mode not in (None, "min", "max"):
        raise UserError(f"Checkpointer.best_mode must be min or max, not {mode!r}.")


def _best(scores: dict[int, float], steps: Collection[int]) -> int | None:
    return max(scores.keys() & steps, key=lambda step: (scores[step], step), default=None)


def _spelling(name: str) -> tuple[str, ...]:
    """Kauldron's `metrics/` and `losses/` may be left out, and `loss` is the losses' total."""
    first, *rest = re.split("[./]", name)
    rest = rest[1:] if rest[1:] and rest[0] in ("metrics", "losses") else rest
    return (first, *(["total"] if rest == ["loss"] else rest))
