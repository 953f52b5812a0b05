"""What differs between runs: their settings, and their answers to the same examples."""

import collections
import dataclasses
import math
from collections.abc import Iterator, Sequence
from typing import Any

from . import settings, terms
from .rows import example_of
from .runs import Evaluation, Run
from .sets import ExampleSet, Group
from .tables import Cell, Table, noise_mark, percent

HOW_MARKED = (
    "It is marked as noise if p is 0.05 or more by McNemar's exact test: p is the chance of so "
    "uneven a split of the examples that just one side got right, if the two were equally good."
)


@dataclasses.dataclass(frozen=True)
class Pairs:
    """How many shared examples there are, and how many were right for both sides or for one."""

    count: int
    both: int
    only_first: int
    only_second: int

    @property
    def p(self) -> float:
        """McNemar's exact test, two-sided."""
        from scipy import special

        fewer, more = sorted((self.only_first, self.only_second))
        return min(1.0, 2 * float(special.bdtr(fewer, fewer + more, 0.5))) if more else 1.0

    @property
    def interval(self) -> tuple[float, float]:
        """Of the change, at 95%: Wald's, with one more example on each side (Bonett and Price)."""
        lost, won = ((n + 1) / (self.count + 2) for n in (self.only_first, self.only_second))
        spread = 1.959964 * math.sqrt((lost + won - (won - lost) ** 2) / (self.count + 2))
        return max(won - lost - spread, -1), min(won - lost + spread, 1)

    @property
    def change(self) -> Cell:
        points = 100 * (self.only_second - self.only_first) / self.count
        decimals = 2 if self.count > 1000 else 1
        ends = " to ".join(f"{100 * end:+.{decimals}f}" for end in self.interval)
        return Cell(f"{points:+.{decimals}f}", ends, noise_mark(is_noise=self.p >= 0.05))

    @property
    def p_text(self) -> str:
        return "p < 0.001" if self.p < 0.001 else f"p = {self.p:.3f}"


@dataclasses.dataclass(frozen=True)
class Comparison:
    tables: list[Table]
    notes: list[str]


def compare(runs: Sequence[Run], sets: Sequence[ExampleSet]) -> Comparison:
    tables, notes = settings.differences(runs)
    labels = {group: each.label for each in sets for group in each.groups}
    groups = sorted(labels, key=lambda group: (runs.index(group.first.run), group.first.ema))
    rows = []
    for index, group in enumerate(groups):
        found = _against_an_earlier(groups[:index], group)
        rows += [_row(labels[base], labels[group], *each) for base, *each in found]
        if not found and any(each.first.run is not group.first.run for each in groups[:index]):
            notes.append(
                f"{group.first.model} on {labels[group]} has no paired test: no earlier run was "
                "judged on any of those examples by the same metric."
            )
    if rows:
        caption = (
            f"A change is in percentage points, with its 95% interval beneath. {HOW_MARKED} "
            "The test is of these weights; another training seed may give another change."
        )
        tables.append(Table("On the same examples", rows, 3, caption))
    return Comparison(tables, notes)


def pair(first: Evaluation, second: Evaluation) -> Pairs | None:
    """None if they share no example, or if `correct` means another thing to each."""
    if first.headline != second.headline or not (first.rows and second.rows):
        return None
    if first.data.fingerprint == second.data.fingerprint:
        both = list(zip(first.rows, second.rows, strict=False))
    else:
        theirs = dict(_keyed(second))
        both = [(row, theirs[key]) for key, row in _keyed(first) if key in theirs]
    counts = collections.Counter((bool(a["correct"]), bool(b["correct"])) for a, b in both)
    found = Pairs(len(both), counts[True, True], counts[True, False], counts[False, True])
    return found if both else None


def _keyed(evaluation: Evaluation) -> Iterator[tuple[object, dict[str, Any]]]:
    """An example's second copy goes with the other side's second."""
    seen = collections.Counter[tuple[str, ...]]()
    for row in evaluation.rows:
        if example := example_of(row):
            seen[example] += 1
            yield (example, seen[example]), row


def _against_an_earlier(earlier: Sequence[Group], group: Group) -> list[Any]:
    """With the first other model that shares examples; if possible, on the same set."""
    own = group.first

    def unlike(other: Group) -> tuple[bool, bool]:
        return other.first.data.fingerprint != own.data.fingerprint, other.first.ema != own.ema

    for base in sorted((each for each in earlier if each.first.model != own.model), key=unlike):
        matched = [(a, b) for b in group.evaluations if (a := _namesake(base, b))]
        found = [(base, a, b, pair(a, b)) for a, b in matched or [(base.first, own)]]
        if found := [each for each in found if each[-1]]:
            return found
    return []


def _namesake(group: Group, evaluation: Evaluation) -> Evaluation | None:
    named = [each for each in group.evaluations if each.name == evaluation.name]
    return min(named, key=lambda each: len(each.differences(evaluation)), default=None)


def _row(
    first_set: str, second_set: str, first: Evaluation, second: Evaluation, pairs: Pairs
) -> dict[str, Cell | str]:
    def side(each: Evaluation, other: Evaluation) -> Cell:
        own = [f"{key}={each.settings[key]}" for key in each.differences(other)]
        note = ", ".join([each.name, f"step {each.step:,}", *own])
        return Cell(each.model, note, colour=each.run.colour)

    shared = f"{pairs.count:,} shared with {first_set}" if first_set != second_set else ""
    rates = [(pairs.both + only) / pairs.count for only in (pairs.only_first, pairs.only_second)]
    return {
        "From": side(first, second),
        "To": side(second, first),
        "Examples": Cell(second_set, shared),
        terms.title(first.headline): " → ".join(map(percent, rates)),
        "Change": pairs.change,
        "Gained, lost": Cell(f"{pairs.only_second:,}, {pairs.only_first:,}", pairs.p_text),
    }
