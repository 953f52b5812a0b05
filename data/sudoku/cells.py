"""Parses one grid into a string of digits, whatever its separators and blank characters."""

import re
from typing import Any, NamedTuple

from ...common.errors import UserError

BLANKS = str.maketrans(dict.fromkeys("._*-xX?·", "0"))
CELL = r"[0-9._*xX?·-]"
CELLS = re.compile(f"{CELL}+")
BETWEEN = re.compile(r"""[\s,;:|!/+="'()\[\]\ufeff\u2500-\u257f]+""")
SPREADSHEET_NUMBER = re.compile(r"\d([.,]\d+)?E\+?\d\d\b", re.IGNORECASE)


class Entry(NamedTuple):
    """A parsed puzzle and its optional solution, as digit strings. A `fault` leaves both empty."""

    line: int
    puzzle: str = ""
    solution: str = ""
    fault: str = ""


def digits_of(value: Any, what: str, count: int) -> str:
    """Returns the `count` cells of a text or of nested lists as digits, with 0 for a blank."""
    text = _flatten(value)
    if len(text) == count and text.isascii() and text.isdigit():
        return text
    if SPREADSHEET_NUMBER.search(text):
        raise UserError(
            f"a spreadsheet saved the {what} as the number {text.strip()[:20]}, and its digits are "
            "gone; format the column as text and export it again"
        )
    cells = BETWEEN.sub("", text)
    if stray := CELLS.sub("", cells):
        raise UserError(f"the {what} has the character {stray[0]!r}, which is no digit or blank")
    if len(cells) != count:
        short = count - 11 < len(cells) < count
        hint = " (a spreadsheet may have dropped leading zeros)" if short else ""
        raise UserError(f"the {what} has {len(cells)} cells, not {count}{hint}")
    return cells.translate(BLANKS)


def _flatten(value: Any) -> str:
    if isinstance(value, list):
        return " ".join(map(_flatten, value))
    return "0" if value is None else str(value)
