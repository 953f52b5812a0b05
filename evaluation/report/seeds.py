"""Groups the runs that differ only in their seed.

A run that has no such twin is a group of one, so the sections need no second case.
"""

import collections
import dataclasses
import functools
import re
from collections.abc import Callable, Iterable, Sequence

from .runs import (
    Evaluation,
    Run,
    differing_fields,
    field_text,
    field_title,
    labelled,
    varied_settings,
)

_COLOURS = ("#2f6fed", "#e8710a", "#0f9d58", "#a142f4", "#e0392e", "#0891b2", "#e052a0", "#8a9a00")
_NO_EFFECT = re.compile(r"(evals\.[^.]+\.)?seed|evaluate_at_end|tracker")
_HISTORY = {"warm_start": "their first weights", "changes": "settings that changed in training"}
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
        settings = evaluation.settings if len(self.runs) == 1 else shared_settings(evaluation)
        return evaluation.ema, labelled(evaluation.name, settings, self.varied)


def group_by_seed(runs: Sequence[Run]) -> list[SeedGroup]:
    """Also gives each run its group's colour."""
    # If a seed occurs twice, the order of the arguments must not decide which of the two counts.
    by_path = sorted(runs, key=lambda run: str(run.folder))
    found = (sorted(some, key=runs.index) for some in gather(by_path, _is_another_seed))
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
            causes = " and ".join(_other_history(first, second))
            if causes and not differing_settings([first, second]):
                names = f"{other.name} and {group.name}"
                sentences.append(f"{names} have the same config, but differ in {causes}.")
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


def gather[T](items: Iterable[T], fits: Callable[[T, list[T]], bool]) -> list[list[T]]:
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


def shared_settings(evaluation: Evaluation) -> dict[str, str]:
    """Returns the settings that another seed's evaluation must have too."""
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
