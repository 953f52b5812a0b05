"""Runs that differ only in their seed, and their evaluations taken together.

A run that has no such twin is a group of one, so the sections need no second case.
"""

import collections
import dataclasses
import functools
import math
import re
import statistics
from collections.abc import Callable, Hashable, Iterable, Sequence

import numpy as np

from ...workdir.results import with_ema
from ..scorers.scores import ends_of, is_rate
from .folders import BEST
from .runs import (
    Evaluation,
    Run,
    differing_fields,
    field_text,
    field_title,
    labelled,
    varied_settings,
)
from .tables import Cell, metric, number, percent, without_intervals

_COLOURS = ("#2f6fed", "#e8710a", "#0f9d58", "#a142f4", "#e0392e", "#0891b2", "#e052a0", "#8a9a00")
_NO_EFFECT = re.compile(r"(evals\.[^.]+\.)?seed|evaluate_at_end|tracker")
_HISTORY = {"warm_start": "their first weights", "changes": "settings that changed in training"}
_TIMINGS = ("_per_second", "_ms", "_seconds")
_MOST_LISTED = 3
MOST_SETTINGS = 3  # In a name, or as columns of a table for reading.


@dataclasses.dataclass(frozen=True, eq=False)
class SeedGroup:
    """Runs with the same settings and data, each with another seed."""

    name: str
    runs: list[Run]
    is_named_by_settings: bool = False

    @property
    def colour(self) -> str:
        return self.runs[0].colour

    @property
    def seeds(self) -> str:
        return ", ".join(str(run.seed) for run in self.runs)

    @functools.cached_property
    def varied(self) -> set[tuple[str, str]]:
        """The pairs of an evaluator and a setting that a label must show."""
        every = (x for run in self.runs for x in (*run.evaluations, *run.other_evaluations))
        across = varied_settings(every)
        across = {(name, key) for name, key in across if key not in _own_keys(self.runs[0], name)}
        return across.union(*(run.varied for run in self.runs))

    @functools.cached_property
    def styles(self) -> dict[tuple[bool, str], int]:
        """A number for each evaluator's symbol and dashes, which it keeps in every chart."""
        every = sorted((x for run in self.runs for x in run.evaluations), key=lambda x: x.ema)
        keys = dict.fromkeys(map(self.style_key, every))
        return {key: index for index, key in enumerate(keys)}

    def style_key(self, evaluation: Evaluation) -> tuple[bool, str]:
        settings = evaluation.settings if len(self.runs) == 1 else _shared_settings(evaluation)
        return evaluation.ema, labelled(evaluation.name, settings, self.varied)

    def pool(self, evaluations: Iterable[Evaluation]) -> list["Pooled"]:
        """Joins those of different runs that have the same evaluator, settings and step.

        Evaluations with predictions must all be of one set.
        """

        def key(each: Evaluation) -> Hashable:
            step = BEST if each.run.choice == BEST else each.step
            data = None if each.name in each.result.sampled else each.dataset
            return each.name, each.headline, each.ema, step, data, *_shared_settings(each).items()

        def fits(each: Evaluation, others: list[Evaluation]) -> bool:
            return all(each.run is not other.run for other in others)

        by_key = collections.defaultdict(list)
        for each in evaluations:
            by_key[key(each)].append(each)
        pooled = []
        for own in by_key.values():
            # If a run was scored again, its latest result joins the others' latest.
            found = [Pooled(self, some[::-1]) for some in _gather(own[::-1], fits)[::-1]]
            pooled += sorted(found, key=lambda each: -each.count)
        return pooled


