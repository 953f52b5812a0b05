"""An answer of fixed text, with gaps for the model to fill.

A gap ends when it is full, when the model would end its answer, or when the model itself begins the
text that follows. That text then takes over, and all later text moves up.
"""

import itertools
import numbers
import re
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from ...common.errors import UserError
from ...common.limits import MAX_RECORD_BYTES, check_length, check_text
from ...data.tokenizing.replies import Replies
from ...model.backbone import UNKNOWN

_LETTER = r"[^\W\u0e00-\u0eff\u3040-\u9fff]"  # Of a script that puts spaces between its words.
_WORD = rf"(?:{_LETTER}+|\w)"
# How much of a text shows that the model has begun it: a punctuation mark, or else two words.
_BEGINNING = re.compile(rf"\s*[^\w\s]|\s*{_WORD}\s*(?:{_WORD}|[^\w\s])?|\s+")
_CONTEXT = 4  # Tokens before a gap that are decoded with it.


class _Gap(NamedTuple):
    size: int
    text: str  # The fixed text after it. Only the last gap may have none.
    tokens: tuple[int, ...]
    beginning: re.Pattern[str] | None


class _State(NamedTuple):
    forced: tuple[int, ...]  # A fixed text. The rest of it comes before the gap.
    gap: int
    start: int  # Where in the answer that text began.


class Skeleton:
    """A checked and tokenized skeleton, such as `['{"city": "', 6, '"}']`.

    Args:
      in_a_turn: whether the answer is the model's turn of a chat, and not the rest of a plain text.
    """

    def __init__(self, parts: Any, replies: Replies, *, in_a_turn: bool = True) -> None:
        merged = _merged(parts)
        texts = [part for part in merged if isinstance(part, str)]
        sizes = [part for part in merged if not isinstance(part, str)]
        check_length("skeleton", "fixed text", sum(map(len, texts)), MAX_RECORD_BYTES, "characters")
        encode = replies.encode_opening if in_a_turn else replies.encode_part
        self.replies, self.opening = replies, tuple(encode(texts[0]))
        self.gaps = [
            _Gap(size, text, tuple(replies.encode_part(text)), _beginning_of(text))
            for size, text in zip(sizes, texts[1:], strict=True)
        ]
        self._texts = texts

    def check_spelling(self) -> None:
        """Some tokenizers normalise a text, and fixed text must come back as it was given."""
        parts = (self.opening, *(gap.tokens for gap in self.gaps))
        for text, tokens in zip(self._texts, parts, strict=True):
            if text.strip() not in (spelt := self.replies.spell(tokens)):
                raise UserError(
                    f"The tokenizer turns the skeleton's {text!r:.60} into {spelt!r:.60}."
                )

    @property
    def tokens(self) -> int:
        """The length of an answer with every gap full."""
        return len(self.opening) + sum(gap.size + len(gap.tokens) for gap in self.gaps)

    def guide(self) -> "_Filling":
        return _Filling(self)


class _Filling:
    """One answer's way through a skeleton. It is a `Guide`."""

    def __init__(self, skeleton: Skeleton) -> None:
        self._gaps, self._replies = skeleton.gaps, skeleton.replies
        self._tokens: list[int] = []
        self._states = [_State(skeleton.opening, 0, 0)]  # Before each token, and now.

    def allowed(self) -> None:
        return None

    def forced(self) -> int | None:
        token = next(self._rest())
        return None if token == UNKNOWN else token

    def ahead(self, count: int) -> list[int]:
        return list(itertools.islice(self._rest(), count))

    def push(self, token: int) -> bool:
        forced, state = self.forced(), self._states[-1]
        after = self._in_gap(token) if forced is None else state if token == forced else None
        if after:
            self._tokens.append(token)
            self._states.append(after)
        return after is not None

    def pop(self, count: int) -> None:
        del self._tokens[len(self._tokens) - count :]
        del self._states[len(self._states) - count :]

    def overrule(self, token: int) -> None:
        """Ends the gap, whose last token would have stopped the answer, or does not fit."""
        if self.forced() is None:
            written, whole = self._text(), self._with_fixed_text(self._text(token))
            rest = whole[len(written) :] if whole else self._gap.text
            self._states[-1] = self._closed(rest, len(self._tokens))

    @property
    def _gap(self) -> _Gap:
        return self._gaps[self._states[-1].gap]

    @property
    def _filled(self) -> int:
        """The tokens in the present gap. It is negative while fixed text is being written."""
        state = self._states[-1]
        return len(self._tokens) - state.start - len(state.forced)

    def _rest(self) -> Iterator[int]:
        """Yields what follows if every gap is filled to its end."""
        state, filled = self._states[-1], self._filled
        yield from state.forced[filled:] if filled < 0 else ()
        for gap in self._gaps[state.gap :]:
            yield from itertools.repeat(UNKNOWN, gap.size - max(filled, 0))
            yield from gap.tokens
            filled = 0
        yield from itertools.repeat(self._replies.end)

    def _in_gap(self, token: int) -> _State | None:
        state, gap, end = self._states[-1], self._gap, len(self._tokens) + 1
        if token in self._replies.stop_tokens:
            return None if gap.text else _State((), state.gap + 1, end)
        room = gap.size - self._filled - 1
        if room < 3 and self._replies.missing_bytes([*self._tokens[-3:], token]) > room:
            return None  # The gap might end inside a character.
        if gap.beginning and (whole := self._with_fixed_text(text := self._text(token))):
            return self._closed(whole[len(text) :], end) if whole.startswith(text) else None
        return _State(gap.tokens, state.gap + 1, end) if room == 0 else state

    def _text(self, *more: int) -> str:
        """The gap's text, with `more` tokens."""
        start = len(self._tokens) - self._filled
        before = self._tokens[max(0, start - _CONTEXT) : start] or None
        return self._replies.spell([*self._tokens[start:], *more], before)

    def _with_fixed_text(self, text: str) -> str | None:
        """Returns the gap's text and the fixed text, if the first holds the second's beginning."""
        found = self._gap.beginning and self._gap.beginning.search(text)
        return text[: found.start()] + self._gap.text if found else None

    def _closed(self, rest: str, start: int) -> _State:
        return _State(tuple(self._replies.encode_part(rest)), self._states[-1].gap + 1, start)


def _merged(parts: Any) -> list[Any]:
    """Returns texts and gaps in turn, with a text at each end."""
    if isinstance(parts, str) or not isinstance(parts, Sequence) or not parts:
        raise UserError('A skeleton is a list of texts and gaps, as in ["It is", 4, "."].')
    merged: list[Any] = [""]
    for part in parts:
        if isinstance(part, str):
            check_text("skeleton", part)
            merged[-1] += part
        elif isinstance(part, bool) or not isinstance(part, numbers.Integral) or int(part) < 1:
            raise UserError(f"A skeleton's gap is a number of tokens from 1, not {part!r:.60}.")
        elif len(merged) > 1 and not merged[-1]:
            merged[-2] += int(part)
        else:
            merged += [int(part), ""]
    return merged


def _beginning_of(text: str) -> re.Pattern[str] | None:
    if not (found := _BEGINNING.match(text)):
        return None
    # A word must be a whole one, and a mark must not be escaped.
    before = f"(?<!{_LETTER})" if re.match(_LETTER, text) else r"(?<!\\)"
    after = f"(?!{_LETTER})" if re.match(_LETTER, found[0][-1]) else ""
    return re.compile(before + re.escape(found[0]) + after)
