"""Pure functions that compute throughput, latency and goodput. None of them reads a clock."""

import dataclasses
import itertools
import math
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

if TYPE_CHECKING:
    from ..model.engine.requests import Completion

type Measured = dict[str, Any]  # One variant's figures at one load, as in `sweep.json`.

VARIANTS = ("default", "fp8", "int8", "chunked_prefill")
SPEED = "output_tokens_per_second"


@dataclasses.dataclass(frozen=True, kw_only=True)
class Limits:
    """The latency limits that a request must meet to count towards goodput."""

    ttft_ms: float = 1000.0
    time_per_token_ms: float = 100.0


def measure(done: Sequence["Completion"]) -> dict[str, float]:
    """Returns the throughput and latency of one engine call, timed up to its last answer."""
    seconds = max(request.end for request in done)
    tokens = sum(len(request.tokens) for request in done)
    figures = {
        "examples_per_second": len(done) / seconds,
        "output_tokens_per_second": tokens / seconds,
        "tokens_per_forward": tokens_per_forward(done),
        "denoising_steps": sum(request.steps for request in done) / len(done),
    }
    for name, times in _times_ms(done).items():
        figures |= {f"{name}_p{p}_ms": float(np.percentile(times, p)) for p in (50, 90, 99)}
    return figures


def tokens_per_forward(done: Sequence["Completion"]) -> float:
    return sum(each.tokens_from_passes for each in done) / sum(each.passes for each in done)


def goodput(
    done: Sequence["Completion"], correct: Sequence[bool], limits: Limits
) -> dict[str, float]:
    seconds, times = max(request.end for request in done), _times_ms(done)
    good = (times["ttft"] < limits.ttft_ms) & (times["time_per_token"] < limits.time_per_token_ms)
    return {
        "goodput": int(good.sum()) / seconds,
        "correct_goodput": int((good & np.array(correct)).sum()) / seconds,
    }


def _times_ms(done: Sequence["Completion"]) -> dict[str, np.ndarray]:
    latency = 1000 * np.array([request.end - request.arrival for request in done])
    ttft = 1000 * np.array([request.first_canvas - request.arrival for request in done])
    tokens = np.array([len(request.tokens) for request in done])
    # As in serving benchmarks, an answer with no second token has no TPOT.
    tpot = (latency - ttft)[tokens > 1] / (tokens[tokens > 1] - 1)
    return {
        "latency": latency,
        "ttft": ttft,
        "time_per_token": latency / np.maximum(tokens, 1),
        "tpot": tpot if len(tpot) else np.zeros(1),
    }


def gains(ys: Sequence[float]) -> list[float]:
    """Returns the relative gain of each value over the previous one: `y[i] / y[i - 1] - 1`."""
    return [_ratio(after, before) - 1 for before, after in itertools.pairwise(ys)]


def saturation_point(xs: Sequence[float], ys: Sequence[float], min_gain: float = 0.05) -> float:
    """Returns the first `x` after which `y` grows by less than `min_gain`, or else the last."""
    if len(xs) != len(ys) or not len(xs):
        raise ValueError(f"Expected a value for each level, got {len(ys)} for {len(xs)}.")
    for level, gain in zip(xs, gains(ys), strict=False):
        if gain < min_gain and not math.isclose(gain, min_gain, abs_tol=1e-12):
            return level
    return xs[-1]


def plateau(xs: Sequence[float], ys: Sequence[float], min_gain: float = 0.05) -> float | None:
    """Returns the first `x` that no later one beats by `min_gain`, or None if `y` still rises.

    Unlike `saturation_point`, it is not misled by one flat step on the way up.
    """
    for index, level in enumerate(xs[:-1]):
        if _ratio(max(ys[index + 1 :]), ys[index]) < 1 + min_gain:
            return level
    return None


def medians(levels: Mapping[float, Measured], figure: str) -> list[float]:
    return [point[figure]["median"] for point in levels.values()]


def capacity(levels: Mapping[float, Measured], ttft_limit: float) -> dict[str, float | None]:
    """Returns the concurrencies of note among one variant's. None means that no level is such."""
    xs, speed, good = list(levels), medians(levels, SPEED), medians(levels, "goodput")
    return {
        "plateau_concurrency": plateau(xs, speed),
        "fastest_concurrency": best_level(xs, speed),
        "slo_concurrency": largest_within(xs, medians(levels, "ttft_p99_ms"), ttft_limit),
        "best_goodput_concurrency": best_level(xs, good) if any(good) else None,
    }


def largest_within(xs: Sequence[float], ys: Sequence[float], limit: float) -> float | None:
    return max((x for x, y in zip(xs, ys, strict=True) if y <= limit), default=None)


def best_level(xs: Sequence[float], ys: Sequence[float]) -> float:
    """Returns the `x` with the highest `y`. A tie goes to the lower `x`."""
    return max(zip(xs, ys, strict=True), key=lambda pair: (pair[1], -pair[0]))[0]


def pct_change(new: float, old: float) -> float:
    return 100 * (new - old) / old if old else 100 * (_ratio(new, old) - 1)


def ranges_overlap(a: Mapping[str, float], b: Mapping[str, float]) -> bool:
    return a["min"] <= b["max"] and b["min"] <= a["max"]


def accuracies_overlap(a: Measured, b: Measured) -> bool:
    """Whether two points' 95% intervals overlap. Seeds may share examples, so they vary less."""
    ends = [
        {"min": p["accuracy_low"]["median"], "max": p["accuracy_high"]["median"]} for p in (a, b)
    ]
    return ranges_overlap(*ends)


def points_of(points: Sequence[Measured], variant: str, kind: str) -> dict[float, Measured]:
    """Returns a variant's points in order of their `concurrency`, or of their `rate`."""
    own = (p for p in points if p["variant"] == variant and kind in p)
    return {p[kind]: p for p in sorted(own, key=lambda p: p[kind])}


def requests_at(concurrency: int | None, least: int) -> int:
    """Returns a sweep point's requests per seed. `concurrency` is None for a fixed-rate point."""
    return max(least, 3 * (concurrency or 0) // 2)


def _ratio(new: float, old: float) -> float:
    return new / old if old else math.copysign(math.inf, new) if new else 1.0
