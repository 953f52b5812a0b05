"""Sudoku's metrics."""

import dataclasses
import itertools
import math
import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from ...common.shapes import Bool, Int
from ...data.examples import Examples
from ...data.sudoku import grid
from ...data.sudoku.task import grids_of
from ...layout import Layout
from .scores import Scorer, Scores, mean_with_interval, rate_with_interval

_CLUES_BY_DIFFICULTY = {"": (0, 81), "_easy": (40, 81), "_medium": (30, 39), "_hard": (0, 29)}
_MARKER = re.compile("the answer is", re.IGNORECASE)


@dataclasses.dataclass(frozen=True, kw_only=True)
class SudokuScorer(Scorer):
    """Accepts any grid that obeys the rules and keeps the clues, even if the reference differs.

    The grid is the last 81 digits of the generated text, or the last 16 for a 4×4 puzzle. With
    `after_marker`, it is instead the first such digits after "the answer is".
    """

    after_marker: bool = False

    def extract(self, text: str, cells: int = 81) -> str | None:
        if self.after_marker:
            parts = _MARKER.split(text, maxsplit=1)
            text = re.sub("[^0-9]", "", "".join(parts[1:]))[:cells]
        return grid.last_digits(text, cells)

    def score(self, examples: Examples, texts: Sequence[str]) -> Scores:
        cells = len(examples.inputs[0].split())
        puzzles, solutions = grids_of(examples.inputs, cells), grids_of(examples.answers, cells)
        answers = [self.extract(text, cells) for text in texts]
        parsed = np.array([answer is not None for answer in answers])
        guesses = grid.from_digits([answer or "0" * cells for answer in answers], cells)
        correct = grid.solves(guesses, puzzles)
        right, clue = (guesses == solutions) | correct[:, None], puzzles > 0
        blanks_right, clues_kept, clues = (right & ~clue).sum(1), (right & clue).sum(1), clue.sum(1)

        each = np.ones_like(clues)
        shares = {
            "cell_accuracy": (blanks_right, cells * each),
            "blank_accuracy": (blanks_right, cells - clues),
            "exact_mask_accuracy": (parsed & (clues_kept == clues), each),
            "partial_mask_accuracy": (clues_kept / np.maximum(clues, 1), each),
            "valid": (correct, each),
        }
        metrics: dict[str, float] = {}
        clue_ranges = _CLUES_BY_DIFFICULTY if cells == 81 else {"": (0, cells)}
        for suffix, (fewest, most) in clue_ranges.items():
            if count := int((pick := (fewest <= clues) & (clues <= most)).sum()):
                metrics |= rate_with_interval(f"sudoku_accuracy{suffix}", correct[pick])
                for name, (parts, wholes) in shares.items():
                    figure = f"sudoku_{name}{suffix}"
                    metrics |= mean_with_interval(figure, parts[pick], wholes[pick])
                metrics[f"sudoku_count{suffix}"] = count
                metrics[f"sudoku_unparsed{suffix}"] = int((~parsed[pick]).sum())
        rows = [
            {"puzzle": p[::2], "prediction": answer, "solution": s[::2], "correct": ok, "valid": ok}
            for p, s, answer, ok in zip(
                examples.inputs, examples.answers, answers, correct.tolist(), strict=True
            )
        ]
        return Scores(metrics, rows)

    def show(self, row: dict[str, Any]) -> str:
        puzzle = grid.draw(row["puzzle"])
        if row["prediction"] is None:
            return "\n".join(
                [*puzzle, f"The answer has fewer than {len(row['puzzle'])} digits.", ""]
            )
        pairs = zip(puzzle, grid.draw(row["prediction"]), strict=True)
        verdict = "solved" if row["valid"] else "NOT SOLVED: it breaks a rule or a clue"
        title = "puzzle".ljust(len(puzzle[0]) + 4) + verdict
        return "\n".join([title, *(f"{a}    {b}" for a, b in pairs), ""])

    def picture(self, rows: Sequence[dict[str, Any]]) -> Int[np.ndarray, "rows height width 3"]:
        from PIL import Image, ImageDraw

        pictures = []
        for row in rows:
            side = math.isqrt(len(row["puzzle"]))
            image = Image.new("RGB", (24 * side + 1,) * 2, "white")
            pen, box = ImageDraw.Draw(image), 24 * math.isqrt(side)
            for cell, digit in enumerate(row["prediction"] or "?" * side**2):
                x, y = cell % side * 24, cell // side * 24
                fill = "white" if row["puzzle"][cell] == "0" else "gainsboro"
                fill = fill if row["correct"] or digit == row["solution"][cell] else "salmon"
                pen.rectangle((x, y, x + 24, y + 24), fill, "silver")
                pen.text((x + 12, y + 12), digit, "black", anchor="mm", font_size=16)
            for x, y in itertools.product(range(0, 24 * side, box), repeat=2):
                pen.rectangle((x, y, x + box, y + box), outline="black")
            pictures.append(np.asarray(image))
        return np.stack(pictures)


@dataclasses.dataclass(frozen=True)
class SudokuRules:
    """A verifier for samplers. It accepts a canvas if each row, column and box has every digit."""

    layout: Layout

    def __call__(self, canvas: Int[Any, "cells"]) -> Bool[Any, ""]:
        units = grid.units(math.isqrt(len(canvas)))
        present = canvas[units][..., None] == np.array(self.layout.answer_tokens)
        return present.any(1).all()
