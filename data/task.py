"""What the input pipeline needs to know about a task."""

import dataclasses
import hashlib
import json
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, ClassVar, NoReturn

import numpy as np

from ..common.errors import UserError
from ..common.shapes import Int
from .conversations import Turn, Turns, is_turns, read_turns
from .examples import CHUNK_ROWS, PART_CHARS, Examples, from_file
from .importing import formats
from .importing.columns import Wanted
from .importing.formats.rows import Content, File, Row, Usage
from .importing.pairs import Pair, read_pairs

type OnBadRow = Callable[[str], None]
"""Receives a bad row's error, with its file and line. It raises, or returns to skip the row."""

type Prompt = str | list[Any]
"""A prompt is text, a list of chat turns, or any list that the task's `examples_of` accepts."""


def refuse(message: str) -> NoReturn:
    raise UserError(message)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Task:
    """Defines how a task's examples are read, generated, checked, augmented and judged.

    The base class treats prompts and responses as plain text. A task with more structure, such as
    `Sudoku`, overrides the methods that it needs.

    Attributes:
      features: the names of the two record features that hold the input and the answer.
      prompt_column, response_column: the file's columns to read. By default, the reader looks for
        the names in `features` and for common ones, such as "question" and "answer".
      rows, encoding: the path to a file's nested rows or its sheet, and its text's encoding.
      keeps_rows: each example keeps its row, for a reward to read. A file's answers are then read
        only from a `response_column`.
    """

    is_free_text: ClassVar[bool] = True  # If False, a prompt is one problem, and never a chat.
    is_raw_text: ClassVar[bool] = False  # If True, records have no answers, and prompts go on.
    needs_references: ClassVar[bool] = True  # If False, `is_correct` reads only the prompt.
    features: tuple[str, str] = ("prompt", "response")
    prompt_column: str = dataclasses.field(default="", repr=False)
    response_column: str = dataclasses.field(default="", repr=False)
    rows: str = dataclasses.field(default="", repr=False)
    encoding: str = dataclasses.field(default="", repr=False)
    keeps_rows: bool = dataclasses.field(default=False, repr=False)

    def file(self, path: str) -> File:
        return File(str(path), self.rows, self.encoding)

    def recognizes(self, path: str) -> bool:
        """Whether a file that was given without `--task` looks like this task's."""
        return False

    def generate(self, count: int, seed: int) -> Iterator[Examples]:
        """Yields seeded examples in chunks. A subclass's extra arguments become CLI flags."""
        raise UserError(f"The {type(self).__name__} task has no generator. Convert a file instead.")

    def is_correct(self, prompt: str, answer: str, reference: str) -> bool:
        """Judges a model's answer. Override it if a prompt can have many correct answers."""
        return answer.strip() == reference.strip()

    def answer_samples(self) -> list[str]:
        """Returns texts that cover every possible answer token, or [] if there are too many."""
        return []

    def check(self, examples: Examples) -> None:
        """Raises `UserError` if an example is invalid. It runs whenever records are read."""

    def augment(self, examples: Examples, rng: np.random.Generator) -> Examples:
        return examples

    def split_keys(self, inputs: Sequence[str]) -> Int[np.ndarray, "inputs"]:
        """Hashes each input to a stable, uniform `uint64`, which decides its train/eval split."""
        digests = [hashlib.blake2b(text.encode(), digest_size=8).digest() for text in inputs]
        return np.frombuffer(b"".join(digests), "<u8")

    def hold_out(
        self, chunks: Iterable[Examples], share: float, preview: Iterable[Examples]
    ) -> tuple[Iterable[Examples], float]:
        """Lets a task mark its own evaluation split, in `Examples.held_out`.

        Args:
          preview: the same chunks, for a task that must look ahead.

        Returns:
          The chunks, and the share of them that `split_keys` is still to choose.
        """
        return chunks, share

    def prompt_keys(self, examples: Examples) -> Int[np.ndarray, "examples"]:
        """Hashes each whole prompt. A model that trained on one has seen all with the same key."""
        keys = self.split_keys(examples.inputs)
        if not examples.earlier:
            return keys
        earlier = Task().split_keys(list(map(repr, examples.earlier)))
        return np.where(list(map(bool, examples.earlier)), keys ^ earlier, keys)

    def is_complete(self, answer: str) -> bool:
        """Whether an answer is whole without a stop token, as one of a fixed length may be."""
        return False

    def examples_of(self, prompts: Sequence[Prompt], answers: Sequence[str] = ()) -> Examples:
        """Builds examples from Python values. It should normalise them just as `read` does."""
        turns = [turns_of(prompt, in_list(i)) for i, prompt in enumerate(prompts)]
        if wrong := [i for i, each in enumerate(turns) if each[-1].role != "user"]:
            raise UserError(
                f"{in_list(wrong[0])}: a conversation to answer must end in the user's turn."
            )
        if wrong := [i for i, answer in enumerate(answers) if not isinstance(answer, str)]:
            raise UserError(f"{in_list(wrong[0])}: the answer must be text.")
        inputs, earlier = [each[-1].content for each in turns], [each[:-1] for each in turns]
        answers = answers or [""] * len(inputs)
        return Examples(inputs, answers, in_list, earlier if any(earlier) else [])

    def read(
        self, path: str, on_bad_row: OnBadRow = refuse, *, need_answers: bool = True
    ) -> Iterator[Examples]:
        """Streams a user's file in chunks."""
        content = formats.read(self.file(path))
        need_answers = need_answers and bool(self.response_column or not self.keeps_rows)
        wanted = Wanted(self.features, self.prompt_column, self.response_column, need_answers)
        rows: list[tuple[int, Pair, str]] = []
        size = 0
        for row, pair in read_pairs(content, wanted, on_bad_row, keeps_rows=self.keeps_rows):
            whole = _as_json(row) if self.keeps_rows else ""
            rows.append((row.number, pair, whole))
            size += len(pair.prompt) + sum(map(len, pair.responses)) + len(whole)
            size += sum(len(turn.content) for turn in pair.earlier)
            if len(rows) == CHUNK_ROWS or size > PART_CHARS:
                yield _from_rows(content, rows)
                rows, size = [], 0
        if rows:
            yield _from_rows(content, rows)


def in_list(index: int) -> str:
    return f"prompts[{index}]"


def turns_of(prompt: Prompt, where: str) -> Turns:
    if isinstance(prompt, str):
        return (Turn("user", prompt),)
    if not is_turns(prompt):
        raise UserError(f"{where} is neither text nor a list of turns with a role and content.")
    try:
        return tuple(each.turn for each in read_turns(prompt, "prompt", Usage()))
    except UserError as error:
        raise UserError(f"{where}: {error}.") from None


def _as_json(row: Row) -> str:
    return json.dumps(dict(zip(row.keys, row.values, strict=False)), default=str)


def _from_rows(content: Content, rows: list[tuple[int, Pair, str]]) -> Examples:
    numbers, pairs, whole = zip(*rows, strict=True)
    earlier, inputs, responses, thoughts = zip(*pairs, strict=True)
    answers, others = tuple(each[0] for each in responses), [each[1:] for each in responses]
    optional = {"earlier": earlier, "other_answers": others, "thoughts": thoughts, "rows": whole}
    return from_file(
        content, numbers, inputs, answers, **{k: x for k, x in optional.items() if any(x)}
    )
