"""Finds a text file's header, skipping any title above it, and reads the rows below."""

import itertools
from collections.abc import Callable, Iterator, Sequence

from ....common.errors import UserError
from .delimited import Header, headers, table_rows
from .json_rows import line_rows
from .rows import Content, Row

_LINES_ABOVE_HEADER = 20
FULL_MARKS = 3


def rows_of(content: Content, rate: Callable[[list], int], named: Sequence[str]) -> Iterator[Row]:
    """Returns a file's rows. The header is the first of the top lines that `rate` scores highest.

    If the columns that the user `named` are numbers, the table has no header.
    """
    if content.rows is not None:
        return content.rows
    top, lines = itertools.tee(content.lines)
    numbered = (pair for pair in enumerate(top, 1) if not pair[1].isspace())
    above: list[tuple[int, str]] = []
    marks, start, header = (-1, False), 0, None
    for number, line in itertools.islice(numbered, _LINES_ABOVE_HEADER + 1):
        if line.lstrip().startswith("{") and marks[0] <= 0:
            # A title has no quotes, so a line that has them is a damaged row.
            title = [i for i, each in above if '"' not in each]
            content.usage.note_title(max(title, default=0))
            return (row for row in line_rows(lines) if row.number not in title)
        for each in (*headers(line), Header(",", [line.strip()])):
            numbers = [str(i + 1) for i in range(len(each.names))]
            if named and set(named) <= set(numbers) and each.keys[:2] != ["0", "1"]:  # Not pandas'.
                rest = content._replace(lines=itertools.islice(lines, number - 1, None))
                return table_rows(rest, each._replace(names=numbers, quoted=False), number - 1)
            own = (rate(each.keys), sum(map(bool, each.keys)) > 1)
            if own > marks and not _is_a_row(each, number, above):
                marks, start, header = own, number, each
        above.append((number, line))
        # An acceptable header may still be a title, so check the next few lines for a better one.
        if marks[0] >= FULL_MARKS - (number > start + 2):
            break
    if header is None or not any(marks):
        cause = "is neither JSON nor a table whose header names its columns"
        raise UserError(f"{content.path} {cause if header else 'has no rows'}.")
    content.usage.note_title(max((i for i, _ in above if i < start), default=0))
    return table_rows(content._replace(lines=itertools.islice(lines, start, None)), header, start)


def _is_a_row(header: Header, number: int, top: list[tuple[int, str]]) -> bool:
    """Whether a header-like line is really a row, because the lines above it have the same form."""
    if len(header.names) == 1:
        return len(top) > 1 and top[-2][0] == number - 2
    above = headers(top[-1][1]) if top and top[-1][0] == number - 1 else ()
    form = (header.delimiter, len(header.names), header.spaced)
    return any((x.delimiter, len(x.names), x.spaced) == form and all(x.keys[1:]) for x in above)
