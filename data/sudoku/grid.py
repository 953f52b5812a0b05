"""Sudoku's geometry, rules and text forms.

A grid is a `uint8` array of 81 or 16 digits in row order, with 0 for a blank.
"""

import functools
import math
import re
from collections.abc import Sequence

import numpy as np

from ...common.shapes import Bool, Int


def coordinates(side: int) -> tuple[Int[np.ndarray, "cells"], ...]:
    """Each cell's row, column and box."""
    (row, column), box = np.divmod(np.arange(side**2), side), math.isqrt(side)
    return row, column, row // box * box + column // box


@functools.cache
def units(side: int) -> Int[np.ndarray, "3*side side"]:
    """The cells of each row, then of each column, then of each box."""
    cells = [np.argsort(axis, kind="stable").reshape(side, side) for axis in coordinates(side)]
    return np.concatenate(cells).astype(np.uint8)


UNITS = units(9)
PEERS = np.array([np.setdiff1d(UNITS[np.any(cell == UNITS, 1)], cell) for cell in range(81)])


def from_digits(texts: Sequence[str], cells: int = 81) -> Int[np.ndarray, "n cells"]:
    """Converts strings of exactly `cells` digits, without separators, into grids."""
    return np.frombuffer("".join(texts).encode(), np.uint8).reshape(-1, cells) - np.uint8(ord("0"))


def last_digits(text: str, cells: int) -> str | None:
    """Returns the grid that an answer ends with, or None if it has too few digits."""
    digits = re.sub("[^0-9]", "", text)[-cells:]
    return digits if len(digits) == cells else None


def to_spaced(grids: Int[np.ndarray, "n cells"]) -> list[str]:
    """Formats grids as records store them: digits joined by single spaces."""
    chars = np.full((len(grids), width := 2 * grids.shape[1] - 1), ord(" "), np.uint8)
    chars[:, ::2] = grids + ord("0")
    text = chars.tobytes().decode()
    return [text[start : start + width] for start in range(0, len(text), width)]


def repeats(grids: Int[np.ndarray, "n cells"]) -> Bool[np.ndarray, "n 3*side"]:
    """Whether each unit (row, column or box) of each grid contains a repeated digit."""
    # One bit for each digit: the sum and the OR of a unit's bits differ only if one repeats.
    bits = ((np.uint16(1) << grids) & np.uint16(0x3FE)).T[units(math.isqrt(grids.shape[1]))]
    return (bits.sum(1, dtype=np.uint16) != np.bitwise_or.reduce(bits, 1)).T


def solves(
    grids: Int[np.ndarray, "n cells"], puzzles: Int[np.ndarray, "n cells"]
) -> Bool[np.ndarray, "n"]:
    """Whether each grid is full, obeys the rules and keeps its puzzle's clues."""
    digits = (grids > 0) & (grids <= math.isqrt(grids.shape[1]))
    return (digits & ((puzzles == 0) | (puzzles == grids))).all(1) & ~repeats(grids).any(1)


def draw(digits: str) -> list[str]:
    """Draws a grid as lines of text for a terminal."""
    box, cells = math.isqrt(math.isqrt(len(digits))), digits.replace("0", ".")
    runs = [" ".join(cells[i : i + box]) for i in range(0, len(cells), box)]
    rows = [" | ".join(runs[i : i + box]) for i in range(0, len(runs), box)]
    rule = "".join("+" if char == "|" else "-" for char in rows[0])
    return [line for i in range(0, len(rows), box) for line in (rule, *rows[i : i + box])][1:]
