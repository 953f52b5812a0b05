"""Whether a change in accuracy is more than the choice of seeds and of examples explains.

Each side is a table of verdicts, with a row for each seed and a column for each example. Seeds
and examples are both random, and crossed, so the change's variance has a part from each. The
seeds' part alone would give Welch's t-test, for which seeds that happen to agree make any change
look certain. Each part gets the t quantile of its own degrees of freedom, as in Banerjee's
interval. One quantile for their sum would raise twice too many false alarms with two seeds.
"""

import math
from typing import NamedTuple

import numpy as np

from ...common.shapes import Float

_LEAST_P = 1e-6

type Verdicts = Float[np.ndarray, "seeds examples"]


class Estimate(NamedTuple):
    """The 95% interval and the two-sided p of a change in the share of right answers."""

    low: float
    high: float
    p: float


def estimate(first: Verdicts, second: Verdicts, *, same_runs: bool) -> Estimate:
    """At least one side must have several seeds.

    Args:
      same_runs: row `i` of both sides is one run's, so that its luck cancels.
    """
    from scipy import optimize, special

    count = first.shape[1]
    others = max(count - 1, 1)  # The examples' degrees of freedom.
    tables = [second - first] if same_runs else [first, second]
    # A side with one seed is taken to vary as the other does.
    single = sum(len(table) == 1 for table in tables)
    parts, counted_twice = [], 0.0
    for table in (each for each in tables if len(each) > 1):
        seeds, weight = len(table), 1 / len(table) + single
        parts.append((weight * table.mean(1).var(ddof=1), seeds - 1))
        rest = table - table.mean(0) - table.mean(1, keepdims=True) + table.mean()
        counted_twice += weight * np.square(rest).sum() / ((seeds - 1) * others * count)
    from_seeds = float(sum(part for part, _ in parts))
    freedom = from_seeds**2 / sum(part**2 / own for part, own in parts) if from_seeds else 1

    changes = second.mean(0) - first.mean(0)
    change = float(changes.mean())
    # One more example won and one more lost keep a few that agree from looking sure.
    from_examples = max(changes.var() / others - counted_twice, 0) + 2 / (count + 2) ** 2

    def reach(p: float) -> float:
        """The size of a change that has this p."""
        quantiles = special.stdtrit([freedom, others], p / 2)
        return math.sqrt(np.square(quantiles) @ [from_seeds, from_examples]) if p < 1 else 0

    def excess(p: float) -> float:
        return reach(p) - abs(change)

    p = optimize.brentq(excess, _LEAST_P, 1) if excess(_LEAST_P) > 0 else _LEAST_P
    return Estimate(max(change - reach(0.05), -1), min(change + reach(0.05), 1), p)
