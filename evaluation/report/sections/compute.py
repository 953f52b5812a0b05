"""Accuracy against test-time compute, from the passes that each example of one evaluation took."""

import dataclasses
from collections.abc import Iterable

import numpy as np

from ..axes import Axis
from ..charts import Chart, Point, Series, chart, share_right
from ..pooled import Pooled
from ..runs import Evaluation
from ..sets import ExampleSet
from .accuracy import series_of, ticked

_LEAST_SPREAD = 8  # The slowest example takes so many times the passes of the fastest.
_CAPTION = (
    "Each line is one evaluation. A point is the share of examples that were right and had "
    "finished within so many passes. A sampler with that budget may also get others right."
)


def charts(examples: ExampleSet) -> list[Chart]:
    """Has a line for each evaluator that spends far more passes on some examples than on others."""
    shown = [(each, is_on) for each, is_on in ticked(examples.models) if _adapts(each)]
    by_passes, by_seconds = [], []
    for each, is_on in shown:
        cuts = _cuts(each)
        points = [_solved_within(each, cut) for cut in cuts]
        by_passes.append(_line(each, points, is_on))
        if len(each.machines) == 1:
            seconds = np.mean([[_seconds(own, cut) for cut in cuts] for own in each.members], 0)
            timed = (
                point._replace(x=x, note=f"within {point.x:,} passes")
                for point, x in zip(points, seconds.tolist(), strict=True)
            )
            by_seconds.append(_line(each, timed, is_on))
    machines = dict.fromkeys(each.hardware for each, _ in shown if len(each.machines) == 1)
    y = Axis("Right and finished", percent=True)
    return [
        *chart(
            "Test-time compute, in passes",
            Axis("Most passes for an example", log=True),
            y,
            by_passes,
            caption=_CAPTION,
        ),
        *chart(
            "Test-time compute, in seconds",
            Axis("Mean seconds for an example", log=True),
            y,
            by_seconds,
            caption=f"The same points. The whole evaluation was timed, on {' or '.join(machines)}. "
            "A point has the share of that time that its passes make up.",
        ),
    ]


def _adapts(each: Pooled) -> bool:
    """An autoregressive answer's passes are only its length, and several samples have a vote."""
    if each.first.budget is None or "samples" in each.metrics:
        return False
    if not all(own.rows and "steps" in own.rows[0] for own in each.members):
        return False
    passes = _passes(each.first)
    return bool(passes.max() >= _LEAST_SPREAD * max(passes.min(), 1))


def _passes(evaluation: Evaluation) -> np.ndarray:
    return np.array([row["steps"] for row in evaluation.rows])


def _cuts(each: Pooled) -> list[int]:
    """The powers of two within the range of its examples' passes, and the most that any took."""
    passes = np.concatenate(list(map(_passes, each.members)))
    fewest, most = int(passes.min()), int(passes.max())
    return [*(2**power for power in range(most.bit_length()) if fewest <= 2**power < most), most]


def _solved_within(each: Pooled, cut: int) -> Point:
    rights = [
        sum(bool(row["correct"]) and row["steps"] <= cut for row in own.rows)
        for own in each.members
    ]
    return share_right(cut, rights, len(each.first.rows))


def _seconds(evaluation: Evaluation, cut: int) -> float:
    passes = _passes(evaluation)
    return np.minimum(passes, cut).sum() / passes.sum() / evaluation.metrics["examples_per_second"]


def _line(each: Pooled, points: Iterable[Point], is_on: bool) -> Series:
    return dataclasses.replace(series_of(each, points, is_on), band=True)
