"""Metrics over several samples per example, such as pass@k and majority-vote accuracy."""

import collections
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from .scorers.scores import Scorer, Scores, mean_with_interval, rate_with_interval


def pass_at(k: int, samples: int, right: int) -> float:
    """The chance that `k` of the samples, drawn without replacement, include a right one.

    It estimates pass@k without bias (Chen et al., 2021), unlike `1 - (1 - right / samples)**k`.
    """
    return 1 - math.comb(samples - right, k) / math.comb(samples, k)


def combine(draws: Sequence[Scores], scorer: Scorer) -> Scores:
    """Adds metrics over all draws to the first draw's scores, which match a `samples=1` run."""
    samples, examples = len(draws), list(zip(*(draw.rows for draw in draws), strict=True))
    right = [sum(row["correct"] for row in rows) for rows in examples]
    winners = [_majority(rows, scorer) for rows in examples]

    metrics = draws[0].metrics | {"samples": samples}
    levels = {f"pass_at_{2**power}": 2**power for power in range(samples.bit_length())}
    for name, k in ({"pass_at_k": samples} | levels).items():
        metrics |= mean_with_interval(name, np.array([pass_at(k, samples, n) for n in right]))
    metrics |= rate_with_interval("majority_accuracy", [row["correct"] for row in winners])
    distinct = [len({repr(row.get("prediction")) for row in rows}) for rows in examples]
    metrics["distinct_answers"] = float(np.mean(distinct))
    rows = [
        each[0]
        | {"samples": [row.get("prediction") for row in each], "majority": winner.get("prediction")}
        | {"correct_samples": count}
        for each, winner, count in zip(examples, winners, right, strict=True)
    ]
    return Scores(metrics, rows)


def _majority(rows: Sequence[dict[str, Any]], scorer: Scorer) -> dict[str, Any]:
    """Returns the first row with the most votes. A tie goes to the earlier, correct or not."""
    votes = [scorer.vote(row) for row in rows]
    counts = collections.Counter(vote for vote in votes if vote is not None)
    return rows[votes.index(counts.most_common(1)[0][0]) if counts else 0]
