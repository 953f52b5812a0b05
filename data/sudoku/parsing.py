"""Finds the grids in a puzzle file, whatever its format. `reader` then checks them."""

import itertools
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from ...common.errors import UserError
from .. import formats
from ..formats.delimited import csv_rows, parse_header
from ..formats.json_lines import json_row
from ..formats.lines import read_lines
from ..formats.rows import Row, column_key, find_column

_PUZZLES = (
    "puzzle",
    "puzzles",
    "quizzes",
    "quiz",
    "question",
    "problem",
    "sudoku",
    "grid",
    "board",
)
_SOLUTIONS = ("solution", "solutions", "answer", "answers", "solved")
_BLANKS = str.maketrans(dict.fromkeys("._*-xX?·", "0"))
_CELL = r"[0-9._*xX?·-]"
_CELLS = re.compile(f"{_CELL}+")
_GRID = re.compile(f"{_CELL}{{81}}")
_BETWEEN = re.compile(r"""[\s,;:|!/+="'()\[\]\ufeff\u2500-\u257f]+""")
_COMMENT = re.compile(r"\s*(#|//|%|```)")
_RULE = re.compile(r"[^\w]*(--|==|__|[\u2500\u2501\u2550])[\W_]*")
_SPREADSHEET_NUMBER = re.compile(r"\d([.,]\d+)?E\+?\d\d\b", re.IGNORECASE)
_DAMAGED_GRID = 40  # A word with this many cell characters was meant to be a grid.


class Entry(NamedTuple):
    """81 digits each; the solution may be empty. With a `fault`, both are."""

    line: int
    puzzle: str = ""
    solution: str = ""
    fault: str = ""


def entries(path: str) -> Iterator[Entry]:
    rows = formats.read_rows(path)
    return _from_lines(path) if rows is None else map(_from_row, rows)


def _from_row(row: Row) -> Entry:
    try:
        if (puzzle := find_column(row.keys, _PUZZLES)) is None:
            raise UserError(f"the row has no 'puzzle'; its keys are {row.keys}")
        return _from_columns(row.number, row.values, puzzle, find_column(row.keys, _SOLUTIONS))
    except UserError as error:
        return Entry(row.number, fault=str(error))


def _from_lines(path: str) -> Iterator[Entry]:
    lines = read_lines(path)
    loose = _LooseText()
    number = 0
    while line := next(lines, ""):
        number += 1
        header = None if loose.started or _GRID.search(line) else parse_header(line, _PUZZLES)
        if header and sum(map(bool, header[1])) > 1 and not _COMMENT.match(line):
            ahead = list(itertools.islice(lines, 3))
            lines = itertools.chain(ahead, lines)
            if not any(loose.row(text.strip()) for text in ahead):  # Or it is a grid's title.
                yield from _table(path, lines, number, *header)
                return
        yield from loose.feed(number, line)
    yield from loose.end_grid()


def starts_with_puzzles(path: str) -> bool:
    return any(entry.puzzle for entry in itertools.islice(entries(path), 20))


def _table(
    path: str, lines: Iterator[str], before: int, delimiter: str, keys: list[str]
) -> Iterator[Entry]:
    try:
        columns = find_column(keys, _PUZZLES), find_column(keys, _SOLUTIONS)
    except UserError as error:
        raise UserError(f"{path}, line {before}: {error}.") from None
    uncommented = (
        "" if line.startswith(("#", "```")) and not _GRID.search(line) else line for line in lines
    )
    for number, row in csv_rows(path, uncommented, before, delimiter, trim=True):
        if row[0].startswith("#") and columns[0] == 0:
            continue
        entry = _from_columns(number, row, *columns)
        if not entry.fault or [column_key(value) for value in row] != keys:  # A repeated header.
            yield entry


def _from_columns(
    number: int, values: list[Any], puzzle: int | None, solution: int | None
) -> Entry:
    def value(column: int | None) -> Any:
        return values[column] if column is not None and column < len(values) else None

    try:
        if not value(puzzle):
            raise UserError("the row has no puzzle")
        given = value(solution) and str(value(solution)).strip()
        return Entry(
            number,
            _cells(value(puzzle), "puzzle"),
            _cells(value(solution), "solution") if given else "",
        )
    except UserError as error:
        return Entry(number, fault=str(error))


