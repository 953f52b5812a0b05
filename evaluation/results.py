"""The files that evaluation writes and the report reads."""

import contextlib
import dataclasses
import json
import os
import platform
from collections.abc import Iterable, Mapping
from typing import Any

from etils import epath

from ..common.errors import UserError
from ..common.files import write_atomically, write_lines
from ..common.versions import read_versioned
from .scorers.scores import wilson
from .throughput import requests_at

FORMAT_VERSION = 1
CURVES = "training.jsonl"
HELD_OUT = "validation.jsonl"  # All that a training job's evaluators found, a row for each step.
VALIDATION = "validation"  # The name of the evaluator that gives the validation loss.
SWEEP = "sweep.json"
STEP_SECONDS = "perf_stats/train/avg_time_sec"  # Kauldron's. It leaves out saves and evaluations.
_METRICS, _PREDICTIONS, _DETAILS = "metrics.json", "predictions.jsonl", "details.json"


@dataclasses.dataclass(frozen=True)
class Result:
    """One step's weights on one dataset, and the folder that has its files."""

    folder: epath.Path
    metrics: dict[str, dict[str, float]]  # By evaluator.
    details: dict[str, Any]

    @property
    def label(self) -> str:
        return self.details["dataset"] + " (averaged weights)" * self.details.get("ema", False)

    @property
    def sampled(self) -> dict[str, dict[str, float]]:
        """The metrics of the evaluators that sample, which all have throughput."""
        return {name: m for name, m in self.metrics.items() if name in self.details["samplers"]}

    def predictions(self, evaluator: str | None = None) -> epath.Path:
        """By default the file of the first evaluator that samples."""
        first = evaluator in (None, *list(self.sampled)[:1])
        return self.folder / (_PREDICTIONS if first else f"predictions.{evaluator}.jsonl")

    def rows(self, evaluator: str | None = None) -> list[dict[str, Any]]:
        """Empty if their file is missing."""
        return _read_rows(self.predictions(evaluator))

    def examples(self, evaluator: str) -> list[tuple[str, ...]]:
        """Each row's prompt and references. Earlier releases did not save them."""
        if evaluator not in self.details.get("setups", {}):
            return []
        return [(x["prompt"], *x["references"]) for x in _read_rows(self._examples(evaluator))]

    def _examples(self, evaluator: str) -> epath.Path:
        """Evaluators with the same examples share it."""
        data = self.details["setups"][evaluator]["data"]
        return self.folder / f"examples.{data['fingerprint']}.jsonl"

    def write(
        self, rows: Mapping[str, Iterable[Any]], examples: Mapping[str, Iterable[tuple[str, ...]]]
    ) -> None:
        """Both are by evaluator. `metrics.json` comes last, and marks a whole result."""
        for name in self.sampled or [None]:
            write_lines(self.predictions(name), rows[name] if name else [])
        for path, own in {self._examples(name): own for name, own in examples.items()}.items():
            write_lines(path, ({"prompt": prompt, "references": rest} for prompt, *rest in own))
        details = {"format_version": FORMAT_VERSION} | self.details
        # A repeat keeps its place among a step's results.
        with contextlib.suppress(UserError, FileNotFoundError):
            details["first_time"] = _first_time(_read_plain(self.folder / _DETAILS))
        write_atomically(self.folder / _DETAILS, json.dumps(details, indent=1))
        write_atomically(self.folder / _METRICS, json.dumps(self.metrics, indent=1))


def read_results(folder: epath.Path) -> list[Result]:
    """Those in a workdir or an `--out` folder, by step."""
    found = [*folder.glob(_METRICS), *folder.glob(f"eval/*/*/{_METRICS}")]
    results = [
        # The keys of `metrics.json` are all evaluators, so its version is in the details.
        Result(path.parent, _read_plain(path), read_json(path.with_name(_DETAILS)))
        for path in found
    ]
    return sorted(results, key=lambda result: (result.details["step"], _first_time(result.details)))


def _first_time(details: dict[str, Any]) -> float:
    return details.get("first_time", details["time"])


def read_curves(workdir: epath.PathLike) -> list[dict[str, float]]:
    return _read_rows(epath.Path(workdir) / CURVES)


def read_held_out(workdir: epath.PathLike) -> list[dict[str, Any]]:
    """Each row has its `step`, and figures named `EVALUATOR.METRIC`."""
    return _read_rows(epath.Path(workdir) / HELD_OUT)


def _read_rows(path: epath.Path) -> list[dict[str, Any]]:
    try:
        return list(map(json.loads, path.read_text().splitlines())) if path.exists() else []
    except ValueError as error:
        raise UserError(f"{path} is damaged ({error!r}).") from None


def read_record(workdir: epath.Path) -> dict[str, Any]:
    """What a report takes from a run's record, if there is one. Every version has them alike."""
    fields = _read_plain(path) if (path := workdir / "run.json").exists() else {}
    return {name: fields.get(name, {}) for name in ("config", "links", "versions", "too_long")}


def read_sweep(folder: epath.Path) -> dict[str, Any] | None:
    if not (folder / SWEEP).exists():
        return None
    sweep = read_json(folder / SWEEP)
    for point in sweep["points"]:
        if "accuracy_low" not in point:  # The first release gave accuracy no interval.
            count = requests_at(point.get("concurrency"), sweep["settings"]["requests"])
            ends = {key: wilson(rate * count, count) for key, rate in point["accuracy"].items()}
            for index, name in enumerate(("accuracy_low", "accuracy_high")):
                point[name] = {key: pair[index] for key, pair in ends.items()}
    return sweep


def read_json(path: epath.Path) -> dict[str, Any]:
    return read_versioned(path, FORMAT_VERSION, lambda version, fields: fields)


def _read_plain(path: epath.Path) -> dict[str, Any]:
    try:
        return json.loads(path.read_bytes())
    except ValueError as error:
        raise UserError(f"{path} is damaged ({error!r}).") from None


def hardware() -> str:
    import jax

    if jax.default_backend() == "cpu":
        return f"CPU ({platform.machine()}, {os.cpu_count()} cores)"
    return f"{jax.device_count()} × {jax.devices()[0].device_kind}"
