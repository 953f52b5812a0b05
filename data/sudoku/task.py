"""Sudoku as a task: its records, its layout and its built-in puzzles."""

import dataclasses
import sys
import time
from collections.abc import Iterator, Sequence

import numpy as np
import tqdm

from ...common import files, lock
from ...common.errors import UserError
from ...layout import Layout
from .. import manifest
from ..task import Examples, OnBadRow, Task, refuse
from ..tokenizing.template import spaced_digits
from ..tokenizing.tokenizers import CellTokenizer
from ..writer import write_dataset
from . import grid, symmetry
from .reader import explain, read_puzzles


def grids_of(texts: Sequence[str]) -> np.ndarray:
    chars = np.frombuffer(" ".join(texts).encode(), np.uint8)
    return chars[::2].reshape(-1, 81) - np.uint8(ord("0"))


def _are_grids(texts: Sequence[str]) -> bool:
    return not texts or ((cells := spaced_digits(texts)) is not None and cells.shape[1] == 81)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Sudoku(Task):
    features: tuple[str, str] = ("puzzle", "solution")

    def answer_samples(self) -> list[str]:
        return [f"{digit} {digit}" for digit in range(1, 10)]

    def check(self, examples: Examples) -> None:
        for name, texts in zip(self.features, (examples.inputs, examples.answers), strict=True):
            if not _are_grids(texts):
                where = examples.where([_are_grids([text]) for text in texts].index(False))
                raise UserError(f"{where}: the {name} is not 81 digits joined by single spaces.")
        puzzles, solutions = grids_of(examples.inputs), grids_of(examples.answers)
        for i in np.flatnonzero(~grid.solves(solutions, puzzles)).tolist():
            raise UserError(f"{examples.where(i)}: {explain(puzzles[i], solutions[i])}.")

    def augment(self, examples: Examples, rng: np.random.Generator) -> Examples:
        pairs = np.stack([grids_of(examples.inputs), grids_of(examples.answers)])
        puzzles, solutions = symmetry.shuffle(pairs, rng)
        return Examples(grid.to_spaced(puzzles), grid.to_spaced(solutions), examples.where)

    def split_keys(self, inputs: Sequence[str]) -> np.ndarray:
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
    """A seeded set of puzzles. The fields are those of `generator.generate`."""

    count: int
    seed: int = 0
    easy_share: float = 0.5
    climb: int = 0

    def __post_init__(self) -> None:
        if self.count < 1 or min(self.seed, self.climb) < 0 or not 0 <= self.easy_share <= 1:
            raise UserError(
                "The count must be positive, the seed and climb not negative, and the easy share "
                "between 0 and 1."
            )

    def chunks(self) -> Iterator[Examples]:
        from .generator import generate  # Numba is slow to import.

        with tqdm.tqdm(total=self.count, desc="generate", unit=" puzzles", file=sys.stderr) as bar:
            for puzzles, solutions in generate(**dataclasses.asdict(self)):
                bar.update(len(puzzles))
                yield Examples(grid.to_spaced(puzzles), grid.to_spaced(solutions), lambda _: "")

    def make(self) -> str:
        """A dataset folder in the user's cache, written by the first job that needs it."""
        folder = files.cache_folder() / "-".join(map(str, ("sudoku-1", *dataclasses.astuple(self))))
        while not (folder / manifest.NAME).exists():
            try:
                write_dataset(folder, Sudoku(), self.chunks(), overwrite=True)
            except lock.BusyError:
                time.sleep(1)
        return str(folder)
