"""CSV, with any of the usual separators."""

import csv
from collections.abc import Iterator

from ...common.errors import UserError
from ...common.limits import MAX_RECORD_BYTES
from .rows import column_key

_DELIMITERS = ",;\t|"
csv.field_size_limit(max(csv.field_size_limit(), MAX_RECORD_BYTES))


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
