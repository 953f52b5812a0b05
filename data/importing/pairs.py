"""Reads prompts and responses from a file of any format. Their text is kept exactly."""

import contextlib
import itertools
import re
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from ...common.errors import UserError
from ..conversations import MEDIA, Turn, Turns, is_turns, parse_cell, read_turns, text_of_part
from . import formats
from .columns import Columns, NoReadingError, Wanted
from .formats.headers import rows_of
from .formats.rows import Row, Usage, column_key, find_column

_ROWS_TO_CHOOSE_FROM = 20
# Matches a table cell that holds serialized chat turns or SQuAD answers.
_STRUCTURE = re.compile(
    r"""\s*(\[\s*\{\s*["'](role|from|content)["']|\{\s*["'](text["']: *(\[|array)|answer_start))"""
)

type Marked = list[tuple[Turn, bool]]
"""Turns, each with a flag that says whether to train on it."""


class Pair(NamedTuple):
    earlier: Turns
    prompt: str  # The user's last turn.
    responses: tuple[str, ...]  # All are correct. The model is trained on the first.


def read_pairs(
    content: formats.Content, wanted: Wanted, on_bad_row: Callable[[str], None], usage: Usage
) -> Iterator[tuple[int, Pair]]:
    """Yields (row number, example). Without `need_answers`, each row gives exactly one example."""
    rows = rows_of(content, wanted.rate, usage)
    if "." in wanted.prompt + wanted.response:
        rows = map(_with_inner_fields, rows)
    columns, head = _choose(content, wanted, rows)
    reader = _Reader(columns, wanted, usage)
    for row in itertools.chain(head, rows):
        try:
            pairs = reader.read(row)
        except UserError as error:
            on_bad_row(f"{content.place(row.number)}: {error}.")
        else:
            yield from ((row.number, pair) for pair in pairs)


def usual_columns(path: str) -> tuple[str, ...]:
    """Returns the prompt's columns if a file clearly holds prompts and responses, or else ()."""
    with contextlib.suppress(UserError):
        content, wanted = formats.read(path), Wanted()
        return _choose(content, wanted, rows_of(content, wanted.rate, Usage()))[0].prompt
    return ()


def _with_inner_fields(row: Row) -> Row:
    """Flattens each object in a row into columns named `column.field`."""
    if row.flat or row.fault:
        return row
    fields: list[tuple[str, Any]] = []
    for key, value in zip(row.keys, row.values, strict=False):
        if isinstance(value, dict):
            fields += [(f"{key}.{column_key(name)}", inner) for name, inner in value.items()]
        else:
            fields.append((key, value))
    return Row(row.number, [key for key, _ in fields], [value for _, value in fields])


def _choose(
    content: formats.Content, wanted: Wanted, rows: Iterator[Row]
) -> tuple[Columns, list[Row]]:
    """Chooses the file's columns from its first usable row. Also returns the rows it consumed."""
    head, causes = list(itertools.islice(rows, _ROWS_TO_CHOOSE_FROM)), []
    for row in head:
        for fuller in head:  # A JSON row may leave out a column that its neighbours have.
            row = fuller if row.keys and set(fuller.keys) > set(row.keys) else row
        try:
            if row.keys:
                return wanted.choose(row), head
            causes.append(f"{content.place(row.number)}: {row.fault or 'the row is empty'}.")
        except NoReadingError as error:
            causes.append(f"{content.path}: {error}.")
        except UserError as error:
            raise UserError(f"{content.path}: {error}.") from None
    raise UserError(causes[0] if causes else f"{content.path} has no rows.")


