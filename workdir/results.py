"""One evaluation's files: what one step's weights scored on one set of examples."""

import dataclasses
import json
from collections.abc import Iterable, Mapping, Sequence

from etils import epath

from ..common.storage.files import matching, write_atomically, write_lines
from ..common.storage.versions import read_plain, read_versioned
from ..common.trees import Json
from . import migrations
from .logs import Row, read_rows

FORMAT_VERSION = 3  # Of `details.json`, since every key of `metrics.json` is an evaluator.
METRICS, DETAILS = "metrics.json", "details.json"
HARNESS, HARNESS_RESULTS = "lm-eval", "results.json"  # Its `dataset`, and its own file.
_PREDICTIONS, _TRACES = "predictions.jsonl", "traces.json"

type Example = tuple[str, ...]  # A prompt, and then its references.


@dataclasses.dataclass(frozen=True)
class Result:
    folder: epath.Path
    metrics: dict[str, dict[str, float]]  # By evaluator.
    details: Json

    @property
    def step(self) -> int:
        return self.details["step"]

    @property
    def label(self) -> str:
        return with_ema(self.details["dataset"], self.details["ema"])

    @property
    def sampled(self) -> dict[str, dict[str, float]]:
        """The metrics of the evaluators that sample. Only these have predictions and throughput."""
        return {name: m for name, m in self.metrics.items() if name in self.details["samplers"]}

    def settings(self, evaluator: str) -> dict[str, str]:
        """Returns how an evaluator got its figures, as far as that is known."""
        if evaluator in self.details["samplers"]:
            return self.details["setups"][evaluator]["settings"]
        return self.details.get("settings", {}).get(evaluator, {})

    def predictions(self, evaluator: str | None = None) -> epath.Path:
        """Returns an evaluator's file. The default is the first evaluator that samples."""
        first = evaluator in (None, *list(self.sampled)[:1])
        return self.folder / (_PREDICTIONS if first else f"predictions.{evaluator}.jsonl")

    def rows(self, evaluator: str | None = None) -> list[Row]:
        return read_rows(self.predictions(evaluator))

    def examples(self, evaluator: str) -> list[Example]:
        """Returns each row's prompt and references, or nothing if they are not known."""
        if recovered := self.details["setups"][evaluator].get("examples"):  # By a migration.
            return recovered
        return [(x["prompt"], *x["references"]) for x in read_rows(self._examples(evaluator))]

    def traces(self) -> list[Json]:
        """Returns some of the first evaluator's answers pass by pass, as `tracing.stored` does."""
        if "traces" in self.details:  # From a migration.
            return self.details["traces"]
        return read_plain(path)["traces"] if (path := self.folder / _TRACES).exists() else []

    def files(self) -> list[epath.Path]:
        names = [DETAILS, METRICS, _TRACES, "predictions*.jsonl", "examples.*.jsonl"]
        if self.details["dataset"] == HARNESS:
            names += (HARNESS_RESULTS, "samples_*.jsonl")
        return [path for name in names for path in matching(self.folder, name)]

    def write(
        self,
        rows: Mapping[str, Iterable[Row]],
        examples: Mapping[str, Iterable[Example]],
        traces: Sequence[Json],
    ) -> None:
        """The mappings are by evaluator. `metrics.json` comes last, and marks a whole result."""
        if traces:
            write_atomically(self.folder / _TRACES, json.dumps({"traces": traces}))
        for name in self.sampled or [None]:
            write_lines(self.predictions(name), rows[name] if name else [])
        for path, own in {self._examples(name): own for name, own in examples.items()}.items():
            write_lines(path, ({"prompt": prompt, "references": rest} for prompt, *rest in own))
        details = {"format_version": FORMAT_VERSION} | self.details
        write_atomically(self.folder / DETAILS, json.dumps(details, indent=1))
        write_atomically(self.folder / METRICS, json.dumps(self.metrics, indent=1))

    def _examples(self, evaluator: str) -> epath.Path:
        """Evaluators with the same examples share this file."""
        data = self.details["setups"][evaluator]["data"]
        return self.folder / f"examples.{data['fingerprint']}.jsonl"


def with_ema(name: str, ema: bool) -> str:
    return f"{name} (averaged weights)" if ema else name


def read(folder: epath.Path, config: Json) -> Result:
    """`config` is the run's. A result of version 1 may need it to name its data."""

    def parse(version: int, details: Json) -> Json:
        if version < 2:
            details = migrations.details_from_1(
                details, config, str(folder), lambda: read_rows(folder / _PREDICTIONS)
            )
        return migrations.details_from_2(details) if version < 3 else details

    details = read_versioned(folder / DETAILS, FORMAT_VERSION, parse)
    return Result(folder, read_plain(folder / METRICS), details)


def find(folder: epath.Path) -> Result | None:
    """Returns the result in a folder, if it has a whole one."""
    return read(folder, {}) if (folder / METRICS).exists() else None
