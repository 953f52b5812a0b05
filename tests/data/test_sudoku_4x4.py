import itertools
import json

import numpy as np
import pytest
from helpers import TINY, examples, result_file, run

from diffcanvas.data.sudoku import Generated4x4, Sudoku4x4, grid, small, symmetry
from diffcanvas.evaluation import SudokuScorer

# The 1s and 2s of the first two columns can trade places in pairs, so this has several solutions.
OPEN, FIRST, SECOND = "0034341200434321", "1234341221434321", "2134341212434321"


def obeys_the_rules(digits):
    rows = [digits[i : i + 4] for i in range(0, 16, 4)]
    boxes = [rows[r][c : c + 2] + rows[r + 1][c : c + 2] for r in (0, 2) for c in (0, 2)]
    return all(sorted(unit) == list("1234") for unit in (*rows, *zip(*rows, strict=True), *boxes))


def test_the_table_has_every_grid():
    rows = map("".join, itertools.permutations("1234"))
    every = (a + b + c + d for a, b, c, d in itertools.permutations(rows, 4))
    expected = {
        digits for digits in every if len(set(digits[::4])) == 4 and obeys_the_rules(digits)
    }
    assert sorted(text[::2] for text in grid.to_spaced(small.full_grids())) == sorted(expected)


def test_generated_puzzles_are_sound_and_their_symmetries_share_a_split():
    (made,) = Generated4x4(count=200, clues=6).chunks()
    assert all(obeys_the_rules(text[::2]) for text in made.answers)
    assert {text.count("0") for text in made.inputs} == {10}
    Sudoku4x4().check(turned := Sudoku4x4().augment(made, np.random.default_rng(0)))
    assert turned.inputs != made.inputs
    keys = symmetry.invariant(grid.from_digits([text[::2] for text in made.inputs], 16))
    assert (Sudoku4x4().split_keys(turned.inputs) == keys).all()
    assert len(set(keys)) > 100


@pytest.mark.parametrize(
    "content",
    [
        f"Puzzle;Solution\n{OPEN};{FIRST}",
        OPEN.replace("0", "."),
        "Grid 1\n. . | 3 4\n3 4 | 1 2\n----+----\n. . | 4 3\n4 3 | 2 1",
        json.dumps([{"puzzle": [list(map(int, OPEN[i : i + 4])) for i in range(0, 16, 4)]}]),
    ],
)
def test_a_puzzle_with_several_solutions_is_read(tmp_path, content):
    (tmp_path / "f").write_text(content)
    (chunk,) = Sudoku4x4().read(str(tmp_path / "f"))
    assert (chunk.inputs, chunk.answers) == ([" ".join(OPEN)], [" ".join(FIRST)])


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        (f"{OPEN[2:]},{FIRST}", "14 cells, not 16 .*leading zeros"),
        (f"5{OPEN[1:]},", "no digit 5"),
        (f"3{OPEN[1:]},", "3 stands twice in row 1"),
        ("1200000300000030,", "no solution"),
    ],
)
def test_a_bad_one_is_refused(tmp_path, row, cause):
    (tmp_path / "f").write_text(f"puzzle,solution\n{row}")
    with pytest.raises(ValueError, match=f"line 2: .*{cause}"):
        list(Sudoku4x4().read(str(tmp_path / "f")))


def test_any_solution_is_right():
    asked = examples([" ".join(OPEN)] * 4, [" ".join(FIRST)] * 4)
    scores = SudokuScorer().score(asked, [FIRST, SECOND, "2134341221434321", "5634341265434321"])
    assert [row["correct"] for row in scores.rows] == [True, True, False, False]
    assert scores.metrics["sudoku_blank_accuracy"] == (4 + 4 + 2 + 0) / 16
    assert SudokuScorer().picture(scores.rows).shape == (4, 97, 97, 3)
    assert SudokuScorer().show(scores.rows[1]).splitlines()[1:4] == [
        ". . | 3 4    2 1 | 3 4",
        "3 4 | 1 2    3 4 | 1 2",
        "----+----    ----+----",
    ]


def test_from_generate_to_the_report(tmp_path):
    run("generate", "--task=sudoku_4x4", "--count=60", f"--out={tmp_path}/data")
    (tmp_path / "f.csv").write_text(f"Puzzle,Solution\n{OPEN},{FIRST}")
    flags = [*TINY[1:-1], f"--cfg.aux.data={tmp_path}/data", f"--cfg.workdir={tmp_path}/run"]
    with pytest.raises(ValueError, match="needs --cfg=sudoku_4x4"):
        run("check", "--cfg=sudoku", *flags)
    run(
        "train",
        "--cfg=sudoku_4x4",
        *flags,
        "--cfg.num_train_steps=1",
        "--cfg.evaluate_at_end=False",
    )
    run("eval", flags[-1], f"--examples={tmp_path}/f.csv")
    assert result_file(tmp_path / "run")["margin"]["sudoku_count"] == 1
    page = (tmp_path / "run/report.html").read_text()
    (trace,) = result_file(tmp_path / "run", "traces.json")["traces"]
    assert {each["size"] for each in trace["passes"]} == {16} and "canvas grid side-4" in page