def _cells(value: Any, what: str) -> str:
    text = _flatten(value)
    if len(text) == 81 and text.isascii() and text.isdigit():
        return text
    if _SPREADSHEET_NUMBER.search(text):
        raise UserError(
            f"a spreadsheet saved the {what} as the number {text.strip()[:20]}, and its digits are "
            "gone; format the column as text and export it again"
        )
    cells = text if _GRID.fullmatch(text) else _BETWEEN.sub("", text)
    if stray := _CELLS.sub("", cells):
        raise UserError(f"the {what} has the character {stray[0]!r}, which is no digit or blank")
    if len(cells) != 81:
        hint = " (a spreadsheet may have dropped leading zeros)" if 70 < len(cells) < 81 else ""
        raise UserError(f"the {what} has {len(cells)} cells, not 81{hint}")
    return cells.translate(_BLANKS)


def _flatten(value: Any) -> str:
    if isinstance(value, list):
        return " ".join(map(_flatten, value))
    return "0" if value is None else str(value)


class _LooseText:
    """Lines with no header: one puzzle or JSON object each, or the rows of nine-line grids."""

    def __init__(self) -> None:
        self.started = False
        self._delimited = False
        self._rows: list[str] = []
        self._first_line = 0

    def feed(self, number: int, line: str) -> Iterator[Entry]:
        text = line.strip().lstrip("\ufeff")
        if _COMMENT.match(text):
            return
        if row := self.row(text):
            self._first_line = self._first_line if self._rows else number
            self._rows.append(row)
            if len(self._rows) == 9:
                yield Entry(self._first_line, "".join(self._rows))
                self._rows, self.started = [], True
        elif _RULE.fullmatch(text) or not _BETWEEN.sub("", text):
            if len(self._rows) % 3:  # Rules and gaps belong between bands.
                yield from () if text else self.end_grid()
        else:
            entry = self._line(number, line)
            yield from self.end_grid()
            if entry:
                self.started = True
                yield entry

    def end_grid(self) -> Iterator[Entry]:
        if self._rows:
            yield Entry(self._first_line, fault=f"the grid has {len(self._rows)} full rows, not 9")
        self._rows = []

    def row(self, text: str) -> str | None:
        """Nine cells. Between separators, as a spreadsheet saves a grid, an empty one is blank."""
        if len(text) > 80:
            return None
        fields = re.split("[,;]", text)
        if len(fields) == 9 and all(len(field.strip()) < 2 for field in fields):
            text = "".join(field.strip() or "0" for field in fields)
            if text == "0" * 9 and not self._rows and not any(fields):
                return None
        cells = _BETWEEN.sub("", text)
        is_rule = not cells.strip("-_*") and (not self._rows or "+" in text or "--" in text)
        if len(cells) != 9 or is_rule or not _CELLS.fullmatch(cells):
            return None
        return cells.translate(_BLANKS)

    def _line(self, number: int, line: str) -> Entry | None:
        """None for a title."""
        text = line.strip().lstrip("\ufeff")
        try:
            if text.startswith("{"):
                return _from_row(Row(number, *json_row(text)))
            grids = self._grids(text.partition(" #")[0])
        except UserError as error:
            return Entry(number, fault=str(error))
        if not grids:
            return None
        self._delimited = bool(re.search("[,;]", text))
        if len(grids) == 1 and "0" not in grids[0] and re.search("[,;\t]", line.strip("\r\n")):
            return Entry(number, fault="the row has a full grid but no puzzle")
        return Entry(number, *sorted(grids, key=lambda grid: "0" not in grid))

    def _grids(self, text: str) -> list[str]:
        if number := _SPREADSHEET_NUMBER.search(text) if "+" in text else None:
            _cells(number[0], "grid")
        words = _BETWEEN.split(text)
        long = [
            w for w in words if len(w) >= _DAMAGED_GRID and w.count(".") + _digits(w) > len(w) / 2
        ]
        long = long or [word for word in words if _GRID.fullmatch(word)]
        if len(long) > 2:
            raise UserError(f"the line has {len(long)} grids; add a header that names the columns")
        if long:
            return [_cells(word, "grid") for word in long]
        cells = "".join(word for word in words if _CELLS.fullmatch(word))
        if len(cells) in (81, 162):
            return [cells[i : i + 81].translate(_BLANKS) for i in range(0, len(cells), 81)]
        has_words = bool(re.search(r"[^\W\d_xX]", text))
        if len(cells) >= _DAMAGED_GRID or (
            not has_words and (self.started or self._rows or len(cells) > 12)
        ):
            raise UserError(f"the line has {len(cells)} cells, not 81 or, in a nine-line grid, 9")
        if self._delimited and re.search("[,;]", text) and not parse_header(text, _PUZZLES):
            raise UserError("the row has no puzzle; start a comment with #")
        return []


def _digits(word: str) -> int:
    return len(word) if word.isdigit() else sum(map(str.isdigit, word))
