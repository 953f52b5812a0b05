"""Migrations of results, load sweeps and the training log."""

import itertools
import re
from collections.abc import Callable

from ...common.intervals import wilson
from ...common.trees import Json, short_hash
from ..logs import Row
from .records import settings_from_2

_SPEED, _WAIT = "perf_stats/tokens_per_second", "perf_stats/input_wait_share"
_HOURS, _PER_STEP = "perf_stats/total_training_time_hours", "perf_stats/tokens_per_step"


def details_from_1(
    details: Json, config: Json, folder: str, read_rows: Callable[[], list[Row]]
) -> Json:
    """Version 1 may lack the evaluators' setups, and all of a trace but its text.

    Args:
      config, folder: the run's config, and the result's place.
      read_rows: returns the first evaluator's predictions.
    """
    new = {"ema": False, "first_time": details["time"], "key": None, "run": None} | details
    if run := new["run"]:
        settings = settings_from_2(run["config"], run["links"]) if run["config"] else {}
        new["run"] = run | settings if settings else None
    if trace := details["trace"]:
        steps = [{"tokens": [], "states": [], "confidence": []} | step for step in trace["steps"]]
        new["trace"] = {"course": []} | trace | {"steps": steps}
    if "setups" not in details:
        examples = _examples_of(rows := read_rows())
        # Without its examples, a set must not be taken for another run's.
        data = {"count": len(rows), "fingerprint": short_hash(examples or folder)}
        data |= _source(details["dataset"], config)
        new["setups"] = {
            name: {"data": data, "examples": examples} | _described(sampler)
            for name, sampler in details["samplers"].items()
        }
    return new


def details_from_2(details: Json) -> Json:
    """Version 2 has one trace, of up to 12 whole canvases. Some have only their text."""

    def as_changes(step: Json) -> Json:
        positions = list(zip(step["tokens"], step["states"], step["confidence"], strict=True))
        changes = [[i, *x] for i, x in enumerate(positions or [(step["text"], "kept", None)])]
        return {"step": step["step"], "size": len(changes), "changes": changes}

    new = {name: value for name, value in details.items() if name != "trace"}
    new["traces"] = []
    if trace := details["trace"]:
        passes = list(map(as_changes, trace["steps"]))
        new["traces"] = [{"row": trace["row"], "course": trace["course"], "passes": passes}]
    return new


def _examples_of(rows: list[Row]) -> list[tuple[str, str]]:
    """Only the built-in scorers' rows are known to hold the prompt and the reference."""
    if all(
        "solution" in row and re.fullmatch(r"\d{16}|\d{81}", str(row.get("puzzle"))) for row in rows
    ):
        return [(" ".join(row["puzzle"]), " ".join(row["solution"])) for row in rows]
    if all("prompt" in row and "response" in row for row in rows):
        return [(str(row["prompt"]), str(row["response"])) for row in rows]
    return []


def _source(dataset: str, config: Json) -> Json:
    if dataset != "eval":
        return {"source": dataset, "part": ""}
    path = (config.get("eval_ds") or {}).get("bagz_path")
    return {
        "source": path if path and isinstance(path, str) else "the config's own data",
        "part": "going by the run's config, since the result does not say",
    }


def _described(sampler: str) -> Json:
    """Takes a sampler's settings from its `repr`."""
    kind, _, fields = re.sub(r" at 0x\w+", "", sampler).partition("(")
    settings = {"sampler": kind} | dict(re.findall(r"(\w+)=([^,()]+)(?=[,)])", fields))
    steps = settings.get("steps", "")
    return {"settings": settings, "budget": int(steps) if steps.isdigit() else None}


def sweep_from_1(sweep: Json) -> Json:
    """Version 1 may lack the source of its requests, and the intervals of accuracy."""

    def with_interval(point: Json) -> Json:
        count = max(sweep["settings"]["requests"], 3 * point.get("concurrency", 0) // 2)
        ends = {key: wilson(rate * count, count) for key, rate in point["accuracy"].items()}
        low, high = ({key: pair[side] for key, pair in ends.items()} for side in (0, 1))
        return {"accuracy_low": low, "accuracy_high": high} | point

    points = list(map(with_interval, sweep["points"]))
    return {"ema": False, "data": None} | sweep | {"points": points}


def sweep_from_2(sweep: Json) -> Json:
    """Version 2 has its evaluator's name, but not the settings that it sampled with."""
    return {"sampling": None, "has_references": True} | sweep


def curves(rows: list[Row]) -> list[Row]:
    """A row without tokens per step has its speed over the wall's time, saves included."""

    def on_own_time(before: Row, row: Row) -> Row:
        if _SPEED not in row or _HOURS not in before or _PER_STEP in row:
            return row
        seconds = row["perf_stats/train/avg_time_sec"]
        ratio = 3600 * (row[_HOURS] - before[_HOURS]) / (row["step"] - before["step"]) / seconds
        speed = row[_SPEED] * ratio
        return row | {_SPEED: speed, _WAIT: row[_WAIT] * ratio, _PER_STEP: speed * seconds}

    return [*rows[:1], *itertools.starmap(on_own_time, itertools.pairwise(rows))]
