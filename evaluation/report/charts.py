"""Charts, as Vega-Lite specifications that the page draws at its own width.

No legend or label stands inside one: the page sets them above it, where long names can wrap.
"""

import collections
import dataclasses
import functools
import math
import statistics
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from ...common.intervals import wilson
from .axes import Axis
from .tables import Cell, Table

# For lines that are no run's, so no run has them. They show on a light page and on a dark one.
NEUTRAL = ("#6b7280", "#7fa8a0", "#b08d57")
_SHAPES = (  # SVG paths around the origin, for both Vega and the legend.
    "M-1,0A1,1,0,1,0,1,0A1,1,0,1,0,-1,0Z",
    "M-.9,-.9H.9V.9H-.9Z",
    "M0,-1.3L1.2,.9H-1.2Z",
    "M0,-1.3L1.3,0L0,1.3L-1.3,0Z",
    "M0,1.3L1.2,-.9H-1.2Z",
    "M-.4,-1.2H.4V-.4H1.2V.4H.4V1.2H-.4V.4H-1.2V-.4H-.4Z",
    "M1.3,0L-.9,1.2V-1.2Z",
)
_DASHES = ((1, 0), (6, 3), (2, 2), (9, 3, 2, 3))
_MOST_MARKED = 24  # Points. A longer line has no symbol for each, and its table has only so many.
_STYLE = {
    "autosize": {"type": "fit", "contains": "padding"},
    "padding": {"left": 5, "top": 5, "bottom": 5, "right": 14},  # For the last tick's label.
    "config": {
        "font": "system-ui, sans-serif",
        "background": None,
        "view": {"stroke": None},
        # The page's styles give the colours, which differ in dark mode.
        "axis": {
            "labelFontSize": 12,
            "labelSeparation": 4,
            "titleFontSize": 12,
            "titleFontWeight": "normal",
        },
    },
}


class Point(NamedTuple):
    x: Any  # A number, or a category.
    y: float
    low: float | None = None
    high: float | None = None
    note: str = ""


@dataclasses.dataclass(frozen=True)
class Series:
    """One line, or one point.

    Attributes:
      shown: at first. The reader can tick each one in the legend.
      style: picks its symbol and dashes. By default, lines of one colour take turns.
      band: its points' ranges are one shaded area, in place of a bar each.
    """

    label: str
    colour: str
    points: Sequence[Point]
    shown: bool = True
    style: int | None = None
    band: bool = False

    @property
    def shape(self) -> str:
        return _SHAPES[(self.style or 0) % len(_SHAPES)]

    @property
    def dash(self) -> tuple[int, ...]:
        return _DASHES[(self.style or 0) % len(_DASHES)]

    @property
    def marked(self) -> bool:
        return len(self.points) <= _MOST_MARKED

    @property
    def listed(self) -> list[Point]:
        """The points for a table. Of a long line, they are evenly spaced from first to last."""
        last, steps = len(self.points) - 1, _MOST_MARKED - 1
        places = dict.fromkeys(round(last * index / steps) for index in range(steps + 1))
        return [self.points[place] for place in places]


