"""The parts of a row of `predictions.jsonl`, whose keys are its scorer's choice."""

import re
from typing import Any

type Row = dict[str, Any]

_GRID = re.compile(r"[0-9]{16}|[0-9]{81}")
_NO_PROMPT = ("prediction", "correct", "steps")


def is_sudoku(row: Row) -> bool:
    return "solution" in row and bool(_GRID.fullmatch(str(row.get("puzzle"))))


def clues(row: Row) -> int:
    return len(row["puzzle"]) - row["puzzle"].count("0")


def example_keys(row: Row) -> tuple[str | None, str | None]:
    """Where its prompt and its reference are. `TaskScorer` puts the task's two features first."""
    keys = list(row)
    prompt = next((key for key in ("puzzle", "prompt", keys[0]) if key in row), None)
    second = keys[1:2] if keys[2:3] == ["prediction"] else []
    reference = next((x for x in ("solution", "response", "reference", *second) if x in row), None)
    return None if prompt in (*_NO_PROMPT, reference) else prompt, reference


def example_of(row: Row) -> tuple[str, ...]:
    """Its prompt and reference, as the record has them. Empty if the scorer kept no prompt."""
    prompt, reference = example_keys(row)
    if is_sudoku(row):
        return " ".join(row["puzzle"]), " ".join(row["solution"])
    return (str(row[prompt]), str(row[reference]) if reference else "") if prompt else ()
