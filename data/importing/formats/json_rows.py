"""JSON Lines, and a JSON array of objects."""

import itertools
import json
import re
from collections.abc import Iterator
from typing import Any

from ....common.errors import UserError
from ....common.limits import MAX_NESTING, MAX_RECORD_BYTES, TooLongError
from .rows import Row, column_key, too_deep

_NOT_JSON_LINES = (
    "JSON Lines needs one whole object on each line, and other JSON an array of objects"
)
_GAP = re.compile(r"\s*")
_TOO_LONG = f"the row is over the limit of {MAX_RECORD_BYTES:,} characters"


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(fields := dict(pairs)) < len(pairs):
        twice = next(a for a, b in itertools.pairwise(sorted(k for k, _ in pairs)) if a == b)
        raise UserError(f"an object has two keys named {twice[:60]!r}; keep one")
    return fields


class _Decoder(json.JSONDecoder):
    """Deep nesting or a repeated key is a `UserError`, and bad syntax a `ValueError`."""

    def raw_decode(self, s: str, idx: int = 0) -> tuple[Any, int]:
        try:
            value, end = super().raw_decode(s, idx)
        except RecursionError:
            raise too_deep() from None
        if s.count("[", idx, end) + s.count("{", idx, end) >= MAX_NESTING:
            _check_nesting([value])
        return value, end


# Numbers stay strings, exactly as they were written.
_DECODER = _Decoder(object_pairs_hook=_object, parse_int=str, parse_float=str)
parse_json = _DECODER.decode


def _check_nesting(values: list[Any]) -> None:
    for _ in range(MAX_NESTING):
        nested = (x.values() if type(x) is dict else x for x in values if type(x) in (list, dict))
        if not (values := [inner for each in nested for inner in each]):
            return
    raise too_deep()


def line_row(number: int, line: str) -> Row:
    try:
        value = parse_json(line.lstrip("\ufeff"))
    except UserError as error:
        return Row(number, [], [], str(error))
    except json.JSONDecodeError as error:
        return Row(number, [], [], f"{_NOT_JSON_LINES} ({error.msg}: character {error.pos + 1})")
    return _row(number, value, _NOT_JSON_LINES)


def array_rows(path: str, pieces: Iterator[str]) -> Iterator[Row]:
    """Streams a JSON array's rows. It buffers a bounded amount of text, even of one long line."""
    text = _Window(pieces)
    text.take("[")
    number, more = 0, not text.take("]")
    while more:
        number += 1
        try:
            value = text.value()
            if not (more := text.take(",") and text.next_char() != "]") and not text.take("]"):
                raise UserError("a comma or the array's closing bracket must follow this row")
        except UserError as error:
            if str(error).endswith("."):  # A whole message, from reading the file itself.
                raise
            raise type(error)(f"{path}, row {number}: {error}.") from None
        yield _row(number, value, "each row of the array must be an object")
    while text.take("`"):  # Markdown's fence.
        pass
    if text.next_char():
        raise UserError(f"{path} goes on after its array has ended. Save each array in a file.")


def _row(number: int, value: Any, otherwise: str) -> Row:
    if not isinstance(value, dict):
        return Row(number, [], [], otherwise)
    return Row(number, list(map(column_key, value)), list(value.values()))


class _Window:
    """A cursor in streamed text. It buffers enough text ahead to hold the longest allowed row."""

    def __init__(self, pieces: Iterator[str]) -> None:
        self._pieces, self._text, self._at, self._ended = pieces, "", 0, False

    def next_char(self) -> str:
        """Skips white space and returns the next character, or "" at the end."""
        while True:
            self._at = _GAP.match(self._text, self._at).end()  # type: ignore[union-attr]
            if self._ended or len(self._text) - self._at > MAX_RECORD_BYTES:
                return self._text[self._at : self._at + 1]
            self._refill()

    def take(self, char: str) -> bool:
        found = self.next_char() == char
        self._at += found
        return found

    def value(self) -> Any:
        self.next_char()
        start = self._at
        try:
            value, self._at = _DECODER.raw_decode(self._text, start)
        except json.JSONDecodeError as error:
            # An open string is reported where it starts, and anything else where it breaks off.
            end = len(self._text) if error.msg.startswith("Unterminated") else error.pos
            if end - start > MAX_RECORD_BYTES:
                raise TooLongError(_TOO_LONG) from None
            raise UserError(f"this is not valid JSON ({error.msg}), or the file is cut") from None
        if self._at - start > MAX_RECORD_BYTES:
            raise TooLongError(_TOO_LONG)
        return value

    def _refill(self) -> None:
        parts, size = [self._text[self._at :]], 0
        for piece in self._pieces:
            parts.append(piece)
            if (size := size + len(piece)) > MAX_RECORD_BYTES:
                break
        else:
            self._ended = True
        self._text, self._at = "".join(parts), 0
