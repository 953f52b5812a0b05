"""The files that evaluation writes and the report reads."""

import dataclasses
import json
import os
import platform
from typing import Any

from etils import epath

from ..common.errors import UserError
from ..common.files import write_atomically

FORMAT_VERSION = 1
CURVES = "training.jsonl"
SWEEP = "sweep.json"
_METRICS, _PREDICTIONS, _DETAILS = "metrics.json", "predictions.jsonl", "details.json"


@dataclasses.dataclass(frozen=True)
class Result:
    """One step's weights on one dataset."""

    metrics: dict[str, dict[str, float]]  # By evaluator.
    rows: list[dict[str, Any]]  # From the first evaluator.
    details: dict[str, Any]

    def write(self, folder: epath.Path) -> None:
        """`metrics.json` comes last, and marks a whole result."""
        lines = "".join(json.dumps(row) + "\n" for row in self.rows)
        write_atomically(folder / _PREDICTIONS, lines)
        details = {"format_version": FORMAT_VERSION} | self.details
        write_atomically(folder / _DETAILS, json.dumps(details, indent=1))
        write_atomically(folder / _METRICS, json.dumps(self.metrics, indent=1))


def read_results(folder: epath.Path) -> list[Result]:
    """Those in a workdir or an `--out` folder, by step."""
    found = [*folder.glob(_METRICS), *folder.glob(f"eval/*/*/{_METRICS}")]
    results = [
        Result(
            read_json(path),
            list(map(json.loads, path.with_name(_PREDICTIONS).read_text().splitlines())),
            read_json(path.with_name(_DETAILS)),
        )
        for path in found
    ]
    return sorted(results, key=lambda result: (result.details["step"], result.details["time"]))


def read_curves(workdir: epath.PathLike) -> list[dict[str, float]]:
    path = epath.Path(workdir) / CURVES
    return list(map(json.loads, path.read_text().splitlines())) if path.exists() else []


def read_json(path: epath.Path) -> dict[str, Any]:
    try:
        fields = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise UserError(f"Cannot read {path}: {error}") from None
    if fields.get("format_version", FORMAT_VERSION) != FORMAT_VERSION:
        raise UserError(f"{path} has a newer format; upgrade diffcanvas to read it.")
    return fields


def hardware() -> str:
    import jax

    if jax.default_backend() == "cpu":
        return f"CPU ({platform.machine()}, {os.cpu_count()} cores)"
    return f"{jax.device_count()} × {jax.devices()[0].device_kind}"
