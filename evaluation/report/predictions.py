"""What a row of `predictions.jsonl` tells. Its keys are its scorer's choice."""

import re
from typing import Any

from ..provenance import Example

type Row = dict[str, Any]

_GRID = re.compile(r"[0-9]{16}|[0-9]{81}")


def is_sudoku(row: Row) -> bool:
    return "solution" in row and bool(_GRID.fullmatch(str(row.get("puzzle"))))


def clues(row: Row) -> int:
    return len(row["puzzle"]) - row["puzzle"].count("0")


def example_of(row: Row) -> Example | None:
    """For a result that did not save its examples. Only the built-in scorers' names are certain."""
    if is_sudoku(row):
        return " ".join(row["puzzle"]), " ".join(row["solution"])
    if "prompt" in row and "response" in row:
        return str(row["prompt"]), str(row["response"])
    return None
