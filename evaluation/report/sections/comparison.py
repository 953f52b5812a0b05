"""What differs between runs: their settings, and their answers to the same examples."""

import dataclasses
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from .. import paired
from ..runs import Evaluation, Run
from ..sets import ExampleSet, Group
from ..tables import Cell, Table, percent
from . import settings


@dataclasses.dataclass(frozen=True)
class Comparison:
    tables: list[Table]
    notes: list[str]


class _Match(NamedTuple):
    first: Evaluation
    second: Evaluation
    pairs: paired.Pairs


def compare(runs: Sequence[Run], sets: Sequence[ExampleSet]) -> Comparison:
    tables, notes = settings.differences(runs)
    labels = {each.groups[0].first.data.fingerprint: each.label for each in sets}
    groups = [group for each in sets for group in each.groups]
    groups.sort(key=lambda group: (runs.index(group.first.run), group.first.ema))
    matches = [
        match for index, group in enumerate(groups) for match in _matches(groups[:index], group)
    ]
    if matches:
        caption = (
            "A change is in percentage points, with an approximate 95% interval beneath. "
            f"{paired.HOW_MARKED} The test is of these weights; another training seed may give "
            "another change."
        )
        tables.append(Table("On the same examples", [_row(x, labels) for x in matches], 3, caption))

    tested = {each for match in matches for each in (match.first, match.second)}
    untested = [
        f"{group.first.model}: {', '.join(names)} on {labels[group.first.data.fingerprint]}"
        for group in groups
        if (names := [each.label for each in group.evaluations if each not in tested])
    ]
    if untested and len(runs) > 1:
        notes.append(
            "No paired test, for want of another run with the same evaluator, metric and "
            f"examples: {'; '.join(untested)}."
        )
    return Comparison(tables, notes)


def _matches(earlier: Sequence[Group], group: Group) -> list[_Match]:
    """Each evaluator against its namesake in the first other model that shares examples."""
    own = group.first

    def unlike(other: Group) -> tuple[bool, bool]:
        return other.first.data.fingerprint != own.data.fingerprint, other.first.ema != own.ema

    bases = sorted((each for each in earlier if each.first.model != own.model), key=unlike)
    found = [
        _first_match((x for base in bases for x in _namesakes(base, each)), each)
        for each in group.evaluations
    ]
    # The cards' figures are compared too, whatever their evaluators are called.
    headlines = _first_match((base.first for base in bases), own)
    return list(dict.fromkeys(filter(None, [headlines, *found])))


def _first_match(candidates: Iterable[Evaluation], second: Evaluation) -> _Match | None:
    for first in candidates:
        if pairs := paired.pair(first, second):
            return _Match(first, second, pairs)
    return None


def _namesakes(group: Group, evaluation: Evaluation) -> list[Evaluation]:
    named = [each for each in group.evaluations if each.name == evaluation.name]
    return sorted(named, key=lambda each: len(each.differences(evaluation)))


def _row(match: _Match, labels: Mapping[str, str]) -> dict[str, Cell | str]:
    first, second, pairs = match

    def side(each: Evaluation, other: Evaluation) -> Cell:
        own = [f"{key}={each.settings[key]}" for key in each.differences(other)]
        note = ", ".join([each.name, f"step {each.step:,}", *own])
        return Cell(each.model, note, colour=each.run.colour)

    shared = ""
    if first.data.fingerprint != second.data.fingerprint:
        shared = f"{pairs.count:,} shared with {labels[first.data.fingerprint]}"
    elif pairs.count < second.data.count:
        shared = f"{pairs.count:,} distinct"
    rates = [(pairs.both + only) / pairs.count for only in (pairs.only_first, pairs.only_second)]
    return {
        "From": side(first, second),
        "To": side(second, first),
        "Examples": Cell(labels[second.data.fingerprint], shared),
        paired.what_is_tested(first): " → ".join(map(percent, rates)),
        "Change": pairs.change,
        "Gained, lost": Cell(f"{pairs.only_second:,}, {pairs.only_first:,}", pairs.p_text),
    }
