"""Countdown as a task: its records, its files and its built-in problems."""

import dataclasses
import itertools
from collections.abc import Iterator, Sequence
from typing import Annotated, ClassVar

import numpy as np

from ...common.errors import UserError
from ...common.phases import Phase
from ...common.ranges import Count, Seed, check_fields
from ...common.shapes import Int
from ..examples import CHUNK_ROWS, Examples
from ..importing import formats
from ..store.generated import cached
from ..task import OnBadRow, Prompt, Task, refuse
from . import checker, generator, reader
from .problem import MAX_NUMBERS, Problem, whole_numbers

# The test sets of Ye et al., "Beyond Autoregression", have only these targets. The generator
# avoids them, because random training problems would otherwise soon include the test problems.
TEST_TARGETS = (14, 22, 24, 25, 28, 30, 32, 39, 41, 50, 57, 62, 65, 67, 81, 87, 89, 96)
_EVALUATED = 600  # Roughly how many problems of a generated set are held out for evaluation.


@dataclasses.dataclass(frozen=True, kw_only=True)
class Countdown(Task):
    """An input is the numbers and then the target. Any arithmetic that reaches it is right."""

    is_free_text: ClassVar[bool] = False
    needs_references: ClassVar[bool] = False

    def recognizes(self, path: str) -> bool:
        columns = self.prompt_column, self.response_column
        return reader.holds_problems(formats.read(self.file(path)), columns)

    def generate(
        self,
        count: int,
        seed: int,
        sizes: Annotated[str, "how many numbers a problem has, in turn"] = "3,4",
    ) -> Iterator[Examples]:
        return Generated(count=count, seed=seed, sizes=tuple(whole_numbers(sizes))).chunks()

    def is_correct(self, prompt: str, answer: str, reference: str) -> bool:
        return checker.fault(Problem.parse(prompt), answer) is None

    def check(self, examples: Examples) -> None:
        """Checks only the problems. Checking a solution would take longer than training on it."""
        for i, text in enumerate(examples.inputs):
            try:
                Problem.parse(text)
            except UserError as error:
                raise UserError(f"{examples.where(i)}: {error}.") from None

    def split_keys(self, inputs: Sequence[str]) -> Int[np.ndarray, "inputs"]:
        """Problems with the same numbers share a key, whatever their order and the target."""
        return super().split_keys([str(sorted(Problem.parse(text).numbers)) for text in inputs])

    def prompt_keys(self, examples: Examples) -> Int[np.ndarray, "examples"]:
        problems = map(Problem.parse, examples.inputs)
        return super().split_keys([f"{sorted(each.numbers)} {each.target}" for each in problems])

    def examples_of(self, prompts: Sequence[Prompt], answers: Sequence[str] = ()) -> Examples:
        examples = super().examples_of(list(map(str, prompts)), answers)
        self.check(examples)
        return dataclasses.replace(
            examples, inputs=[str(Problem.parse(x)) for x in examples.inputs]
        )

    def read(
        self, path: str, on_bad_row: OnBadRow = refuse, *, need_answers: bool = True
    ) -> Iterator[Examples]:
        content, columns = formats.read(self.file(path)), (self.prompt_column, self.response_column)
        return reader.read_problems(content, columns, on_bad_row, need_answers=need_answers)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Generated:
    """A seeded set of problems that can be solved, with numbers and targets from 1 to 100.

    Attributes:
      sizes: how many numbers a problem has. Successive problems cycle through these values.
    """

    count: Count
    seed: Seed = 0
    sizes: tuple[int, ...] = (3, 4)

    def __post_init__(self) -> None:
        check_fields(self)
        allowed = range(2, MAX_NUMBERS + 1)
        if not (isinstance(self.sizes, Sequence) and self.sizes and set(self.sizes) <= {*allowed}):
            raise UserError(f"sizes must list numbers from 2 to {MAX_NUMBERS}, not {self.sizes!r}.")

    def chunks(self) -> Iterator[Examples]:
        streams = {size: generator.problems(size, self.seed, TEST_TARGETS) for size in self.sizes}
        turns = itertools.islice(itertools.cycle(self.sizes), self.count)
        with Phase("generating", self.count, "problems") as phase:
            found = (next(streams[size]) for size in phase.each(turns))
            for chunk in itertools.batched(found, CHUNK_ROWS):
                problems, solutions = zip(*chunk, strict=True)
                yield Examples(list(map(str, problems)), solutions, lambda _: "")

    def make(self) -> str:
        name = "-".join(map(str, ("countdown-1", self.count, self.seed, *self.sizes)))
        return cached(name, Countdown(), self.chunks, min(0.1, _EVALUATED / self.count))
