"""Generates seeded, solvable problems, roughly uniformly among those of a given size."""

import itertools
from collections.abc import Collection, Iterator

import numpy as np

from .problem import Problem
from .solver import Answers

LARGEST = 100  # The largest number, and the largest target.
_PATHS = 2**19  # How many sequences of operations are evaluated at once.
_KEPT = 0.25  # The share of reachable targets to keep. More would reuse the same numbers too often.


def problems(size: int, seed: int, held_out: Collection[int]) -> Iterator[tuple[Problem, str]]:
    """Yields (problem, answer) pairs forever. No problem has a target in `held_out`."""
    rows = max(1, _PATHS // Answers(np.ones((1, size), int)).values.size)
    targets = np.setdiff1d(np.arange(1, LARGEST + 1), list(held_out))
    for chunk in itertools.count():
        rng = np.random.default_rng([seed, size, chunk])
        numbers = rng.integers(1, LARGEST + 1, (rows, size))
        answers, reached = Answers(numbers), np.zeros((rows, LARGEST + 2), bool)
        np.put_along_axis(reached, answers.values.clip(0, LARGEST + 1), True, 1)
        kept = reached[:, targets] & (rng.random((rows, len(targets))) < _KEPT)
        for row, column in rng.permutation(np.argwhere(kept)).tolist():
            problem = Problem(tuple(numbers[row].tolist()), int(targets[column]))
            yield problem, str(answers.plainest(row, problem.target))
