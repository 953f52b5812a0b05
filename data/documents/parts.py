"""A document of any length is stored as a run of records, each a part of its text."""

import re
from collections.abc import Iterable, Iterator

import numpy as np

from ...common.shapes import Int
from ..examples import Examples
from ..tokenizing.template import Prompt, Template
from ..tokenizing.tokenizer import Tokenizer

RECORD_CHARS = 8192
FIRST, FURTHER = "first", "further"  # The values of a record's `part`.
# Parts are tokenized one by one, so they end where no token is likely to span: before the space
# between two words or else, for a script without spaces, after a line.
_ENDS = (re.compile(r".*\w(?= \w)", re.DOTALL), re.compile(r".*\n(?=\S)", re.DOTALL))


def in_parts(blocks: Iterable[str]) -> Iterator[str]:
    """Cuts a text again. The parts do not depend on the blocks that it comes in."""
    text = ""
    for block in blocks:
        text, start = text + block, 0
        while len(text) - start > RECORD_CHARS:
            found = (
                each.match(text, start + RECORD_CHARS // 2, start + RECORD_CHARS) for each in _ENDS
            )
            stop = next((match.end() for match in found if match), start + RECORD_CHARS)
            yield text[start:stop]
            start = stop
        text = text[start:]
    if text:
        yield text


def tokenized(
    chunks: Iterable[Examples], tokenizer: Tokenizer
) -> Iterator[tuple[bool, Int[np.ndarray, "length"]]]:
    """Yields each record's tokens, and whether it begins a document. It adds no BOS or EOS."""
    plain = Template(tokenizer, Prompt("{text}", bos=False))
    for chunk in chunks:
        for text, part in zip(chunk.inputs, chunk.answers, strict=True):
            yield part == FIRST, plain.encode(text) if part == FIRST else plain.encode_further(text)


def with_gaps(chunks: Iterable[Examples], rows: Iterable[int]) -> Iterator[Examples]:
    """Makes a record begin a document if the one before it is not among `rows`, its indices."""
    indices, last = iter(rows), -2
    for chunk in chunks:
        parts = []
        for part, index in zip(chunk.answers, indices, strict=False):
            parts.append(part if index == last + 1 else FIRST)
            last = index
        yield Examples(chunk.inputs, parts, chunk.where)
