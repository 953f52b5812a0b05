"""Reads problems with their solutions, numbers with their targets, or problems alone."""

import contextlib
import functools
import itertools
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from ...common.errors import UserError
from ..examples import CHUNK_ROWS, Examples
from ..importing import formats
from ..importing.formats.headers import FULL_MARKS, note_title, rows_of
from ..importing.formats.rows import Row, Usage, column_advice, column_key, find_column
from ..task import OnBadRow
from . import checker
from .problem import Problem, whole_numbers
from .solver import Answers, solve

_PROBLEMS = ("nums", "numbers", "input", "problem", "prompt", "question")
_WITHOUT_TARGET = _PROBLEMS[:2]
_OUTPUTS = ("target", "output", "solution", "response", "answer")
_SAMPLE_ROWS = 20
_MIN_ROWS_TO_DETECT = 5
_BARE = re.compile(r'[\s,;"]*[0-9][\s,;".0-9]*')
_ARITHMETIC = re.compile(r"[0-9)]\s*[-+*/×x÷\u2212]")


class _Entry(NamedTuple):
    number: int  # The row number, for messages.
    problem: Problem
    solution: str  # Empty if the file gives none.


def read_problems(
    path: str, prompt: str, response: str, on_bad_row: OnBadRow, *, need_answers: bool
) -> Iterator[Examples]:
    """Streams a file's problems in chunks. `prompt` and `response` may name its columns."""
    content, usage = formats.read(path), Usage()
    entries = _entries(content, prompt, response, usage, on_bad_row)

    def solved() -> Iterator[_Entry]:
        for entry in entries:
            if not (solution := entry.solution or solve(entry.problem)):
                on_bad_row(f"{content.place(entry.number)}: {entry.problem} has no solution.")
            elif fault := checker.fault(entry.problem, solution):
                on_bad_row(f"{content.place(entry.number)}: the solution is wrong: {fault}.")
            else:
                yield entry._replace(solution=solution)

    wanted = solved() if need_answers else (entry._replace(solution="") for entry in entries)
    for chunk in itertools.batched(wanted, CHUNK_ROWS):
        places = [content.place(entry.number) for entry in chunk]
        _, problems, solutions = zip(*chunk, strict=True)
        yield Examples(list(map(str, problems)), solutions, places.__getitem__, usage=usage)


def holds_problems(path: str, prompt: str, response: str) -> bool:
    """Whether a file's first rows are clearly Countdown problems, and not another task's."""
    faults, usage, entries = list[str](), Usage(), list[_Entry]()
    with contextlib.suppress(UserError):
        found = _entries(formats.read(path), prompt, response, usage, faults.append, _SAMPLE_ROWS)
        entries.extend(found)
    if len(entries) <= len(faults) or len(usage.used) < 2:
        return False
    if any(entry.solution and not checker.fault(*entry[1:]) for entry in entries):
        return True
    # The file could hold another arithmetic task, such as sums. One formula then solves every row.
    size = min(len(entry.problem.numbers) for entry in entries)
    alike = [entry.problem for entry in entries if len(entry.problem.numbers) == size]
    if size > 4 or len(alike) < _MIN_ROWS_TO_DETECT:  # Many numbers reach nearly any target.
        return False
    numbers, targets = map(np.array, zip(*alike, strict=True))
    reaches = Answers(numbers).values == targets[:, None]
    return bool(reaches.any(1).mean() > 0.9 and reaches.mean(0).max() < 0.9)


def _entries(
    content: formats.Content,
    prompt: str,
    response: str,
    usage: Usage,
    on_bad_row: OnBadRow,
    most: int | None = None,
) -> Iterator[_Entry]:
    choices: list[tuple[str, ...]] = [
        (column_key(prompt),) if prompt else _PROBLEMS,
        (column_key(response),) if response else _OUTPUTS,
    ]
    rows = itertools.islice(_rows(content, choices, usage), most)
    head = list(itertools.islice(rows, _SAMPLE_ROWS))
    keys = list(dict.fromkeys(key for row in head for key in row.keys))
    if not keys:
        fault = f"{content.place(head[0].number)}: {head[0].fault}" if head else None
        raise UserError(f"{fault or f'{content.path} has no problems'}.")
    first, second = (next((name for name in names if name in keys), None) for names in choices)
    if not first or (not second and (response or first in _WITHOUT_TARGET)):
        missing = "target" if first else "problem"
        raise UserError(f"{content.path} has no column for the {missing}. {column_advice(keys)}.")
    usage.used |= {first: "problem"} | ({second: "solution or target"} if second else {})
    for row in itertools.chain(head, rows):
        usage.see(row.keys)
        try:
            yield _entry(row, first, second)
        except UserError as error:
            on_bad_row(f"{content.place(row.number)}: {error}.")


def _rows(content: formats.Content, choices: list[tuple[str, ...]], usage: Usage) -> Iterator[Row]:
    """Returns a file's rows. In a text file without a header, each line is one problem."""
    top = list(itertools.islice(content.lines, _SAMPLE_ROWS))
    lines = itertools.chain(top, content.lines)
    title = list(itertools.takewhile(functools.partial(_is_title, choices), top))
    if len(title) == len(top) or not _BARE.fullmatch(top[len(title)]):
        return rows_of(content._replace(lines=lines), functools.partial(_rate, choices), usage)
    numbered = enumerate(lines, content.before + 1)
    note_title(usage, list(itertools.islice(numbered, len(title))))
    cells = ((number, line.replace('"', "").rstrip(" \t\r\n,;")) for number, line in numbered)
    return (Row(number, ["problem"], [cell]) for number, cell in cells if cell.strip("`"))


def _is_title(choices: list[tuple[str, ...]], line: str) -> bool:
    """Whether a line is a title. A line with several cells never is, since it may be a header."""
    cells = [cell for cell in re.split("[,;|\t]", line) if cell.strip()]
    named = _rate(choices, [column_key(word) for word in re.findall(r"\w+", line)])
    return len(cells) <= 1 and not (named or "{" in line or line.lstrip('" ')[:1].isdigit())


def _rate(choices: list[tuple[str, ...]], keys: list[str]) -> int:
    problem, output = (not set(keys).isdisjoint(names) for names in choices)
    return FULL_MARKS - 1 + output if problem else int(output)


def _entry(row: Row, first: str, second: str | None) -> _Entry:
    if row.fault:
        raise UserError(row.fault)
    values, output = whole_numbers(_cell(row, first)), _cell(row, second) if second else ""
    if not output or (_ARITHMETIC.search(output) and first not in _WITHOUT_TARGET):
        return _Entry(row.number, Problem.of(values), output)
    if len(target := whole_numbers(output)) > 1:
        raise UserError(f"the {second!r} is neither a solution nor one target")
    return _Entry(row.number, Problem.of(values + target), "")


def _cell(row: Row, name: str) -> str:
    """Returns a cell as text. A list, of numbers or of steps, is joined with commas."""
    index = find_column(row.keys, (name,))
    value: Any = row.values[index] if index is not None and index < len(row.values) else None
    text = ",".join(map(str, value)) if isinstance(value, list) else str(value).strip()
    if value is None or not text:
        raise UserError(f"the {name!r} is missing")
    return text
