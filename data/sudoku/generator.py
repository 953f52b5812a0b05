"""Seeded puzzles with exactly one solution."""

import concurrent.futures
import os
from collections.abc import Iterator

import numba
import numpy as np

from ...common.shapes import Int
from .solver import search

_EASIEST_CLUES = 50
_PUZZLES_PER_JOB = 32


@numba.njit(cache=True, nogil=True)
def _minimise(puzzle: Int[np.ndarray, "81"], order: Int[np.ndarray, "81"]) -> None:
    found = np.empty((2, 81), np.uint8)
    for cell in order:
        clue = puzzle[cell]
        if clue:
            puzzle[cell] = 0
            if search(puzzle, found)[0] > 1:
                puzzle[cell] = clue


@numba.njit(cache=True, nogil=True)
def _neighbour(
    puzzle: Int[np.ndarray, "81"], solution: Int[np.ndarray, "81"], orders: Int[np.ndarray, "3 81"]
) -> Int[np.ndarray, "81"]:
    """Drops two clues, adds others until one solution is left, and minimises again."""
    puzzle, found = puzzle.copy(), np.empty((2, 81), np.uint8)
    dropped = 0
    for cell in orders[0]:
        if puzzle[cell] and dropped < 2:
            puzzle[cell] = 0
            dropped += 1
    while search(puzzle, found)[0] > 1:
        for cell in orders[1]:
            if found[0, cell] != found[1, cell]:
                puzzle[cell] = solution[cell]
                break
    _minimise(puzzle, orders[2])
    return puzzle


def _hardness(puzzle: Int[np.ndarray, "81"]) -> int:
    """Counts guesses to prove uniqueness. It takes the fewer of two cell orders, to cut noise."""
    found = np.empty((2, 81), np.uint8)
    return min(search(puzzle, found)[1], search(puzzle[::-1].copy(), found)[1])


def _solved_grid(rng: np.random.Generator) -> Int[np.ndarray, "81"]:
    found = np.empty((1, 81), np.uint8)
    while True:
        # Fill the three independent diagonal boxes, add a few random digits, and try to solve.
        grid = np.zeros((9, 9), np.uint8)
        for box in (0, 3, 6):
            grid[box : box + 3, box : box + 3] = rng.permutation(9).reshape(3, 3) + 1
        grid.flat[rng.choice(81, 3)] = rng.integers(1, 10, 3)
        if search(grid.ravel(), found)[0]:
            return found[0]


def _puzzle(rng: np.random.Generator, easy_share: float, climb: int) -> Int[np.ndarray, "2 81"]:
    solution = _solved_grid(rng)
    puzzle = solution.copy()
    _minimise(puzzle, rng.permutation(81))
    if rng.random() < easy_share:
        blanks = rng.permutation(np.flatnonzero(puzzle == 0))
        extra = blanks[: rng.integers(1, _EASIEST_CLUES - (81 - len(blanks)) + 1)]
        puzzle[extra] = solution[extra]
    elif climb:
        hardness = _hardness(puzzle)
        for orders in rng.random((climb, 3, 81)).argsort():
            other = _neighbour(puzzle, solution, orders)
            if (other_hardness := _hardness(other)) >= hardness:
                puzzle, hardness = other, other_hardness
    return np.stack([puzzle, solution])


def generate(
    count: int, *, seed: int = 0, easy_share: float = 0.5, climb: int = 0
) -> Iterator[tuple[Int[np.ndarray, "n 81"], Int[np.ndarray, "n 81"]]]:
    """Yields puzzles and their solutions, the same on any number of cores.

    `Generated` explains the arguments.
    """

    def job(start: int) -> tuple[Int[np.ndarray, "n 81"], Int[np.ndarray, "n 81"]]:
        indices = range(start, min(start + _PUZZLES_PER_JOB, count))
        pairs = [_puzzle(np.random.default_rng([seed, i]), easy_share, climb) for i in indices]
        puzzles, solutions = np.stack(pairs, 1)
        return puzzles, solutions

    with concurrent.futures.ThreadPoolExecutor(os.cpu_count()) as pool:
        yield from pool.map(job, range(0, count, _PUZZLES_PER_JOB))