@dataclasses.dataclass(frozen=True, eq=False)
class Pooled:
    """One evaluator's figures over a group's seeds. With one seed, they are that run's own."""

    group: SeedGroup
    members: list[Evaluation]

    @property
    def first(self) -> Evaluation:
        """It stands for the others in all that they share, such as the sampler and the data."""
        return self.members[0]

    @property
    def name(self) -> str:
        return self.first.name

    @property
    def headline(self) -> str:
        return self.first.headline

    @property
    def count(self) -> int:
        return len(self.members)

    @property
    def model(self) -> str:
        return with_ema(self.group.name, self.first.ema)

    @property
    def label(self) -> str:
        return labelled(self.name, self.settings, self.group.varied)

    @property
    def style(self) -> int:
        return self.group.styles[self.group.style_key(self.first)]

    @property
    def steps(self) -> str:
        """The best step may be another for each seed."""
        low, high = (pick(each.step for each in self.members) for pick in (min, max))
        return f"{low:,}" if low == high else f"{low:,} to {high:,}"

    @property
    def machines(self) -> list[str]:
        return list(dict.fromkeys(each.result.details["hardware"] for each in self.members))

    @property
    def hardware(self) -> str:
        return " and ".join(self.machines)

    @functools.cached_property
    def settings(self) -> dict[str, str]:
        """Those that all of the seeds share."""
        own = self.first.settings.items()
        return {key: x for key, x in own if all(e.settings.get(key) == x for e in self.members)}

    def is_behind(self, others: Iterable["Pooled"]) -> bool:
        """Whether other seeds have been scored at a later step."""
        steps = (each.first.step for each in others if each.name == self.name)
        return self.first.run.choice != BEST and self.first.step < max(steps)

    def differences(self, other: "Pooled") -> list[str]:
        """The settings that both have, with different values."""
        return [key for key, x in self.settings.items() if other.settings.get(key, x) != x]

    @functools.cached_property
    def metrics(self) -> dict[str, float]:
        """The means. Over several seeds, an interval's ends are the lowest and highest value."""
        if self.count == 1:
            return self.first.metrics
        means = {}
        for name in without_intervals(self.first.metrics):
            if all(name in each.metrics for each in self.members):
                values = self._values(name)
                means[name] = statistics.mean(values)
                if ends_of(self.first.metrics, name):
                    means |= {f"{name}_low": min(values), f"{name}_high": max(values)}
        return means

    def spread(self, name: str) -> float | None:
        """The sample standard deviation over the seeds."""
        with np.errstate(invalid="ignore"):
            away = np.subtract(self._values(name), self.metrics[name])
        return math.sqrt(away @ away / (self.count - 1)) if self.count > 1 else None

    def is_rate(self, name: str) -> bool:
        return all(is_rate(each.metrics, name) for each in self.members)

    def cell(self, name: str, write: Callable[[float], str] = number) -> Cell:
        """One seed's figure has its 95% interval beneath, and a mean has its spread beside it."""
        if (spread := self.spread(name)) is None:
            return metric(self.metrics, name, write)
        mean = self.metrics[name]
        if self.is_mixed(name):
            return Cell("on mixed hardware")
        if self.is_rate(name):
            decimals = max(1, -math.floor(math.log10(100 * spread))) if spread > 1e-9 else 1
            return Cell(f"{percent(mean)} ± {100 * spread:.{decimals}f}")
        if not spread > 0:
            return Cell(write(mean))
        return Cell(f"{write(mean)} ± {number(spread) if spread >= 10 else f'{spread:.2g}'}")

    def is_mixed(self, name: str) -> bool:
        """Whether it is a timing from different machines, whose mean would be no machine's."""
        return name.endswith(_TIMINGS) and len(self.machines) > 1

    def _values(self, name: str) -> list[float]:
        return [math.nan if self.is_mixed(name) else x.metrics[name] for x in self.members]


def group_by_seed(runs: Sequence[Run]) -> list[SeedGroup]:
    """Also gives each run its group's colour."""
    # If a seed occurs twice, the order of the arguments must not decide which of the two counts.
    by_path = sorted(runs, key=lambda run: str(run.folder))
    found = (sorted(some, key=runs.index) for some in _gather(by_path, _is_another_seed))
    gathered = [
        [dataclasses.replace(run, colour=_colour(index)) for run in some]
        for index, some in enumerate(sorted(found, key=lambda some: runs.index(some[0])))
    ]
    fields = differing_settings([some[0] for some in gathered])
    groups = [_named(some, gathered, fields) for some in gathered]
    uses = collections.Counter(group.name for group in groups)
    return [x if uses[x.name] == 1 else SeedGroup(_listed(x.runs), x.runs) for x in groups]


