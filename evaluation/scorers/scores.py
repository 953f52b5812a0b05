"""What a task's metric gives the evaluator."""

import abc
import dataclasses
import re
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, ClassVar

import numpy as np

from ...common.intervals import wilson
from ...common.shapes import Bool, Float, Int
from ...data.examples import Examples

_UNPRINTABLE = re.compile(r"[\x00-\x08\x0a-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069]")


@dataclasses.dataclass(frozen=True)
class Scores:
    """The first metric is the headline. Each row has `correct`, and goes to `predictions.jsonl`."""

    metrics: dict[str, float]
    rows: list[dict[str, Any]]


class Unfinished(str):
    """A generated text that the limit on its length has cut. A scorer may treat it as any other."""


class Scorer(abc.ABC):
    keeps_text: ClassVar[bool] = False
    """A promise that a row's `prediction` is the model's text. Only then can an answer stream."""

    @abc.abstractmethod
    def score(self, examples: Examples, texts: Sequence[str]) -> Scores:
        """Judges each example's generated text."""

    def show(self, row: dict[str, Any]) -> str:
        """A row, for `predict` to print: one line."""
        return printable(str(row["prediction"]))

    def vote(self, row: dict[str, Any]) -> Hashable:
        """What samples must share to count as one answer for the majority. None abstains."""
        prediction = row.get("prediction")
        return None if prediction is None else str(prediction).strip()

    def picture(
        self, rows: Sequence[dict[str, Any]]
    ) -> Int[np.ndarray, "rows height width 3"] | None:
        """Bytes for TensorBoard."""
        return None


def printable(text: str) -> str:
    """On one line, with escapes for what would steer a terminal."""
    return _UNPRINTABLE.sub(lambda match: ascii(match[0])[1:-1], text)


def figure(value: float) -> str:
    """Writes a count in full, and any other number with four digits."""
    return f"{value:,}" if isinstance(value, int) else f"{value:.4g}"


def ends_of(metrics: Mapping[str, float], name: str) -> tuple[float, float] | None:
    """Returns the ends of a metric's interval, if it has one."""
    low, high = metrics.get(f"{name}_low"), metrics.get(f"{name}_high")
    return None if low is None or high is None else (low, high)


def is_rate(metrics: Mapping[str, float], name: str) -> bool:
    ends = ends_of(metrics, name)
    return ends is not None and 0 <= ends[0] <= metrics[name] <= ends[1] <= 1


def rate_with_interval(
    name: str, hits: Sequence[bool] | Bool[np.ndarray, "examples"]
) -> dict[str, float]:
    low, high = wilson(int(np.sum(hits)), len(hits))
    return {name: float(np.mean(hits)), f"{name}_low": low, f"{name}_high": high}


def mean_with_interval(
    name: str,
    parts: Float[np.ndarray, "examples"],
    wholes: Float[np.ndarray, "examples"] | int = 1,
) -> dict[str, float]:
    """The sum of the examples' `parts` over that of their `wholes`, such as cells over cells.

    One example's cells are not independent. So this is Wilson's interval for the number of
    independent trials that would vary as much as these examples do.
    """
    wholes = np.broadcast_to(wholes, parts.shape)
    total = max(float(wholes.sum()), 1)
    rate = float(parts.sum()) / total
    # One more example, all right or all wrong, keeps a few that happen to agree from looking sure.
    count, per_trial = len(parts), rate * (1 - rate)
    spread = float(np.square(parts - rate * wholes).sum()) / total**2 + per_trial / count**2
    trials = per_trial / spread * (count + 1) / count if per_trial > 0 else count
    low, high = wilson(rate * trials, trials)
    return {name: rate, f"{name}_low": low, f"{name}_high": high}
