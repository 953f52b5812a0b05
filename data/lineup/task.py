"""Lineup as a task, with its built-in puzzles."""

import dataclasses
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Annotated, ClassVar

import numpy as np

from ...common.errors import UserError
from ...common.ranges import Count, Seed, check_fields
from ...common.shapes import Int
from ..examples import CHUNK_ROWS, Examples
from ..store.generated import cached
from ..task import OnBadRow, Prompt, Task, refuse
from .puzzle import ANIMALS, Puzzle, draw

_USUAL_ANIMALS, _USUAL_RULES = 6, 5


@dataclasses.dataclass(frozen=True, kw_only=True)
class Lineup(Task):
    """A prompt lists animals and rules. Any order of the animals that obeys the rules is right."""

    is_free_text: ClassVar[bool] = False
    needs_references: ClassVar[bool] = False

    def generate(
        self,
        count: int,
        seed: int,
        animals: Annotated[int, "how many a puzzle has"] = _USUAL_ANIMALS,
        rules: Annotated[int, "how many a puzzle has"] = _USUAL_RULES,
    ) -> Iterator[Examples]:
        return Generated(count=count, seed=seed, animals=animals, rules=rules).chunks()

    def is_correct(self, prompt: str, answer: str, reference: str) -> bool:
        return Puzzle.parse(prompt).accepts(answer)

    def check(self, examples: Examples) -> None:
        _valid_rows(examples, refuse)

    def examples_of(self, prompts: Sequence[Prompt], answers: Sequence[str] = ()) -> Examples:
        return _valid_rows(super().examples_of(prompts, answers), refuse)

    def read(
        self, path: str, on_bad_row: OnBadRow = refuse, *, need_answers: bool = True
    ) -> Iterator[Examples]:
        for chunk in super().read(path, on_bad_row, need_answers=need_answers):
            if valid := _valid_rows(chunk, on_bad_row):
                yield valid

    def split_keys(self, inputs: Sequence[str]) -> Int[np.ndarray, "inputs"]:
        """Puzzles with the same animals share a key, whatever their order and the rules."""
        return super().split_keys([str(sorted(Puzzle.parse(text).animals)) for text in inputs])

    def prompt_keys(self, examples: Examples) -> Int[np.ndarray, "examples"]:
        """Unlike `split_keys`, it tells apart the puzzles that have the same animals."""
        return Task().prompt_keys(examples)


def _valid_rows(examples: Examples, on_bad_row: OnBadRow) -> Examples:
    """Returns the puzzles whose answer is right or absent, in the wording that models train on."""
    prompts = {}
    for i, (text, answer) in enumerate(zip(examples.inputs, examples.answers, strict=True)):
        try:
            puzzle = Puzzle.parse(text)
            if answer and not puzzle.accepts(answer):
                raise UserError("the answer does not solve the puzzle")
            prompts[i] = str(puzzle)
        except UserError as error:
            on_bad_row(f"{examples.where(i)}: {error}.")
    kept = examples.take(list(prompts))
    return dataclasses.replace(kept, inputs=list(prompts.values()), usage=examples.usage)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Generated:
    """A seeded set of puzzles, each with one of its answers."""

    count: Count
    seed: Seed = 0
    animals: Count = _USUAL_ANIMALS
    rules: Count = _USUAL_RULES

    def __post_init__(self) -> None:
        check_fields(self)
        if not 2 <= self.animals <= len(ANIMALS):
            raise UserError(f"animals must be from 2 to {len(ANIMALS)}, not {self.animals}.")
        if self.rules > (pairs := math.comb(self.animals, 2)):
            raise UserError(f"{self.animals} animals allow {pairs} rules, not {self.rules}.")

    def chunks(self) -> Iterator[Examples]:
        rng = np.random.default_rng(self.seed)
        found = (draw(rng, self.animals, self.rules) for _ in range(self.count))
        for chunk in itertools.batched(found, CHUNK_ROWS):
            puzzles, answers = zip(*chunk, strict=True)
            yield Examples(list(map(str, puzzles)), answers, lambda _: "")

    def make(self) -> str:
        name = f"lineup-1-{self.count}-{self.seed}-{self.animals}-{self.rules}"
        return cached(name, Lineup(), self.chunks)
