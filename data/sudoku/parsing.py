"""Finds the grids in a puzzle file, whatever its format. `reader` then checks them."""

import itertools
import re
from collections.abc import Iterator

from ...common.errors import UserError
from ..importing.formats.delimited import Header, headers, table_rows
from ..importing.formats.headers import rows_of
from ..importing.formats.rows import Content, Row, column_advice, column_key
from .cells import CELL, Entry, digits_of
from .loose import COMMENT, LooseText

_PUZZLES = ["puzzle", "puzzles", "quizzes", "quiz", "question", "problem", "sudoku", "grid"]
_PUZZLES += ["board", "input"]
_SOLUTIONS = ["solution", "solutions", "answer", "answers", "solved", "output"]
# A comment but no spreadsheet's error, such as #N/A, or a sentence, with which QQWing ends a table.
_REMARK = re.compile(r"#(?!N/A|[A-Z/0]+[!?])|[,;]{0,9}[\w. ]{0,99} [a-z]{3,}\.[\s,;]*$")


class Parser:
    """Reads one file of grids with this `side`. `puzzle` and `solution` may name its columns."""

    def __init__(self, content: Content, side: int, puzzle: str = "", solution: str = "") -> None:
        self.content, self.side = content, side
        self._named = [column_key(name) for name in (puzzle, solution) if name]
        self._puzzles = self._named[:1] if puzzle else _PUZZLES
        self._solutions = self._named[-1:] if solution else _SOLUTIONS
        self._has_grid = re.compile(f"{CELL}{{{side**2}}}").search

    def entries(self) -> Iterator[Entry]:
        if self.content.rows is not None or self._puzzles[0].isdigit():
            yield from map(self._from_row, rows_of(self.content, len, self._named))
            return
        [lines] = itertools.tee(self.content.lines, 1)
        loose = LooseText(self.side, self._from_row, self._header)
        for number, line in enumerate(lines, 1):
            if line.isspace() and not loose.rows:
                continue
            header = None if loose.started or COMMENT.match(line) else self._header(line)
            # If a grid row follows, the line is that grid's title and not a header.
            if header and not any(map(loose.row, itertools.islice(itertools.tee(lines)[1], 3))):
                yield from self._table(lines, header, number)
                return
            for entry in loose.feed(number, line):
                if self._named and not entry.fault and not self.content.usage.used:
                    raise UserError(f"{self.content.path} has no header with the named columns.")
                yield entry
        yield from loose.end_grid()

    def _header(self, line: str) -> Header | None:
        if self._has_grid(line) or line.lstrip().startswith("{"):
            return None
        found = (header for header in headers(line) if set(header.keys) & set(self._puzzles))
        return next((header for header in found if sum(map(bool, header.keys)) > 1), None)

    def _table(self, lines: Iterator[str], header: Header, number: int) -> Iterator[Entry]:
        kept = ("\n" if _REMARK.match(x) and not self._has_grid(x) else x for x in lines)
        content, spaced = self.content._replace(lines=kept), header._replace(spaced=True)
        for row in table_rows(content, spaced, number):
            if row.keys[0] in self._puzzles and row.values and _REMARK.match(row.values[0]):
                continue
            entry = self._from_row(row._replace(fault="") if row.values else row)
            if not entry.fault or list(map(column_key, row.values)) != row.keys:  # Not a header.
                yield entry

    def _from_row(self, row: Row) -> Entry:
        try:
            first, second = row.first_of(self._puzzles), row.first_of(self._solutions)
            if row.fault or not first or (not second and self._solutions is not _SOLUTIONS):
                missing = f"there is no column {(self._solutions if first else self._puzzles)[0]!r}"
                raise UserError(row.fault or f"{missing}. {column_advice(row.keys)}")
            self.content.usage.see_row(row, {first: "puzzle", second: "solution"})
            if not (puzzle := row.get(first)):
                raise UserError("the row has no puzzle")
            solution, count = row.get(second), self.side**2
            puzzle, solved = digits_of(puzzle, "puzzle", count), str(solution or "").strip()
            return Entry(row.number, puzzle, solved and digits_of(solution, "solution", count))
        except UserError as error:
            return Entry(row.number, fault=str(error))
