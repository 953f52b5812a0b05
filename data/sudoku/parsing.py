"""Finds the grids in a puzzle file, whatever its format. `reader` then checks them."""

import itertools
import re
from collections.abc import Iterator

from ...common.errors import UserError
from ..importing.formats import Content
from ..importing.formats.delimited import Header, headers, table_rows, upcoming
from ..importing.formats.rows import Row, Usage, column_advice, column_key, find_column
from .cells import CELL, Entry, digits_of
from .loose import COMMENT, LooseText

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
_COMMENTED = re.compile(r"#(?!N/A|[A-Z/0]+[!?])")  # Skips spreadsheet errors, such as #N/A.


class Parser:
    """Reads one file.

    Args:
      side: the side of a grid, 9 or 4.
      puzzle, solution: the columns that the user named, if any.
    """

    def __init__(self, side: int, puzzle: str = "", solution: str = "") -> None:
        self.usage, self.side = Usage(), side
        self._named = bool(puzzle), bool(solution)
        self._puzzles = (column_key(puzzle),) if puzzle else _PUZZLES
        self._solutions = (column_key(solution),) if solution else _SOLUTIONS
        self._has_grid = re.compile(f"{CELL}{{{side**2}}}").search
        self._keys: list[str] | None = None
        self._columns: tuple[int, int | None] = (0, None)

    def entries(self, content: Content) -> Iterator[Entry]:
        if content.rows is not None:
            yield from map(self._from_row, content.rows)
            return
        [lines] = itertools.tee(content.lines, 1)
        loose = LooseText(self.side, self._from_row, self._header)
        for number, line in enumerate(lines, content.before + 1):
            if line.isspace() and not loose.rows:
                continue
            header = None if loose.started or COMMENT.match(line) else self._header(line)
            # If a grid row follows, the line is that grid's title and not a header.
            if header and not any(
                loose.row(text.strip()) for text in itertools.islice(upcoming(lines), 3)
            ):
                yield from self._table(content.path, lines, number, header)
                return
            for entry in loose.feed(number, line):
                if any(self._named) and not entry.fault and self._keys is None:
                    raise UserError(f"{content.path} has no header with the columns that you name.")
                yield entry
        yield from loose.end_grid()

    def _header(self, line: str) -> Header | None:
        if self._has_grid(line) or line.lstrip().startswith("{"):
            return None
        found = (header for header in headers(line) if set(header.keys) & set(self._puzzles))
        return next((header for header in found if sum(map(bool, header.keys)) > 1), None)

    def _table(
        self, path: str, lines: Iterator[str], before: int, header: Header
    ) -> Iterator[Entry]:
        try:
            self._choose(keys := header.keys)
        except UserError as error:
            raise UserError(f"{path}, line {before}: {error}.") from None
        uncommented = (
            "\n"
            if (_COMMENTED.match(line) or line.startswith("```")) and not self._has_grid(line)
            else line
            for line in lines
        )
        spaced = header._replace(spaced=True)
        for row in table_rows(path, uncommented, before, spaced, self.usage):
            if self._columns[0] == 0 and row.values and _COMMENTED.match(row.values[0]):
                continue
            entry = self._from_row(row._replace(keys=keys))
            if not entry.fault or list(map(column_key, row.values)) != keys:  # A repeated header.
                yield entry

    def _choose(self, keys: list[str]) -> None:
        puzzle, solution = find_column(keys, self._puzzles), find_column(keys, self._solutions)
        if puzzle is None or (solution is None and self._named[1]):
            missing = self._puzzles[0] if puzzle is None else self._solutions[0]
            raise UserError(f"there is no column {missing!r}. {column_advice(keys)}")
        self._keys, self._columns = keys, (puzzle, solution)
        self.usage.see(keys)
        for role, column in zip(("puzzle", "solution"), self._columns, strict=True):
            self.usage.used |= {} if column is None else {keys[column]: role}

    def _from_row(self, row: Row) -> Entry:
        try:
            if row.fault:
                raise UserError(row.fault)
            if row.keys is not self._keys and row.keys != self._keys:
                self._choose(row.keys)
            puzzle, solution = (
                row.values[i] if i is not None and i < len(row.values) else None
                for i in self._columns
            )
            if not puzzle:
                raise UserError("the row has no puzzle")
            given, count = solution and str(solution).strip(), self.side**2
            return Entry(
                row.number,
                digits_of(puzzle, "puzzle", count),
                digits_of(solution, "solution", count) if given else "",
            )
        except UserError as error:
            return Entry(row.number, fault=str(error))
