"""A chart's axes, and ticks that cover their whole range."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

from .tables import number, percent

_MOST_MEASURED = 24  # Distinct values. With more, the ticks are at round numbers.
_STEPS = 4  # Between ticks: as many as a phone has room to label.


@dataclasses.dataclass(frozen=True)
class Axis:
    """One of a chart's two.

    Attributes:
      log: logarithmic, if the values are positive and span a factor of ten or are `measured`.
      measured: its ticks stand at the values that the points have.
      zero: a linear y axis starts there.
      categories: the x values in their order, if they are text.
    """

    title: str
    log: bool = False
    percent: bool = False
    measured: bool = False
    zero: bool = True
    categories: Sequence[str] = ()

    def write(self, value: Any) -> str:
        return value if self.categories else percent(value) if self.percent else number(value)

    def encoding(self, field: str, values: Sequence[Any]) -> dict[str, Any]:
        """Returns Vega-Lite's channel for the field `x` or `y`, which has these values."""
        channel = {"field": field, "title": self.title}
        if self.categories:
            labels = {"labelAngle": 0, "labelOverlap": False}
            bands = {"domain": list(self.categories), "paddingInner": 0.6, "paddingOuter": 0.3}
            return channel | {"type": "ordinal", "scale": bands, "axis": labels}
        levels = sorted(set(values))
        is_log = self.log and levels[0] > 0
        ticks: dict[str, Any] = {
            "labelOverlap": "greedy",
            "format": "~%" if self.percent else ",~r",
        }
        scale: dict[str, Any]
        if self.measured and len(levels) <= _MOST_MEASURED:
            ticks |= {"values": levels, "format": ",.9~r"}  # With no precision, 102 would read 100.
            scale = {"type": "log"} if is_log else {"zero": False}
            scale |= {"padding": 12, "nice": False}
        elif is_log and levels[-1] >= 10 * levels[0]:
            ticks["values"] = marks = log_ticks(levels[0], levels[-1])
            scale = {"type": "log", "domain": [marks[0], marks[-1]], "nice": False}
        else:  # With the same count for both, the scale ends at a tick.
            ticks["tickCount"] = _STEPS
            scale = {"zero": field == "y" and self.zero and not self.log, "nice": _STEPS}
        return channel | {"type": "quantitative", "scale": scale, "axis": ticks}


def log_ticks(low: float, high: float) -> list[float]:
    """Returns a few round numbers. The first is at most `low`, and the last at least `high`."""
    first, last = math.floor(math.log10(low)), math.ceil(math.log10(high))
    for digits in ((1, 2, 5), (1, 3), (1,)):
        marks = [float(f"{x}e{power}") for power in range(first - 1, last + 2) for x in digits]
        start, end = max(x for x in marks if x <= low), min(x for x in marks if x >= high)
        if len(marks := [x for x in marks if start <= x <= end]) <= _STEPS + 2:
            return marks
    stride = math.ceil((len(marks) - 1) / _STEPS)
    powers = range(0, len(marks) - 1 + stride, stride)
    return [float(f"1e{round(math.log10(start)) + power}") for power in powers]
