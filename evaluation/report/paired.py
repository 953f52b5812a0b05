"""Whether two evaluations' answers to the same examples differ by more than chance."""

import collections
import dataclasses
import math

from ...common.intervals import Z_95
from . import terms
from .runs import Evaluation
from .tables import Cell, noise_mark

HOW_MARKED = (
    "It is marked as noise if p is 0.05 or more by McNemar's exact test: p is the chance of so "
    "uneven a split of the examples that just one side got right, if the two were equally good. "
    "An example that is repeated counts once."
)


@dataclasses.dataclass(frozen=True)
class Pairs:
    """How many shared examples there are, and how many were right for both sides or for one."""

    count: int
    both: int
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

    @property
    def change(self) -> Cell:
        points = 100 * (self.only_second - self.only_first) / self.count
        decimals = 2 if self.count > 1000 else 1
        ends = " to ".join(f"{100 * end:+.{decimals}f}" for end in self.interval)
        return Cell(f"{points:+.{decimals}f}", ends, noise_mark(is_noise=self.p >= 0.05))

    @property
    def p_text(self) -> str:
        return "p < 0.001" if self.p < 0.001 else f"p = {self.p:.3f}"


def pair(first: Evaluation, second: Evaluation) -> Pairs | None:
    """Returns None if the two share no example, or if `correct` may differ in meaning."""
    if first.headline != second.headline:
        return None
    ours, theirs = first.verdicts, second.verdicts
    counts = collections.Counter((ours[key], theirs[key]) for key in ours.keys() & theirs.keys())
    if not counts:
        return None
    return Pairs(counts.total(), counts[True, True], counts[True, False], counts[False, True])


def what_is_tested(evaluation: Evaluation) -> str:
    """The test is of the rows' `correct`. A user's scorer may lead with another metric."""
    share = sum(bool(row["correct"]) for row in evaluation.rows) / len(evaluation.rows)
    same = math.isclose(share, evaluation.metrics[evaluation.headline], abs_tol=1e-6)
    return terms.title(evaluation.headline) if same else "Right answers"
