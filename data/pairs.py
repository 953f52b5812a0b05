"""Reads prompts and responses from a file of any format. Their text is kept exactly."""

import contextlib
import itertools
from collections.abc import Callable, Iterator
from typing import Any

from ..common.errors import UserError
from . import formats
from .formats.delimited import csv_rows, parse_header
from .formats.json_lines import json_row
from .formats.lines import read_lines
from .formats.rows import column_key, find_column

_PROMPTS = ("prompt", "question", "instruction", "input", "source")
_RESPONSES = ("response", "completion", "answer", "output", "target")
_LINES_ABOVE_HEADER = 20


def read_pairs(
    path: str, features: tuple[str, str], on_bad_row: Callable[[str], None], need_answers: bool
) -> Iterator[tuple[int, str, str]]:
    """Yields each row's number, prompt and response, which is empty if none is needed."""
    names = ((column_key(features[0]), *_PROMPTS), (column_key(features[1]), *_RESPONSES))
    found, place = False, formats.places_in(path)
    for number, row in _rows(path, names, need_answers):
        found = True
        try:
            keys, values = json_row(row) if isinstance(row, str) else row
            yield number, *_pair(keys, values, names, need_answers)
        except UserError as error:
            on_bad_row(f"{place(number)}: {error}.")
    if not found:
        raise UserError(f"{path} has no rows.")


def _rows(
    path: str, names: tuple[tuple[str, ...], ...], need_answers: bool
) -> Iterator[tuple[int, str | tuple[list[str], list[Any]]]]:
    """Keys and values, or a JSON line still to be parsed, so that a bad one can be skipped."""
    if (rows := formats.read_rows(path)) is not None:
        yield from ((row.number, (row.keys, row.values)) for row in rows)
        return
    lines = read_lines(path)
    above: list[tuple[int, str]] = []
    for number, line in enumerate(lines, 1):
        if line.lstrip().startswith("{"):
            # A title has no quotes, so a line that has them is a damaged row.
            yield from ((n, text) for n, text in above if '"' in text)
            numbered = enumerate(itertools.chain([line], lines), number)
            yield from ((n, text) for n, text in numbered if text.strip() not in ("", "```"))
            return
        header = parse_header(line, names[0])
        if not need_answers and column_key(line) in names[0]:
            header = (",", [column_key(line)])
        if header and (not need_answers or any(name in header[1] for name in names[1])):
            delimiter, keys = header
            spaced = line.count(f"{delimiter} ") == line.count(delimiter) > 0
            for n, row in csv_rows(path, lines, number, delimiter, trim=spaced):
                if [column_key(value[:99]) for value in row] != keys:  # Files joined end to end.
                    yield n, (keys, row)
            return
        above += [(number, line)] * bool(line.strip())
        if len(above) > _LINES_ABOVE_HEADER:
            break
    if above:
        raise UserError(
            f"{path} is neither JSON Lines, with an object on each line, nor a CSV file whose "
            f"header names the columns {names[0][0]!r} and {names[1][0]!r}."
        )


def _pair(
    keys: list[str], values: list[Any], names: tuple[tuple[str, ...], ...], need_answers: bool
) -> tuple[str, str]:
    if any(map(str.strip, values[len(keys) :])):
        raise UserError(
            f"the row has {len(values)} fields and the header {len(keys)}; "
            "put quotes around text that contains the separator"
        )
    fields = dict(zip(keys, values, strict=False))
    if names[0][0] not in keys and fields.get("instruction") and fields.get("input"):
        raise UserError("it has both an 'instruction' and an 'input'; join them in a 'prompt'")
    texts = []
    for wanted in names[: 1 + need_answers]:
        column = find_column(keys, wanted)
        text = values[column] if column is not None and column < len(values) else None
        if not isinstance(text, str):
            raise UserError(f"the {wanted[0]!r} is {'missing' if text is None else 'not text'}")
        try:
            text.encode()
        except UnicodeEncodeError:
            raise UserError("the text is not UTF-8; save the file as UTF-8") from None
        texts.append(text)
    if not texts[0].strip():
        raise UserError(f"the {names[0][0]!r} is empty")
    return texts[0], texts[1] if need_answers else ""


def column_names(path: str) -> set[str]:
    """The columns of a file that looks like prompts and responses, and none for any other."""
    with contextlib.suppress(UserError):
        for _, row in itertools.islice(_rows(path, (_PROMPTS, _RESPONSES), False), 1):
            keys = set((json_row(row) if isinstance(row, str) else row)[0])
            if "prompt" in keys or (keys & set(_PROMPTS) and keys & set(_RESPONSES)):
                return keys
    return set()
