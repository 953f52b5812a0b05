"""A set's charts: accuracy against the budget, speed, clues and training."""

import collections
import re
from collections.abc import Callable, Iterable, Mapping, Sequence

from ....common.intervals import wilson
from ...scorers.scores import ends_of, is_rate
from .. import terms
from ..charts import Axis, Chart, Point, Series, chart
from ..runs import Evaluation, clues_of
from ..sets import ExampleSet, Group

_RANGES = 5  # As many as a phone has room to label.
_LEAST_IN_A_RANGE = 10


def charts(examples: ExampleSet) -> list[Chart]:
    """Evaluators with different headline metrics get charts of their own."""
    everything = [each for group in examples.groups for each in group.history]
    found = []
    for headline, metrics in {each.headline: each.metrics for each in everything}.items():
        groups = [_scored_by(headline, group) for group in examples.groups]
        y = Axis(terms.title(headline), percent=is_rate(metrics, headline), zero=False)
        found += [*_by_budget(groups, y), *_trade_offs(groups, y), *_by_checkpoint(groups, y)]
    return _by_clues(examples.groups) + found


def _scored_by(headline: str, group: Group) -> Group:
    both = (group.history, group.evaluations)
    return Group(*([each for each in part if each.headline == headline] for part in both))


def _point(each: Evaluation, x: float, note: str = "") -> Point:
    low, high = ends_of(each.metrics, each.headline) or (None, None)
    return Point(x, each.metrics[each.headline], low, high, note)


def _lines(
    groups: Sequence[Group], x: Callable[[Evaluation], float | None], varied: str
) -> list[Series]:
    """A point for each evaluator. Those that differ just in the `varied` settings are joined."""
    families = collections.defaultdict(list)
    for each in (each for group in groups for each in group.evaluations):
        if (value := x(each)) is not None:
            sampler = re.sub(rf"\b({varied})=[^,)]*", "", each.sampler)
            rest = [pair for pair in each.settings.items() if not re.fullmatch(varied, pair[0])]
            families[each.model, each.step, sampler, *rest].append((value, each))
    lines = []
    for members in families.values():
        members.sort(key=lambda member: member[0])
        first, names = members[0][1], ", ".join(each.label for _, each in members)
        points = [_point(each, value, _named(each)) for value, each in members]
        style = min(each.style for _, each in members)
        lines.append(Series(f"{first.model}: {names}", first.run.colour, points, style=style))
    return lines


def _named(each: Evaluation) -> str:
    threshold = each.metrics.get("threshold")
    return each.label if threshold is None else f"{each.label}, threshold {threshold:g}"


def _by_budget(groups: Sequence[Group], y: Axis) -> list[Chart]:
    lines = _lines(groups, lambda each: each.budget, "steps")
    if sum(len(line.points) for line in lines) < 2:
        return []
    caption = "Each point is an evaluator's own figure. A line joins those that differ only in "
    caption += "their budget."
    if free := {e.label: None for group in groups for e in group.evaluations if e.budget is None}:
        caption += f" Left out, as having no budget: {', '.join(free)}."
    x = Axis("Passes allowed for a canvas", log=True, measured=True)
    return chart("Accuracy against the budget", x, y, lines, caption=caption)


def _trade_offs(groups: Sequence[Group], y: Axis) -> list[Chart]:
    shown = [each for group in groups for each in group.evaluations]
    if len(shown) < 2:
        return []
    machines = dict.fromkeys(each.result.details["hardware"] for each in shown)
    joined = "A line joins evaluators that differ only in their budget or threshold."
    per_pass = _lines(groups, lambda each: each.metrics["tokens_per_forward"], "steps|threshold")
    return [
        *chart(
            "Accuracy against tokens per pass",
            Axis("Answer tokens a forward pass"),
            y,
            per_pass if any("threshold" in each.metrics for each in shown) else [],
            caption=f"Autoregressive decoding has 1. {joined}",
        ),
        *chart(
            "Accuracy against the passes used",
            Axis("Mean passes for an answer", log=True),
            y,
            _lines(groups, lambda each: each.metrics["denoising_steps"], "steps|threshold"),
            caption=f"A sampler may stop before its budget is spent. {joined}",
        ),
        *chart(
            "Accuracy against speed",
            Axis("Answer tokens a second", log=True),
            y,
            _lines(groups, lambda e: e.metrics["output_tokens_per_second"], "steps|threshold"),
            caption=f"Each was timed once, on {' or '.join(machines)}"
            + (", so their speeds do not compare" if len(machines) > 1 else "")
            + f". {joined}",
        ),
    ]


def _by_checkpoint(groups: Sequence[Group], y: Axis) -> list[Chart]:
    followed = {e.name for group in groups for e in group.history if e not in group.evaluations}
    if not followed:
        return []
    lines = collections.defaultdict(list)
    for each in (each for group in groups for each in group.history):
        lines[each.model, each.label].append(each)
    return chart(
        "Accuracy by checkpoint",
        Axis("Training step", measured=True),
        y,
        [
            _series(own[0], [_point(each, each.step) for each in own], own[0].name in followed)
            for own in lines.values()
        ],
        caption="Every evaluated step. The rest of this section is about each evaluator's latest; "
        "`diffcanvas report DIR@STEP` gives another's.",
    )


def _series(each: Evaluation, points: Iterable[Point], shown: bool) -> Series:
    return Series(f"{each.model}: {each.label}", each.run.colour, list(points), shown, each.style)


def _by_clues(groups: Sequence[Group]) -> list[Chart]:
    shown = [
        (each, len(groups) == 1 or each is group.first)
        for group in groups
        for each in group.evaluations
        if each.is_sudoku
    ]
    if not shown:
        return []
    puzzles = collections.Counter(map(clues_of, shown[0][0].rows))
    name_of: dict[int, str] = {}
    for fewest, most in clue_ranges(puzzles):
        span = range(fewest, most + 1)
        size = sum(puzzles[n] for n in span)
        name = f"{fewest}-{most}" if most > fewest else str(fewest)
        name += f", n={size}" if size < 10_000 else f", n={size / 1000:.0f}k"
        name_of |= dict.fromkeys(span, name)
    names = list(dict.fromkeys(name_of.values()))

    def points(each: Evaluation) -> Iterable[Point]:
        hits: dict[str, list[bool]] = {name: [] for name in names}
        for row in each.rows:
            hits[name_of[clues_of(row)]].append(row["correct"])
        for name, own in hits.items():
            right, count = sum(own), len(own)
            yield Point(name, right / count, *wilson(right, count), f"{right:,} of {count:,}")

    return chart(
        "Accuracy by clue count",
        Axis("Clues", categories=names),
        Axis("Puzzles solved", percent=True, zero=False),
        [_series(each, points(each), on) for each, on in shown],
        caption=f"All {puzzles.total():,} puzzles; n is how many a range has.",
    )


def clue_ranges(puzzles: Mapping[int, int]) -> list[tuple[int, int]]:
    """Groups clue counts into ranges, and returns the fewest and most clues of each."""
    left, ranges, filled = sum(puzzles.values()), list[tuple[int, int]](), 0
    wanted = 0.0
    for clues, count in sorted(puzzles.items()):
        if ranges and (filled < wanted or left < _LEAST_IN_A_RANGE):
            ranges[-1] = (ranges[-1][0], clues)
            filled += count
        else:
            wanted = max(_LEAST_IN_A_RANGE, left / (_RANGES - len(ranges)))
            ranges.append((clues, clues))
            filled = count
        left -= count
    return ranges
