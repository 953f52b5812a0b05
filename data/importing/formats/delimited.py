"""CSV with any of the usual separators, and TSV."""

import csv
import itertools
import re
from collections.abc import Iterator
from typing import NamedTuple

from ....common.errors import UserError
from ....common.limits import MAX_COLUMNS, MAX_RECORD_BYTES, TooLongError
from .rows import Row, Usage, column_key

_DELIMITERS = ",;\t|"
_ESCAPED = re.compile(r'"[^"]*+(?:""[^"]*+)++"')
_OPENING = re.compile(r'(?:^|\t)"(?!")')
csv.field_size_limit(max(csv.field_size_limit(), MAX_RECORD_BYTES))


class Header(NamedTuple):
    delimiter: str
    names: list[str]  # As they are written.
    spaced: bool  # A space follows every separator.
    quoted: bool

    @property
    def keys(self) -> list[str]:
        return list(map(column_key, self.names))


def headers(line: str) -> Iterator[Header]:
    """Yields each way to parse a line as a header of several columns, the likeliest first."""
    line = line.rstrip("\r\n")
    for delimiter in sorted(_DELIMITERS, key=line.count, reverse=True):
        if 0 < (count := line.count(delimiter)) < MAX_COLUMNS:
            names = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
            if len(names) > 1:
                yield Header(delimiter, names, line.count(f"{delimiter} ") == count, '"' in line)


def upcoming(lines: Iterator[str]) -> Iterator[str]:
    """Peeks at the rest of `lines`, which must come from `itertools.tee`, without consuming it.

    Drop the result after use. While it lives, every line that it has not yielded stays in memory.
    """
    return itertools.tee(lines)[1]


def table_rows(
    path: str, lines: Iterator[str], before: int, header: Header, usage: Usage
) -> Iterator[Row]:
    """Yields a table's non-empty rows. `before` is the number of lines that were already read."""
    [lines] = itertools.tee(lines, 1)
    number, keys = before, header.keys
    tabs = _Tabs(len(keys), usage) if header.delimiter == "\t" and not header.quoted else None
    for line in lines:
        number += 1
        if line.isspace():
            continue
        cells, taken, fault = line.rstrip("\r\n").split(header.delimiter), 1, ""
        if tabs and '"' in line and not tabs.is_quoted(line, lines):
            cells = list(map(tabs.unescaped, cells))
        elif '"' in line or header.spaced:
            cells, taken, fault = _csv_row(f"{path}, line {number}", line, lines, header)
        if fault or any(map(str.strip, cells)):
            yield Row(number, keys, cells, fault, flat=True)
        number += taken - 1


class _Tabs:
    """Tells quoted cells from literal quotes in TSV, which has no quoting of its own.

    Spreadsheets and pandas quote a cell as in CSV if it holds a quote, a tab or a line break. Any
    other quote is literal text.
    """

    def __init__(self, width: int, usage: Usage) -> None:
        self._width, self._usage, self._has_quoted = width, usage, False

    def unescaped(self, cell: str) -> str:
        if not _ESCAPED.fullmatch(cell):
            return cell
        self._has_quoted = True
        return cell[1:-1].replace('""', '"')

    def is_quoted(self, line: str, rest: Iterator[str]) -> bool:
        """Whether the line has a quoted cell that contains a tab or a line break."""
        if not any(cell.startswith('"') and cell.count('"') % 2 for cell in line.split("\t")):
            return False
        taken: list[str] = []
        try:
            cells = next(csv.reader(self._span(line, rest, taken), delimiter="\t", strict=True))
        except csv.Error:
            return False
        if len(cells) != self._width:
            return False
        plain = [each.rstrip("\r\n").split("\t") for each in taken]
        if not self._has_quoted and all(len(row) == self._width and row[0] for row in plain):
            self._usage.notes["Quotes that pair up across whole rows were kept as text."] = None
            return False
        self._has_quoted = True
        return True

    def _span(self, line: str, rest: Iterator[str], taken: list[str]) -> Iterator[str]:
        """Yields only as many lines as one row could span, so that look-ahead takes linear time."""
        size = openings = 0
        for each in itertools.chain([line], upcoming(rest)):
            if size > MAX_RECORD_BYTES or openings > 2 * self._width:
                return
            size, openings = size + len(each), openings + len(_OPENING.findall(each))
            taken.append(each)
            yield each


def _csv_row(
    place: str, line: str, rest: Iterator[str], header: Header
) -> tuple[list[str], int, str]:
    """Parses the row that starts at `line`. Returns its cells, its line count and any error."""

    def limited() -> Iterator[str]:
        size = 0
        for each in itertools.chain([line], rest):
            if (size := size + len(each)) > MAX_RECORD_BYTES:
                raise TooLongError(
                    f"{place}: the row is over the limit of {MAX_RECORD_BYTES:,} characters. "
                    "Check its quotes."
                )
            yield each

    reader = csv.reader(
        limited(), delimiter=header.delimiter, skipinitialspace=header.spaced, strict=True
    )
    try:
        return next(reader), reader.line_num, ""
    except csv.Error as error:
        fault = f"this is not valid CSV ({error}). Check the row's quotes"
        if reader.line_num > 1:  # There is no telling where the next row begins.
            raise UserError(f"{place}: {fault}.") from None
        return [], 1, fault
