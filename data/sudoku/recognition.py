"""Detects Sudoku files when there is no `--task`. It must never mistake text data for grids."""

import contextlib
import functools
import itertools
import re

from ...common.errors import UserError
from ..importing import formats
from ..importing.formats.rows import File
from ..importing.pairs import usual_prompt
from . import grid
from .parsing import Parser

_SAMPLE_ROWS, _TOP_CHARS = 20, 2**16
_WORD = re.compile(r"[^\W\d_xX]{2}")
_DAMAGED = re.compile(r"(?<![0-9.])[0-9.]{70,90}(?![0-9.])|\dE\+(79|80)\b")
_HEADER = re.compile(r"\W*+(puzzles?|quizzes)\W++solutions?\W*", re.IGNORECASE)


def holds_puzzles(file: File, parser: Parser) -> bool:
    """Whether one of a file's first entries is clearly a grid, and not other text with digits."""
    with contextlib.suppress(UserError):
        content, top, size = parser.content, [], 0
        with contextlib.suppress(UserError):  # A later line's fault is for the reader to report.
            while not content.rows and size < _TOP_CHARS and (line := next(content.lines, "")):
                top.append(line)
                size += len(line)
        parser.content = content._replace(lines=iter(top))
        entries, side, prompt_of = parser.entries(), parser.side, functools.cache(usual_prompt)
        for entry in (entry for entry in itertools.islice(entries, _SAMPLE_ROWS) if entry.puzzle):
            prompt, obeys = prompt_of(file), _obeys_the_rules(entry.puzzle, side)
            if content.usage.used:  # Its column has a puzzle's name.
                found = obeys and prompt != "prompt"
            elif _WORD.search(top[entry.line - 1]):
                found = obeys and not prompt and side == 9  # Sixteen digits may well be an id.
            elif prompt:
                found = obeys and side == 9 and prompt != "prompt" and bool(entry.solution)
            else:
                found = obeys or side == 9
            if found:
                return True
    return False


def _obeys_the_rules(digits: str, side: int) -> bool:
    if len(set(digits)) < 3 or max(digits) > str(side):
        return False
    return not grid.repeats(grid.from_digits([digits], side**2)).any()


def side_of_damaged_puzzles(file: File) -> int | None:
    """Returns the grid's side if a file looks like malformed puzzles, or else None."""
    with contextlib.suppress(UserError):
        content = formats.read(file)
        rows = content.lines if content.rows is None else (repr(r.values) for r in content.rows)
        top = [row for row in itertools.islice(rows, _SAMPLE_ROWS) if not row.isspace()]
        damaged = sum(bool(_DAMAGED.search(row)) for row in top)
        if 0 < len(top) <= 2 * damaged and usual_prompt(file) in ("", "question"):
            return 9
        if top and _HEADER.fullmatch(top[0]) and not _WORD.search("".join(top[1:])):
            return 4 if top[1:] and max(map(len, top[1:])) < 81 else 9
    return None
