"""Tokenizes a user's text inside a fixed template, as the whole string would be tokenized."""

import functools
import itertools
import re
import string
from collections.abc import Sequence

import numpy as np

from ...common.errors import UserError
from .tokenizers import Tokenizer

# Where `Tokenizer.splits_at_spaces` promises that no token reaches across.
_GAP = re.compile(r" (?<=[0-9A-Za-z] )(?=[0-9A-Za-z])")
_CACHED_WORDS = 2**16


class _Words(dict[str, bytes]):
    """The tokens of words that follow a gap, as `int32` bytes, encoded on first use."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self.tokenizer = tokenizer
        self._skip = len(tokenizer.encode("a"))

    def __missing__(self, word: str) -> bytes:
        tokens = _pack(self.tokenizer.encode(f"a {word}")[self._skip :])
        if len(self) < _CACHED_WORDS and len(word) < 256:
            self[word] = tokens
        return tokens


class Template:
    """A prompt with one `{text}`. Control tokens count in the template, never in the text."""

    def __init__(self, tokenizer: Tokenizer, template: str = "{text}", *, bos: bool = True) -> None:
        if template.count("{text}") != 1:
            raise UserError(f"A prompt template needs exactly one {{text}}: {template!r}")
        self._tokenizer = tokenizer
        self._before, self._after = template.split("{text}")
        self._bos = _pack([tokenizer.bos] * bos)
        spellings = sorted(tokenizer.controls, key=len, reverse=True)
        self._control = re.compile("|".join(map(re.escape, spellings)) or "(?!)")
        self._control_starts = {spelling[0] for spelling in spellings}
        self._edged = bool(self._control_starts & set(self._control.sub("", template)))
        self._words = _Words(tokenizer) if tokenizer.splits_at_spaces else None
        # Only the template's words that touch the text can merge with it.
        *head, self._left = _GAP.split(self._before)
        self._right, *tail = _GAP.split(self._after)
        self._head = (
            _pack(tokenizer.encode(" ".join(head))) if head and self._words is not None else None
        )
        self._tail = b"" if self._words is None else b"".join(self._words[word] for word in tail)
        self._first_words: dict[str, bytes] = {}

    def encode(self, text: str) -> np.ndarray:
        return np.frombuffer(self._encode(text), np.int32)

    def encode_all(self, texts: Sequence[str]) -> list[np.ndarray]:
        """As `encode` on each. A batch of grids takes one table look-up for all its cells."""
        if (cells := spaced_digits(texts)) is None or self._digit_tables is None:
            return list(map(self.encode, texts))
        first, middle, last = self._digit_tables
        inner = middle.take(cells[:, 1:-1], 0).reshape(len(cells), -1)
        return list(np.hstack([first[cells[:, 0]], inner, last[cells[:, -1]]]))

    @functools.cached_property
    def _digit_tables(self) -> list[np.ndarray] | None:
        """Each digit's tokens as a text's first, a middle and its last, if all are equally many."""
        if self._words is None or self._edged:
            return None
        middle = [self._words[digit] for digit in string.digits]
        last = []
        for digit in string.digits:
            words = _GAP.split(digit + self._right)
            last.append(b"".join([*map(self._words.__getitem__, words), self._tail]))
        first = [self._encode(f"{digit} 0").removesuffix(last[0]) for digit in string.digits]
        if any(len(set(map(len, rows))) > 1 for rows in (first, middle, last)):
            return None
        return [
            np.frombuffer(b"".join(rows), np.int32).reshape(10, -1)
            for rows in (first, middle, last)
        ]

    def _encode(self, text: str) -> bytes:
        suspect = self._edged or any(char in text for char in self._control_starts)
        if suspect and (spelled := self._spelled_controls(text)):
            return self._bos + self._encode_around(text, spelled)
        if self._words is None:
            return self._bos + _pack(self._tokenizer.encode(self._before + text + self._after))
        words = _GAP.split(self._left + text + self._right)
        head = self._head or self._encode_first(words.pop(0))
        return b"".join([self._bos, head, *map(self._words.__getitem__, words), self._tail])

    def _encode_first(self, word: str) -> bytes:
        if (tokens := self._first_words.get(word)) is None:
            tokens = _pack(self._tokenizer.encode(word))
            if len(self._first_words) < _CACHED_WORDS and len(word) < 256:
                self._first_words[word] = tokens
        return tokens

    def _spelled_controls(self, text: str) -> list[re.Match[str]]:
        start, stop = len(self._before), len(self._before) + len(text)
        found = self._control.finditer(self._before + text + self._after)
        return [match for match in found if match.end() > start and match.start() < stop]

    def _encode_around(self, text: str, spelled: list[re.Match[str]]) -> bytes:
        """Cuts the string inside each spelling, so that the tokenizer never sees one whole."""
        whole, encode = self._before + text + self._after, self._tokenizer.encode
        cuts = [match.start() + 1 for match in spelled]
        tokens = encode(whole[: cuts[0]])
        for start, stop in itertools.pairwise([*cuts, len(whole)]):
            # Some tokenizers put a space before a string. Here a throwaway character takes it.
            anchor = next((a for a in "\n.a" if self._stands_alone(a, whole[start:stop])), "")
            tokens += encode(anchor + whole[start:stop])[len(encode(anchor)) :]
        return _pack(tokens)

    def _stands_alone(self, anchor: str, part: str) -> bool:
        alone = self._tokenizer.encode(anchor)
        return bool(alone) and self._tokenizer.encode(anchor + part[:64])[: len(alone)] == alone


def spaced_digits(texts: Sequence[str]) -> np.ndarray | None:
    """`[texts, digits]`, if every text is the same number of digits joined by single spaces."""
    joined = " ".join(texts).encode(errors="replace")
    if len(set(map(len, texts))) != 1 or len(texts[0]) < 5 or len(texts[0]) % 2 == 0:
        return None
    if not joined[::2].isdigit() or joined[1::2].strip(b" "):
        return None
    return np.frombuffer(joined[::2], np.uint8).reshape(len(texts), -1) - ord("0")


def _pack(tokens: list[int]) -> bytes:
    return np.array(tokens, np.int32).tobytes()
