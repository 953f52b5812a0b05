"""What the input pipeline needs to know about a task."""

import dataclasses
import hashlib
from collections.abc import Callable, Iterator, Sequence
from typing import NoReturn

import numpy as np

from ..common.errors import UserError
from ..common.shapes import Int
from . import formats
from .pairs import read_pairs

type OnBadRow = Callable[[str], None]
"""Gets a message that names a row's file, line and fault. If it returns, the row is skipped."""

_CHUNK = 4096


def refuse(message: str) -> NoReturn:
    raise UserError(message)


@dataclasses.dataclass(frozen=True)
class Examples:
    inputs: Sequence[str]
    answers: Sequence[str]
    where: Callable[[int], str]  # Names an example's file, and its line or record.

    def __len__(self) -> int:
        return len(self.inputs)

    def take(self, rows: Sequence[int]) -> "Examples":
        return Examples(
            [self.inputs[i] for i in rows],
            [self.answers[i] for i in rows],
            lambda i: self.where(rows[i]),
        )


@dataclasses.dataclass(frozen=True, kw_only=True)
class Task:
    """Prompts and responses as plain text. A task with more structure overrides these methods.

    Attributes:
      features: the record features that hold the input and the answer.
    """

    features: tuple[str, str] = ("prompt", "response")

    def recognizes(self, path: str) -> bool:
        """Whether a file that was given without `--task` looks like this task's."""
        return False

    def generate(self, count: int, seed: int) -> Iterator[Examples]:
        """Seeded examples, in chunks. A subclass's further arguments become flags of `generate`."""
        raise UserError(f"The {type(self).__name__} task has no generator. Convert a file instead.")

    def is_correct(self, prompt: str, answer: str, reference: str) -> bool:
        """Judges a model's answer. A task with many right answers checks it against the prompt."""
        return answer.strip() == reference.strip()

    def answer_samples(self) -> list[str]:
        """Texts that between them have every token an answer can contain, if there are few."""
        return []

    def check(self, examples: Examples) -> None:
        """Raises `UserError` for a record that cannot be right."""

    def augment(self, examples: Examples, rng: np.random.Generator) -> Examples:
        return examples

    def split_keys(self, inputs: Sequence[str]) -> Int[np.ndarray, "inputs"]:
        """Stable, uniform `uint64`s. Inputs with the same key land in the same split."""
        digests = [hashlib.blake2b(text.encode(), digest_size=8).digest() for text in inputs]
        return np.frombuffer(b"".join(digests), "<u8")

    def read(
        self, path: str, on_bad_row: OnBadRow = refuse, *, need_answers: bool = True
    ) -> Iterator[Examples]:
        """Streams a user's file in chunks."""
        rows: list[tuple[int, str, str]] = []
        size = 0
        for row in read_pairs(path, self.features, on_bad_row, need_answers):
            rows.append(row)
            size += len(row[1]) + len(row[2])
            if len(rows) == _CHUNK or size > 2**24:
                yield _from_rows(path, rows)
                rows, size = [], 0
        if rows:
            yield _from_rows(path, rows)


def _from_rows(path: str, rows: list[tuple[int, str, str]]) -> Examples:
    lines, inputs, answers = zip(*rows, strict=True)
    place = formats.places_in(path)
    return Examples(inputs, answers, lambda i: place(lines[i]))


def concatenate(chunks: Sequence[Examples]) -> Examples:
    places = [(chunk.where, i) for chunk in chunks for i in range(len(chunk))]
    return Examples(
        [text for chunk in chunks for text in chunk.inputs],
        [text for chunk in chunks for text in chunk.answers],
        lambda i: places[i][0](places[i][1]),
    )
