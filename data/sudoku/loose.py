"""Parses text without a header: one puzzle per line, or grids with one row per line."""

import math
import re
from collections.abc import Callable, Iterator

from ...common.errors import UserError
from ..importing.formats.json_rows import line_row
from ..importing.formats.rows import Row
from .cells import BETWEEN, BLANKS, CELLS, SPREADSHEET_NUMBER, Entry, digits_of

COMMENT = re.compile(r"\s*(#|//|%|```)")
_SECTION = re.compile(r"\[(puzzle|solution|state|pencilmarks|colou?rs|hints?)\]", re.IGNORECASE)
_NO_CELL = re.compile("[^0-9.]+")
_RULE = re.compile(r"(?>\W*?(--|==|__|[\u2500\u2501\u2550]))[\W_]*")  # Atomic, to stay linear.


class LooseText:
    """Takes a file's lines in turn. `from_row` parses a line of JSON, if there is one."""

    def __init__(
        self, side: int, from_row: Callable[[Row], Entry], is_header: Callable[[str], object]
    ) -> None:
        self._side, self._cells = side, side**2
        self._from_row, self._is_header = from_row, is_header
        self.started = self._delimited = self._skipping = False
        self.rows: list[str] = []  # The rows of the current grid so far.
        self._first_line = 0

    def feed(self, number: int, line: str) -> Iterator[Entry]:
        text = line.strip().lstrip("\ufeff")
        if section := _SECTION.fullmatch(text):  # A saved game has more than its puzzle.
            self._skipping = section[1].lower() not in ("puzzle", "solution")
        if COMMENT.match(text) or self._skipping:
            return
        if row := self.row(text):
            self._first_line = self._first_line if self.rows else number
            self.rows.append(row)
            if len(self.rows) == self._side:
                yield Entry(self._first_line, "".join(self.rows))
                self.rows, self.started = [], True
        elif _RULE.fullmatch(text) or not BETWEEN.sub("", text):
            if not text and len(self.rows) % math.isqrt(self._side):  # Gaps belong between bands.
                yield from self.end_grid()
        else:
            entry = self._line(number, line)
            yield from self.end_grid()
            if entry:
                self.started = True
                yield entry

    def end_grid(self) -> Iterator[Entry]:
        if self.rows:
            fault = f"the grid has {len(self.rows)} full rows, not {self._side}"
            yield Entry(self._first_line, fault=fault)
        self.rows = []

    def row(self, text: str) -> str | None:
        """Returns the cells if the line is one row of a grid. An empty CSV field is a blank."""
        if len(text := text.strip()) > 80:
            return None
        fields = re.split("[,;]", text)
        if len(fields) == self._side and all(len(field.strip()) < 2 for field in fields):
            text = "".join(field.strip() or "0" for field in fields)
            if not self.rows and not any(fields):
                return None
        cells = BETWEEN.sub("", text)
        is_rule = not cells.strip("-_*") and (not self.rows or "+" in text or "--" in text)
        if len(cells) != self._side or is_rule or not CELLS.fullmatch(cells):
            return None
        return cells.translate(BLANKS)

    def _line(self, number: int, line: str) -> Entry | None:
        """Parses a line that holds a whole puzzle. Returns None if the line is a title."""
        text = line.strip().lstrip("\ufeff")
        if text.startswith("{"):
            return self._from_row(line_row(number, text))
        try:
            if not (grids := self._grids(text.partition(" #")[0])):
                return None
        except UserError as error:
            return Entry(number, fault=str(error))
        self._delimited = bool(re.search("[,;]", text))
        if len(grids) == 1 and "0" not in grids[0] and re.search("[,;\t]", line.strip("\r\n")):
            return Entry(number, fault="the row has a full grid but no puzzle")
        return Entry(number, *sorted(grids, key=lambda grid: "0" not in grid))

    def _grids(self, text: str) -> list[str]:
        count, damaged = self._cells, max(self._cells // 2, 12)  # So many cells suggest a grid.
        if number := SPREADSHEET_NUMBER.search(text) if "+" in text else None:
            digits_of(number[0], "grid", count)
        words = BETWEEN.split(text)
        long = [w for w in words if len(w) >= damaged and len(_NO_CELL.sub("", w)) > len(w) / 2]
        long = long or [word for word in words if len(word) == count and CELLS.fullmatch(word)]
        if len(long) > 2:
            raise UserError(f"the line has {len(long)} grids; add a header that names the columns")
        if long:
            return [digits_of(word, "grid", count) for word in long]
        cells = "".join(word for word in words if CELLS.fullmatch(word))
        if len(cells) in (count, 2 * count):
            return [cells[i : i + count].translate(BLANKS) for i in range(0, len(cells), count)]
        is_title = re.search(r"[^\W\d_xX]", text) or not (self.started or self.rows or cells[12:])
        if len(cells) >= damaged or not is_title:
            raise UserError(f"the line has {len(cells)} cells, not {count} or a row's {self._side}")
        if self._delimited and re.search("[,;]", text) and not self._is_header(text):
            raise UserError("the row has no puzzle; start a comment with #")
        return []
