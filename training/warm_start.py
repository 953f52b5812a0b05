"""A new run from another run's weights. Kauldron's own loader fails with this Orbax."""

import dataclasses
import os
import re
from typing import Any, cast

from ..common.errors import UserError
from ..common.files import is_remote
from . import averaged, base, resuming
from .best import Ranking
from .record import NAME, Record, read
from .saved import choose_saved, restore_part, verify

_CHOICE = re.compile(r"(?P<workdir>.+?)(@(?P<step>best|[0-9]+))?(?P<ema>@ema)?", re.DOTALL)
# Weights keep their meaning under another objective, and on a canvas of another size.
_FREE = (
    "model.objective",
    "model.backbone.recurrence.carry",  # These two follow from the objective.
    "model.backbone.recurrence.doubt",
    "train_ds.canvas_size",
)


@dataclasses.dataclass(frozen=True)
class Origin:
    workdir: str
    step: int
    ema: bool

    @classmethod
    def find(cls, text: str) -> "Origin":
        """From `DIR`, `DIR@STEP` or `DIR@best`, each with or without a last `@ema`."""
        workdir, step, ema = parse(text)
        if (run := read(workdir)) is None:
            raise UserError(f"warm_start names {workdir}, which has no {NAME} of a run.")
        if step == "best":
            saving = run.config.get("checkpointer", {})
            ranking = Ranking(workdir, saving.get("best_metric_path"), saving.get("best_mode"))
            return cls(workdir, ranking.best_step(), ema)
        return cls(workdir, choose_saved(workdir, int(step) if step else None), ema)

    def __str__(self) -> str:
        return f"the {'averaged ' * self.ema}weights of step {self.step} of {self.workdir}"

    @property
    def record(self) -> Record:
        return cast(Record, read(self.workdir))

    def check(self, trainer: Any) -> None:
        run = base.following(self.record, trainer.model)
        if changed := resuming.identity_changes(run, trainer, but=_FREE):
            raise UserError(
                f"warm_start names a run of another model or tokenizer:\n{changed}\nGive this job "
                f"the config and the model's overrides that {self.workdir} had."
            )
        verify(self.workdir, self.step)

    def weights(self, shapes: Any) -> Any:
        if self.ema:
            return averaged.restore(self.workdir, self.step, shapes)
        return restore_part(self.workdir, self.step, "params", shapes)


def parse(text: str) -> tuple[str, str | None, bool]:
    found: Any = _CHOICE.fullmatch(text)
    workdir = found["workdir"] if is_remote(text) else os.path.abspath(found["workdir"])
    return workdir, found["step"], bool(found["ema"])


def check_resumable(text: str, run: Record, workdir: Any) -> None:
    """Else a job that forgot its new workdir would go on with the run that it meant to copy."""
    if not text:
        return
    folder, step, ema = parse(text)
    began = Origin(**run.warm_start) if run.warm_start else None
    # "The best" and "the latest" may be other steps by now, so those are compared by their names.
    earlier = parse(run.config.get("warm_start") or text)[1]
    if (
        not began
        or (folder, ema) != (began.workdir, began.ema)
        or step not in (earlier, str(began.step))
    ):
        origin = f", which began from {began}" if began else ""
        raise UserError(
            f"warm_start begins a new run, and {workdir} already holds one{origin}. Choose a new "
            "--cfg.workdir, or drop warm_start to resume."
        )
