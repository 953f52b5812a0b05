"""Charts over the steps of training."""

import dataclasses
import itertools
import re
import statistics
from collections.abc import Mapping, Sequence

from ..axes import Axis
from ..charts import Chart, Point, Series, chart, over_seeds
from ..runs import Run
from ..seeds import SeedGroup

type Rows = Sequence[Mapping[str, float]]

_MOST_POINTS = 400
_LOSS, _SPEED = "losses/total", "perf_stats/tokens_per_second"
_WAIT = "perf_stats/input_wait_share"
_HELD_OUT = re.compile(r"(.+?)\.((?:losses|metrics)/.+)")  # An evaluator, and its figure.
_REWARD = "metrics/reward"
_OF_ATTEMPTS = {
    _REWARD: ("Reward", Axis("Mean reward"), "Of the attempts, before any charge for passes."),
    "metrics/entropy": ("Entropy", Axis("Nats a draw"), "Near 0, the model no longer explores."),
    "metrics/answer_tokens": ("Answer length", Axis("Tokens an attempt"), ""),
    "metrics/passes": ("Passes", Axis("Passes an attempt"), ""),
    "metrics/unfinished": ("Unfinished attempts", Axis("Share of attempts", percent=True), ""),
    "metrics/groups_without_signal": (
        "Groups without signal",
        Axis("Share of prompts", percent=True),
        "All attempts at these prompts earned the same, so the reward taught nothing there.",
    ),
    "metrics/replay_kl": (
        "KL from the sampler to the replay",
        Axis("Nats a draw"),
        "Only rounding should keep it above 0.",
    ),
}


@dataclasses.dataclass(frozen=True)
class Training:
    main: list[Chart]
    others: list[Chart]  # Each further loss, metric and schedule.
    reinforcement: list[Chart]


def charts(seeded: Sequence[SeedGroup]) -> Training:
    runs = [run for group in seeded for run in group.runs]
    held_out = {group: _held_out(group.runs) for group in seeded}

    def curve(name: str, title: str, y: Axis, caption: str = "") -> list[Chart]:
        lines = []
        for group in seeded:
            lines.append(_line(group.name, group, [run.curves for run in group.runs], name))
            logs = [run.held_out for run in group.runs]
            lines += [
                _line(f"{group.name}, {found[1]}", group, logs, found[0])
                for found in held_out[group]
                if found[2] == name
            ]
        if any(line.band for line in lines):
            caption += " A line in a band is a mean over seeds, and the band is their range."
        return over_time(title, Axis("Training step"), y, lines, caption)

    objectives = [run.record["config"].get("model", {}).get("objective", {}) for run in runs]
    loss = "Dashed lines are on held-out records." if any(held_out.values()) else ""
    if loss and any(str(each.get("__qualname__")).endswith("Rollout") for each in objectives):
        loss += " Under Rollout, those lie higher, since they score only an answer's first pass."
    names = [name for run in runs for name in _names(run.curves)]
    names += [found[2] for own in held_out.values() for found in own]
    of_attempts = _OF_ATTEMPTS if _REWARD in names else {}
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
            if name not in (_LOSS, *of_attempts) and not name.startswith(("step", "perf_stats/"))
            for each in curve(name, name, Axis("Value"))
        ],
        [each for name, described in of_attempts.items() for each in curve(name, *described)],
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
    return chart(title, x, y, thinned, caption=caption.strip())


def _mean(points: Sequence[Point]) -> Point:
    last = points[-1]._replace(y=statistics.mean(point.y for point in points))
    if last.low is None:
        return last
    lows, highs = ([getattr(point, end) for point in points] for end in ("low", "high"))
    return last._replace(low=statistics.mean(lows), high=statistics.mean(highs))


def _line(label: str, group: SeedGroup, logs: Sequence[Rows], name: str) -> Series:
    """Over seeds, it has the steps that were logged by all of those that came so far."""
    each = [own for rows in logs if (own := {x["step"]: x[name] for x in rows if name in x})]
    if len(each) < 2:
        return Series(label, group.colour, [Point(*pair) for own in each for pair in own.items()])
    points, ends = [], list(map(max, each))
    for step in sorted(set().union(*each)):
        values = [own.get(step) for own, end in zip(each, ends, strict=True) if step <= end]
        if None not in values:
            points.append(over_seeds(step, [x for x in values if x is not None]))
    return Series(label, group.colour, points, band=True)


def _names(rows: Rows) -> list[str]:
    return list(dict.fromkeys(name for row in rows for name in row))


def _held_out(runs: Sequence[Run]) -> list[re.Match[str]]:
    names = _names([row for run in runs for row in run.held_out])
    return list(filter(None, map(_HELD_OUT.fullmatch, names)))
