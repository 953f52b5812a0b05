"""A set's charts: accuracy against the budget, speed, clues and training."""

import collections
import dataclasses
import re
from collections.abc import Callable, Iterable, Mapping, Sequence

from ...scorers.scores import ends_of
from .. import terms
from ..axes import Axis
from ..charts import Chart, Point, Series, chart, over_seeds, share_right
from ..pooled import Pooled
from ..runs import clues_of
from ..sets import ExampleSet, Model

_RANGES = 5  # As many as a phone has room to label.
_LEAST_IN_A_RANGE = 10


def charts(examples: ExampleSet) -> list[Chart]:
    """Evaluators with different headline metrics get charts of their own."""
    everything = [each for model in examples.models for each in model.history]
    found = []
    for headline in dict.fromkeys(each.headline for each in everything):
        models = [_scored_by(headline, model) for model in examples.models]
        rates = (each.is_rate(headline) for each in everything if each.headline == headline)
        y = Axis(terms.title(headline), percent=any(rates), zero=False)
        found += [*_by_budget(models, y), *_trade_offs(models, y), *_by_checkpoint(models, y)]
    return _by_clues(examples.models) + found


def _scored_by(headline: str, model: Model) -> Model:
    both = (model.history, model.evaluations)
    return Model(*([each for each in part if each.headline == headline] for part in both))


def _point(each: Pooled, x: float, note: str = "") -> Point:
    if each.count > 1:
        return over_seeds(x, [own.metrics[own.headline] for own in each.members], note)
    low, high = ends_of(each.metrics, each.headline) or (None, None)
    return Point(x, each.metrics[each.headline], low, high, note)


def _lines(
    models: Sequence[Model], x: Callable[[Pooled], float | None], varied: str
) -> list[Series]:
    """A point for each evaluator. Those that differ just in the `varied` settings are joined."""
    families = collections.defaultdict(list)
    for each in (each for model in models for each in model.evaluations):
        if (value := x(each)) is not None:
            sampler = re.sub(rf"\b({varied})=[^,)]*", "", each.first.sampler)
            rest = [pair for pair in each.settings.items() if not re.fullmatch(varied, pair[0])]
            families[each.model, each.steps, sampler, *rest].append((value, each))
    lines = []
    for members in families.values():
        members.sort(key=lambda member: member[0])
        first, names = members[0][1], ", ".join(each.label for _, each in members)
        points = [_point(each, value, _named(each)) for value, each in members]
        style = min(each.style for _, each in members)
        lines.append(Series(f"{first.model}: {names}", first.group.colour, points, style=style))
    return lines


def _named(each: Pooled) -> str:
    threshold = each.metrics.get("threshold")
    return each.label if threshold is None else f"{each.label}, threshold {threshold:g}"


def _by_budget(models: Sequence[Model], y: Axis) -> list[Chart]:
    lines = _lines(models, lambda each: each.first.budget, "steps")
    if sum(len(line.points) for line in lines) < 2:
        return []
    caption = "Each point is an evaluator's own figure. A line joins those that differ only in "
    caption += "their budget."
    shown = (each for model in models for each in model.evaluations)
    if free := {each.label: None for each in shown if each.first.budget is None}:
        caption += f" Left out, as having no budget: {', '.join(free)}."
    x = Axis("Passes allowed for a canvas", log=True, measured=True)
    return chart("Accuracy against the budget", x, y, lines, caption=caption)


def _trade_offs(models: Sequence[Model], y: Axis) -> list[Chart]:
    shown = [each for model in models for each in model.evaluations]
    if len(shown) < 2:
        return []
    machines = dict.fromkeys(machine for each in shown for machine in each.machines)
    joined = "A line joins evaluators that differ only in their budget or threshold."
    per_pass = _lines(models, lambda each: each.metrics["tokens_per_forward"], "steps|threshold")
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
            _lines(models, lambda each: each.metrics["denoising_steps"], "steps|threshold"),
            caption=f"A sampler may stop before its budget is spent. {joined}",
        ),
        *chart(
            "Accuracy against speed",
            Axis("Answer tokens a second", log=True),
            y,
            _lines(models, lambda e: e.metrics["output_tokens_per_second"], "steps|threshold"),
            caption=f"Each was timed once, on {' or '.join(machines)}"
            + (", so their speeds do not compare" if len(machines) > 1 else "")
            + f". {joined}",
        ),
    ]


def _by_checkpoint(models: Sequence[Model], y: Axis) -> list[Chart]:
    lines, steps = collections.defaultdict(list), collections.defaultdict(set)
    for each in (each for model in models for each in model.history):
        lines[each.model, each.label].append(each)
        steps[each.model, each.name].add(each.steps)
    if not (followed := {name for (_, name), own in steps.items() if len(own) > 1}):
        return []

    def series(own: list[Pooled]) -> Series:
        points = sorted((_point(each, each.first.step) for each in own), key=lambda p: p.x)
        line = series_of(own[0], points, own[0].name in followed)
        return dataclasses.replace(line, band=len(own) > 1 and all(x.count > 1 for x in own))

    return chart(
        "Accuracy by checkpoint",
        Axis("Training step", measured=True),
        y,
        map(series, lines.values()),
        caption="Every evaluated step. The rest of this section is about each evaluator's latest. "
        "For another step's report, add @STEP or @best to the folder's name.",
    )


def series_of(each: Pooled, points: Iterable[Point], shown: bool) -> Series:
    return Series(f"{each.model}: {each.label}", each.group.colour, list(points), shown, each.style)


def ticked(models: Sequence[Model]) -> list[tuple[Pooled, bool]]:
    """Each evaluator, and whether its line starts ticked. Of several models, the leaders' do."""
    return [
        (each, len(models) == 1 or each is model.leading)
        for model in models
        for each in model.evaluations
    ]


def _by_clues(models: Sequence[Model]) -> list[Chart]:
    shown = [pair for pair in ticked(models) if all(own.is_sudoku for own in pair[0].members)]
    if not shown:
        return []
    puzzles = collections.Counter(map(clues_of, shown[0][0].first.rows))
    spans = {
        f"{fewest}-{most}" if most > fewest else str(fewest): range(fewest, most + 1)
        for fewest, most in clue_ranges(puzzles)
    }
    sizes = {name: sum(puzzles[clues] for clues in span) for name, span in spans.items()}

    def points(each: Pooled) -> Iterable[Point]:
        solved = [
            collections.Counter(clues_of(row) for row in own.rows if row["correct"])
            for own in each.members
        ]
        for name, count in sizes.items():
            rights = [sum(own[clues] for clues in spans[name]) for own in solved]
            yield share_right(name, rights, count)

    listed = "; ".join(f"{count:,} with {name}" for name, count in sizes.items())
    return chart(
        "Accuracy by clue count",
        Axis("Clues", categories=list(spans)),
        Axis("Puzzles solved", percent=True, zero=False),
        [series_of(each, points(each), on) for each, on in shown],
        caption=f"All {puzzles.total():,} puzzles: {listed} clues.",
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
