"""The task of raw text. Its records are parts of documents, and have no answers."""

import dataclasses
import itertools
import sys
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, ClassVar

import numpy as np

from ...common.errors import UserError
from ...common.shapes import Int
from ..examples import CHUNK_ROWS, PART_CHARS, Examples
from ..importing.formats.rows import column_advice
from ..importing.pairs import usual_prompt
from ..task import OnBadRow, Task, refuse
from . import reader
from .parts import FIRST, FURTHER

_MANY = 100  # Of so many documents, whole ones are held out. Fewer might leave a split empty.
_KEY_CHARS = 256


@dataclasses.dataclass(frozen=True, kw_only=True)
class Documents(Task):
    """Reads text files, and the `text` column of tables. `prompt_column` names another column.

    A model of this task continues its prompts. `parts.py` describes the records.
    """

    is_free_text: ClassVar[bool] = False
    is_raw_text: ClassVar[bool] = True
    features: tuple[str, str] = ("text", "part")

    def recognizes(self, path: str) -> bool:
        """Never guesses, since a table with unusual columns would be misread. It names the flag."""
        if self.prompt_column or self.response_column or usual_prompt(file := self.file(path)):
            return False
        if (columns := reader.columns_beside_text(file)) is None:
            return False
        cause = "has no usual column for a response" if columns else "looks like raw text"
        pairs = column_advice(columns) if columns[1:] else "Pairs need a table with a header"
        raise UserError(
            f"{path} {cause}. To train on the text itself, pass --task=documents. {pairs}."
        )

    def read(
        self, path: str, on_bad_row: OnBadRow = refuse, *, need_answers: bool = True
    ) -> Iterator[Examples]:
        """Streams a file's documents. Without `need_answers`, it has texts to continue."""
        if not need_answers:
            fields: Any = dataclasses.asdict(self) | {"features": Task.features}
            for chunk in Task(**fields).read(path, on_bad_row, need_answers=False):
                yield dataclasses.replace(chunk, answers=[""] * len(chunk), other_answers=())
            return
        if self.response_column:
            raise UserError("Documents have no responses. --prompt_column names their text.")
        file = self.file(path)._replace(longest_row=sys.maxsize - 1)
        records, size = list[tuple[str, str, reader.Document]](), 0
        for document in reader.documents(file, self.prompt_column, on_bad_row):
            for index, text in enumerate(document.parts):
                records.append((text, FURTHER if index else FIRST, document))
                if (size := size + len(text)) > PART_CHARS or len(records) == CHUNK_ROWS:
                    yield _chunk(records)
                    records, size = [], 0
        if records:
            yield _chunk(records)

    def check(self, examples: Examples) -> None:
        for index, part in enumerate(examples.answers):
            if part not in (FIRST, FURTHER):
                raise UserError(f"{examples.where(index)}: it is no part of a document.")

    def prompt_keys(self, examples: Examples) -> Int[np.ndarray, "examples"]:
        """A record is known by its beginning, since a split may have cut off its end."""
        return self.split_keys([text[:_KEY_CHARS] for text in examples.inputs])

    def hold_out(
        self, chunks: Iterable[Examples], share: float, preview: Iterable[Examples]
    ) -> tuple[Iterable[Examples], float]:
        """Of many documents, a share is held out. Of a few, that share of each one's end is."""
        if not 0 < share < 1:
            return chunks, share
        lengths = list(itertools.islice(_lengths(preview), _MANY))
        if len(lengths) < _MANY:
            return _with_ends_held_out(chunks, [n - round(n * share) for n in lengths]), 0
        return self._with_some_held_out(chunks, share), 0

    def _with_some_held_out(self, chunks: Iterable[Examples], share: float) -> Iterator[Examples]:
        """A document goes by the hash of its first part, so its copies are in the same split."""
        is_out = False
        for chunk in chunks:
            chosen = (self.split_keys(chunk.inputs) >> np.uint64(11)) < share * 2**53
            marks = []
            for part, is_chosen in zip(chunk.answers, chosen.tolist(), strict=True):
                marks.append(is_out := is_chosen if part == FIRST else is_out)
            marked = np.logical_or(marks, chunk.held_out or False)
            yield dataclasses.replace(chunk, held_out=marked.tolist())


def _chunk(records: Sequence[tuple[str, str, reader.Document]]) -> Examples:
    texts, parts, documents = zip(*records, strict=True)
    places, marks = [each.place for each in documents], [each.is_held_out for each in documents]
    return Examples(texts, parts, places.__getitem__, usage=documents[0].usage, held_out=marks)


def _lengths(chunks: Iterable[Examples]) -> Iterator[int]:
    """Yields each document's number of characters."""
    length = 0
    for chunk in chunks:
        for text, part in zip(chunk.inputs, chunk.answers, strict=True):
            if part == FIRST and length:
                yield length
            length = len(text) + (0 if part == FIRST else length)
    if length:
        yield length


def _with_ends_held_out(chunks: Iterable[Examples], kept: Iterable[int]) -> Iterator[Examples]:
    """Keeps so many characters of each document for training. Its rest becomes another."""
    limits, left = iter(kept), 0
    for chunk in chunks:
        records = []
        for index, (text, part) in enumerate(zip(chunk.inputs, chunk.answers, strict=True)):
            left = next(limits) if part == FIRST else left
            is_marked = bool(chunk.held_out and chunk.held_out[index])
            cut = len(text) if is_marked else max(left, 0)
            if text[:cut]:
                records.append((text[:cut], part, index, is_marked))
            if text[cut:]:
                records.append((text[cut:], FIRST if left >= 0 else FURTHER, index, True))
            left -= len(text)
        texts, parts, rows, marks = zip(*records, strict=True)
        yield dataclasses.replace(chunk.take(rows), inputs=texts, answers=parts, held_out=marks)