class _Reader:
    """Turns each row of one file into its examples."""

    def __init__(self, columns: Columns, wanted: Wanted, usage: Usage) -> None:
        self._columns, self._wanted, self._usage = columns, wanted, usage
        self._keys: list[str] = []
        self._places: dict[str, int] = {}
        self._roles = dict.fromkeys(columns.prompt, "turns" if columns.conversation else "prompt")
        self._roles |= {columns.response: "response"} if columns.response else {}
        self._roles |= dict.fromkeys(columns.system, "system")
        self._media = MEDIA if columns.conversation or not wanted.named else ()

    def read(self, row: Row) -> list[Pair]:
        if row.fault:
            raise UserError(row.fault)
        fields, columns = self._fields(row), self._columns
        if medium := next(filter(fields.get, self._media), None):
            remedy = "" if columns.conversation else "; name the text's columns to do without it"
            raise UserError(f"the row has {medium}, and only text can be learnt{remedy}")
        for name in filter(None, (columns.prompt[0], columns.response)):
            if fields.get(name) is None:
                raise UserError(f"the {name!r} is missing")
            if row.flat and _STRUCTURE.match(fields[name]):
                fields[name] = parse_cell(fields[name], name)

        turns, others = self._with_system(fields, self._prompt(fields)), list[str]()
        if column := columns.response:
            if is_turns(fields[column]):
                reply = _after(turns, read_turns(fields[column], column, self._usage), column)
            else:
                first, *others = dict.fromkeys(self._answers(fields[column], column))
                reply = [(Turn("assistant", first), True)]
            turns = [(turn, False) for turn, _ in turns] + reply
        try:
            "".join([*(turn.content for turn, _ in turns), *others]).encode()
        except UnicodeEncodeError:
            raise UserError("the text is not UTF-8; save the file as UTF-8") from None
        return _examples(turns, others) if self._wanted.need_answers else [_question(turns)]

    def _fields(self, row: Row) -> dict[str, Any]:
        if row.keys is not self._keys and row.keys != self._keys:
            found = {name: find_column(row.keys, (name,)) for name in (*self._roles, *self._media)}
            self._places = {name: index for name, index in found.items() if index is not None}
            self._keys = row.keys
            self._usage.see(row.keys)
            self._usage.used |= {n: role for n, role in self._roles.items() if n in self._places}
        return {name: row.values[i] for name, i in self._places.items() if i < len(row.values)}

    def _prompt(self, fields: dict[str, Any]) -> Marked:
        first, *others = self._columns.prompt
        if self._columns.conversation or is_turns(fields[first]):
            if other := next(filter(fields.get, others), None):
                raise UserError(f"the {first!r} is a list of turns, so the {other!r} has no place")
            return read_turns(fields[first], first, self._usage)
        parts = [_text(fields[first], first)]
        for name in (name for name in others if fields.get(name) is not None):
            lines = fields[name] if isinstance(fields[name], list) else [fields[name]]
            parts.append("\n".join(_text(line, name) for line in lines))  # Choices, or passages.
        if not (text := "\n\n".join(part for part in parts if part.strip())):
            raise UserError(f"the {first!r} is empty")
        return [(Turn("user", text), False)]

    def _with_system(self, fields: dict[str, Any], turns: Marked) -> Marked:
        texts = [_text(fields[name], name) for name in self._columns.system if fields.get(name)]
        if not (system := "\n\n".join(text for text in texts if text.strip())):
            return turns
        if not turns or turns[0][0].role != "system":
            return [(Turn("system", system), False), *turns]
        if turns[0][0].content != system:
            raise UserError("the row has a system column, and another system turn")
        return turns

    def _answers(self, value: Any, name: str) -> list[str]:
        """Lists a cell's answers. SQuAD has both `{"text": [...]}` and `[{"text": ...}]`."""
        if not isinstance(value, list | dict):
            return [_text(value, name)]
        each = value if isinstance(value, list) else [value]
        if each and all(isinstance(x, dict) and "type" in x for x in each):
            try:
                return ["".join(map(text_of_part, each))]
            except UserError as error:
                raise UserError(f"the {name!r} {error}") from None
        if not (self._wanted.response or name.endswith("s") or name == "answer"):
            raise UserError(
                f"the {name!r} is not text; if it lists right answers, name it with "
                "--response_column"
            )
        answers: list[Any] = []
        for answer in each:
            if isinstance(answer, dict):
                self._usage.see(f"{name}.{key}" for key in answer if key != "text")
                answer = answer.get("text")
            answers += answer if isinstance(answer, list) else [answer]
        return [_text(answer, name) for answer in answers] or [""]  # SQuAD 2 rows may have none.


def _after(prompt: Marked, reply: Marked, name: str) -> Marked:
    """Drops the prompt's turns from a reply. Preference datasets repeat them before the answer."""
    known = {turn for turn, _ in prompt}
    reply = list(itertools.dropwhile(lambda marked: marked[0] in known, reply[:-1])) + reply[-1:]
    if reply[0][0].role != "assistant":
        raise UserError(f"the {name!r} does not go on from the prompt; use it as --prompt_column")
    return reply


def _text(value: Any, name: str) -> str:
    if isinstance(value, bool | int):
        return str(value).lower()
    if not isinstance(value, str):
        raise UserError(f"the {name!r} is not text")
    return value


def _examples(marked: Marked, others: list[str]) -> list[Pair]:
    """Makes an example of each assistant turn to train on, except a greeting before the user's."""
    turns, pairs, asked = tuple(turn for turn, _ in marked), [], False
    for i, (turn, learnt) in enumerate(marked):
        asked = asked or turn.role == "user"
        if turn.role == "assistant" and learnt and asked:
            pairs.append(_pair(turns, i, (turn.content, *others)))
    if not pairs:
        raise UserError("the conversation has no answer to a turn of the user's")
    return pairs


def _question(marked: Marked) -> Pair:
    """Makes an example with no answer from the turns up to the user's last one."""
    turns = tuple(turn for turn, _ in marked)
    if not (asked := [i for i, turn in enumerate(turns) if turn.role == "user"]):
        raise UserError("the conversation has no turn of the user's")
    return _pair(turns, asked[-1] + 1, ("",))


def _pair(turns: Turns, index: int, responses: tuple[str, ...]) -> Pair:
    role, prompt = turns[index - 1]
    if role != "user":
        raise UserError(f"turn {index + 1} is an answer, and the one before it is not the user's")
    if not prompt.strip():
        raise UserError(f"turn {index}, the user's, is empty")
    return Pair(turns[: index - 1], prompt, responses)
