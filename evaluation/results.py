"""The files that evaluation writes and the report reads."""

import dataclasses
import json
import os
import platform
from typing import Any

from etils import epath

from ..common.errors import UserError
from ..common.files import write_atomically, write_lines
from ..common.versions import read_versioned

FORMAT_VERSION = 1
CURVES = "training.jsonl"
HELD_OUT = "validation.jsonl"  # All that a training job's evaluators found, a row for each step.
VALIDATION = "validation"  # The name of the evaluator that gives the validation loss.
SWEEP = "sweep.json"
_METRICS, _PREDICTIONS, _DETAILS = "metrics.json", "predictions.jsonl", "details.json"


@dataclasses.dataclass(frozen=True)
class Result:
    """One step's weights on one dataset."""

    metrics: dict[str, dict[str, float]]  # By evaluator.
    rows: list[dict[str, Any]]  # From the first evaluator that samples.
    details: dict[str, Any]
    other_rows: dict[str, list[dict[str, Any]]] = dataclasses.field(default_factory=dict)

    @property
    def label(self) -> str:
        return self.details["dataset"] + " (averaged weights)" * self.details.get("ema", False)

    @property
    def sampled(self) -> dict[str, dict[str, float]]:
        """The metrics of the evaluators that sample, which all have throughput."""
        return {name: m for name, m in self.metrics.items() if name in self.details["samplers"]}

    def write(self, folder: epath.Path) -> None:
        """`metrics.json` comes last, and marks a whole result."""
        write_lines(folder / _PREDICTIONS, self.rows)
        for name, rows in self.other_rows.items():
            write_lines(folder / f"predictions.{name}.jsonl", rows)
        details = {"format_version": FORMAT_VERSION} | self.details
        write_atomically(folder / _DETAILS, json.dumps(details, indent=1))
        write_atomically(folder / _METRICS, json.dumps(self.metrics, indent=1))


def read_results(folder: epath.Path) -> list[Result]:
    """Those in a workdir or an `--out` folder, by step, and without their `other_rows`."""
    found = [*folder.glob(_METRICS), *folder.glob(f"eval/*/*/{_METRICS}")]
    results = [
        Result(
            _read_plain(path),  # Its keys are all evaluators, so its version is in the details.
            list(map(json.loads, path.with_name(_PREDICTIONS).read_text().splitlines())),
            read_json(path.with_name(_DETAILS)),
        )
        for path in found
    ]
    return sorted(results, key=lambda result: (result.details["step"], result.details["time"]))


def read_curves(workdir: epath.PathLike) -> list[dict[str, float]]:
    return _read_rows(epath.Path(workdir) / CURVES)


def read_held_out(workdir: epath.PathLike) -> list[dict[str, Any]]:
    """Each row has its `step`, and figures named `EVALUATOR.METRIC`."""
    return _read_rows(epath.Path(workdir) / HELD_OUT)


def _read_rows(path: epath.Path) -> list[dict[str, Any]]:
    return list(map(json.loads, path.read_text().splitlines())) if path.exists() else []


def read_too_long(workdir: epath.Path) -> int:
    """The training records that a run left out, which a report takes from its record."""
    path = workdir / "run.json"
    fields = _read_plain(path) if path.exists() else {}
    return fields.get("too_long", {}).get("train_ds", 0)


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