def differing_settings(runs: Sequence[Run]) -> list[str]:
    """Returns the differing fields that can affect a result, apart from the seeds."""
    known = [run for run in runs if run.record["config"]]
    chosen = {f"evals.{run.searched}.sampler.threshold" for run in known if run.searched}
    fields = differing_fields(known) if known else []
    return [name for name in fields if name not in chosen and not _NO_EFFECT.fullmatch(name)]


def hidden_differences(groups: Sequence[SeedGroup]) -> list[str]:
    """Says in sentences what sets apart groups whose configs do not."""
    sentences = []
    for index, group in enumerate(groups):
        for other in groups[:index]:
            first, second = other.runs[0], group.runs[0]
            if (causes := _other_history(first, second)) and not differing_settings(
                [first, second]
            ):
                names = f"{other.name} and {group.name}"
                sentences.append(
                    f"{names} have the same config, but differ in {' and '.join(causes)}."
                )
                break
    return sentences


def _other_history(first: Run, second: Run) -> list[str]:
    """Compares what a record knows and a config does not show, as far as both have it."""

    def history(run: Run) -> dict[str, object]:
        prints = run.record.get("fingerprints", {})
        own = {f"the content of their {name}": mark for name, mark in prints.items()}
        return own | {
            words: run.record[key] for key, words in _HISTORY.items() if key in run.record
        }

    ours, theirs = history(first), history(second)
    return [name for name, value in ours.items() if theirs.get(name, value) != value]


def _is_another_seed(run: Run, others: list[Run]) -> bool:
    """A copy of a run, or another of its steps, is no further trial."""
    first = others[0]
    if None in (run.seed, first.seed) or run.seed in (each.seed for each in others):
        return False
    if (run.choice, run.is_workdir) != (first.choice, first.is_workdir):
        return False
    return not (_other_history(first, run) or differing_settings([first, run]))


def _gather[T](items: Iterable[T], fits: Callable[[T, list[T]], bool]) -> list[list[T]]:
    """Adds each item to the first list that it fits, or else starts a new one."""
    lists: list[list[T]] = []
    for item in items:
        if (home := next((each for each in lists if fits(item, each)), None)) is None:
            lists.append(home := [])
        home.append(item)
    return lists


def _own_keys(run: Run, evaluator: str) -> tuple[str, ...]:
    """The evaluator's settings that follow from the run's seed."""
    return ("seed", "threshold") if evaluator == run.searched else ("seed",)


def _shared_settings(evaluation: Evaluation) -> dict[str, str]:
    own = _own_keys(evaluation.run, evaluation.name)
    return {key: value for key, value in evaluation.settings.items() if key not in own}


def _named(runs: list[Run], gathered: list[list[Run]], fields: list[str]) -> SeedGroup:
    """Names seeds by the folder that only they are in, or by the settings that set them apart."""
    first, home = runs[0], runs[-1].folder.parent
    if len(runs) == 1:
        return SeedGroup(first.name, runs)
    choice = f"@{first.choice}" if first.choice else ""
    inside = {x.folder for some in gathered for x in some if home in (x.folder, x.folder.parent)}
    if inside == {run.folder for run in runs}:
        return SeedGroup(home.name + choice, runs)
    if not 0 < len(fields) <= MOST_SETTINGS:
        return SeedGroup(_listed(runs), runs)
    ends = [field_title(name).rpartition(".")[2] for name in fields]
    settings = []
    for name, end in zip(fields, ends, strict=True):
        is_clear = ends.count(end) == 1 and not end.isdigit()  # A number is an argument's place.
        settings.append(f"{end if is_clear else field_title(name)}={field_text(first, name)}")
    return SeedGroup(", ".join(settings) + choice, runs, is_named_by_settings=True)


def _listed(runs: list[Run]) -> str:
    if len(runs) > _MOST_LISTED:
        return f"{runs[0].name} and {len(runs) - 1} more"
    return " + ".join(run.name for run in runs)


def _colour(index: int) -> str:
    if index < len(_COLOURS):
        return _COLOURS[index]
    # Steps of the golden angle keep any number of hues well apart.
    return f"hsl({index * 137.5 % 360:.1f}, 60%, {42 + 7 * (index % 3)}%)"
