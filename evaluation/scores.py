"""What a task's metric gives the evaluator."""

import abc
import dataclasses
import math
import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from ..common.shapes import Bool, Int
from ..data.examples import Examples

_UNPRINTABLE = re.compile(r"[\x00-\x08\x0a-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069]")


@dataclasses.dataclass(frozen=True)
class Scores:
    """The first metric is the headline. Each row has `correct`, and goes to `predictions.jsonl`."""

    metrics: dict[str, float]
    rows: list[dict[str, Any]]


class Scorer(abc.ABC):
    @abc.abstractmethod
    def score(self, examples: Examples, texts: Sequence[str]) -> Scores:
        """Judges each example's generated text."""

    def show(self, row: dict[str, Any]) -> str:
        """A row, for `predict` to print: one line, with escapes for what would steer a terminal."""
        return _UNPRINTABLE.sub(lambda match: ascii(match[0])[1:-1], str(row["prediction"]))

    def picture(
        self, rows: Sequence[dict[str, Any]]
    ) -> Int[np.ndarray, "rows height width 3"] | None:
        """Bytes for TensorBoard."""
        return None


def rate_with_interval(
    name: str, hits: Sequence[bool] | Bool[np.ndarray, "examples"]
) -> dict[str, float]:
    low, high = wilson(int(np.sum(hits)), len(hits))
    return {name: float(np.mean(hits)), f"{name}_low": low, f"{name}_high": high}


def wilson(hits: int, count: int) -> tuple[float, float]:
    """The 95% interval of a rate."""
    z = 1.959964
    centre = (hits + z * z / 2) / (count + z * z)
    spread = z * math.sqrt(hits * (count - hits) / count + z * z / 4) / (count + z * z)
    return (0.0 if hits == 0 else centre - spread), (1.0 if hits == count else centre + spread)
