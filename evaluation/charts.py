"""Line charts as inline SVG."""

import dataclasses
import io
from collections.abc import Sequence

import matplotlib
import matplotlib.figure
import matplotlib.ticker

_COLOURS = ("#2563eb", "#e8710a", "#0f9d58", "#a142f4", "#d93025", "#0891b2", "#795548", "#5f6368")
_NOTE_BOX = {"facecolor": "white", "edgecolor": "none", "alpha": 0.85, "pad": 1}
_STYLE = {
    "svg.fonttype": "none",
    "text.parse_math": False,  # Labels come from users' file names.
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": "#9aa0a6",
    "axes.grid": True,
    "grid.color": "#eceff1",
}


@dataclasses.dataclass(frozen=True)
class Series:
    label: str
    xs: Sequence[float]
    ys: Sequence[float]
    ranges: Sequence[tuple[float, float]] = ()
    notes: Sequence[tuple[float, float, str]] = ()  # Points to ring and name.
    joined: bool = True


@dataclasses.dataclass(frozen=True)
class Chart:
    title: str
    svg: str


def chart(
    title: str,
    series: Sequence[Series],
    x_label: str,
    *,
    log_x: bool = False,
    log_y: bool = False,
    percent: bool = False,
) -> list[Chart]:
    """One chart, or none if there is nothing to draw."""
    if not (series := [line for line in series if len(line.xs)]):
        return []
    with matplotlib.rc_context(_STYLE | {"svg.hashsalt": title}):  # type: ignore[arg-type]
        figure = matplotlib.figure.Figure(figsize=(4.4, 2.9), layout="constrained")
        axes = figure.subplots()
        handles = [_draw(axes, line, _COLOURS[i % len(_COLOURS)]) for i, line in enumerate(series)]
        axes.set(
            xlabel=x_label, xscale="log" if log_x else "linear", yscale="log" if log_y else "linear"
        )
        plain = matplotlib.ticker.FuncFormatter(
            lambda x, _: f"{x:,.0f}" if abs(x) >= 100 else f"{x:.3g}"
        )
        for axis, log in ((axes.xaxis, log_x), (axes.yaxis, log_y)):
            if log:
                low, high = axis.get_view_interval()
                steps = (1,) if high > 300 * low else (1, 2, 5)
                axis.set_major_locator(matplotlib.ticker.LogLocator(subs=steps))
            else:
                axis.set_major_locator(matplotlib.ticker.MaxNLocator(5, steps=[1, 2, 5, 10]))
            axis.set_major_formatter(plain)
            axis.set_minor_locator(matplotlib.ticker.NullLocator())
        if percent:
            axes.yaxis.set_major_formatter(matplotlib.ticker.PercentFormatter(1))
            low, high = axes.get_ylim()
            axes.set_ylim(max(low, -0.02), min(high, 1 + (1 - max(low, 0)) * 0.05))
        elif not log_y:
            axes.set_ylim(bottom=0)
        if len(series) > 1:
            axes.legend(handles, [line.label[-40:] for line in series], frameon=False, fontsize=8)
        text = io.StringIO()
        figure.savefig(
            text, format="svg", metadata=dict.fromkeys(("Date", "Creator", "Format", "Type"))
        )
    return [Chart(title, text.getvalue()[text.getvalue().index("<svg") :])]


def _draw(axes: "matplotlib.axes.Axes", line: Series, colour: str) -> "matplotlib.lines.Line2D":
    style = "-" * line.joined + "o" * (len(line.xs) <= 20 or not line.joined)
    (handle,) = axes.plot(line.xs, line.ys, style, color=colour, linewidth=1.5, markersize=3.5)
    if line.ranges:
        low, high = zip(*line.ranges, strict=True)
        if line.joined and len(line.xs) > 1:
            axes.fill_between(line.xs, low, high, color=colour, alpha=0.15, linewidth=0)
        else:
            axes.vlines(line.xs, low, high, color=colour, linewidth=1)
    middle = sorted(line.xs)[len(line.xs) // 2]
    for x, y, note in line.notes:
        axes.plot([x], [y], "o", color=colour, markersize=8, markerfacecolor="none")
        side = "right" if x >= middle else "left"
        offset = (-6 if side == "right" else 6, -11)
        axes.annotate(
            note, (x, y), offset, textcoords="offset points", ha=side, fontsize=8, bbox=_NOTE_BOX
        )
    return handle
