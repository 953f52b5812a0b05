"""What differs between runs: their settings, and their answers to the same examples."""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from .. import paired
from ..seeds import Pooled, SeedGroup
from ..sets import ExampleSet, Group
from ..tables import Cell, Table, percent
from . import settings


@dataclasses.dataclass(frozen=True)
class Comparison:
    tables: list[Table]
    notes: list[str]


class _Match(NamedTuple):
    first: Pooled
    second: Pooled
    change: paired.Change


def compare(seeded: Sequence[SeedGroup], sets: Sequence[ExampleSet]) -> Comparison:
    tables, notes = settings.differences(seeded)
    labels = {_fingerprint(each.groups[0].leading): each.label for each in sets}
    groups = [group for each in sets for group in each.groups]
    groups.sort(key=lambda x: (seeded.index(x.leading.group), x.leading.first.ema))
    if matches := _matches(groups):
        caption = "A change is in percentage points, with an approximate 95% interval beneath. "
        caption += paired.how_marked(match.change for match in matches)
        tables.append(Table("On the same examples", [_row(x, labels) for x in matches], 3, caption))

    tested = {each for match in matches for each in (match.first, match.second)}
    untested = [x for group in groups for x in group.evaluations if x not in tested]
    reasons = {
        True: "another run's predictions with the same evaluator, metric and examples",
        False: "their own saved predictions",
    }
    for has_rows, reason in reasons.items() if len(seeded) > 1 else ():
        names = [
            f"{each.model}: {each.label} on {labels[_fingerprint(each)]}"
            for each in untested
            if all(member.rows for member in each.members) == has_rows
        ]
        if names:
            notes.append(f"No paired test, for want of {reason}: {'; '.join(names)}.")
    return Comparison(tables, notes)


def _matches(groups: Sequence[Group]) -> list[_Match]:
    """Pairs each evaluator with its namesake in the first earlier model that shares examples.

    One that is then left over looks among the later models.
    """
    change = functools.cache(paired.change)

    def match(first: Pooled, second: Pooled) -> list[_Match]:
        return [_Match(first, second, found)] if (found := change(first, second)) else []

    def namesakes(first: Group, second: Group, name: str) -> list[_Match]:
        """A name may have results with several settings. Each gets its nearest on either side."""
        ours, theirs = ([x for x in own.evaluations if x.name == name] for own in (first, second))
        found = [each for x in ours for y in theirs for each in match(x, y)]
        found.sort(key=lambda each: len(each.first.differences(each.second)))
        nearest = (next((m for m in found if x in m[:2]), None) for x in (*theirs, *ours))
        return list(filter(None, nearest))

    headlines, by_name = {}, dict[Group, list[_Match]]()
    for index, group in enumerate(groups):
        bases = _others(groups[:index], group)
        # The cards' figures are compared too, whatever their evaluators are called.
        headlines[group] = next(filter(None, (match(x.leading, group.leading) for x in bases)), [])
        by_name[group] = []
        for name in dict.fromkeys(each.name for each in group.evaluations):
            by_name[group] += next(filter(None, (namesakes(x, group, name) for x in bases)), [])
    tested = {each for own in by_name.values() for found in own for each in found[:2]}
    for index, group in enumerate(groups):
        later = _others(groups[index + 1 :], group)
        for name in dict.fromkeys(x.name for x in group.evaluations if x not in tested):
            by_name[group] += next(filter(None, (namesakes(group, x, name) for x in later)), [])
    return list(dict.fromkeys(x for group in groups for x in (*headlines[group], *by_name[group])))


def _others(groups: Sequence[Group], group: Group) -> list[Group]:
    """Returns the other models' groups, with those on the same set and kind of weights first."""
    own = group.leading

    def unlike(other: Group) -> tuple[bool, bool]:
        theirs = other.leading
        return _fingerprint(theirs) != _fingerprint(own), theirs.first.ema != own.first.ema

    return sorted((each for each in groups if each.leading.model != own.model), key=unlike)


def _fingerprint(pooled: Pooled) -> str:
    return pooled.first.data.fingerprint


def _row(match: _Match, labels: Mapping[str, str]) -> dict[str, Cell | str]:
    first, second, change = match

    def side(each: Pooled, other: Pooled) -> Cell:
        own = [f"{key}={each.settings[key]}" for key in each.differences(other)]
        note = ", ".join([each.name, f"step {each.steps}", *own])
        return Cell(each.model, note, colour=each.group.colour)

    shared = ""
    if _fingerprint(first) != _fingerprint(second):
        shared = f"{change.count:,} shared with {labels[_fingerprint(first)]}"
    elif change.count < second.first.data.count:
        shared = f"{change.count:,} distinct"
    row: dict[str, Cell | str] = {
        "From": side(first, second),
        "To": side(second, first),
        "Examples": Cell(labels[_fingerprint(second)], shared),
        paired.what_is_tested(first): " → ".join(map(percent, change.rates)),
        "Change": change.cell,
    }
    if pairs := change.pairs:
        counts = f"{pairs.only_second:,}, {pairs.only_first:,}"
        return row | {"Gained, lost": Cell(counts, change.p_text)}
    return row | {"Seeds": Cell(f"{first.count}, {second.count}", change.p_text)}
