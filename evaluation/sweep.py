"""The load sweep: real requests through the engine, at each concurrency and arrival rate."""

import dataclasses
import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ..common.errors import UserError
from ..common.intervals import wilson
from ..common.phases import Phase
from ..common.trees import brief
from ..data.tokenizing.admission import Admitted
from ..model.backbone import Params
from ..model.engine.driver import Clock, Driver
from ..model.engine.requests import Completion, Request
from ..model.ops.projection import size_in_bytes
from ..model.ops.quantized import FORMATS
from . import throughput
from .predictor import Predictor
from .provenance import hardware
from .throughput import SPEED, VARIANTS, Limits, Measured, points_of

_LOADS = (0.4, 0.7, 0.95)  # The default rates, as shares of the default variant's capacity.


@dataclasses.dataclass(frozen=True, kw_only=True)
class Sweep:
    """Every point of a seed gets the same requests and, at a rate, the same Poisson arrivals.

    A point has `requests` of them, or 1.5 times its concurrency if that is more.
    """

    concurrency: Sequence[int] = (1, 2, 4, 8, 16, 32, 64)
    rates: Sequence[float] = ()
    variants: Sequence[str] = VARIANTS
    seeds: Sequence[int] = (0, 1, 2)
    requests: int = 24
    limits: Limits = dataclasses.field(default_factory=Limits)

    def __post_init__(self) -> None:
        if unknown := set(self.variants) - set(VARIANTS):
            raise UserError(
                f"There is no variant {min(unknown)!r}; there are {', '.join(VARIANTS)}."
            )
        if any(not rate > 0 for rate in self.rates):
            raise UserError("An arrival rate must be above zero.")

    def run(self, evaluator: Predictor, params: Params, pool: Admitted) -> dict[str, Any]:
        chunk = -(-max(map(len, pool.prompts)) // 4)
        requests = list(map(evaluator.request, pool.prompts))
        points: list[Measured] = []
        sizes, rates, serving = {}, list(self.rates), 0
        variants = ["default", *(name for name in self.variants if name != "default")]
        each = len(self.concurrency) + len(self.rates or _LOADS)

        def judge(picks: Sequence[int], done: Sequence[Completion]) -> list[bool]:
            return [row["correct"] for row in evaluator.judge(pool.take(picks), done).rows]

        with Phase("measuring", len(variants) * each, "points") as phase:
            for variant in variants:
                driver = self._driver(variant, evaluator, params, pool, chunk)
                sizes[variant] = size_in_bytes(driver.engine.weights)
                for slots in phase.each(sorted(self.concurrency)):
                    figures = self.measure(driver, requests, judge, slots)
                    points.append({"variant": variant, "concurrency": slots, **figures})
                if variant == "default":
                    best = max(points, key=lambda point: point["examples_per_second"]["median"])
                    serving, capacity = best["concurrency"], best["examples_per_second"]["median"]
                    rates = rates or [float(f"{load * capacity:.3g}") for load in _LOADS]
                for rate in phase.each(rates):
                    figures = self.measure(driver, requests, judge, serving, rate)
                    points.append({"variant": variant, "rate": rate, **figures})
                del driver  # The next variant needs its memory.
        return {
            "evaluator": evaluator.name,
            "sampling": _sampling(evaluator),
            "has_references": not evaluator.ds.task.is_raw_text,
            "hardware": hardware(),
            "layout": evaluator.decoder().backbone.layout is not None,
            "answer_tokens_only": evaluator.answer_tokens_only,
            "settings": dataclasses.asdict(self)
            | {"rates": rates, "slots_at_rates": serving, "prefill_chunk": chunk},
            "points": points,
            "summary": summarise(points, sizes, self.limits),
        }

    def _driver(
        self, variant: str, evaluator: Predictor, params: Params, pool: Admitted, chunk: int
    ) -> Driver:
        """Returns one engine, which has a width for each level of concurrency."""
        options: dict[str, Any] = {"slots": max(self.concurrency), "widths": self.concurrency}
        if variant in FORMATS:
            evaluator = evaluator.replace(quantize=variant)
        if variant == "chunked_prefill":
            options |= {"buckets": [chunk], "longest": 4 * chunk, "shared_prefix": ()}
        driver = evaluator.driver(params, pool, **options)
        driver.engine.prepare()
        driver.engine.warm_up(driver.params)
        return driver

    def measure(
        self,
        driver: Driver,
        requests: Sequence[Request],
        judge: Callable[[Sequence[int], Sequence[Completion]], list[bool]],
        concurrency: int,
        rate: float | None = None,
        clock: Clock = time,
    ) -> dict[str, dict[str, float]]:
        """Each figure's median and range over the seeds."""
        driver.generate(requests[:1], clock=clock)
        runs, count = [], throughput.requests_at(None if rate else concurrency, self.requests)
        for seed in self.seeds:
            rng = np.random.default_rng(seed)
            picks = np.resize(rng.permutation(len(requests)), count).tolist()
            gaps = rng.exponential(size=count)
            arrivals = (np.cumsum(gaps / gaps.mean()) / rate).tolist() if rate else None
            chosen = [dataclasses.replace(requests[i], seed=seed) for i in picks]
            done = driver.generate(chosen, concurrency=concurrency, arrivals=arrivals, clock=clock)
            correct = judge(picks, done)
            good = throughput.goodput(done, correct, self.limits)
            # A request that is sent again is no further trial.
            rate_right, trials = statistics.fmean(correct), len(set(picks))
            low, high = wilson(rate_right * trials, trials)
            accuracy = {"accuracy": rate_right, "accuracy_low": low, "accuracy_high": high}
            runs.append(throughput.measure(done) | good | accuracy)
        columns = {name: [run[name] for run in runs] for name in runs[0]}
        return {
            name: {"median": statistics.median(values), "min": min(values), "max": max(values)}
            for name, values in columns.items()
        }


def _sampling(evaluator: Predictor) -> dict[str, str]:
    """Flags may have changed these, so the evaluator's name does not say what was measured."""
    options = {x: getattr(evaluator, x) for x in ("temperature", "top_p", "quantize", "dtype")}
    options["max_tokens"] = evaluator.answer_limit
    options["approximate_cache"] = evaluator.approximate_cache or None
    settings = {name: brief(text) for name, text in evaluator.sampler_settings().items()}
    return settings | {name: str(x) for name, x in options.items() if x is not None}


def summarise(points: list[Measured], sizes: dict[str, int], limits: Limits) -> dict[str, Any]:
    summary = {}
    for variant, size in sizes.items():
        levels = points_of(points, variant, "concurrency")
        at_rates = points_of(points, variant, "rate")
        xs, speed = list(levels), throughput.medians(levels, SPEED)
        summary[variant] = {
            "saturation_concurrency": throughput.saturation_point(xs, speed),
            **throughput.capacity(levels, limits.ttft_ms),
            "accuracy": levels[xs[0]]["accuracy"]["median"],
            "weights_bytes": size,
            "bytes_saved": sizes["default"] - size,
            **_against_default(levels, points_of(points, "default", "concurrency")),
            **_against_default_at_rates(at_rates, points_of(points, "default", "rate")),
        }
    return summary


def _against_default(ours: dict[float, Measured], default: dict[float, Measured]) -> dict[str, Any]:
    lowest = [points[min(points)] for points in (ours, default)]
    fastest = throughput.best_level(list(default), throughput.medians(default, SPEED))
    changes: dict[str, Any] = {}
    for name, level in (("32", 32), ("fastest", fastest)):
        speed = [points[level][SPEED] for points in (ours, default) if level in points]
        measured = speed and speed[1]["median"]
        changes[f"speedup_at_{name}"] = speed[0]["median"] / measured if measured else None
        changes[f"speed_overlaps_at_{name}"] = (
            throughput.ranges_overlap(*speed) if measured else None
        )
    return changes | {
        "accuracy_change": lowest[0]["accuracy"]["median"] - lowest[1]["accuracy"]["median"],
        "accuracy_overlaps": throughput.accuracies_overlap(*lowest),
    }


def _against_default_at_rates(
    ours: dict[float, Measured], default: dict[float, Measured]
) -> dict[str, Any]:
    def pairs(name: str) -> list[tuple[dict[str, float], dict[str, float]]]:
        return [(ours[rate][name], default[rate][name]) for rate in ours]

    def change(name: str) -> float:
        return statistics.fmean(
            throughput.pct_change(a["median"], b["median"]) for a, b in pairs(name)
        )

    return {
        "ttft_change_pct": change("ttft_p50_ms"),
        "throughput_change_pct": change(SPEED),
        "overlapping_rates": sum(throughput.ranges_overlap(*pair) for pair in pairs("ttft_p50_ms")),
    }
