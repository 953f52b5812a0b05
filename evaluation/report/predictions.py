"""What a row of `predictions.jsonl` tells. Its keys are its scorer's choice."""

import re

from ...workdir.logs import Row

_GRID = re.compile(r"[0-9]{16}|[0-9]{81}")


def is_sudoku(row: Row) -> bool:
    return "solution" in row and bool(_GRID.fullmatch(str(row.get("puzzle"))))


def clues(row: Row) -> int:
    return len(row["puzzle"]) - row["puzzle"].count("0")
