"""What differs between runs: their settings, and their answers to the same examples."""

import dataclasses
import functools
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from .. import paired
from ..pooled import Pooled
from ..seeds import SeedGroup
from ..sets import ExampleSet, Model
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
    labels = {_fingerprint(each.models[0].leading): each.label for each in sets}
    models = [model for each in sets for model in each.models]
    models.sort(key=lambda x: (seeded.index(x.leading.group), x.leading.first.ema))
    if matches := _matches(models):
        caption = "A change is in percentage points, with an approximate 95% interval beneath. "
        caption += paired.how_marked(match.change for match in matches)
        tables.append(Table("On the same examples", [_row(x, labels) for x in matches], 3, caption))

    tested = {each for match in matches for each in (match.first, match.second)}
    untested = [x for model in models for x in model.current if x not in tested]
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


def _matches(models: Sequence[Model]) -> list[_Match]:
    """Each evaluation seeks its own partner, so two runs get the same tests in either order."""
    every, leading = [x for model in models for x in model.current], [x.leading for x in models]
    place = {each: index for index, each in enumerate(every)}
    groups = list(dict.fromkeys(each.group for each in every))
    change = functools.cache(paired.change)

    def nearest(own: Pooled, candidates: Iterable[Pooled]) -> _Match | None:
        def distance(other: Pooled) -> tuple[bool, bool, int, int]:
            return (
                _fingerprint(other) != _fingerprint(own),
                other.first.ema != own.first.ema,
                groups.index(other.group),
                len(other.differences(own)),
            )

        for other in sorted(candidates, key=distance):
            first, second = sorted((own, other), key=place.__getitem__)
            if found := change(first, second):
                return _Match(first, second, found)
        return None

    # The cards' figures are compared too, whatever their evaluators are called.
    found = [nearest(own, (x for x in leading if x.group is not own.group)) for own in leading]
    for own in every:
        namesakes = [each for each in every if each.name == own.name]
        found.append(nearest(own, (x for x in namesakes if x.group is not own.group)))
        if own.first.ema:
            trained = (x for x in namesakes if x.group is own.group and not x.first.ema)
            found.append(nearest(own, trained))
    return sorted(dict.fromkeys(filter(None, found)), key=lambda match: place[match.second])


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
