"""4×4 Sudoku has only 288 full grids, so a table of them stands in for a solver."""

import functools
import itertools
from collections.abc import Iterator, Sequence

import numpy as np

from ...common.shapes import Int
from . import grid

_CHUNK = 4096


@functools.cache
def full_grids() -> Int[np.ndarray, "288 16"]:
    rows = np.array(list(itertools.permutations((1, 2, 3, 4))), np.uint8)
    grids = np.zeros((1, 16), np.uint8)
    for start in range(0, 16, 4):
        grids = grids.repeat(len(rows), 0)
        grids[:, start : start + 4] = np.tile(rows, (len(grids) // len(rows), 1))
        grids = grids[~grid.repeats(grids).any(1)]
    return grids


def solve(puzzles: Int[np.ndarray, "n 16"]) -> tuple[Int[np.ndarray, "n 16"], Int[np.ndarray, "n"]]:
    """Returns a solution of each puzzle, and its number of solutions."""
    clues = puzzles[:, None]
    fits = ((clues == 0) | (clues == full_grids())).all(2)
    return full_grids()[fits.argmax(1)], fits.sum(1)


def generate(
    count: int, seed: int, clues: int | Sequence[int]
) -> Iterator[tuple[Int[np.ndarray, "n 16"], Int[np.ndarray, "n 16"]]]:
    """Yields (puzzles, solutions) by keeping random cells. A solution may not be unique."""
    for start in range(0, count, _CHUNK):
        rng = np.random.default_rng([seed, start])
        solutions = rng.choice(full_grids(), _CHUNK)
        kept = rng.random(solutions.shape).argsort(1) < np.resize(clues, (_CHUNK, 1))
        yield (solutions * kept)[: count - start], solutions[: count - start]
