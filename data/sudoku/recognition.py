"""Whether a file that names no task holds puzzles. Text must never get messages about grids."""

import contextlib
import itertools
import re

from ...common.errors import UserError
from .. import formats
from ..pairs import usual_columns
from . import grid
from .cells import Entry
from .parsing import Parser

_LOOKED_AT = 20
_TOP_LINES = 300
_WORD = re.compile(r"[^\W\d_xX]{2}")
_DAMAGED = re.compile(r"(?<![0-9.])[0-9.]{70,90}(?![0-9.])|\dE\+(79|80)\b")
_HEADER = re.compile(r"\W*+(puzzles?|quizzes)\W++solutions?\W*", re.IGNORECASE)


def holds_puzzles(path: str, parser: Parser, side: int) -> bool:
    """Whether one of the first few obeys the rules, as other digits hardly ever do."""

    def obeys(entry: Entry) -> bool:
        if len(set(entry.puzzle)) < 3 or max(entry.puzzle) > str(side):
            return False
        return not grid.repeats(grid.from_digits([entry.puzzle], side**2)).any()

    with contextlib.suppress(UserError):
        content, top = formats.read(path), list[str]()
        with contextlib.suppress(UserError):  # A later line's fault is for the reader to report.
            top.extend(itertools.islice(content.lines, _TOP_LINES))
        entries = parser.entries(content._replace(lines=iter(top)))
        if not (entry := next(filter(obeys, itertools.islice(entries, _LOOKED_AT)), None)):
            return False
        columns = usual_columns(path)
        if parser.usage.used:  # Its column has a puzzle's name.
            return columns[:1] != ("prompt",)
        among_words = _WORD.search(top[entry.line - content.before - 1])
        if side == 4:  # An id or a matrix passes for one all too easily.
            return not columns and not among_words
        return not columns or (columns[0] != "prompt" and bool(entry.solution) and not among_words)
    return False


def side_of_damaged_puzzles(path: str) -> int | None:
    """If the file has no good puzzle at its start, and yet is nothing else."""
    with contextlib.suppress(UserError):
        content = formats.read(path)
        rows = content.lines if content.rows is None else (repr(r.values) for r in content.rows)
        top = [row for row in itertools.islice(rows, _LOOKED_AT) if not row.isspace()]
        damaged = sum(bool(_DAMAGED.search(row)) for row in top)
        if 0 < len(top) <= 2 * damaged and usual_columns(path)[:1] in ((), ("question",)):
            return 9
        if top and _HEADER.fullmatch(top[0]) and not _WORD.search("".join(top[1:])):
            return 4 if top[1:] and max(map(len, top[1:])) < 81 else 9
    return None
