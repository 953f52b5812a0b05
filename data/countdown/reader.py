"""Reads problems with their solutions, numbers with their targets, or problems alone."""

import contextlib
import itertools
import re
from collections.abc import Iterator, Sequence

import numpy as np

from ...common.errors import UserError
from ..examples import CHUNK_ROWS, Examples, from_file
from ..importing.formats.headers import FULL_MARKS, rows_of
from ..importing.formats.rows import Content, Row, column_advice, column_key
from ..task import OnBadRow
from . import checker
from .problem import Problem, whole_numbers
from .solver import Answers, solve

_PROBLEMS = ("nums", "numbers", "input", "problem", "prompt", "question")
_WITHOUT_TARGET = _PROBLEMS[:2]
_OUTPUTS = ("target", "output", "solution", "response", "answer")
_SAMPLE_ROWS, _MIN_ROWS_TO_DETECT = 20, 5
_BARE = re.compile(r'[\s,;"]*[0-9][\s,;".0-9]*')
_ARITHMETIC = re.compile(r"[0-9)]\s*[-+*/×x÷\u2212]")

type Entry = tuple[int, Problem, str]  # A row's number, its problem and any solution.


def read_problems(
    content: Content, columns: Sequence[str], on_bad_row: OnBadRow, *, need_answers: bool
) -> Iterator[Examples]:
    """Streams a file's problems in chunks. `columns` may name the problem's and the output's."""

    def solved() -> Iterator[tuple[int, str, str]]:
        for number, problem, solution in _entries(content, columns, on_bad_row):
            if need_answers and not (solution := solution or solve(problem) or ""):
                on_bad_row(f"{content.place(number)}: {problem} has no solution.")
            elif need_answers and (fault := checker.fault(problem, solution)):
                on_bad_row(f"{content.place(number)}: the solution is wrong: {fault}.")
            else:
                yield number, str(problem), solution if need_answers else ""

    for chunk in itertools.batched(solved(), CHUNK_ROWS):
        yield from_file(content, *zip(*chunk, strict=True))


def holds_problems(content: Content, columns: Sequence[str]) -> bool:
    """Whether a file's first rows are clearly Countdown problems, and not another task's."""
    faults, entries = list[str](), list[Entry]()
    with contextlib.suppress(UserError):
        entries.extend(_entries(content, columns, faults.append, _SAMPLE_ROWS))
    if len(entries) <= len(faults) or "solution or target" not in content.usage.used.values():
        return False
    if any(solution and not checker.fault(problem, solution) for _, problem, solution in entries):
        return True
    # The file could hold another arithmetic task, such as sums. One formula then solves every row.
    size = min(len(problem.numbers) for _, problem, _ in entries)
    alike = [problem for _, problem, _ in entries if len(problem.numbers) == size]
    if size > 4 or len(alike) < _MIN_ROWS_TO_DETECT:  # Many numbers reach nearly any target.
        return False
    numbers, targets = map(np.array, zip(*alike, strict=True))
    reaches = Answers(numbers).values == targets[:, None]
    return bool(reaches.any(1).mean() > 0.9 and reaches.mean(0).max() < 0.9)


def _entries(
    content: Content, columns: Sequence[str], on_bad_row: OnBadRow, most: int | None = None
) -> Iterator[Entry]:
    usual = zip(columns, (_PROBLEMS, _OUTPUTS), strict=True)
    choices = [(column_key(named),) if named else names for named, names in usual]
    rows = itertools.islice(_rows(content, choices), most)
    head = list(itertools.islice(rows, _SAMPLE_ROWS))
    if not (keys := list(dict.fromkeys(key for row in head for key in row.keys))):
        fault = f"{content.place(head[0].number)}: {head[0].fault}" if head else None
        raise UserError(f"{fault or f'{content.path} has no problems'}.")
    first, second = map(Row(0, keys, []).first_of, choices)
    if not first or (not second and (columns[1] or first in _WITHOUT_TARGET)):
        missing = "target" if first else "problem"
        raise UserError(f"{content.path} has no column for the {missing}. {column_advice(keys)}.")
    for row in itertools.chain(head, rows):
        content.usage.see_row(row, {first: "problem", second: "solution or target"})
        try:
            values, output = whole_numbers(_cell(row, first)), _cell(row, second) if second else ""
            if output and (first in _WITHOUT_TARGET or not _ARITHMETIC.search(output)):
                if len(target := whole_numbers(output)) > 1:
                    raise UserError(f"the {second!r} is neither a solution nor one target")
                values, output = values + target, ""
            yield row.number, Problem.of(values), output
        except UserError as error:
            on_bad_row(f"{content.place(row.number)}: {error}.")


def _rows(content: Content, choices: list[tuple[str, ...]]) -> Iterator[Row]:
    """Returns a file's rows. In a text file without a header, each line is one problem."""

    def rate(keys: list[str]) -> int:
        problem, output = (not set(keys).isdisjoint(names) for names in choices)
        return FULL_MARKS - 1 + output if problem else int(output)

    def is_title(line: str) -> bool:
        """A line with several cells never is, since it may be a header."""
        cells = [cell for cell in re.split("[,;|\t]", line) if cell.strip()]
        named = rate([column_key(word) for word in re.findall(r"\w+", line)])
        return len(cells) <= 1 and not (named or "{" in line or line.lstrip('" ')[:1].isdigit())

    top = [] if content.rows else list(itertools.islice(content.lines, _SAMPLE_ROWS))
    lines, title = itertools.chain(top, content.lines), list(itertools.takewhile(is_title, top))
    numbers = [names[0] for names in choices if names[0].isdigit()]
    if numbers or len(title) == len(top) or not _BARE.fullmatch(top[len(title)]):
        return rows_of(content._replace(lines=lines), rate, numbers)
    content.usage.note_title(max((i for i, x in enumerate(title, 1) if x.strip()), default=0))
    cells = ((i, line.replace('"', "").rstrip(" \t\r\n,;")) for i, line in enumerate(lines, 1))
    return (Row(i, ["problem"], [cell]) for i, cell in cells if i > len(title) and cell.strip("`"))


def _cell(row: Row, name: str) -> str:
    """Returns a cell as text. A list, of numbers or of steps, is joined with commas."""
    value = row.get(name)
    text = ",".join(map(str, value)) if isinstance(value, list) else str(value).strip()
    if row.fault or value is None or not text:
        raise UserError(row.fault or f"the {name!r} is missing")
    return text
