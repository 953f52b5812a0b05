"""From what evaluators found at one step to a result's folder, the report and the closing table."""

import dataclasses
import hashlib
import re
import time
from collections.abc import Sequence
from typing import Any

import jax
from etils import epath

from . import report, terminal
from .provenance import Example
from .results import Result, hardware, read_record


@dataclasses.dataclass(frozen=True, kw_only=True)
class Outcome:
    """What one evaluator found.

    Attributes:
      settings: all that the figures depend on, apart from the step.
      sampler: its description. None for an evaluator that does not sample, and so has no rows.
      examples: each row's prompt and references, which a scorer need not put in the row.
      trace: one row's answer, pass by pass.
      setup: for `details.json`, of one that samples: its `data`, `budget` and `settings`.
    """

    name: str
    metrics: dict[str, float]
    settings: bytes
    sampler: str | None = None
    rows: list[dict[str, Any]] = dataclasses.field(default_factory=list)
    examples: list[Example] = dataclasses.field(default_factory=list)
    trace: dict[str, Any] = dataclasses.field(default_factory=dict)
    setup: dict[str, Any] = dataclasses.field(default_factory=dict)


def dataset_name(file: str | None) -> str | None:
    """Of a user's file, as it can stand in a folder's name or a tag."""
    return re.sub(r"[^\w.-]", "_", epath.Path(file).name) if file else None


def publish(
    outcomes: Sequence[Outcome],
    params: Any,
    step: int,
    workdir: epath.Path,
    *,
    file: str | None = None,
    out: str | None = None,
    ema: bool = False,
) -> None:
    """The trace is that of the first evaluator that samples. `ema`: `params` are an average."""
    if jax.process_index() > 0:
        return
    sampled = [outcome for outcome in outcomes if outcome.sampler]
    first = (sampled or outcomes)[0]
    details = {
        "step": step,
        "dataset": dataset_name(file) or "eval",
        "time": time.time(),
        "hardware": hardware(),
        "parameters": sum(leaf.size for leaf in jax.tree.leaves(params)),
        "samplers": {outcome.name: outcome.sampler for outcome in sampled},
        "setups": {outcome.name: outcome.setup for outcome in sampled},
        "trace": first.trace,
        "ema": ema,
    }
    if out:  # Away from its workdir, a result still compares with others by its settings.
        details["run"] = read_record(workdir)
    # The folder's name covers the settings, so that no result overwrites another.
    digest = hashlib.sha256(b"".join(outcome.settings for outcome in outcomes)).hexdigest()[:8]
    name = f"{details['dataset']}{'-ema' * ema}-{digest}"
    folder = epath.Path(out) if out else workdir / "eval" / f"step_{step}" / name
    result = Result(folder, {outcome.name: outcome.metrics for outcome in outcomes}, details)
    result.write({x.name: x.rows for x in sampled}, {x.name: x.examples for x in sampled})
    terminal.print_result(result)
    print(f"Metrics and predictions: {folder}")
    home = folder if out else workdir
    report.write([home], home / report.NAME)
    print(f"Report: {home / report.NAME}")
    print(f"Checkpoints and TensorBoard events: {workdir}")
