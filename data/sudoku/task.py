"""Sudoku as a task: its records, its layout and its built-in puzzles."""

import dataclasses
import re
from collections.abc import Iterator, Sequence
from typing import Annotated, ClassVar

import numpy as np

from ...common.errors import UserError
from ...common.phases import Phase
from ...common.ranges import Count, Seed, Share, Whole, check_fields
from ...common.shapes import Int
from ...layout import Layout
from ..examples import Examples
from ..importing import formats
from ..store.generated import cached
from ..task import OnBadRow, Prompt, Task, refuse
from ..tokenizing.built_in import CellTokenizer
from ..tokenizing.template import spaced_digits
from . import grid, recognition, small, symmetry
from .parsing import Parser
from .reader import explain, puzzles_of, read_puzzles

_OTHER_SIZE = {31: " A 4×4 grid needs --cfg=sudoku_4x4.", 161: " A 9×9 grid needs --cfg=sudoku."}


def grids_of(texts: Sequence[str], cells: int = 81) -> Int[np.ndarray, "texts cells"]:
    chars = np.frombuffer(" ".join(texts).encode(), np.uint8)
    return chars[::2].reshape(-1, cells) - np.uint8(ord("0"))


def _checked_grids(
    texts: Sequence[str], what: str, examples: Examples, cells: int
) -> Int[np.ndarray, "texts cells"]:
    if (grids := spaced_digits(texts)) is not None and grids.shape[1] == cells:
        return grids
    pattern = f"[0-9]( [0-9]){{{cells - 1}}}"
    bad = next(i for i, text in enumerate(texts) if not re.fullmatch(pattern, text))
    other = _OTHER_SIZE.get(len(texts[bad]), "") if len(texts[bad]) != 2 * cells - 1 else ""
    raise UserError(
        f"{examples.where(bad)}: the {what} is not {cells} digits joined by single spaces.{other}"
    )


def _examples(
    puzzles: Int[np.ndarray, "n cells"], solutions: Int[np.ndarray, "n cells"]
) -> Examples:
    return Examples(grid.to_spaced(puzzles), grid.to_spaced(solutions), lambda _: "")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Sudoku(Task):
    """9×9 Sudoku. A grid is 81 digits in row order, joined by spaces, with 0 for a blank."""

    is_free_text: ClassVar[bool] = False
    needs_references: ClassVar[bool] = False
    side: ClassVar[int] = 9
    features: tuple[str, str] = ("puzzle", "solution")

    def recognizes(self, path: str) -> bool:
        file = self.file(path)
        if recognition.holds_puzzles(file, self._parser(path)):
            return True
        return recognition.side_of_damaged_puzzles(file) == self.side

    def generate(
        self,
        count: int,
        seed: int,
        easy_share: Annotated[float, "the rest are minimal"] = 0.5,
        climb: Annotated[int, "hill-climbing steps that make minimal puzzles harder"] = 0,
    ) -> Iterator[Examples]:
        return Generated(count=count, seed=seed, easy_share=easy_share, climb=climb).chunks()

    def is_correct(self, prompt: str, answer: str, reference: str) -> bool:
        """Whether the answer's last digits are a grid that keeps the rules and the clues."""
        cells = self.side**2
        if not (digits := grid.last_digits(answer, cells)):
            return False
        return bool(grid.solves(grid.from_digits([digits], cells), grids_of([prompt], cells))[0])

    def answer_samples(self) -> list[str]:
        return [f"{digit} {digit}" for digit in range(1, self.side + 1)]

    def check(self, examples: Examples) -> None:
        if not len(examples):
            return
        puzzles = _checked_grids(examples.inputs, self.features[0], examples, self.side**2)
        solutions = _checked_grids(examples.answers, self.features[1], examples, self.side**2)
        for i in np.flatnonzero(~grid.solves(solutions, puzzles)).tolist():
            raise UserError(f"{examples.where(i)}: {explain(puzzles[i], solutions[i])}.")

    def augment(self, examples: Examples, rng: np.random.Generator) -> Examples:
        pairs = np.stack(
            [grids_of(each, self.side**2) for each in (examples.inputs, examples.answers)]
        )
        puzzles, solutions = symmetry.shuffle(pairs, rng)
        return Examples(grid.to_spaced(puzzles), grid.to_spaced(solutions), examples.where)

    def split_keys(self, inputs: Sequence[str]) -> Int[np.ndarray, "inputs"]:
        """Gives symmetric puzzles the same key, so augmentation cannot leak across the splits."""
        return symmetry.invariant(grids_of(inputs, self.side**2))

    def is_complete(self, answer: str) -> bool:
        return sum(map(str.isdigit, answer)) == self.side**2

    def examples_of(self, prompts: Sequence[Prompt], answers: Sequence[str] = ()) -> Examples:
        return puzzles_of(prompts, answers, self.side)

    def read(
        self, path: str, on_bad_row: OnBadRow = refuse, *, need_answers: bool = True
    ) -> Iterator[Examples]:
        return read_puzzles(self._parser(path), on_bad_row)

    def _parser(self, path: str) -> Parser:
        content = formats.read(self.file(path))
        return Parser(content, self.side, self.prompt_column, self.response_column)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Sudoku4x4(Sudoku):
    """4×4 Sudoku. Unlike a 9×9 puzzle, a 4×4 puzzle may have several solutions."""

    side: ClassVar[int] = 4

    def generate(self, count: int, seed: int, clues: int = 8) -> Iterator[Examples]:  # type: ignore[override]
        return Generated4x4(count=count, seed=seed, clues=clues).chunks()


