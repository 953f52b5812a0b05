"""Sudoku's symmetries, which keep a puzzle's difficulty and its number of solutions."""

import math

import numpy as np

from ...common.shapes import Int


def shuffle(
    grids: Int[np.ndarray, "*alike n cells"], rng: np.random.Generator
) -> Int[np.ndarray, "*alike n cells"]:
    """Applies a random symmetry to each of the `n` grids. It is shared along the leading axes."""
    count, side = grids.shape[-2], math.isqrt(grids.shape[-1])
    box = math.isqrt(side)

    def lines() -> Int[np.ndarray, "n side"]:
        bands = rng.random((count, box, 1)).argsort(1)
        return (box * bands + rng.random((count, box, box)).argsort(2)).reshape(count, side)

    cells = side * lines()[:, :, None] + lines()[:, None, :]
    cells = np.where(rng.random((count, 1, 1)) < 0.5, cells, cells.swapaxes(1, 2))
    labels = np.pad(rng.random((count, side)).argsort(1) + 1, ((0, 0), (1, 0))).astype(np.uint8)
    each = np.arange(count)[:, None]
    return labels[each, grids[..., each, cells.reshape(count, side**2)]]


def invariant(puzzles: Int[np.ndarray, "n cells"]) -> Int[np.ndarray, "n"]:
    """Returns a `uint64` hash of each puzzle that no symmetry changes.

    It runs two rounds of colour refinement. All clues start with the same colour. A clue's next
    colour hashes the sums of the colours in its row, its column, its box and the clues with its
    digit. Symmetries only reorder the terms of those sums.
    """
    each, box = np.arange(len(puzzles))[:, None], math.isqrt(math.isqrt(puzzles.shape[1]))
    clues = (puzzles > 0).astype(np.uint64).reshape(-1, box, box, box, box)
    colours = clues
    for _ in range(2):
        by_digit = np.zeros((len(puzzles), 10), np.uint64)
        np.add.at(by_digit, (each, puzzles), colours.reshape(puzzles.shape))
        rows, columns, boxes = (
            colours.sum(axes, keepdims=True) for axes in ((3, 4), (1, 2), (2, 4))
        )
        context = _mix(rows) + _mix(columns) + 3 * _mix(boxes)
        colours = clues * _mix(context + 5 * _mix(by_digit)[each, puzzles].reshape(clues.shape))
    return _mix(colours.reshape(puzzles.shape).sum(1))


def _mix(x: Int[np.ndarray, "*shape"]) -> Int[np.ndarray, "*shape"]:
    """SplitMix64's finaliser."""
    x = x + np.uint64(0x9E3779B97F4A7C15)
    x = (x ^ x >> 30) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ x >> 27) * np.uint64(0x94D049BB133111EB)
    return x ^ x >> 31
