"""`report.html`: one offline page about one run, or several side by side."""

import collections
import dataclasses
import os
import re
from collections.abc import Sequence
from typing import Any

import jinja2
import numpy as np
from etils import epath

from ..common.errors import UserError
from ..common.files import reach, write_atomically
from .charts import Chart, Series, chart
from .results import (
    SWEEP,
    VALIDATION,
    Result,
    read_curves,
    read_held_out,
    read_json,
    read_results,
    read_too_long,
)
from .scores import wilson
from .terminal import headline, over_samples

NAME = "report.html"
_MISTAKES = 6
_MARKS = {
    "output_tokens_per_second": ("saturation_concurrency", "saturation"),
    "ttft_p99_ms": ("slo_concurrency", "SLO"),
    "goodput": ("best_goodput_concurrency", "best goodput"),
}


@dataclasses.dataclass(frozen=True)
class Run:
    name: str
    curves: list[dict[str, float]]
    held_out: list[dict[str, float]]
    history: list[Result]
    sweep: dict[str, Any] | None
    too_long: int  # Training records that `skip_long` left out.

    @property
    def results(self) -> list[Result]:
        """Those of the latest evaluated step."""
        return [r for r in self.history if r.details["step"] == self.history[-1].details["step"]]


def write(folders: Sequence[epath.PathLike], out: epath.PathLike) -> None:
    paths = [reach(str(f) if "://" in str(f) else os.path.abspath(f)) for f in folders]
    short = len({path.name for path in paths}) == len(paths)
    runs = [
        _read(path, path.name if short else str(f)) for path, f in zip(paths, folders, strict=True)
    ]
    shown = [(run, result) for run in runs for result in run.results]
    labelled = [(f"{run.name}, " * (len(runs) > 1) + result.label, result) for run, result in shown]
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(os.path.dirname(__file__)),
        autoescape=True,
        trim_blocks=True,
        undefined=jinja2.StrictUndefined,
    )
    page = environment.get_template("report.html.jinja").render(
        runs=runs,
        shown=shown,
        headline=headline,
        over_samples=over_samples,
        accuracy_charts=_accuracy_charts(labelled) + _history_chart(runs),
        training_charts=_training_charts(runs),
        sweep_charts=_sweep_charts,
        trace_charts=_trace_charts,
        positions=_positions,
        mistakes=lambda result: [row for row in result.rows if not row["correct"]][:_MISTAKES],
        digits=lambda text, cells: re.sub("[^0-9]", "", text)[-cells:].ljust(cells, "·"),
    )
    write_atomically(out, page)


def _read(folder: epath.Path, name: str) -> Run:
    sweep = read_json(folder / SWEEP) if (folder / SWEEP).exists() else None
    sampled = [result for result in read_results(folder) if result.sampled]
    run = Run(
        name, read_curves(folder), read_held_out(folder), sampled, sweep, read_too_long(folder)
    )
    if not (run.curves or run.history or run.sweep):
        raise UserError(f"{folder} has no training figures, metrics.json or {SWEEP} to report.")
    return run


def _training_charts(runs: list[Run]) -> list[Chart]:
    def line(label: str, rows: list[dict[str, float]], name: str) -> Series:
        kept = [row for row in rows if name in row]
        return Series(label, [row["step"] for row in kept], [row[name] for row in kept])

    def lines(name: str) -> list[Series]:
        return [line(run.name, run.curves, name) for run in runs]

    held_out = [
        line(f"{run.name}, validation", run.held_out, f"{VALIDATION}.losses/total") for run in runs
    ]
    return [
        *chart("Loss", lines("losses/total") + held_out, "training step"),
        *chart("Tokens per second", lines("perf_stats/tokens_per_second"), "training step"),
        *chart(
            "Time waiting for input",
            lines("perf_stats/input_wait_share"),
            "training step",
            percent=True,
        ),
    ]


def _trace_charts(trace: dict[str, Any]) -> list[Chart]:
    """Over every pass. Results from before traces had a `course` have none."""

    def lines(*names: str) -> list[Series]:
        each = {n: [x for x in trace.get("course", ()) if x[n] is not None] for n in names}
        return [Series(n, [x["step"] for x in xs], [x[n] for x in xs]) for n, xs in each.items()]

    return [
        *chart("Tokens in each pass", lines("masked", "revealed", "changed"), "pass"),
        *chart("Confidence in masked and new tokens", lines("confidence"), "pass", percent=True),
        *chart("Doubt: the chance of a wrong token", lines("doubt"), "pass", percent=True),
    ]


def _positions(step: dict[str, Any]) -> list[tuple[str, str, float | None]]:
    """Each one's token, state and confidence, if the trace has them."""
    return list(zip(*(step.get(k, ()) for k in ("tokens", "states", "confidence")), strict=True))


