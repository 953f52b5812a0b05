"""Sudoku as a task: its records, its layout and its built-in puzzles."""

import contextlib
import dataclasses
import re
import sys
from collections.abc import Iterator, Sequence
from typing import Annotated

import numpy as np
import tqdm

from ...common.errors import UserError
from ...common.ranges import Count, Seed, Share, Whole, check_fields
from ...common.shapes import Int
from ...layout import Layout
from ..generated import cached
from ..pairs import column_names
from ..task import Examples, OnBadRow, Task, refuse
from ..tokenizing.built_in import CellTokenizer
from ..tokenizing.template import spaced_digits
from . import grid, symmetry
from .parsing import starts_with_puzzles
from .reader import explain, read_puzzles


def grids_of(texts: Sequence[str]) -> Int[np.ndarray, "texts 81"]:
    chars = np.frombuffer(" ".join(texts).encode(), np.uint8)
    return chars[::2].reshape(-1, 81) - np.uint8(ord("0"))


def _checked_grids(
    texts: Sequence[str], what: str, examples: Examples
) -> Int[np.ndarray, "texts 81"]:
    if (grids := spaced_digits(texts)) is not None and grids.shape[1] == 81:
        return grids
    bad = next(i for i, text in enumerate(texts) if not re.fullmatch("[0-9]( [0-9]){80}", text))
    raise UserError(f"{examples.where(bad)}: the {what} is not 81 digits joined by single spaces.")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Sudoku(Task):
    features: tuple[str, str] = ("puzzle", "solution")

    def recognizes(self, path: str) -> bool:
        with contextlib.suppress(UserError):
            return "prompt" not in column_names(path) and starts_with_puzzles(path)
        return False

    def generate(
        self,
        count: int,
        seed: int,
        easy_share: Annotated[float, "the rest are minimal"] = 0.5,
        climb: Annotated[int, "hill-climbing steps that make minimal puzzles harder"] = 0,
    ) -> Iterator[Examples]:
        return Generated(count=count, seed=seed, easy_share=easy_share, climb=climb).chunks()

    def answer_samples(self) -> list[str]:
        return [f"{digit} {digit}" for digit in range(1, 10)]

    def check(self, examples: Examples) -> None:
        if not len(examples):
            return
        puzzles = _checked_grids(examples.inputs, self.features[0], examples)
        solutions = _checked_grids(examples.answers, self.features[1], examples)
        for i in np.flatnonzero(~grid.solves(solutions, puzzles)).tolist():
            raise UserError(f"{examples.where(i)}: {explain(puzzles[i], solutions[i])}.")

    def augment(self, examples: Examples, rng: np.random.Generator) -> Examples:
        pairs = np.stack([grids_of(examples.inputs), grids_of(examples.answers)])
        puzzles, solutions = symmetry.shuffle(pairs, rng)
        return Examples(grid.to_spaced(puzzles), grid.to_spaced(solutions), examples.where)

    def split_keys(self, inputs: Sequence[str]) -> Int[np.ndarray, "inputs"]:
        """A puzzle and all its symmetries share a key, so augmentation leaks nothing."""
        return symmetry.invariant(grids_of(inputs))

    def read(
        self, path: str, on_bad_row: OnBadRow = refuse, *, need_answers: bool = True
    ) -> Iterator[Examples]:
        return read_puzzles(path, on_bad_row)


def layout() -> Layout:
    """Rows, columns and boxes, for the `cells` tokenizer and a template of just `{text}`."""
    return Layout(
        coordinates=tuple(tuple(axis.tolist()) for axis in (grid.ROW, grid.COLUMN, grid.BOX)),
        prompt_start=1,
        answer_tokens=tuple(CellTokenizer().encode("123456789")),
    )


@dataclasses.dataclass(frozen=True, kw_only=True)
class Generated:
    """A seeded set of puzzles, each with exactly one solution.

    Attributes:
      easy_share: every puzzle starts minimal, and this share get clues back, up to 50 in all.
      climb: the steps of hill climbing that make each of the others harder.
    """

    count: Count
    seed: Seed = 0
    easy_share: Share = 0.5
    climb: Whole = 0

    def __post_init__(self) -> None:
        check_fields(self)

    def chunks(self) -> Iterator[Examples]:
        from .generator import generate  # Numba is slow to import.

        with tqdm.tqdm(total=self.count, desc="generate", unit=" puzzles", file=sys.stderr) as bar:
            for puzzles, solutions in generate(**dataclasses.asdict(self)):
                bar.update(len(puzzles))
                yield Examples(grid.to_spaced(puzzles), grid.to_spaced(solutions), lambda _: "")

    def make(self) -> str:
        name = "-".join(map(str, ("sudoku-1", *dataclasses.astuple(self))))
        return cached(name, Sudoku(), self.chunks)
