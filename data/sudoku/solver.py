"""An exact solver, for making and checking data. No model or sampler calls it."""

import numba
import numpy as np

from ...common.shapes import Int
from .grid import PEERS, UNITS

_ALL = 0x1FF  # Bit d - 1 stands for digit d.
_BITS = np.array([mask.bit_count() for mask in range(_ALL + 1)], np.uint8)
_DIGIT = np.array([mask.bit_length() for mask in range(_ALL + 1)], np.uint8)


@numba.njit(cache=True, nogil=True)
def _propagate(options: Int[np.ndarray, "81"], queue: Int[np.ndarray, "81"], queued: int) -> bool:
    """Applies naked and hidden singles, from the cells in `queue`. False on a contradiction."""
    while True:
        while queued:
            queued -= 1
            cell = queue[queued]
            bit = options[cell]
            for i in range(20):
                peer = PEERS[cell, i]
                if options[peer] & bit:
                    options[peer] ^= bit
                    if options[peer] == 0:
                        return False
                    if _BITS[options[peer]] == 1:
                        queue[queued] = peer
                        queued += 1
        for unit in range(27):
            once = twice = settled = 0
            for i in range(9):
                mask = options[UNITS[unit, i]]
                twice |= once & mask
                once |= mask
                settled |= mask * (_BITS[mask] == 1)
            if once != _ALL:
                return False
            hidden = once & ~twice & ~settled
            if hidden == 0:
                continue
            for i in range(9):
                cell = UNITS[unit, i]
                only_here = options[cell] & hidden
                if _BITS[only_here] > 1:
                    return False
                if only_here:
                    options[cell] = only_here
                    queue[queued] = cell
                    queued += 1
        if not queued:
            return True


@numba.njit(cache=True, nogil=True)
def _branch(options: Int[np.ndarray, "81"]) -> tuple[int, int]:
    """Picks the (cell, bit) to guess, with the fewest alternatives. The cell is -1 if solved."""
    fewest, best, bit = 10, -1, 0
    for cell in range(81):
        mask = int(options[cell])
        if 1 < _BITS[mask] < fewest:
            fewest, best, bit = _BITS[mask], cell, mask & ~(mask - 1)
    if best < 0 or fewest == 2:
        return best, bit
    for unit in range(27):
        for digit in range(9):
            places = place = 0
            for i in range(9):
                if options[UNITS[unit, i]] >> digit & 1:
                    places, place = places + 1, UNITS[unit, i]
            if 1 < places < fewest:
                fewest, best, bit = places, place, 1 << digit
    return best, bit


@numba.njit(cache=True, nogil=True)
def search(
    puzzle: Int[np.ndarray, "81"], found: Int[np.ndarray, "solutions 81"]
) -> tuple[int, int]:
    """Fills the rows of `found` with solutions. Returns how many, and the guesses it took."""
    stack = np.empty((82, 81), np.uint16)
    changed = np.empty(82, np.int64)
    queue = np.empty(162, np.uint8)
    queued = 0
    for cell in range(81):
        stack[0, cell] = 1 << (puzzle[cell] - 1) if puzzle[cell] else _ALL
        if puzzle[cell]:
            queue[queued] = cell
            queued += 1
    count = guesses = depth = 0
    while True:
        options = stack[depth]
        if _propagate(options, queue, queued):
            cell, bit = _branch(options)
            if cell >= 0:
                guesses += 1
                for i in range(81):
                    stack[depth + 1, i] = options[i]
                stack[depth + 1, cell] = bit
                options[cell] ^= bit
                changed[depth] = queue[0] = cell
                depth, queued = depth + 1, 1
                continue
            for i in range(81):
                found[count, i] = _DIGIT[options[i]]
            count += 1
        depth -= 1
        if depth < 0 or count == len(found):
            return count, guesses
        queue[0] = changed[depth]
        queued = 1 if _BITS[stack[depth, changed[depth]]] == 1 else 0


@numba.njit(cache=True, nogil=True)
def solve(puzzles: Int[np.ndarray, "n 81"]) -> tuple[Int[np.ndarray, "n 81"], Int[np.ndarray, "n"]]:
    """Returns a solution of each puzzle, and its number of solutions: 0, 1, or 2 for several."""
    solutions = np.zeros_like(puzzles)
    counts = np.zeros(len(puzzles), np.int64)
    found = np.zeros((2, 81), np.uint8)
    for i in range(len(puzzles)):
        counts[i] = search(puzzles[i], found)[0]
        for cell in range(81 if counts[i] else 0):
            solutions[i, cell] = found[0, cell]
    return solutions, counts
