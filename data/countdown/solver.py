"""An exhaustive solver, for generating and reading data. No model or sampler calls it."""

import itertools
from typing import NamedTuple

import numpy as np

from ...common.shapes import Int
from .problem import Problem

_SIGNS = "+-*/"
_SMALL = 200  # Results below this are one token of the `numbers` tokenizer.
_IMPOSSIBLE = -1


class _Step(NamedTuple):
    """One level of the search tree. The parent of path `i` is path `i // branches`."""

    first: Int[np.ndarray, "rows parents pairs"]
    second: Int[np.ndarray, "rows parents pairs"]
    result: Int[np.ndarray, "rows parents pairs signs"]

    @property
    def branches(self) -> int:
        return self.result.shape[2] * len(_SIGNS)


class Answers:
    """Enumerates all answers for a batch of numbers. It skips negative results: none is needed."""

    def __init__(self, numbers: Int[np.ndarray, "rows numbers"]) -> None:
        self._steps: list[_Step] = []
        left, cost = numbers[:, None].astype(np.int64), np.zeros((len(numbers), 1), np.int8)
        for size in range(numbers.shape[1], 1, -1):
            pairs = list(itertools.combinations(range(size), 2))
            step = _combine(*(left[..., list(places)] for places in zip(*pairs, strict=True)))
            self._steps.append(step)
            others = np.array([[i for i in range(size) if i not in pair] for pair in pairs], int)
            rest = left[..., others][:, :, :, None].repeat(len(_SIGNS), 3)
            # A result goes first, so that the earliest paths work through the numbers in order.
            left = np.concatenate([step.result[..., None], rest], -1)
            left = left.reshape(len(numbers), -1, size - 1)
            own = np.array([0, 0, 1, 1], np.int8) + np.int8(8) * (step.result >= _SMALL)
            cost = (cost[..., None, None] + own).reshape(len(numbers), -1)
        self.values, self._cost = left[..., 0], cost

    def plainest(self, row: int, target: int) -> str | None:
        """Returns the simplest answer, or None if the target cannot be reached.

        It prefers the fewest large results, then the fewest products and quotients, then the first
        path. A problem therefore always gets the same answer, which a model can learn.
        """
        if not len(paths := np.flatnonzero(self.values[row] == target)):
            return None
        path, texts = int(paths[self._cost[row, paths].argmin()]), []
        for step in reversed(self._steps):
            path, branch = divmod(path, step.branches)
            pair, sign = divmod(branch, len(_SIGNS))
            a, b = step.first.item(row, path, pair), step.second.item(row, path, pair)
            a, b = (max(a, b), min(a, b)) if _SIGNS[sign] in "-/" else (a, b)
            texts.append(f"{a}{_SIGNS[sign]}{b}={step.result.item(row, path, pair, sign)}")
        return ",".join(reversed(texts))


def _combine(first: Int[np.ndarray, "*shape"], second: Int[np.ndarray, "*shape"]) -> _Step:
    high, low = np.maximum(first, second), np.minimum(first, second)
    quotient, remainder = np.divmod(high, np.maximum(low, 1))
    quotient[(remainder > 0) | (low == 0)] = _IMPOSSIBLE  # Zero over a number is also a product.
    result = np.stack([high + low, high - low, high * low, quotient], -1)
    result[low == _IMPOSSIBLE] = _IMPOSSIBLE
    return _Step(first, second, result)


def solve(problem: Problem) -> str | None:
    return Answers(np.array([problem.numbers])).plainest(0, problem.target)
