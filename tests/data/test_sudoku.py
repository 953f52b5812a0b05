import numpy as np
import pytest
from helpers import examples
from hypothesis import given
from hypothesis import strategies as st

from diffcanvas.data.sudoku import Sudoku, generator, grid, solver, symmetry

PUZZLES, SOLUTIONS = np.concatenate(
    [np.stack(chunk) for chunk in generator.generate(64, seed=3)], 1
)


def count_solutions(cells):
    """Plain backtracking, up to two."""

    def options(cell):
        row, column = divmod(cell, 9)
        corner = row // 3 * 27 + column // 3 * 3
        box = [cells[corner + 9 * r + c] for r in range(3) for c in range(3)]
        return set(range(1, 10)).difference(cells[9 * row : 9 * row + 9], cells[column::9], box)

    if 0 not in cells:
        return 1
    cell, count = min((i for i in range(81) if not cells[i]), key=lambda i: len(options(i))), 0
    for digit in options(cell):
        count += count_solutions([*cells[:cell], digit, *cells[cell + 1 :]]) if count < 2 else 0
    return min(count, 2)


@given(st.integers(0, 63), st.integers(0, 2**32), st.booleans())
def test_the_solver_counts_solutions_as_backtracking_does(index, seed, spoil):
    rng = np.random.default_rng(seed)
    puzzle = SOLUTIONS[index] * (rng.random(81) < 0.5)
    if spoil:
        puzzle[rng.choice(np.flatnonzero(puzzle == 0))] = rng.integers(1, 10)
    solutions, counts = solver.solve(puzzle[None])
    assert counts[0] == (
        0 if grid.repeats(puzzle[None]).any() else count_solutions(puzzle.tolist())
    )
    assert grid.solves(solutions, puzzle[None])[0] == (counts[0] > 0)


def test_generated_puzzles_are_seeded_unique_and_run_from_minimal_to_easy():
    solutions, counts = solver.solve(PUZZLES)
    assert (counts == 1).all()
    np.testing.assert_array_equal(solutions, SOLUTIONS)
    np.testing.assert_array_equal(next(generator.generate(3, seed=3))[0], PUZZLES[:3])
    clues = (PUZZLES > 0).sum(1)
    assert clues.min() < 26 < 44 < clues.max()


def test_climbing_keeps_puzzles_minimal_and_makes_them_harder():
    def guesses(puzzles):
        return sum(solver.search(puzzle, np.empty((2, 81), np.uint8))[1] for puzzle in puzzles)

    plain, hard = (next(generator.generate(8, easy_share=0, climb=climb))[0] for climb in (0, 30))
    assert guesses(hard) > 2 * guesses(plain)
    one_fewer = hard[0] * (np.arange(81) != np.flatnonzero(hard[0])[:, None])
    assert (solver.solve(hard)[1] == 1).all()
    assert (solver.solve(one_fewer)[1] == 2).all()


@given(st.integers(0, 2**32))
def test_a_symmetry_keeps_the_solution_and_the_side_of_the_split(seed):
    puzzles, solutions = symmetry.shuffle(
        np.stack([PUZZLES, SOLUTIONS]), np.random.default_rng(seed)
    )
    assert (puzzles != PUZZLES).any(1).all()
    assert grid.solves(solutions, puzzles).all()
    np.testing.assert_array_equal(symmetry.invariant(puzzles), symmetry.invariant(PUZZLES))


def test_different_puzzles_have_different_split_keys():
    assert len(set(symmetry.invariant(PUZZLES))) == 64


@pytest.mark.parametrize("bad", ["1 2 3", "1" * 161, " ".join("x" * 81), " ".join("1" * 82), ""])
@pytest.mark.parametrize("feature", ["puzzle", "solution"])
def test_a_record_that_is_not_a_grid_is_named(feature, bad):
    texts = {name: [" ".join("0" * 81)] * 2 for name in ("puzzle", "solution")}
    texts[feature][1] = bad
    with pytest.raises(ValueError, match=f"record 1: the {feature} is not 81 digits"):
        Sudoku().check(examples(*texts.values()))
