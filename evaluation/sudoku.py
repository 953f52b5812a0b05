"""Sudoku's metrics."""

import dataclasses
import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from ..common.shapes import Bool, Int
from ..data.sudoku import grid
from ..data.sudoku.task import grids_of
from ..data.task import Examples
from ..layout import Layout
from .scores import Scorer, Scores, rate_with_interval

_CLASSES = {"": (0, 81), "_easy": (40, 81), "_medium": (30, 39), "_hard": (0, 29)}
_MARKER = re.compile("the answer is", re.IGNORECASE)


@dataclasses.dataclass(frozen=True, kw_only=True)
class SudokuScorer(Scorer):
    """The answer is the last 81 digits or, with `after_marker`, the first after "the answer is"."""

    after_marker: bool = False

    def extract(self, text: str) -> str | None:
        if self.after_marker:
            parts = _MARKER.split(text, maxsplit=1)
            digits = re.sub("[^0-9]", "", "".join(parts[1:]))[:81]
        else:
            digits = re.sub("[^0-9]", "", text)[-81:]
        return digits if len(digits) == 81 else None

    def score(self, examples: Examples, texts: Sequence[str]) -> Scores:
        puzzles, solutions = grids_of(examples.inputs), grids_of(examples.answers)
        answers = [self.extract(text) for text in texts]
        parsed = np.array([answer is not None for answer in answers])
        guesses = grid.from_digits([answer or "0" * 81 for answer in answers])
        right, clue = guesses == solutions, puzzles > 0
        correct, valid, clues = right.all(1), grid.solves(guesses, puzzles), clue.sum(1)
        blanks_right, clues_kept = (right & ~clue).sum(1), (right & clue).sum(1)

        metrics: dict[str, float] = {}
        for suffix, (fewest, most) in _CLASSES.items():
            if count := int((pick := (fewest <= clues) & (clues <= most)).sum()):
                metrics |= rate_with_interval(f"sudoku_accuracy{suffix}", correct[pick])
                figures = {
                    "cell_accuracy": blanks_right[pick].mean() / 81,
                    "blank_accuracy": blanks_right[pick].sum() / max(1, (81 - clues[pick]).sum()),
                    "exact_mask_accuracy": (parsed & (clues_kept == clues))[pick].mean(),
                    "partial_mask_accuracy": (clues_kept / np.maximum(clues, 1))[pick].mean(),
                    "valid": valid[pick].mean(),
                }
                metrics |= {f"sudoku_{name}{suffix}": float(x) for name, x in figures.items()}
                metrics[f"sudoku_count{suffix}"] = count
                metrics[f"sudoku_unparsed{suffix}"] = int((~parsed[pick]).sum())
        rows = [
            {
                "puzzle": p[::2],
                "prediction": answer,
                "solution": s[::2],
                "correct": bool(ok),
                "valid": bool(legal),
            }
            for p, s, answer, ok, legal in zip(
                examples.inputs, examples.answers, answers, correct, valid, strict=True
            )
        ]
        return Scores(metrics, rows)

    def show(self, row: dict[str, Any]) -> str:
        if row["prediction"] is None:
            return "\n".join(
                [*grid.draw(row["puzzle"]), "The answer has fewer than 81 digits.", ""]
            )
        pairs = zip(grid.draw(row["puzzle"]), grid.draw(row["prediction"]), strict=True)
        verdict = "solved" if row["valid"] else "NOT SOLVED: it breaks a rule or a clue"
        return "\n".join([f"{'puzzle':25}{verdict}", *(f"{a}    {b}" for a, b in pairs), ""])

    def picture(self, rows: Sequence[dict[str, Any]]) -> Int[np.ndarray, "rows height width 3"]:
        from PIL import Image, ImageDraw

        pictures = []
        for row in rows:
            image = Image.new("RGB", (217, 217), "white")
            pen = ImageDraw.Draw(image)
            for cell, digit in enumerate(row["prediction"] or "?" * 81):
                x, y = cell % 9 * 24, cell // 9 * 24
                fill = "white" if row["puzzle"][cell] == "0" else "gainsboro"
                fill = fill if digit == row["solution"][cell] else "salmon"
                pen.rectangle((x, y, x + 24, y + 24), fill, "silver")
                pen.text((x + 12, y + 12), digit, "black", anchor="mm", font_size=16)
            for x, y in np.ndindex(3, 3):
                pen.rectangle((72 * x, 72 * y, 72 * x + 72, 72 * y + 72), outline="black")
            pictures.append(np.asarray(image))
        return np.stack(pictures)


@dataclasses.dataclass(frozen=True)
class SudokuRules:
    """The verifier of a verifier-assisted sampler: no token stands twice in a unit."""

    layout: Layout

    def __call__(self, canvas: Int[Any, "81"]) -> Bool[Any, ""]:
        present = canvas[grid.UNITS][..., None] == np.array(self.layout.answer_tokens)
        return present.any(1).all()
