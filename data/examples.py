"""Examples as text, on their way from a file to records, or from records to tokens."""

import collections
import dataclasses
import itertools
from collections.abc import Callable, Iterator, Sequence

from .conversations import Turn, Turns
from .importing.formats.rows import Usage

_MAX_REFERENCES = 50  # Scoring compares an answer with each, so more would make it quadratic.
PART_CHARS = 2**20  # So much text takes a fraction of a second to tokenize.


@dataclasses.dataclass(frozen=True)
class Examples:
    """Parallel sequences. The optional ones are empty if no example has any.

    Attributes:
      inputs: of a conversation, the user's last turn.
      where: names an example's file, and its line or record.
      earlier: the turns before each input, such as a system turn.
      other_answers: further right answers. They count in scoring, and are not learnt.
      usage: what became of the columns of the file that these come from.
    """

    inputs: Sequence[str]
    answers: Sequence[str]
    where: Callable[[int], str]
    earlier: Sequence[Turns] = ()
    other_answers: Sequence[tuple[str, ...]] = ()
    usage: Usage | None = None

    def __len__(self) -> int:
        return len(self.inputs)

    def turns(self, index: int) -> Turns:
        """The whole prompt."""
        return (*(self.earlier[index] if self.earlier else ()), Turn("user", self.inputs[index]))

    def references(self) -> list[tuple[str, ...]]:
        """Each example's right answers: its own, and those of others with the same prompt."""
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
        )

    def in_parts(self) -> Iterator["Examples"]:
        """Of about `PART_CHARS` each, so that a refusal need not wait for all the rest."""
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


def concatenate(chunks: Sequence[Examples]) -> Examples:
    def optional(name: str) -> list:
        if not any(getattr(chunk, name) for chunk in chunks):
            return []
        return [x for chunk in chunks for x in getattr(chunk, name) or [()] * len(chunk)]

    places = [(chunk.where, i) for chunk in chunks for i in range(len(chunk))]
    return Examples(
        [text for chunk in chunks for text in chunk.inputs],
        [text for chunk in chunks for text in chunk.answers],
        lambda i: places[i][0](places[i][1]),
        optional("earlier"),
        optional("other_answers"),
    )
