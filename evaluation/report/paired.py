"""Whether two evaluations' answers to the same examples differ by more than chance."""

import dataclasses
import math
from collections.abc import Iterable

import numpy as np

from ...common.intervals import Z_95
from . import across_seeds, terms
from .pooled import Pooled
from .tables import Cell, noise_mark

_HOW_MARKED = (
    "It is marked as noise if p is 0.05 or more by McNemar's exact test: p is the chance of so "
    "uneven a split of the examples that just one side got right, if the two were equally good. "
    "That tests these weights; another training seed may give another change."
)
_HOW_MARKED_OVER_SEEDS = (
    "With several seeds, it is the change in their mean. It is marked as noise if p is 0.05 or "
    "more by a t-test that allows for both the seeds and the examples."
)


@dataclasses.dataclass(frozen=True)
class Pairs:
    """How many shared examples there are, and how many were right for just one side."""

    count: int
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
        """The change's 95% Wald interval, with one more example on each side (Bonett and Price)."""
        lost, won = ((n + 1) / (self.count + 2) for n in (self.only_first, self.only_second))
        spread = Z_95 * math.sqrt((lost + won - (won - lost) ** 2) / (self.count + 2))
        return max(won - lost - spread, -1), min(won - lost + spread, 1)


@dataclasses.dataclass(frozen=True)
class Change:
    """From one side's share of right answers to the other's, over `count` shared examples.

    Attributes:
      pairs: the counts behind it, if each side is one run.
    """

    count: int
    rates: tuple[float, float]
    interval: tuple[float, float]
    p: float
    pairs: Pairs | None = None

    @property
    def cell(self) -> Cell:
        decimals = 2 if self.count > 1000 else 1
        points = 100 * (self.rates[1] - self.rates[0])
        ends = " to ".join(f"{100 * end:+.{decimals}f}" for end in self.interval)
        return Cell(f"{points:+.{decimals}f}", ends, noise_mark(is_noise=self.p >= 0.05))

    @property
    def p_text(self) -> str:
        return "p < 0.001" if self.p < 0.001 else f"p = {self.p:.3f}"


def change(first: Pooled, second: Pooled) -> Change | None:
    """Returns None if the two share no example, or if `correct` may differ in meaning."""
    if first.headline != second.headline:
        return None
    sides = [[each.verdicts for each in side.members] for side in (first, second)]
    every = [*sides[0], *sides[1]]
    if not (shared := list(set(every[0]).intersection(*every[1:]))):
        return None
    a, b = (np.array([[own[key] for key in shared] for own in side], float) for side in sides)
    rates = float(a.mean()), float(b.mean())
    if len(every) == 2:
        pairs = Pairs(len(shared), int((a > b).sum()), int((a < b).sum()))
        return Change(len(shared), rates, pairs.interval, pairs.p, pairs)
    folders = [[each.run.folder for each in side.members] for side in (first, second)]
    found = across_seeds.estimate(a, b, same_runs=folders[0] == folders[1])
    return Change(len(shared), rates, (found.low, found.high), found.p)


def how_marked(changes: Iterable[Change]) -> str:
    """Describes the tests that these changes had."""
    kinds = {each.pairs is None for each in changes}
    texts = [_HOW_MARKED_OVER_SEEDS if over_seeds else _HOW_MARKED for over_seeds in sorted(kinds)]
    return " ".join([*texts, "An example that is repeated counts once."])


def what_is_tested(pooled: Pooled) -> str:
    """The test is of the rows' `correct`. A user's scorer may lead with another metric."""
    each = pooled.first
    share = sum(bool(row["correct"]) for row in each.rows) / len(each.rows)
    same = math.isclose(share, each.metrics[each.headline], abs_tol=1e-6)
    return terms.title(each.headline) if same else "Right answers"
