"""Charts over the steps of training."""

import dataclasses
import itertools
import re
import statistics
from collections.abc import Mapping, Sequence

from ..charts import Axis, Chart, Point, Series, chart
from ..runs import Run

type Rows = Sequence[Mapping[str, float]]

_MOST_POINTS = 400
_LOSS, _SPEED = "losses/total", "perf_stats/tokens_per_second"
_WAIT = "perf_stats/input_wait_share"
_HELD_OUT = re.compile(r"(.+?)\.((?:losses|metrics)/.+)")  # An evaluator, and its figure.


@dataclasses.dataclass(frozen=True)
class Training:
    main: list[Chart]
    others: list[Chart]  # Each further loss, metric and schedule.


def charts(runs: Sequence[Run]) -> Training:
    held_out = {run: _held_out(run) for run in runs}

    def curve(name: str, title: str, y: Axis, caption: str = "") -> list[Chart]:
        lines = []
        for run in runs:
            lines.append(Series(run.name, run.colour, _points(run.curves, name)))
            lines += [
                Series(f"{run.name}, {found[1]}", run.colour, _points(run.held_out, found[0]))
                for found in held_out[run]
                if found[2] == name
            ]
        return over_time(title, Axis("Training step"), y, lines, caption)

    objectives = [run.record["config"].get("model", {}).get("objective", {}) for run in runs]
    loss = "Dashed lines are on held-out records." if any(held_out.values()) else ""
    if loss and any(str(each.get("__qualname__")).endswith("Rollout") for each in objectives):
        loss += " Under Rollout, those are of first passes alone, and so lie higher."
    names = [name for run in runs for name in _names(run.curves)]
    names += [found[2] for run in runs for found in held_out[run]]
    return Training(
        [
            *curve(_LOSS, "Loss", Axis("Total loss", log=True), loss),
            *curve(
                _SPEED,
                "Training speed",
                Axis("Tokens a second"),
                "Over the steps' own time, without saves, evaluations or logging.",
            ),
            *curve(
                _WAIT,
                "Time waiting for input",
                Axis("Share of the steps' time", percent=True),
                "The loop's time spent fetching batches. A device may still be busy meanwhile.",
            ),
        ],
        [
            each
            for name in dict.fromkeys(names)
            if name != _LOSS and not name.startswith(("step", "perf_stats/"))
            for each in curve(name, name, Axis("Value"))
        ],
    )


def over_time(title: str, x: Axis, y: Axis, lines: list[Series], caption: str = "") -> list[Chart]:
    """A chart of lines that may be too long to draw whole."""
    sizes = [-(-len(line.points) // _MOST_POINTS) or 1 for line in lines]
    if max(sizes, default=1) > 1:
        caption += (
            f" Each point of a long line is the mean of up to {max(sizes):,} that were logged."
        )
    thinned = [
        dataclasses.replace(line, points=list(map(_mean, itertools.batched(line.points, size))))
        for line, size in zip(lines, sizes, strict=True)
    ]
    return chart(title, x, y, thinned, caption=caption.strip(), listed=False)


def _mean(points: Sequence[Point]) -> Point:
    return Point(points[-1].x, statistics.fmean(point.y for point in points))


def _points(rows: Rows, name: str) -> list[Point]:
    return [Point(row["step"], row[name]) for row in rows if name in row]


def _names(rows: Rows) -> list[str]:
    return list(dict.fromkeys(name for row in rows for name in row))


def _held_out(run: Run) -> list[re.Match[str]]:
    return list(filter(None, map(_HELD_OUT.fullmatch, _names(run.held_out))))
