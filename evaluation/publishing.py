"""Turns what evaluators found at one step into a result's folder, the report and a table."""

import contextlib
import dataclasses
import time
from collections.abc import Sequence

from etils import epath

from ..common.errors import UserError
from ..common.trees import Json
from ..workdir import results
from ..workdir.folder import REPORT, Workdir
from ..workdir.logs import Row
from . import provenance, report, terminal


@dataclasses.dataclass(frozen=True, kw_only=True)
class Outcome:
    """What one evaluator found. One that does not sample has no rows.

    Attributes:
      sampler: the sampler's description.
      examples: each row's prompt and references, which a scorer need not put in the row.
      traces: a right and a wrong answer, pass by pass.
      setup: the `data`, `budget` and `settings` for `details.json`.
      settings: how an evaluator that has no `sampler` got its figures, in words.
    """

    name: str
    metrics: dict[str, float]
    sampler: str | None = None
    rows: list[Row] = dataclasses.field(default_factory=list)
    examples: list[results.Example] = dataclasses.field(default_factory=list)
    traces: list[Json] = dataclasses.field(default_factory=list)
    setup: Json = dataclasses.field(default_factory=dict)
    settings: dict[str, str] = dataclasses.field(default_factory=dict)


def publish(outcomes: Sequence[Outcome], details: Json, folder: epath.Path, home: Workdir) -> None:
    """Writes a result into `folder`, prints its table, and renews the report of `home`."""
    sampled = [outcome for outcome in outcomes if outcome.sampler]
    details = details | {
        "time": (now := time.time()),
        "first_time": now,
        "hardware": provenance.hardware(),
        "samplers": {outcome.name: outcome.sampler for outcome in sampled},
        "setups": {outcome.name: outcome.setup for outcome in sampled},
        "settings": {outcome.name: outcome.settings for outcome in outcomes if outcome.settings},
    }
    with contextlib.suppress(UserError):  # A repeat keeps its place among a step's results.
        if earlier := results.find(folder):
            details["first_time"] = earlier.details["first_time"]
    result = results.Result(folder, {x.name: x.metrics for x in outcomes}, details)
    result.write(
        rows={x.name: x.rows for x in sampled},
        examples={x.name: x.examples for x in sampled},
        traces=sampled[0].traces if sampled else [],
    )
    terminal.print_result(result)
    print(f"Metrics and predictions: {folder}")
    report.write([home], home.path / REPORT)
    print(f"Report: {home.path / REPORT}")
