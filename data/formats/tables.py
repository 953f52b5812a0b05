"""Rows with named columns, from CSV and JSON Lines."""

import csv
import json
import re
from collections.abc import Iterator
from typing import Any

from ...common.errors import UserError
from ...common.limits import MAX_RECORD_BYTES

_DELIMITERS = ",;\t|"
_NOT_JSON_LINES = "JSON Lines needs one whole object on each line, with no array around them"
csv.field_size_limit(max(csv.field_size_limit(), MAX_RECORD_BYTES))


def column_key(name: str) -> str:
    """A header or JSON key, whatever its case, quotes and spacing."""
    return re.sub(r"[\s_-]+", "_", name.strip(" \t\r\n\"'#\ufeff\xa0").lower())


def find_column(keys: list[str], names: tuple[str, ...]) -> int | None:
    """The column with the earliest of `names` that is there."""
    for name in names:
        if keys.count(name) > 1:
            raise UserError(f"there are {keys.count(name)} columns named {name!r}; keep one")
        if name in keys:
            return keys.index(name)
    return None


def parse_header(line: str, names: tuple[str, ...]) -> tuple[str, list[str]] | None:
    """The delimiter and keys of a line with several columns, one of which is among `names`."""
    for delimiter in sorted(_DELIMITERS, key=line.count, reverse=True):
        keys = [column_key(name) for name in line.split(delimiter)]
        if len(keys) > 1 and any(name in keys for name in names):
            return delimiter, keys
    return None


def csv_rows(
    path: str, lines: Iterator[str], before: int, delimiter: str, *, trim: bool
) -> Iterator[tuple[int, list[str]]]:
    """The rows that are not empty, each with its first line's number, after `before` lines."""
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=trim, strict=True)
    number = before + 1
    try:
        for row in reader:
            if any(map(str.strip, row)):
                yield number, row
            number = before + reader.line_num + 1
    except csv.Error as error:
        raise UserError(
            f"{path}, line {number}: this is not valid CSV ({error}). Check the row's quotes."
        ) from None


def json_row(line: str) -> tuple[list[str], list[Any]]:
    """The keys and values of one line's object. Numbers keep their spelling, as strings."""
    try:
        pairs = json.loads(line, object_pairs_hook=tuple, parse_int=str, parse_float=str)
    except (ValueError, RecursionError) as error:
        raise UserError(f"{_NOT_JSON_LINES} ({error})") from None
    if not isinstance(pairs, tuple):
        raise UserError(_NOT_JSON_LINES)
    return [column_key(key) for key, _ in pairs], [value for _, value in pairs]
