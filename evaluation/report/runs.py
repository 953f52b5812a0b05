"""The folders of a report, as runs and their evaluations."""

import collections
import dataclasses
import functools
import re
from collections.abc import Iterable, Sequence
from typing import Any

from etils import epath

from ...common.errors import UserError
from ...common.files import absolute, reach
from .. import provenance, results
from ..provenance import Provenance
from .predictions import example_of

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
        """The config's evaluators in its order, then others from the latest; each by step."""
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
        """For a result of an earlier release, only what its sampler's description gives."""
        kind, _, fields = self.sampler.partition("(")
        described = {"sampler": kind} | dict(re.findall(r"(\w+)=([^,()]+)(?=[,)])", fields))
        return self._setup.get("settings", described)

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

    @functools.cached_property
    def examples(self) -> list[provenance.Example]:
        """One for each row, or none if they are not known."""
        if (saved := self.result.examples(self.name)) and len(saved) == len(self.rows):
            return saved
        found = [example for row in self.rows or self.result.rows() if (example := example_of(row))]
        return found if len(found) >= len(self.rows) else []

    @functools.cached_property
    def verdicts(self) -> dict[object, bool]:
        """Whether it got each example right. One that is not known goes by its place in its set."""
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
        if "data" in self._setup:
            return Provenance(**self._setup["data"])
        # Earlier releases recorded no provenance, so it comes from the rows.
        count = len(self.rows or self.result.rows())
        source, part = self.result.details["dataset"], ""
        # Without its examples, a set is never taken for another run's or another file's.
        mark = provenance.fingerprint(self.examples or [(str(self.run.folder), source, str(count))])
        if source == "eval":
            path = self.run.record["config"].get("eval_ds", {}).get("bagz_path")
            source = path if path and isinstance(path, str) else "the config's own data"
            part = "going by the run's config, since the result does not say"
        return Provenance(source=source, part=part, count=count, fingerprint=mark)

    @property
    def _setup(self) -> dict[str, Any]:
        return self.result.details.get("setups", {}).get(self.name, {})


def read_runs(folders: Sequence[epath.PathLike]) -> list[Run]:
    """A folder may be given as `DIR@STEP`, for just that step's results."""
    paths = dict.fromkeys(str(reach(absolute(each))) for each in folders)
    names = short_names(paths)
    return [_read(path, names[path], _colour(i)) for i, path in enumerate(paths)]


def split_step(path: str) -> tuple[epath.Path, int | None]:
    found = re.fullmatch(r"(.+)@([0-9]+)", path, re.DOTALL)
    if not found or reach(path).exists():
        return epath.Path(path), None
    return epath.Path(found[1]), int(found[2])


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
    # Steps of the golden angle keep any number of hues well apart.
    return f"hsl({index * 137.5 % 360:.1f}, 65%, {30 + 12 * (index % 3)}%)"


def _read(path: str, name: str, colour: str) -> Run:
    folder, step = split_step(path)
    found = results.read_results(folder)
    if step is not None:
        steps = sorted({each.details["step"] for each in found})
        if step not in steps:
            raise UserError(
                f"{folder} has no results for step {step}; it has {steps or 'none'}. Run "
                f"`diffcanvas eval --step={step}` on it first."
            )
        found = [each for each in found if each.details["step"] == step]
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
