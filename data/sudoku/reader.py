"""Reads puzzles: it validates what `parsing` finds, and solves those given without solutions."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from ...common.errors import UserError
from ...common.shapes import Int
from ..examples import CHUNK_ROWS, Examples, from_file
from ..task import OnBadRow, in_list, refuse
from . import grid, small
from .cells import Entry, digits_of
from .parsing import Parser


def read_puzzles(parser: Parser, on_bad_row: OnBadRow) -> Iterator[Examples]:
    content, chunk = parser.content, None
    for chunk in itertools.batched(_with_solutions_below(parser.entries()), CHUNK_ROWS):
        yield from_file(content, *_check(content.place, chunk, parser.side, on_bad_row))
    if not chunk:
        raise UserError(f"{content.path} has no puzzles. docs/files.md lists the formats.")


def puzzles_of(puzzles: Sequence[Any], solutions: Sequence[Any], side: int) -> Examples:
    """Builds validated examples from grids that are given as text, nested lists or arrays."""

    def entry(index: int, *grids: Any) -> Entry:
        values = [grid.tolist() if isinstance(grid, np.ndarray) else grid for grid in grids]
        try:
            return Entry(index, *map(digits_of, values, ("puzzle", "solution"), [side**2] * 2))
        except UserError as error:
            return Entry(index, fault=str(error))

    rows = zip(puzzles, solutions, strict=True) if solutions else zip(puzzles)
    entries = [entry(i, *grids) for i, grids in enumerate(rows)]
    return Examples(*_check(in_list, entries, side, refuse)[1:], in_list)


def _with_solutions_below(found: Iterator[Entry]) -> Iterator[Entry]:
    """Pairs a puzzle with a full grid that follows it, which is how QQWing prints solutions."""
    [entries] = itertools.tee(found, 1)  # A copy of this iterator can look ahead.
    for entry in entries:
        if not entry.solution and "0" in entry.puzzle:
            below = next(itertools.tee(entries)[1], entry)
            if below.puzzle and not below.solution and "0" not in below.puzzle:
                entry = entry._replace(solution=next(entries).puzzle)
        yield entry


def _check(
    place: Callable[[int], str], chunk: Sequence[Entry], side: int, on_bad_row: OnBadRow
) -> tuple[list[int], Sequence[str], Sequence[str]]:
    """Returns the lines, puzzles and solutions of the valid entries."""
    none = "0" * side**2
    puzzles = grid.from_digits([entry.puzzle or none for entry in chunk], len(none))
    solutions = grid.from_digits([entry.solution or none for entry in chunk], len(none))
    faults = {i: entry.fault for i, entry in enumerate(chunk) if entry.fault}
    unsolved = np.array([not entry.solution and not entry.fault for entry in chunk])
    counts = np.ones(len(chunk), int)
    if unsolved.any() and side == 4:  # The usual 4×4 test sets allow several solutions.
        solutions[unsolved], found = small.solve(puzzles[unsolved])
        counts[unsolved] = found > 0
    elif unsolved.any():
        from .solver import solve  # Numba is slow to import.

        solutions[unsolved], counts[unsolved] = solve(puzzles[unsolved])
    for i in np.flatnonzero(~grid.solves(solutions, puzzles) | (counts != 1)).tolist():
        faults.setdefault(i, explain(puzzles[i], solutions[i], counts[i]))
    for i in sorted(faults):
        on_bad_row(f"{place(chunk[i].line)}: {faults[i]}.")
    good = [i for i in range(len(chunk)) if i not in faults]
    lines = [chunk[i].line for i in good]
    return lines, grid.to_spaced(puzzles[good]), grid.to_spaced(solutions[good])


def explain(
    puzzle: Int[np.ndarray, "cells"], solution: Int[np.ndarray, "cells"], solutions: int = 1
) -> str:
    """Explains why a puzzle and its solution are not a valid pair."""
    if (most := max(puzzle.max(), solution.max())) > (side := math.isqrt(len(puzzle))):
        return f"a {side}×{side} grid has no digit {most}"
    if repeat := _repeat(puzzle):
        return f"the clues conflict: {repeat}"
    if solutions != 1:
        return f"the puzzle has {'more than one solution' if solutions else 'no solution'}"
    if not solution.all():
        return "the solution has blank cells"
    if len(cells := np.flatnonzero((puzzle > 0) & (puzzle != solution))):
        row, column = divmod(cells[0], side)
        return f"the solution contradicts the clues, first at row {row + 1}, column {column + 1}"
    return f"the solution breaks the rules: {_repeat(solution)}"


def _repeat(digits: Int[np.ndarray, "cells"]) -> str | None:
    if not len(units := np.flatnonzero(grid.repeats(digits[None])[0])):
        return None
    side = math.isqrt(len(digits))
    digit = np.bincount(digits[grid.units(side)[units[0]]])[1:].argmax() + 1
    kind, number = divmod(units[0], side)
    return f"the digit {digit} stands twice in {('row', 'column', 'box')[kind]} {number + 1}"
