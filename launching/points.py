"""The points of a sweep, and the command lines of their jobs."""

import dataclasses
import itertools
import os
import re
from collections.abc import Mapping, Sequence

from ..common.errors import UserError
from ..common.limits import PATIENCE_SECONDS
from ..common.ranges import Count, check_value
from ..common.storage.files import is_remote
from ..training.cfg import files
from ..training.cfg.references import absolute
from ..training.logs.tracking import Tracker

# How long an evaluation job waits for its training job, which in a cloud may be queued.
_PATIENCE = {False: PATIENCE_SECONDS, True: 6 * 3600}


@dataclasses.dataclass(frozen=True)
class Point:
    workdir: str
    commands: dict[str, list[str]]  # The arguments of `diffcanvas`, by job.
    batch_size: int | None  # None if the config's dataset does not name it.
    microbatches: int
    tracker: str  # The service, which is also the name of its extra. It may be empty.


def expand(
    config: str, overrides: Mapping[str, str], sweeps: Sequence[str], *, cloud: bool
) -> list[Point]:
    """Loads every point's config, so that a mistyped field starts no job."""
    axes: dict[str, list[str]] = {}
    for sweep in sweeps:
        field, _, text = sweep.removeprefix("cfg.").partition("=")
        values = re.split(r",(?![^(\[]*[)\]])", text)  # Not at the commas of a tuple.
        if not all(values) or len(set(values)) < len(values) or field in (*axes, "workdir"):
            raise UserError(
                f"--sweep={sweep} needs a field of its own and distinct values: FIELD=A,B."
            )
        axes[field] = values
    points = []
    for index, chosen in enumerate(itertools.product(*axes.values()), 1):
        swept = dict(zip(axes, chosen, strict=True))
        cfg = files.load(config, {**overrides, **swept})
        label = "_".join(f"{field.rpartition('.')[2]}-{value}" for field, value in swept.items())
        label = re.sub(r"[^\w.-]+", "-", label)[:80]
        workdir = f"{cfg.workdir.rstrip('/')}/{index}_{label}" if swept else cfg.workdir
        aux = cfg.get("aux", {})
        weights = [aux.get("checkpoint"), aux.get("tokenizer")]
        paths = [
            workdir,
            aux.get("data"),
            cfg.get("warm_start"),
            *(p for p in weights if p and (os.path.isabs(p) or absolute(p) != p)),
        ]
        for path in paths if cloud else ():
            if path and not is_remote(path):
                raise UserError(f"A cloud job cannot reach {path}. Put it in a gs:// bucket.")
        fields = {**overrides, **swept, "workdir": workdir}
        flags = [f"--cfg={config}", *(f"--cfg.{field}={value}" for field, value in fields.items())]
        # The record still has the old length while a job that extends the run waits in a queue.
        length = f"--cfg.num_train_steps={cfg.num_train_steps}"
        if aux.get("epochs") is not None and "num_train_steps" not in fields:
            length = f"--cfg.aux.epochs={aux.epochs}"
        commands = {
            "train": ["train", *flags, "--cfg.evaluate_at_end=False"],
            "eval": ["eval", *flags, length, "--follow", f"--patience={_PATIENCE[cloud]}"],
        }
        sizes = (cfg.train_ds.get("batch_size"), cfg.get("microbatches", 1))
        for name, size in zip(("train_ds.batch_size", "microbatches"), sizes, strict=True):
            check_value(name, size, Count | None)
        points.append(Point(workdir, commands, *sizes, Tracker(cfg.get("tracker")).service))
    return points
