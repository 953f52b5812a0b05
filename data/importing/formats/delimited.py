"""CSV with any of the usual separators, and TSV."""

import contextlib
import csv
import itertools
import math
import re
from collections.abc import Iterator
from typing import NamedTuple

from ....common.errors import UserError
from ....common.limits import MAX_COLUMNS, TooLongError, check_length
from .rows import Content, Row, column_key

_ESCAPED = re.compile(r'"[^"]*+(?:""[^"]*+)++"')
_OPENING = re.compile(r'(?:^|\t)"(?!")')
csv.field_size_limit(max(csv.field_size_limit(), 2**31 - 1))  # `_span` has the limit.


class Header(NamedTuple):
    delimiter: str
    names: list[str]  # As they are written.
    spaced: bool = False  # A space follows every separator.
    quoted: bool = False

    @property
    def keys(self) -> list[str]:
        return list(map(column_key, self.names))


def headers(line: str) -> Iterator[Header]:
    """Yields each way to parse a line as a header of several columns, the likeliest first."""
    line = line.rstrip("\r\n")
    for delimiter in sorted(",;\t|", key=line.count, reverse=True):
        if 0 < (count := line.count(delimiter)) < MAX_COLUMNS:
            names = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
            if len(names) > 1:
                yield Header(delimiter, names, line.count(f"{delimiter} ") == count, '"' in line)


def table_rows(content: Content, header: Header, number: int) -> Iterator[Row]:
    """Yields the non-empty rows in `content.lines`, which follow the line `number`."""
    [lines], keys, width = itertools.tee(content.lines, 1), header.keys, len(header.names)
    has_quoting = False  # Whether a TSV file has had a quoted cell.
    for line in lines:
        number += 1
        cells, taken, fault = line.rstrip("\r\n").split(header.delimiter), [line], ""
        if header.delimiter != "\t" or header.quoted:
            if '"' in line or header.spaced:
                cells, taken, fault = _csv_row(content, number, line, lines, header)
        elif '"' in line:
            # TSV has no quoting, but spreadsheets quote a cell with a quote, tab or line break.
            joined, span = _tsv_row(line, itertools.tee(lines)[1], width, content.longest_row)
            are_rows = all(x.count("\t") == width - 1 and x[0] != "\t" for x in span)
            if joined and (has_quoting or not are_rows):
                cells, has_quoting = joined, True
                taken += itertools.islice(lines, len(span) - 1)
            else:
                has_quoting |= any(map(_ESCAPED.fullmatch, cells))
                cells = [x[1:-1].replace('""', '"') if _ESCAPED.fullmatch(x) else x for x in cells]
                if joined:
                    content.usage.notes.add("Quotes that pair up across rows were kept as text.")
        if len(cells) > width and any(map(str.strip, cells[width:])):
            fault = f"the row has {len(cells)} fields and the header {width}; quote its text"
        if cells[-1:] == header.names[-1:] and [x.lstrip("\ufeff") for x in cells] == header.names:
            content.usage.notes.add("Passed over exact copies of the header, as in joined files.")
        elif fault or (any(map(str.strip, cells)) and cells != ["```"]):  # Markdown's fence.
            yield Row(number, keys, cells, fault, flat=True)
        number += len(taken) - 1


def _tsv_row(
    line: str, ahead: Iterator[str], width: int, limit: int
) -> tuple[list[str], list[str]]:
    """Returns a row's cells and lines, if a quoted cell in it spans a tab or a line break."""
    cells, taken = [], list[str]()
    if any(cell.startswith('"') and cell.count('"') % 2 for cell in line.split("\t")):
        with contextlib.suppress(csv.Error, TooLongError):
            span = _span("", itertools.chain([line], ahead), taken, limit, 2 * width)
            cells = next(csv.reader(span, delimiter="\t", strict=True))
    return cells if len(cells) == width else [], taken


def _csv_row(
    content: Content, number: int, line: str, rest: Iterator[str], header: Header
) -> tuple[list, list, str]:
    """Parses the row that starts at `line`. Returns its cells, its lines and any error."""
    place, taken = content.place(number), list[str]()
    span = _span(place, itertools.chain([line], rest), taken, content.longest_row)
    rows = csv.reader(span, delimiter=header.delimiter, skipinitialspace=header.spaced, strict=True)
    try:
        return next(rows), taken, ""
    except csv.Error as error:
        fault = f"this is not valid CSV ({error}). Check the row's quotes"
        if len(taken) > 1:  # There is no telling where the next row begins.
            raise UserError(f"{place}: {fault}.") from None
        return [], taken, fault


def _span(
    place: str, lines: Iterator[str], taken: list, limit: int, quotes: float = math.inf
) -> Iterator[str]:
    """Yields and records a row's lines. Stopping after so many opening `quotes` keeps it linear."""
    size = 0
    for line in lines:
        check_length(place, "quoted row", size := size + len(line), limit, "characters")
        taken.append(line)
        yield line
        if quotes < math.inf and (quotes := quotes - len(_OPENING.findall(line))) < 0:
            return
