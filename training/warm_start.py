"""Starts a new run from another run's weights. Kauldron's own loader fails with this Orbax."""

import dataclasses
import re
from typing import Any

from ..common.errors import UserError
from ..common.storage.files import absolute
from ..common.trees import flatten, nest
from ..model.backbone import Params
from ..workdir.best import Ranking
from ..workdir.folder import Workdir
from ..workdir.record import NAME, Record
from .weights.placed_shapes import WeightShapes

_CHOICE = re.compile(r"(?P<workdir>.+?)(@(?P<step>best|[0-9]+))?(?P<ema>@ema)?", re.DOTALL)


@dataclasses.dataclass(frozen=True)
class Origin:
    """The weights that a run begins with."""

    workdir: str
    step: int
    ema: bool

    @classmethod
    def of(cls, text: str | None, run: Record | None) -> "Origin | None":
        """Reads `cfg.warm_start`. A run that has begun keeps the step that it chose then."""
        if run:
            return cls(**run.warm_start) if run.warm_start else None
        if not text:
            return None
        path, step, ema = parse(text)
        if (other := (workdir := Workdir(path)).record) is None:
            raise UserError(f"warm_start names {path}, which has no {NAME} of a run.")
        if step == "best":
            return cls(path, Ranking.of(workdir, other.config).best_step(), ema)
        return cls(path, workdir.checkpoints.choose(int(step) if step else None), ema)

    def __str__(self) -> str:
        weights = "averaged weights" if self.ema else "weights"
        return f"the {weights} of step {self.step} of {self.workdir}"

    def weights(self, shapes: WeightShapes, seed: int) -> Params:
        """A `draft_mlp` that its run lacks is new."""
        workdir, new = Workdir(self.workdir), {}
        if workdir.record and not workdir.record.config["model"]["backbone"].get("draft_mlp"):
            new = shapes.new_draft_mlp(seed)
        stored = nest({p: x for p, x in flatten(shapes.trained).items() if p not in new})
        return nest(
            flatten(workdir.checkpoints.restore_weights(self.step, stored, ema=self.ema)) | new
        )


def parse(text: str) -> tuple[str, str | None, bool]:
    """Splits `DIR`, `DIR@STEP` or `DIR@best`, each with or without a last `@ema`."""
    found: Any = _CHOICE.fullmatch(text)
    return absolute(found["workdir"]), found["step"], bool(found["ema"])


def check_resumable(text: str | None, run: Record, workdir: Workdir) -> None:
    """Stops a job that forgot its new workdir from continuing the run that it meant to copy."""
    if text in (None, "", run.config.get("warm_start")):
        return
    folder, step, ema = parse(str(text))
    began = Origin.of(text, run)
    # The best and the latest may be other steps by now, so those are compared by their names.
    steps = (parse(run.config.get("warm_start") or str(text))[1], began and str(began.step))
    if not began or (folder, ema) != (began.workdir, began.ema) or step not in steps:
        origin = f", which began from {began}" if began else ""
        raise UserError(
            f"warm_start begins a new run, and {workdir} already holds one{origin}. Choose a new "
            "--cfg.workdir, or drop warm_start to resume."
        )