def layout(side: int = 9) -> Layout:
    """Returns the row, column and box layout, for the `cells` tokenizer and a bare `{text}`."""
    if side not in (4, 9):
        raise UserError(f"A Sudoku's side is 9 or 4, not {side!r}.")
    return Layout(
        coordinates=tuple(tuple(axis.tolist()) for axis in grid.coordinates(side)),
        prompt_start=1,
        answer_tokens=tuple(CellTokenizer().encode("123456789"[:side])),
    )


@dataclasses.dataclass(frozen=True, kw_only=True)
class Generated:
    """A seeded set of puzzles, each with exactly one solution.

    Attributes:
      easy_share: the share of puzzles that get extra clues, up to 50 in all. The others are
        minimal: removing any clue would allow a second solution.
      climb: the number of hill-climbing steps that make each minimal puzzle harder.
    """

    count: Count
    seed: Seed = 0
    easy_share: Share = 0.5
    climb: Whole = 0

    def __post_init__(self) -> None:
        check_fields(self)

    def chunks(self) -> Iterator[Examples]:
        from .generator import generate  # Numba is slow to import.

        with Phase("generating", self.count, "puzzles") as phase:
            for puzzles, solutions in generate(**dataclasses.asdict(self)):
                phase.advance(len(puzzles))
                yield _examples(puzzles, solutions)

    def make(self) -> str:
        name = "-".join(map(str, ("sudoku-1", *dataclasses.astuple(self))))
        return cached(name, Sudoku(), self.chunks)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Generated4x4:
    """A seeded set of 4×4 puzzles. Each keeps `clues` random cells of a random full grid.

    Attributes:
      clues: a number, or several that successive puzzles cycle through.
    """

    count: Count
    seed: Seed = 0
    clues: int | tuple[int, ...] = 8

    def __post_init__(self) -> None:
        check_fields(self)
        if not self._clues or not all(x in range(1, 16) for x in self._clues):
            raise UserError(f"A 4×4 puzzle has from 1 to 15 clues, not {self.clues}.")

    @property
    def _clues(self) -> Sequence[int]:
        return self.clues if isinstance(self.clues, tuple | list) else [self.clues]

    def chunks(self) -> Iterator[Examples]:
        return (_examples(*pair) for pair in small.generate(self.count, self.seed, self._clues))

    def make(self) -> str:
        name = "-".join(map(str, ("sudoku_4x4-1", self.count, self.seed, *self._clues)))
        return cached(name, Sudoku4x4(), self.chunks)
