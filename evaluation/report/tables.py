"""Tables, and how the page writes a number."""

import dataclasses
import itertools
import math
from collections.abc import Callable, Mapping, Sequence

from ..scorers.scores import ends_of, is_rate


@dataclasses.dataclass(frozen=True)
class Cell:
    """Text with, if given, a smaller `note` beneath, a `mark` beside it and a run's `colour`."""

    text: str = ""
    note: str = ""
    mark: str = ""
    colour: str = ""


@dataclasses.dataclass(frozen=True)
class Table:
    """Rows are by column. The first `labels` columns hold words, and the others figures."""

    title: str
    rows: Sequence[Mapping[str, Cell | str]]
    labels: int = 1
    caption: str = ""
    folded: bool = False
    explained: Sequence[str] | None = None  # Where its terms stand, if not in the columns' names.

    @property
    def headings(self) -> Sequence[str]:
        return self.columns if self.explained is None else self.explained

    @property
    def columns(self) -> list[str]:
        """A column that only some rows have comes after its neighbour in those rows."""
        columns: list[str] = []
        for row in self.rows:
            for before, column in itertools.pairwise([None, *row]):
                if column not in columns:
                    columns.insert(columns.index(before) + 1 if before else 0, column or "")
        return columns

    @property
    def cells(self) -> list[dict[str, Cell]]:
        columns = self.columns
        return [{column: _cell(row.get(column, "")) for column in columns} for row in self.rows]


def _cell(value: Cell | str) -> Cell:
    return value if isinstance(value, Cell) else Cell(value)


def number(value: float) -> str:
    """Shows three significant digits, or all digits before the point if there are more."""
    return f"{value:,.0f}" if math.isfinite(value) and abs(value) >= 99.95 else f"{value:.3g}"


def percent(rate: float) -> str:
    """Shows enough decimals that a rate near 0 or 1 does not look like exactly that."""
    distance = min(rate, 1 - rate)
    decimals = max(1, math.ceil(-math.log10(200 * distance))) if distance > 0 else 1
    return f"{rate:.{decimals}%}"


def metric(metrics: Mapping[str, float], name: str, write: Callable[[float], str] = number) -> Cell:
    """`write` is for a metric that is no rate."""
    write = percent if is_rate(metrics, name) else write
    return Cell(write(metrics[name]), " to ".join(map(write, ends_of(metrics, name) or ())))


def without_intervals(metrics: Mapping[str, float]) -> list[str]:
    ends = {f"{x}_{end}" for x in metrics if ends_of(metrics, x) for end in ("low", "high")}
    return [name for name in metrics if name not in ends]


def noise_mark(*, is_noise: bool) -> str:
    return "noise" if is_noise else "beyond noise"
