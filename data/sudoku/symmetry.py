"""Sudoku's symmetries, which keep a puzzle's difficulty and its single solution."""

import numpy as np

from ...common.shapes import Int


def shuffle(
    grids: Int[np.ndarray, "*alike n 81"], rng: np.random.Generator
) -> Int[np.ndarray, "*alike n 81"]:
    """Applies one random symmetry to each of the `n`, the same along the leading axes."""
    count = grids.shape[-2]

    def lines() -> Int[np.ndarray, "n 9"]:
        bands = rng.random((count, 3, 1)).argsort(1)
        return (3 * bands + rng.random((count, 3, 3)).argsort(2)).reshape(count, 9)

    cells = 9 * lines()[:, :, None] + lines()[:, None, :]
    cells = np.where(rng.random((count, 1, 1)) < 0.5, cells, cells.swapaxes(1, 2))
    labels = np.pad(rng.random((count, 9)).argsort(1) + 1, ((0, 0), (1, 0))).astype(np.uint8)
    each = np.arange(count)[:, None]
    return labels[each, grids[..., each, cells.reshape(count, 81)]]


def invariant(puzzles: Int[np.ndarray, "n 81"]) -> Int[np.ndarray, "n"]:
    """A `uint64` hash of each puzzle that no symmetry changes.

    Every clue starts with the same colour, and twice takes a new one from the colours in its
    lines, its box and the other clues of its digit. Sums ignore order, and so do the symmetries.
    """
    each = np.arange(len(puzzles))[:, None]
    clues = (puzzles > 0).astype(np.uint64).reshape(-1, 3, 3, 3, 3)
    colours = clues
    for _ in range(2):
        by_digit = np.zeros((len(puzzles), 10), np.uint64)
        np.add.at(by_digit, (each, puzzles), colours.reshape(-1, 81))
        rows, columns, boxes = (
            colours.sum(axes, keepdims=True) for axes in ((3, 4), (1, 2), (2, 4))
        )
        context = _mix(rows) + _mix(columns) + 3 * _mix(boxes)
        colours = clues * _mix(context + 5 * _mix(by_digit)[each, puzzles].reshape(clues.shape))
    return _mix(colours.reshape(-1, 81).sum(1))


def _mix(x: Int[np.ndarray, "*shape"]) -> Int[np.ndarray, "*shape"]:
    """SplitMix64's finaliser."""
    x = x + np.uint64(0x9E3779B97F4A7C15)
    x = (x ^ x >> 30) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ x >> 27) * np.uint64(0x94D049BB133111EB)
    return x ^ x >> 31
