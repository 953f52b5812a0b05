"""Sudoku's geometry and spellings. A grid is 81 `uint8` digits, row by row, with 0 for a blank."""

from collections.abc import Sequence

import numpy as np

from ...common.shapes import Bool, Int

ROW, COLUMN = np.divmod(np.arange(81), 9)
BOX = ROW // 3 * 3 + COLUMN // 3
UNITS = np.concatenate(
    [np.argsort(axis, kind="stable").reshape(9, 9) for axis in (ROW, COLUMN, BOX)]
).astype(np.uint8)
UNIT_NAMES = [f"{kind} {i}" for kind in ("row", "column", "box") for i in range(1, 10)]
PEERS = np.array(
    [np.setdiff1d(UNITS[[ROW[cell], 9 + COLUMN[cell], 18 + BOX[cell]]], cell) for cell in range(81)]
)


def from_digits(texts: Sequence[str]) -> Int[np.ndarray, "n 81"]:
    """From strings of exactly 81 digits."""
    return np.frombuffer("".join(texts).encode(), np.uint8).reshape(-1, 81) - np.uint8(ord("0"))


def to_spaced(grids: Int[np.ndarray, "n 81"]) -> list[str]:
    """The spelling in records: 81 digits joined by single spaces."""
    chars = np.full((len(grids), 161), ord(" "), np.uint8)
    chars[:, ::2] = grids + ord("0")
    text = chars.tobytes().decode()
    return [text[start : start + 161] for start in range(0, len(text), 161)]


def repeats(grids: Int[np.ndarray, "n 81"]) -> Bool[np.ndarray, "n 27"]:
    """Whether a digit stands twice in each row, column and box."""
    # One bit for each digit: the sum and the OR of a unit's bits differ only if one repeats.
    bits = ((np.uint16(1) << grids) & np.uint16(0x3FE)).T[UNITS]
    return (bits.sum(1, dtype=np.uint16) != np.bitwise_or.reduce(bits, 1)).T


def solves(
    grids: Int[np.ndarray, "n 81"], puzzles: Int[np.ndarray, "n 81"]
) -> Bool[np.ndarray, "n"]:
    """Whether each grid is full, obeys the rules and keeps its puzzle's clues."""
    kept = (grids > 0) & ((puzzles == 0) | (puzzles == grids))
    return kept.all(1) & ~repeats(grids).any(1)


def draw(digits: str) -> list[str]:
    """A grid as eleven lines for a terminal."""
    cells = digits.replace("0", ".")
    rows = [
        " | ".join(" ".join(cells[i : i + 3]) for i in range(start, start + 9, 3))
        for start in range(0, 81, 9)
    ]
    rule = "------+-------+------"
    return [*rows[:3], rule, *rows[3:6], rule, *rows[6:]]
