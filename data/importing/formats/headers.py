"""Finds a text file's header, skipping any title above it, and reads the rows below."""

import itertools
from collections.abc import Callable, Iterator

from ....common.errors import UserError
from ....common.limits import MAX_COLUMNS
from . import Content
from .delimited import Header, headers, table_rows
from .json_rows import line_row
from .rows import Row, Usage

_LINES_ABOVE_HEADER = 20
FULL_MARKS = 3


def rows_of(content: Content, rate: Callable[[list[str]], int], usage: Usage) -> Iterator[Row]:
    """Yields a file's rows. The header is the first of the top lines that `rate` scores highest."""
    if content.rows is not None:
        yield from content.rows
        return
    numbered = enumerate(content.lines, content.before + 1)
    filled = (pair for pair in numbered if not pair[1].isspace())
    top: list[tuple[int, str]] = []
    best: tuple[tuple[int, bool], int, Header] | None = None
    for number, line in itertools.islice(filled, _LINES_ABOVE_HEADER + 1):
        if line.lstrip().startswith("{") and not (best and best[0][0]):
            # A title has no quotes, so a line that has them is a damaged row.
            note_title(usage, [pair for pair in top if '"' not in pair[1]])
            damaged = [pair for pair in top if '"' in pair[1]]
            for number, line in itertools.chain(damaged, [(number, line)], filled):  # noqa: B020
                if not line.startswith("```"):
                    yield line_row(number, line)
            return
        for header in (*headers(line), Header(",", [line.strip()], False, False)):
            marks = (rate(header.keys), sum(map(bool, header.keys)) > 1)
            if best is None or (marks > best[0] and not _is_a_row(header, number, top)):
                best = (marks, number, header)
        top.append((number, line))
        # An acceptable header may still be a title, so check the next few lines for a better one.
        if best and best[0][0] >= FULL_MARKS - (number > best[1] + 2):
            break
    if best is None:
        return
    marks, start, header = best
    if not any(marks):
        raise UserError(
            f"{content.path} is neither JSON Lines, a JSON array of objects, nor a table whose "
            f"header names its columns, of which there may be {MAX_COLUMNS:,}. If it holds no "
            "prompts, name its --task."
        )
    note_title(usage, [pair for pair in top if pair[0] < start])
    below = {number: line for number, line in top if number > start}
    passed = (below.get(number, "\n") for number in range(start + 1, top[-1][0] + 1))
    usage.see(header.keys)
    lines, width = itertools.chain(passed, content.lines), len(header.names)
    for row in table_rows(content.path, lines, start, header, usage):
        cells = row.values
        if len(cells) == width and [cells[0].lstrip("\ufeff"), *cells[1:]] == header.names:
            usage.notes["Passed over exact copies of the header, as in joined files."] = None
        elif len(cells) > width and any(map(str.strip, cells[width:])):
            fault = f"the row has {len(cells)} fields and the header {width}"
            yield row._replace(fault=f"{fault}; put quotes around text with the separator")
        elif cells != ["```"]:  # Markdown's fence.
            yield row


def _is_a_row(header: Header, number: int, top: list[tuple[int, str]]) -> bool:
    """Whether a header-like line is really a row, because the lines above it have the same form."""
    if len(header.names) == 1:
        return len(top) > 1 and top[-2][0] == number - 2
    above = headers(top[-1][1]) if top and top[-1][0] == number - 1 else ()
    form = (header.delimiter, len(header.names), header.spaced)
    return any(
        (each.delimiter, len(each.names), each.spaced) == form and all(each.keys[1:])
        for each in above
    )


def note_title(usage: Usage, lines: list[tuple[int, str]]) -> None:
    if lines:
        usage.notes[f"Passed over a title, up to line {lines[-1][0]}."] = None