def _history_chart(runs: list[Run]) -> list[Chart]:
    series = []
    for run in runs:
        by_step = {
            result.details["step"]: (sum(row["correct"] for row in result.rows), len(result.rows))
            for result in run.history
            if result.label == "eval"
        }
        if len(by_step) > 1:
            series.append(_rates(run.name, by_step))
    return chart("Accuracy by checkpoint", series, "training step", percent=True)


def _accuracy_charts(results: list[tuple[str, Result]]) -> list[Chart]:
    def each(make: Any) -> list[Series]:
        return [make(label, result) for label, result in results]

    def trade_off(name: str) -> list[Series]:
        several = len(results) > 1
        return [line for pair in results for line in _by_evaluator(*pair, name, several)]

    rate = {"percent": True, "log_x": True}
    return [
        *chart("Accuracy by clue count", each(_by_clues), "clues", percent=True),
        *chart("Accuracy against the budget", each(_by_budget), "forward passes allowed", **rate),
        *chart(
            "Accuracy against denoising steps",
            trade_off("denoising_steps"),
            "mean steps of each evaluator",
            percent=True,
        ),
        *chart(
            "Accuracy against speed",
            trade_off("output_tokens_per_second"),
            "output tokens per second of each evaluator",
            percent=True,
        ),
    ]


def _rates(label: str, counts: dict[Any, tuple[int, int]]) -> Series:
    """From the hits and the total at each x."""
    xs = sorted(counts)
    return Series(
        label, xs, [counts[x][0] / counts[x][1] for x in xs], [wilson(*counts[x]) for x in xs]
    )


def _by_clues(label: str, result: Result) -> Series:
    groups = collections.defaultdict(list)
    for row in result.rows:
        if "puzzle" in row:
            groups[len(row["puzzle"].replace("0", ""))].append(row["correct"])
    # The interval of a handful of puzzles would fill the chart.
    least = min(10, max(map(len, groups.values()), default=0))
    return _rates(
        label, {x: (sum(hits), len(hits)) for x, hits in groups.items() if len(hits) >= least}
    )


def _by_budget(label: str, result: Result) -> Series:
    """The share that the first evaluator had finished, and got right, within each budget."""
    longest = max(row["steps"] for row in result.rows)
    budgets = {min(2**i, longest) for i in range(longest.bit_length() + 1)}
    solved = np.array([row["steps"] for row in result.rows if row["correct"]])
    return _rates(label, {b: (int((solved <= b).sum()), len(result.rows)) for b in budgets})


def _by_evaluator(label: str, result: Result, x_name: str, several: bool) -> list[Series]:
    """Evaluators that differ in a confidence threshold make a line, and the others stand apart."""
    rated = {name: m for name, m in result.sampled.items() if f"{next(iter(m))}_low" in m}

    def series(label: str, metrics: Any, *, joined: bool = False) -> Series:
        ordered = [(m, next(iter(m))) for m in sorted(metrics, key=lambda m: m[x_name])]
        xs, ys = [m[x_name] for m, _ in ordered], [m[name] for m, name in ordered]
        ranges = [(m[f"{name}_low"], m[f"{name}_high"]) for m, name in ordered]
        notes = [(m[x_name], m[name], f"{m['threshold']:g}") for m, name in ordered if joined]
        return Series(label, xs, ys, ranges, notes, joined)

    if not (swept := {name: m for name, m in rated.items() if "threshold" in m}):
        return [series(label, rated.values())]
    prefix = f"{label}, " * several
    line = series(f"{prefix}{next(iter(swept))} by threshold", swept.values(), joined=True)
    return [line, *(series(prefix + name, [m]) for name, m in rated.items() if name not in swept)]


def _sweep_charts(sweep: dict[str, Any]) -> list[Chart]:
    def lines(kind: str, metric: str) -> list[Series]:
        series = []
        for variant, summary in sweep["summary"].items():
            at = {
                p[kind]: p[metric] for p in sweep["points"] if p["variant"] == variant and kind in p
            }
            notes = []
            if variant == "default" and kind == "concurrency" and (x := summary[_MARKS[metric][0]]):
                notes = [(x, at[x]["median"], f"{_MARKS[metric][1]}: {x}")]
            ranges = [(y["min"], y["max"]) for y in at.values()]
            series.append(
                Series(variant, list(at), [y["median"] for y in at.values()], ranges, notes)
            )
        return series

    levels, rates = "concurrency", "requests arriving per second"
    return [
        *chart(
            "Output tokens per second",
            lines(levels, "output_tokens_per_second"),
            levels,
            log_x=True,
        ),
        *chart(
            "TTFT, 99th percentile (ms)",
            lines(levels, "ttft_p99_ms"),
            levels,
            log_x=True,
            log_y=True,
        ),
        *chart("Goodput (requests per second)", lines(levels, "goodput"), levels, log_x=True),
        *chart("Median TTFT under load (ms)", lines("rate", "ttft_p50_ms"), rates),
    ]
