"""The folders of a report, as runs and their evaluations."""

import collections
import dataclasses
import functools
import re
from collections.abc import Iterable, Sequence
from typing import Any

from etils import epath

from ...common.errors import UserError
from ...common.storage.files import absolute, reach
from ...common.trees import Json
from ...workdir import results
from ...workdir.folder import Workdir
from ..provenance import Provenance

_COLOURS = ("#2563eb", "#e8710a", "#0f9d58", "#a142f4", "#d93025", "#0891b2", "#e052a0", "#8a9a00")
_GRID = re.compile(r"[0-9]{16}|[0-9]{81}")
_NO_RECORD: Json = {"config": {}, "links": {}, "versions": {}, "too_long": {}}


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
        """The config's evaluators come first, in its order, and then the others, latest first."""
        places = {name: i for i, name in enumerate(self.record["config"].get("evals") or ())}
        found = [Evaluation(self, each, name) for each in self.results for name in each.sampled]
        last = {each.name: each.step for each in found}
        return sorted(found, key=lambda e: (places.get(e.name, len(places)), -last[e.name]))

    @functools.cached_property
    def styles(self) -> dict[tuple[bool, str], int]:
        """A number for each evaluator's symbol and dashes, which it keeps in every chart."""
        keys = ((each.ema, each.label) for each in sorted(self.evaluations, key=lambda e: e.ema))
        return {key: index for index, key in enumerate(dict.fromkeys(keys))}

    @functools.cached_property
    def varied(self) -> set[tuple[str, str]]:
        """The pairs of an evaluator and a setting that this run has used with several values."""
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
        return self.result.step

    @property
    def ema(self) -> bool:
        return self.result.details["ema"]

    @property
    def model(self) -> str:
        """The name of the weights that answered."""
        return results.with_ema(self.run.name, self.ema)

    @functools.cached_property
    def label(self) -> str:
        """The evaluator's name, with the settings in which its results in this run differ."""
        varied = [key for key in self.settings if (self.name, key) in self.run.varied]
        settings = ", ".join(f"{key}={self.settings[key]}" for key in varied)
        return f"{self.name} ({settings})" if settings else self.name

    @property
    def sampler(self) -> str:
        return self.result.details["samplers"][self.name]

    @property
    def settings(self) -> dict[str, str]:
        return self._setup["settings"]

    def differences(self, other: "Evaluation") -> list[str]:
        """The settings that both have, with different values."""
        return [key for key, x in self.settings.items() if other.settings.get(key, x) != x]

    @property
    def budget(self) -> int | None:
        """The most passes that its sampler may spend on a canvas."""
        return self._setup["budget"]

    @functools.cached_property
    def rows(self) -> list[dict[str, Any]]:
        """The predictions. There are none if their file is missing."""
        return self.result.rows(self.name)

    @functools.cached_property
    def is_sudoku(self) -> bool:
        """Whether the predictions are of grids. A row's keys are its scorer's choice."""
        row = self.rows[0] if self.rows else {}
        return "solution" in row and bool(_GRID.fullmatch(str(row.get("puzzle"))))

    @functools.cached_property
    def examples(self) -> list[results.Example]:
        """One example for each row, or none if they are not known."""
        found = self.result.examples(self.name)
        return found if len(found) >= len(self.rows) else []

    @functools.cached_property
    def verdicts(self) -> dict[object, bool]:
        """Whether each example was right. An unknown example is keyed by its place in the set."""
        keys: Iterable[object] = self.examples or (
            (self.data.fingerprint, index) for index in range(len(self.rows))
        )
        return {key: bool(row["correct"]) for key, row in zip(keys, self.rows, strict=False)}

    @property
    def style(self) -> int:
        return self.run.styles[self.ema, self.label]

    @property
    def predictions_file(self) -> str:
        return str(self.result.predictions(self.name).relative_to(self.run.folder))

    @functools.cached_property
    def data(self) -> Provenance:
        return Provenance(**self._setup["data"])

    @property
    def _setup(self) -> Json:
        return self.result.details["setups"][self.name]


def clues_of(row: dict[str, Any]) -> int:
    return len(row["puzzle"]) - row["puzzle"].count("0")


def read_runs(folders: Sequence[epath.PathLike | Workdir]) -> list[Run]:
    """A folder may be given as `DIR@STEP`, to take only that step's results."""
    opened = {str(each): each for each in folders if isinstance(each, Workdir)}
    paths = dict.fromkeys(str(reach(absolute(str(each)))) for each in folders)
    names = short_names(paths)
    return [_read(path, opened.get(path), names[path], _colour(i)) for i, path in enumerate(paths)]


def split_step(path: str) -> tuple[epath.Path, int | None]:
    found = re.fullmatch(r"(.+)@([0-9]+)", path, re.DOTALL)
    if not found or reach(path).exists():
        return epath.Path(path), None
    return epath.Path(found[1]), int(found[2])


def short_names(paths: Iterable[str]) -> dict[str, str]:
    """Names each path by as few of its last parts as tell it from the others."""

    def endings(path: str) -> list[str]:
        parts = path.split("/")
        return ["/".join(parts[-count:]) for count in range(1, len(parts) + 1)]

    options = {path: endings(path) for path in paths}
    uses = collections.Counter(ending for each in options.values() for ending in each)
    return {path: next((x for x in each if uses[x] == 1), path) for path, each in options.items()}


def _colour(index: int) -> str:
    if index < len(_COLOURS):
        return _COLOURS[index]
    # Steps of the golden angle keep any number of hues well apart.
    return f"hsl({index * 137.5 % 360:.1f}, 65%, {30 + 12 * (index % 3)}%)"


def _read(path: str, workdir: Workdir | None, name: str, colour: str) -> Run:
    folder, step = split_step(path)
    workdir = workdir or Workdir(folder)
    found = workdir.results()
    if step is not None:
        steps = sorted({each.step for each in found})
        if step not in steps:
            raise UserError(
                f"{folder} has no results for step {step}; it has {steps or 'none'}. Run "
                f"`diffcanvas eval --step={step}` on it first."
            )
        found = [each for each in found if each.step == step]
    record = workdir.record.for_report() if workdir.record else _NO_RECORD
    run = Run(
        name=name,
        colour=colour,
        folder=folder,
        record=(found and found[-1].details["run"]) or record,
        curves=workdir.curves(),
        held_out=workdir.held_out(),
        results=found,
        sweep=workdir.sweep(),
    )
    if not (run.curves or run.results or run.sweep):
        raise UserError(f"{folder} has no training figures, metrics.json or sweep.json to report.")
    return run
