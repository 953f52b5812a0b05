"""Examples as text: the form in which they pass between files, records and the tokenizer."""

import collections
import dataclasses
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from .conversations import Turn, Turns
from .importing.formats.rows import Content, Usage

_MAX_REFERENCES = 50  # Pooled per prompt. Without a cap, scoring would take quadratic time.
CHUNK_ROWS = 4096  # The most examples that a reader yields at once.
PART_CHARS = 2**20  # This much text takes a fraction of a second to tokenize.


@dataclasses.dataclass(frozen=True)
class Examples:
    """A chunk of examples, stored as one sequence per field. An unused optional field is empty.

    Attributes:
      inputs: the input texts. In a conversation, the input is the user's last turn.
      answers: the target texts, which the model is trained on.
      where: maps an index to a location for error messages, such as "a.csv, line 7".
      earlier: the turns before each input, such as a system turn.
      other_answers: more correct answers for each example. Only scoring uses them.
      thoughts: the reasoning that comes before each answer. Only training uses it.
      held_out: whether the file marks each example as one of its test split.
      rows: each example's whole row of its file, as JSON, if the task `keeps_rows`.
      usage: which columns of the source file were used, and which were left out.
    """

    inputs: Sequence[str]
    answers: Sequence[str]
    where: Callable[[int], str]
    earlier: Sequence[Turns] = ()
    other_answers: Sequence[tuple[str, ...]] = ()
    usage: Usage | None = None
    thoughts: Sequence[str] = ()
    held_out: Sequence[bool] = ()
    rows: Sequence[str] = ()

    def __len__(self) -> int:
        return len(self.inputs)

    def turns(self, index: int) -> Turns:
        """Returns an example's whole prompt: its earlier turns, and then its input."""
        return (*(self.earlier[index] if self.earlier else ()), Turn("user", self.inputs[index]))

    def references(self) -> list[tuple[str, ...]]:
        """Returns each example's correct answers, pooled over examples with the same prompt."""
        others = self.other_answers or [()] * len(self)
        own = [(answer, *more) for answer, more in zip(self.answers, others, strict=True)]
        prompts = list(map(self.turns, range(len(self))))
        pools = collections.defaultdict[Turns, dict[str, None]](dict)
        for prompt, answers in zip(prompts, own, strict=True):
            pools[prompt] |= dict.fromkeys(answers)
        return [
            tuple(dict.fromkeys((*answers, *itertools.islice(pools[prompt], _MAX_REFERENCES))))
            for prompt, answers in zip(prompts, own, strict=True)
        ]

    def take(self, rows: Sequence[int]) -> "Examples":
        def picked[T](column: Sequence[T]) -> list[T]:
            return [column[i] for i in rows] if column else []

        return Examples(
            picked(self.inputs),
            picked(self.answers),
            lambda i: self.where(rows[i]),
            picked(self.earlier),
            picked(self.other_answers),
            thoughts=picked(self.thoughts),
            held_out=picked(self.held_out),
            rows=picked(self.rows),
        )

    def in_parts(self) -> Iterator["Examples"]:
        """Yields parts of about `PART_CHARS` characters, so that errors are found early."""
        sizes = [
            len(text) + len(answer) for text, answer in zip(self.inputs, self.answers, strict=True)
        ]
        for i, turns in enumerate(self.earlier):
            sizes[i] += sum(len(turn.content) for turn in turns)
        if sum(sizes) <= PART_CHARS:
            yield self
            return
        part = [end // PART_CHARS for end in itertools.accumulate(sizes)]
        for _, rows in itertools.groupby(range(len(self)), part.__getitem__):
            yield self.take(list(rows))


def from_file(
    content: Content, numbers: Sequence[int], inputs: Sequence, answers: Sequence, **fields: Any
) -> Examples:
    """Builds the examples of a file's rows, which have these `numbers`."""
    marked = content.usage.held_out
    fields |= {"usage": content.usage, "held_out": [x in marked for x in numbers] if marked else ()}
    return Examples(inputs, answers, lambda i: content.place(numbers[i]), **fields)


def concatenate(chunks: Sequence[Examples]) -> Examples:
    def optional(name: str, empty: object = ()) -> list:
        if not any(getattr(chunk, name) for chunk in chunks):
            return []
        return [x for chunk in chunks for x in getattr(chunk, name) or [empty] * len(chunk)]

    places = [(chunk.where, i) for chunk in chunks for i in range(len(chunk))]
    return Examples(
        [text for chunk in chunks for text in chunk.inputs],
        [text for chunk in chunks for text in chunk.answers],
        lambda i: places[i][0](places[i][1]),
        optional("earlier"),
        optional("other_answers"),
        thoughts=optional("thoughts", ""),
        held_out=optional("held_out", False),
        rows=optional("rows", ""),
    )
