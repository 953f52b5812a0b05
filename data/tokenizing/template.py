"""Tokenizes a user's text inside a fixed template, as the whole string would be tokenized.

The plain way is `encode(before + text + after)`. Two things complicate it:

- Speed. In most vocabularies, no token spans the space between two words. The template can then be
  tokenized once, and each word's tokens can be cached.
- Safety. A tokenizer turns a string such as `<eos>` into that control token. In a user's text, such
  a string must stay ordinary text.
"""

import dataclasses
import functools
import itertools
import json
import re
import string
from collections.abc import Mapping, Sequence
from typing import Any, Literal

import numpy as np

from ...common.errors import UserError
from ...common.shapes import Int
from .tokenizer import Tokenizer

# No token spans such a space if `Tokenizer.splits_at_spaces` is true.
_WORD_BOUNDARY = re.compile(r" (?<=[0-9A-Za-z] )(?=[0-9A-Za-z])")
_CACHED_WORDS = 2**16
CUT = "\ud800"  # Half of a surrogate pair, so no text has it.

type Packed = bytes
"""Tokens as `int32` bytes, which join many times faster than small arrays do."""

type Trim = bool | Literal["end"]
"""True strips white space from both ends of a text, and "end" only from its end."""


def trimmed(text: str, trim: Trim) -> str:
    return text.rstrip() if trim == "end" else text.strip() if trim else text


@dataclasses.dataclass(frozen=True)
class Prompt:
    """Describes how a record becomes the model's prompt and its turn. It is saved with a run.

    Attributes:
      template: the prompt's text, with exactly one `{text}` where the input goes.
      bos: whether to start with the tokenizer's BOS, if it has one.
      trim, trim_reply: how the input and the answer are trimmed.
      from_chat: whether `template` came from a chat template, which then renders conversations too.
      system, variables, date: what the chat template was rendered with.
      reply: the text that follows the prompt, with `{text}` where the answer goes. If it is None,
        the answer is tokenized as a text of its own.
      reply_with_thought: the same, with a `{thought}` too, if the chat template has a place for it.
      end: the control token that ends the model's turn. If it is empty, that is EOS.
    """

    template: str
    bos: bool = True
    trim: Trim = False
    from_chat: bool = dataclasses.field(default=False, compare=False)
    system: str = dataclasses.field(default="", compare=False)
    variables: Mapping[str, Any] = dataclasses.field(default_factory=dict, compare=False)
    date: str = dataclasses.field(default="", compare=False)
    reply: str | None = dataclasses.field(default=None, compare=False)
    reply_with_thought: str | None = dataclasses.field(default=None, compare=False)
    trim_reply: Trim = dataclasses.field(default=False, compare=False)
    end: str = dataclasses.field(default="", compare=False)

    def __post_init__(self) -> None:
        plain = json.loads(json.dumps(self.variables, default=dict))  # konfig freezes dicts.
        object.__setattr__(self, "variables", plain)

    def trimmed(self, text: str) -> str:
        return trimmed(text, self.trim)


