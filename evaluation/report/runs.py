"""What a report knows of one run: its settings, its logs and its evaluations."""

import collections
import dataclasses
import functools
import json
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from etils import epath

from ...common.trees import Json, by_name, is_under
from ...workdir import results
from ..provenance import Provenance

UNSET = "not set"
_GRID = re.compile(r"[0-9]{16}|[0-9]{81}")
_WEIGHTIEST = ("aux", "schedules", "seed", "num_train_steps", "warm_start", "model", "optimizer")


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class Run:
    """A workdir, or an `--out` folder.

    Attributes:
      choice: what followed the `@` in its name: a step, "best", or nothing.
      colour: the same for all of the runs that differ only in their seed.
    """

    name: str
    folder: epath.Path
    is_workdir: bool
    choice: str
    record: dict[str, Any]
    curves: list[dict[str, float]]
    held_out: list[dict[str, float]]
    attempts: list[dict[str, Any]]
    results: list[results.Result]
    sweep: dict[str, Any] | None
    colour: str = ""

    @property
    def seed(self) -> int | None:
        """Kauldron's default is 0. It is unknown without a record."""
        return config.get("seed", 0) if (config := self.record["config"]) else None

    @property
    def is_empty(self) -> bool:
        return not (self.curves or self.results or self.sweep)

    @property
    def searched(self) -> str | None:
        """The evaluator whose threshold the run chose for itself."""
        search = self.record["config"].get("threshold_search")
        return search.get("evaluator", "diffusion") if search else None

    @functools.cached_property
    def fields(self) -> dict[str, Any]:
        """Its config and its libraries' versions, by dotted names."""
        return by_name(self.record["config"] | {"versions": self.record["versions"]})

    @functools.cached_property
    def copies(self) -> list[str]:
        """The fields that only follow another, or that hold an object for the second time."""
        seen = set()

        def visit(node: dict[str, Any], path: str) -> Iterator[str]:
            for key, child in node.items():
                if not isinstance(child, dict):
                    continue
                if (identity := child.get("__id__", path + key)) in seen:
                    yield path + key
                else:
                    seen.add(identity)
                    yield from visit(child, f"{path}{key}.")

        followers = (name for names in self.record["links"].values() for name in names)
        return [*followers, *visit(self.record["config"], "")]

    @functools.cached_property
    def evaluations(self) -> list["Evaluation"]:
        """Of those that sample. The config's come in its order, and then others, latest first."""
        places = {name: i for i, name in enumerate(self.record["config"].get("evals") or ())}
        found = [Evaluation(self, each, name) for each in self.results for name in each.sampled]
        last = {each.name: each.step for each in found}
        return sorted(found, key=lambda e: (places.get(e.name, len(places)), -last[e.name]))

    @functools.cached_property
    def other_evaluations(self) -> list["Evaluation"]:
        """Of the evaluators that have no predictions, such as a likelihood or a task of lm-eval."""
        return [
            Evaluation(self, result, name)
            for result in self.results
            for name, metrics in result.metrics.items()
            if metrics and name not in result.sampled
        ]

    @functools.cached_property
    def varied(self) -> set[tuple[str, str]]:
        return varied_settings(self.evaluations)


@dataclasses.dataclass(frozen=True, eq=False)
class Evaluation:
    """What one evaluator found with one step's weights. Only one that samples has rows."""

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
    def dataset(self) -> str:
        return self.result.details["dataset"]

    @property
    def ema(self) -> bool:
        return self.result.details["ema"]

    @property
    def model(self) -> str:
        """The name of the weights that answered."""
        return results.with_ema(self.run.name, self.ema)

    @property
    def label(self) -> str:
        """The evaluator's name, with the settings in which its results in this run differ."""
        return labelled(self.name, self.settings, self.run.varied)

    @property
    def sampler(self) -> str:
        return self.result.details["samplers"][self.name]

    @property
    def settings(self) -> dict[str, str]:
        return self.result.settings(self.name)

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
    def predictions_file(self) -> str:
        return str(self.result.predictions(self.name).relative_to(self.run.folder))

    @functools.cached_property
    def data(self) -> Provenance:
        return Provenance(**self._setup["data"])

    @property
    def _setup(self) -> Json:
        return self.result.details["setups"][self.name]


def varied_settings(evaluations: Iterable[Evaluation]) -> set[tuple[str, str]]:
    """Returns the pairs of an evaluator and a setting that has had several values."""
    used = {(each.name, *pair) for each in evaluations for pair in each.settings.items()}
    counts = collections.Counter((name, key) for name, key, _ in used)
    return {pair for pair, count in counts.items() if count > 1}


def labelled(name: str, settings: dict[str, str], varied: set[tuple[str, str]]) -> str:
    shown = ", ".join(f"{key}={value}" for key, value in settings.items() if (name, key) in varied)
    return f"{name} ({shown})" if shown else name


def differing_fields(runs: Sequence[Run]) -> list[str]:
    """Returns the fields in which runs differ, the weightiest first, without mere copies."""

    def differs(name: str) -> bool:
        first, *others = (run.fields.get(name, UNSET) for run in runs)
        if name == "workdir" or all(value == first for value in others):
            return False
        return not all(is_under(name, run.copies) for run in runs if name in run.fields)

    def rank(name: str) -> int:
        places = (i for i, field in enumerate(_WEIGHTIEST) if is_under(name, [field]))
        return next(places, len(_WEIGHTIEST))

    names = dict.fromkeys(name for run in runs for name in run.fields)
    return sorted(filter(differs, names), key=rank)


def field_title(name: str) -> str:
    return name.removesuffix(".__qualname__").removesuffix(".__const__")


def field_text(run: Run, name: str) -> str:
    value = run.fields.get(name, UNSET)
    return value if value and isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def clues_of(row: dict[str, Any]) -> int:
    return len(row["puzzle"]) - row["puzzle"].count("0")
