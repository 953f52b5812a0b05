"""Accuracy against tokens per forward pass, over a sampler's thresholds, and the area under it."""

import collections
import itertools
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from .scorers.scores import is_rate

_STEEPNESS, _MOST_LOST = 3, 0.05  # As in d3LLM, which defines the AUP.

type Metrics = Mapping[str, float]


class Scored[T](NamedTuple):
    """One evaluator's figures, and whatever the caller knows it by."""

    key: T
    metrics: Metrics
    settings: Mapping[str, str]


def curves[T](evaluations: Iterable[Scored[T]]) -> list[list[Scored[T]]]:
    """Groups those that differ only in their threshold. A curve has at least two thresholds."""
    groups = collections.defaultdict[tuple, dict[float, Scored[T]]](dict)
    for each in evaluations:
        if "threshold" in each.metrics and is_rate(
            each.metrics, headline := next(iter(each.metrics))
        ):
            rest = sorted(pair for pair in each.settings.items() if pair[0] != "threshold")
            groups[headline, *rest].setdefault(each.metrics["threshold"], each)
    return [list(group.values()) for group in groups.values() if len(group) > 1]


def accuracy(metrics: Metrics) -> float:
    return next(iter(metrics.values()))


def aup(curve: Sequence[Metrics], best: float) -> float:
    """Returns the accuracy under parallelism: the area under accuracy in per cent.

    Points more than 5 points under the slowest one are dropped. The others count for less, the
    further they are under `best`, which is the best accuracy among all the curves compared.
    """

    def weighted(y: float) -> float:
        return y * min(1, math.exp(-_STEEPNESS * (1 - y / best))) if y else 0

    points = sorted(
        ((x["tokens_per_forward"], accuracy(x)) for x in curve), key=lambda p: (p[0], -p[1])
    )
    points = [(x, y) for x, y in points if y >= points[0][1] - _MOST_LOST - 1e-9]
    steps = itertools.pairwise(points)
    area = sum(
        (x - left) * (weighted(y) + weighted(before)) / 2 for (left, before), (x, y) in steps
    )
    return 100 * (math.prod(points[0]) + area)