class Template:
    """Tokenizes inputs inside a `Prompt`. Only the template can produce control tokens."""

    def __init__(self, tokenizer: Tokenizer, prompt: Prompt | str) -> None:
        prompt = Prompt(prompt) if isinstance(prompt, str) else prompt
        template, bos = prompt.template, prompt.bos
        if template.count("{text}") != 1:
            raise UserError(f"A prompt template needs exactly one {{text}}: {template!r}")
        self.tokenizer, self.prompt = tokenizer, prompt
        self._before, self._after = template.split("{text}")
        self._bos = _pack([tokenizer.bos] if bos and tokenizer.bos is not None else [])

        spellings = sorted(tokenizer.controls, key=len, reverse=True)  # The longest match wins.
        self._control = re.compile("|".join(map(re.escape, spellings)) or "(?!)")
        self._control_starts = {spelling[0] for spelling in spellings}
        # A stray "<" in the template could begin a control token that the text completes.
        self._has_stray_start = bool(self._control_starts & set(self._control.sub("", template)))

        self._by_word = None
        if tokenizer.splits_at_spaces:
            self._by_word = _ByWord(tokenizer, self._bos, self._before, self._after)

    @property
    def shared_prefix(self) -> tuple[int, ...]:
        """The tokens before the input, except the last one, which may merge with the input."""
        return (
            *np.frombuffer(self._bos, np.int32).tolist(),
            *self.tokenizer.encode(self._before),
        )[:-1]

    def encode(self, text: str) -> Int[np.ndarray, "length"]:
        return np.frombuffer(self._encode(text), np.int32)

    def encode_all(self, texts: Sequence[str]) -> list[Int[np.ndarray, "length"]]:
        """Encodes each text. Grids of digits take a fast path, with one table look-up per batch."""
        words = None if self._has_stray_start else self._by_word
        if words and (digits := spaced_digits(texts)) is not None and words.digit_tables:
            first, middle, last = words.digit_tables
            inner = middle.take(digits[:, 1:-1], 0).reshape(len(digits), -1)
            return list(np.hstack([first[digits[:, 0]], inner, last[digits[:, -1]]]))
        return list(map(self.encode, texts))

    def encode_further(self, text: str) -> Int[np.ndarray, "length"]:
        """Encodes a text that continues another, so with no template, BOS or added space."""
        return self.encode_protected(CUT + self.protect(text))[len(self._bos) // 4 :]

    def protect(self, text: str) -> str:
        """Marks control-token strings in a user's text, so `encode_protected` keeps them text."""
        return self._control.sub(lambda match: match[0][0] + CUT + match[0][1:], text)

    def encode_protected(self, whole: str) -> Int[np.ndarray, "length"]:
        """Encodes a fully rendered prompt, whose user texts have been through `protect`."""
        *parts, last = whole.split(CUT)
        cuts = list(itertools.accumulate(map(len, parts)))
        return np.frombuffer(
            self._bos + self._encode_in_parts("".join(parts) + last, cuts), np.int32
        )

    def _encode(self, text: str) -> Packed:
        text = self.prompt.trimmed(text)
        # Looking for a character is far cheaper than the pattern, and few texts have one.
        suspect = self._has_stray_start or any(char in text for char in self._control_starts)
        if suspect and (cuts := self._cuts_in_controls(text)):
            return self._bos + self._encode_in_parts(self._before + text + self._after, cuts)
        if self._by_word:
            return self._by_word.encode(text)
        return self._bos + _pack(self.tokenizer.encode(self._before + text + self._after))

    def _cuts_in_controls(self, text: str) -> list[int]:
        """Returns an offset inside each control-token string that overlaps the user's text."""
        start, stop = len(self._before), len(self._before) + len(text)
        found = self._control.finditer(self._before + text + self._after)
        return [
            match.start() + 1 for match in found if match.end() > start and match.start() < stop
        ]

    def _encode_in_parts(self, whole: str, cuts: list[int]) -> Packed:
        """Encodes the parts between `cuts` separately, so a cut control token stays text."""
        encode = self.tokenizer.encode
        tokens = encode(whole[: cuts[0]] if cuts else whole)
        for start, stop in itertools.pairwise([*cuts, len(whole)]):
            # Some tokenizers put a space before a string. Here a throwaway character takes it.
            part = whole[start:stop]
            anchor = next((char for char in "\n.a" if self._stays_apart(char, part)), "")
            tokens += encode(anchor + part)[len(encode(anchor)) :]
        return _pack(tokens)

    def _stays_apart(self, anchor: str, part: str) -> bool:
        """Whether the anchor keeps its own tokens in front of `part`, and merges with none."""
        alone = self.tokenizer.encode(anchor)
        return bool(alone) and self.tokenizer.encode(anchor + part[:64])[: len(alone)] == alone


class _WordCache(dict[str, Packed]):
    """The tokens of each word when it follows `prefix`, encoded on first use."""

    def __init__(self, tokenizer: Tokenizer, prefix: str) -> None:
        self._tokenizer, self._prefix = tokenizer, prefix
        self._skip = len(tokenizer.encode(prefix.strip())) if prefix else 0

    def __missing__(self, word: str) -> Packed:
        tokens = _pack(self._tokenizer.encode(self._prefix + word)[self._skip :])
        if len(self) < _CACHED_WORDS and len(word) < 256:
            self[word] = tokens
        return tokens


class _ByWord:
    """Encodes `head left{text}right tail`. Only `left` and `right` can merge with the text."""

    def __init__(self, tokenizer: Tokenizer, bos: Packed, before: str, after: str) -> None:
        # A word's tokens include the space before it, so the first word needs its own cache.
        self._first, self._later = _WordCache(tokenizer, ""), _WordCache(tokenizer, "a ")
        *head, self._left = _WORD_BOUNDARY.split(before)
        self._right, *tail = _WORD_BOUNDARY.split(after)
        self._bos = bos
        self._head = self._first[" ".join(head)] if head else None
        self._tail = b"".join(self._later[word] for word in tail)

    def encode(self, text: str) -> Packed:
        words = _WORD_BOUNDARY.split(self._left + text + self._right)
        head = self._head or self._first[words.pop(0)]
        return b"".join([self._bos, head, *map(self._later.__getitem__, words), self._tail])

    @functools.cached_property
    def digit_tables(self) -> list[Int[np.ndarray, "10 tokens"]] | None:
        """Three tables of each digit's tokens: as a text's first, middle and last word.

        The first and last tables include their side of the template. The result is None if the
        digits differ in their numbers of tokens.
        """
        middle = [self._later[digit] for digit in string.digits]
        last = []
        for digit in string.digits:
            words = _WORD_BOUNDARY.split(digit + self._right)
            last.append(b"".join([*map(self._later.__getitem__, words), self._tail]))
        first = [self.encode(f"{digit} 0").removesuffix(last[0]) for digit in string.digits]
        tables = (first, middle, last)
        if any(len(set(map(len, rows))) > 1 for rows in tables):
            return None
        return [np.frombuffer(b"".join(rows), np.int32).reshape(10, -1) for rows in tables]


def spaced_digits(texts: Sequence[str]) -> Int[np.ndarray, "texts digits"] | None:
    """Parses texts like "1 2 3". Returns None unless all have the same count, at least three."""
    if len(set(map(len, texts))) != 1 or len(texts[0]) < 5 or len(texts[0]) % 2 == 0:
        return None
    joined = " ".join(texts).encode(errors="replace")
    if not joined[::2].isdigit() or joined[1::2].strip(b" "):
        return None
    return np.frombuffer(joined[::2], np.uint8).reshape(len(texts), -1) - ord("0")


def _pack(tokens: list[int]) -> Packed:
    return np.array(tokens, np.int32).tobytes()
