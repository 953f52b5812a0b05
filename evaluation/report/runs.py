"""The folders of a report, as runs and their evaluations."""

import collections
import dataclasses
import functools
import os
import re
from collections.abc import Iterable, Sequence
from typing import Any

from etils import epath

from ...common.errors import UserError
from ...common.files import reach
from .. import provenance, results
from ..provenance import Provenance
from . import rows as rows_lib

_COLOURS = ("#2563eb", "#e8710a", "#0f9d58", "#a142f4", "#d93025", "#0891b2", "#e052a0", "#8a9a00")


@dataclasses.dataclass(frozen=True, eq=False)
class Run:
    """A workdir, or an `--out` folder."""

    name: str
    colour: str
    folder: epath.Path
    record: dict[str, Any]
    curves: list[dict[str, float]]
    held_out: list[dict[str, float]]
    results: list[results.Result]
    sweep: dict[str, Any] | None

    @functools.cached_property
    def evaluations(self) -> list["Evaluation"]:
        """By step, and then in the order in which they ran."""
        return [Evaluation(self, each, name) for each in self.results for name in each.sampled]

    @functools.cached_property
    def varied(self) -> set[tuple[str, str]]:
        """The evaluators' names, and settings, that it has used with more than one value."""
        used = {(each.name, *pair) for each in self.evaluations for pair in each.settings.items()}
        counts = collections.Counter((name, key) for name, key, _ in used)
        return {pair for pair, count in counts.items() if count > 1}


@dataclasses.dataclass(frozen=True, eq=False)
class Evaluation:
    """What one evaluator that samples found with one step's weights."""

    run: Run
    result: results.Result
    name: str

    @property
    def metrics(self) -> dict[str, float]:
        return self.result.metrics[self.name]

    @property
    def headline(self) -> str:
        return next(iter(self.metrics))

    @property
    def step(self) -> int:
        return self.result.details["step"]

    @property
    def ema(self) -> bool:
        return self.result.details.get("ema", False)

    @property
    def model(self) -> str:
        """Whose weights answered."""
        return self.run.name + " (averaged weights)" * self.ema

    @functools.cached_property
    def label(self) -> str:
        """Its name and, if the run has used that name with other settings too, those."""
        varied = [key for key in self.settings if (self.name, key) in self.run.varied]
        settings = ", ".join(f"{key}={self.settings[key]}" for key in varied)
        return f"{self.name} ({settings})" if settings else self.name

    @property
    def sampler(self) -> str:
        return re.sub(r" at 0x\w+", "", self.result.details["samplers"][self.name])

    @functools.cached_property
    def settings(self) -> dict[str, str]:
        """The sampler's kind and fields, and the evaluator's options if they were recorded."""
        kind, _, fields = self.sampler.partition("(")
        own = dict(re.findall(r"(\w+)=([^,()]+)", fields))
        return {"sampler": kind} | own | self._setup.get("options", {})

    def differences(self, other: "Evaluation") -> list[str]:
        """The settings that both have, with different values."""
        return [key for key, x in self.settings.items() if other.settings.get(key, x) != x]

    @property
    def budget(self) -> int | None:
        """The most passes that its sampler may spend on a canvas."""
        steps = self.settings.get("steps", "")
        return self._setup.get("budget", int(steps) if steps.isdigit() else None)

    @functools.cached_property
    def rows(self) -> list[dict[str, Any]]:
        """Read only when asked for. The first release kept just the first evaluator's."""
        return self.result.rows(self.name)

    @property
    def predictions_file(self) -> str:
        return str(self.result.predictions(self.name).relative_to(self.run.folder))

    @functools.cached_property
    def data(self) -> Provenance:
        if "data" in self._setup:
            return Provenance(**self._setup["data"])
        # Earlier releases recorded no provenance, so it comes from the rows.
        rows, source, part = self.rows or self.result.rows(), self.result.details["dataset"], ""
        if source == "eval":
            path = self.run.record["config"].get("eval_ds", {}).get("bagz_path")
            source = path if path and isinstance(path, str) else "the config's own data"
            part = "going by the run's config, since the result does not say"
        fingerprint = provenance.fingerprint(map(rows_lib.example_of, rows))
        return Provenance(source=source, part=part, count=len(rows), fingerprint=fingerprint)

    @property
    def _setup(self) -> dict[str, Any]:
        return self.result.details.get("setups", {}).get(self.name, {})


def read_runs(folders: Sequence[epath.PathLike]) -> list[Run]:
    paths = dict.fromkeys(
        str(reach(str(each) if "://" in str(each) else os.path.abspath(each))) for each in folders
    )
    names = short_names(paths)
    return [_read(epath.Path(path), names[path], _colour(i)) for i, path in enumerate(paths)]


def short_names(paths: Iterable[str]) -> dict[str, str]:
    """For each, as few of its last parts as tell it from the others."""

    def endings(path: str) -> list[str]:
        parts = path.split("/")
        return ["/".join(parts[-count:]) for count in range(1, len(parts) + 1)]

    options = {path: endings(path) for path in paths}
    uses = collections.Counter(ending for each in options.values() for ending in each)
    return {path: next((x for x in each if uses[x] == 1), path) for path, each in options.items()}


def _colour(index: int) -> str:
    if index < len(_COLOURS):
        return _COLOURS[index]
    # Steps of the golden angle never come back to a hue.
    return f"hsl({index * 137.5 % 360:.1f}, 65%, {30 + 12 * (index % 3)}%)"


def _read(folder: epath.Path, name: str, colour: str) -> Run:
    found = results.read_results(folder)
    run = Run(
        name=name,
        colour=colour,
        folder=folder,
        record=(found and found[-1].details.get("run")) or results.read_record(folder),
        curves=results.read_curves(folder),
        held_out=results.read_held_out(folder),
        results=found,
        sweep=results.read_sweep(folder),
    )
    if not (run.curves or run.results or run.sweep):
        raise UserError(
            f"{folder} has no training figures, metrics.json or {results.SWEEP} to report."
        )
    return run