@dataclasses.dataclass(frozen=True)
class Chart:
    """`limit` is a level to rule across it. `listed`: a table of its points goes with it."""

    title: str
    x: Axis
    y: Axis
    series: Sequence[Series]
    caption: str = ""
    limit: tuple[float, str] | None = None
    listed: bool = True

    @property
    def table(self) -> Table:
        def figure(point: Point) -> Cell:
            if point.low is None or point.high is None:
                return Cell(self.y.write(point.y))
            value, low, high = map(self.y.write, (point.y, point.low, point.high))
            return Cell(value, f"{low} to {high}")

        rows = [
            {
                "Line": Cell(line.label, point.note, colour=line.colour),
                self.x.title: Cell(self.x.write(point.x)),
                self.y.title: figure(point),
            }
            for line in self.series
            for point in line.listed
        ]
        is_whole = all(line.marked for line in self.series)
        caption = "" if is_whole else f"Of a long line, {_MOST_MARKED} evenly spaced points."
        return Table("Figures", rows, caption=caption, folded=True)

    @property
    def headings(self) -> list[str]:
        """The texts whose terms the page explains."""
        return [self.title, self.x.title, self.y.title, self.caption]

    @property
    def spec(self) -> dict[str, Any]:
        """Users' text is only ever in its data and titles, never in an expression."""
        points = [point for line in self.series for point in line.points]
        ys = [y for p in points for y in (p.y, p.low, p.high) if y is not None]
        y = self.y.encoding("y", [*ys, *(self.limit or ())[:1]])
        place = {"x": self.x.encoding("x", [p.x for p in points]), "y": y}
        place["color"] = self._by("colour")
        if self.x.categories:
            place["xOffset"] = {"field": "series", "type": "nominal"}

        # A point with no symbol is a speck, and an unseen rim makes each easy to point at. With
        # Vega-Lite's `nearest` instead, a tooltip's text fields would be undefined.
        hover = {"type": "point", "on": "pointerover", "clear": "pointerout"}
        rim = {"stroke": "transparent", "strokeWidth": 16, "strokeJoin": "round"}
        sizes = [
            {"param": "hover", "empty": False, "value": 150},
            {"test": "datum.marked", "value": 60},
        ]
        dots = {"shape": self._by("shape"), "size": {"condition": sizes, "value": 1}}
        lines = {
            "mark": {"type": "line", "strokeWidth": 1.75},
            "encoding": place | {"strokeDash": self._by("dash")},
        }
        ranges = place | {"y": y | {"field": "low"}, "y2": {"field": "high"}}
        bars = {
            "transform": [{"filter": "!datum.band"}],
            "mark": {"type": "rule", "opacity": 0.55, "strokeWidth": 1.5},
            "encoding": ranges,
        }
        bands = {
            "transform": [{"filter": "datum.band"}],
            "mark": {"type": "area", "opacity": 0.18},
            "encoding": ranges,
        }
        symbols = {
            "params": [{"name": "hover", "select": hover}],
            "mark": {"type": "point", "filled": True, "opacity": 1} | rim,
            "encoding": place | dots | {"tooltip": self._tooltip(points)},
        }
        kinds = {x.band for x in self.series if any(p.low is not None for p in x.points)}
        data = [*(bands if band else bars for band in sorted(kinds)), lines, symbols]
        layers: list[Any] = [{"transform": [{"flatten": Point._fields}], "layer": data}]
        if self.limit:
            rule = {"type": "rule", "color": NEUTRAL[0], "strokeDash": [3, 3]}
            level = {"values": [{"y": self.limit[0]}]}
            layers.insert(0, {"data": level, "mark": rule, "encoding": {"y": y}})

        # A row for each series, which `flatten` spreads out, is far smaller than one a point.
        values = [
            {"series": i, "label": line.label, "marked": line.marked, "band": line.band}
            | dict(zip(Point._fields, map(_column, zip(*line.points, strict=True)), strict=True))
            for i, line in enumerate(self.series)
        ]
        return {"data": {"values": values}, "layer": layers, **_STYLE}

    def _by(self, style: str) -> dict[str, Any]:
        each = [getattr(line, style) for line in self.series]
        scale = {"domain": list(range(len(each))), "range": each}
        return {"field": "series", "type": "nominal", "scale": scale, "legend": None}

    def _tooltip(self, points: Sequence[Point]) -> list[dict[str, Any]]:
        def figure(field: str, title: str, axis: Axis) -> dict[str, Any]:
            if axis.categories:
                return {"field": field, "title": title}
            form = ".2~%" if axis.percent else ",~f" if axis.measured else ",.5~r"
            return {"field": field, "title": title, "type": "quantitative", "format": form}

        lines = [{"field": "label", "title": "Line"}]
        if any(p.note for p in points):
            lines.append({"field": "note", "title": "Point"})
        lines += [figure("x", self.x.title, self.x), figure("y", self.y.title, self.y)]
        if any(p.low is not None for p in points):
            lines += [figure("low", "from", self.y), figure("high", "to", self.y)]
        return lines


def over_seeds(x: Any, values: Sequence[float], note: str = "") -> Point:
    """Returns the seeds' mean, with their range."""
    count = f"{len(values)} {'seeds' if len(values) > 1 else 'seed'}"
    note = f"{note}, {count}" if note else count
    return Point(x, statistics.mean(values), min(values), max(values), note)


def share_right(x: Any, rights: Sequence[int], count: int) -> Point:
    """Takes each seed's number of right answers. One seed has a Wilson interval for its range."""
    if len(rights) > 1:
        return over_seeds(x, [right / count for right in rights], f"of {count:,}")
    (right,) = rights
    return Point(x, right / count, *wilson(right, count), f"{right:,} of {count:,}")


def chart(
    title: str, x: Axis, y: Axis, series: Iterable[Series], caption: str = "", **options: Any
) -> list[Chart]:
    """One chart, or none if there is nothing to draw."""
    styled, used, gaps = [], collections.Counter[str](), []
    for line in series:
        points = list(filter(None, map(_drawable, line.points)))
        if missing := len(line.points) - len(points):
            gaps.append(f"{missing:,} of {line.label}")
        if points:
            style = used[line.colour] if line.style is None else line.style
            used[line.colour] += 1
            styled.append(dataclasses.replace(line, points=points, style=style))
    if gaps:
        caption = f"{caption} Points that are not finite are left out: {'; '.join(gaps)}.".strip()
    if not any(line.shown for line in styled):
        styled = [dataclasses.replace(line, shown=True) for line in styled]
    return [Chart(title, x, y, styled, caption, **options)] if styled else []


def _drawable(point: Point) -> Point | None:
    def is_finite(*values: Any) -> bool:
        return all(math.isfinite(value) for value in values if isinstance(value, float))

    if not is_finite(point.x, point.y):
        return None
    return point if is_finite(point.low, point.high) else point._replace(low=None, high=None)


@functools.cache
def library() -> str:
    """Vega, Vega-Lite and Vega-Embed as one script, from the package's own copy."""
    import vl_convert

    return vl_convert.javascript_bundle()  # type: ignore[call-arg]


def _column(values: Sequence[Any]) -> list[Any]:
    """Vega fills a short one with nulls."""
    if all(value in (None, "") for value in values):
        return []
    return [float(f"{x:.7g}") if isinstance(x, float) else x for x in values]
