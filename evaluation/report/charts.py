"""Charts, as Vega-Lite specifications that the page draws at its own width.

No legend or label stands inside one: the page sets them above it, where long names can wrap.
"""

import collections
import dataclasses
import functools
import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from .tables import Cell, Table, number, percent

NEUTRAL = ("#1f2430", "#98a0ae", "#b08d57")  # For lines that are no run's, so no run has them.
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
_MOST_MARKED = 24  # Points. A longer line has no symbol or tick for each.
_GREY = "#5b6372"
_STYLE = {
    "autosize": {"type": "fit", "contains": "padding"},
    "padding": {"left": 5, "top": 5, "bottom": 5, "right": 14},  # For the last tick's label.
    "config": {
        "font": "system-ui, sans-serif",
        "view": {"stroke": None},
        "axis": {
            "labelFontSize": 12,
            "labelColor": _GREY,
            "labelSeparation": 6,
            "titleFontSize": 12,
            "titleFontWeight": "normal",
            "titleColor": _GREY,
            "gridColor": "#eef0f3",
            "domainColor": "#c5cad3",
            "tickColor": "#c5cad3",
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
    """

    label: str
    colour: str
    points: Sequence[Point]
    shown: bool = True
    style: int | None = None

    @property
    def shape(self) -> str:
        return _SHAPES[(self.style or 0) % len(_SHAPES)]

    @property
    def dash(self) -> tuple[int, ...]:
        return _DASHES[(self.style or 0) % len(_DASHES)]

    @property
    def marked(self) -> bool:
        return len(self.points) <= _MOST_MARKED


@dataclasses.dataclass(frozen=True)
class Axis:
    """One of a chart's two.

    Attributes:
      measured: its ticks stand at the values that the points have.
      zero: a linear y axis starts there.
      categories: the x values in their order, if they are text. ", " breaks a tick's line.
    """

    title: str
    log: bool = False
    percent: bool = False
    measured: bool = False
    zero: bool = True
    categories: Sequence[str] = ()

    def write(self, value: Any) -> str:
        return value if self.categories else percent(value) if self.percent else number(value)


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
            for point in line.points
        ]
        return Table("Figures", rows, folded=True)

    @property
    def spec(self) -> dict[str, Any]:
        """Users' text is only ever in its data and titles, never in an expression."""
        points = [point for line in self.series for point in line.points]
        ys = [y for p in points for y in (p.y, p.low) if y is not None]
        y = _position("y", self.y, [*ys, *(self.limit or ())[:1]])
        place = {"x": _position("x", self.x, [p.x for p in points]), "y": y}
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
        bars = {
            "mark": {"type": "rule", "opacity": 0.55, "strokeWidth": 1.5},
            "encoding": place | {"y": y | {"field": "low"}, "y2": {"field": "high"}},
        }
        symbols = {
            "params": [{"name": "hover", "select": hover}],
            "mark": {"type": "point", "filled": True, "opacity": 1} | rim,
            "encoding": place | dots | {"tooltip": self._tooltip(points)},
        }
        has_bars = any(p.low is not None for p in points)
        data = [bars, lines, symbols] if has_bars else [lines, symbols]
        layers: list[Any] = [{"transform": [{"flatten": Point._fields}], "layer": data}]
        if self.limit:
            rule = {"type": "rule", "color": _GREY, "strokeDash": [3, 3]}
            level = {"values": [{"y": self.limit[0]}]}
            layers.insert(0, {"data": level, "mark": rule, "encoding": {"y": y}})

        # A row for each series, which `flatten` spreads out, is far smaller than one a point.
        values = [
            {"series": i, "label": line.label, "marked": line.marked}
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


def chart(title: str, x: Axis, y: Axis, series: Iterable[Series], **options: Any) -> list[Chart]:
    """One chart, or none if there is nothing to draw."""
    styled, used = [], collections.Counter[str]()
    for line in series:
        if points := [point for point in line.points if math.isfinite(point.y)]:
            style = used[line.colour] if line.style is None else line.style
            used[line.colour] += 1
            styled.append(dataclasses.replace(line, points=points, style=style))
    if not any(line.shown for line in styled):
        styled = [dataclasses.replace(line, shown=True) for line in styled]
    return [Chart(title, x, y, styled, **options)] if styled else []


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


def _position(field: str, axis: Axis, values: Sequence[Any]) -> dict[str, Any]:
    channel = {"field": field, "title": axis.title}
    if axis.categories:
        labels = {"labelAngle": 0, "labelOverlap": False, "labelExpr": "split(datum.label, ', ')"}
        bands = {"domain": list(axis.categories), "paddingInner": 0.6, "paddingOuter": 0.3}
        return channel | {"type": "ordinal", "scale": bands, "axis": labels}
    ticks: dict[str, Any] = {"labelOverlap": "greedy"}
    if axis.measured and len(levels := sorted(set(values))) <= _MOST_MARKED:
        ticks |= {"values": levels, "format": ",.9~r"}  # With no precision, 102 would read 100.
    else:
        ticks |= {"tickCount": 5, "format": "~%" if axis.percent else ",~r"}
    scale: dict[str, Any]
    if axis.log and min(values) > 0:
        scale = {"type": "log", "padding": 12, "nice": False}
    elif field == "x":
        scale = {"zero": False, "padding": 12 * axis.measured, "nice": not axis.measured}
    else:
        scale = {"zero": axis.zero}
    return channel | {"type": "quantitative", "scale": scale, "axis": ticks}
