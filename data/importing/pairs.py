"""Reads prompts and responses from a file of any format. Their text is kept exactly."""

import contextlib
import dataclasses
import itertools
import re
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from ...common.errors import UserError
from ..conversations import MEDIA, Marked, Turn, Turns, is_turns, parse_cell, read_turns
from . import formats
from .columns import CHOICES, Columns, Wanted
from .formats.headers import rows_of
from .formats.rows import Content, File, FileError, Row, Usage, column_key
from .formats.streams import NOT_UTF_8, plain_name
from .left_out import LeftOut
from .values import answers_of, first_number, label_of, part_of, text_of

_ROWS_TO_CHOOSE_FROM = 20
_KEPT_IF = ("label", "kto_tag", "weight")  # In most files, a `label` of 0 is only a class.
# Matches a table cell that holds serialized chat turns or SQuAD answers.
_LIST = re.compile(r"""[\[{]\s*["'\[{\]]|\[[\d, .]+\]$""")
_TURNS = r"""\[\s*\{\s*["'](role|from|content)["']"""
_STRUCTURE = re.compile(rf"""\s*({_TURNS}|\{{\s*["'](text["']: *(\[|array)|answer_start))""")


class Pair(NamedTuple):
    earlier: Turns
    prompt: str  # The user's last turn.
    responses: tuple[str, ...]  # All are correct. The model is trained on the first.
    thought: str = ""


def read_pairs(
    content: Content, wanted: Wanted, on_bad_row: Callable[[str], None], *, keeps_rows: bool = False
) -> Iterator[tuple[Row, Pair]]:
    """Yields each example with its row. Without `need_answers`, a row gives exactly one."""
    columns, head, rows = _choose(content, wanted)
    if keeps_rows and columns.main == "prompt":  # The other columns are meant for a reward.
        wanted = dataclasses.replace(wanted, prompt=",".join(columns.prompt))
    reader = _Reader(columns, wanted, content.usage, head)
    for row in itertools.chain(head, rows):
        try:
            yield from ((row, pair) for pair in reader.read(row))
        except FileError as error:
            raise UserError(f"{content.place(row.number)}: {error}.") from None
        except UserError as error:
            on_bad_row(f"{content.place(row.number)}: {error}.")


def usual_prompt(file: File) -> str:
    """Returns the prompt's column if a file clearly holds prompts and responses, or else ""."""
    with contextlib.suppress(UserError):
        return _choose(formats.read(file), Wanted())[0].main
    return ""


def _rows(content: Content, wanted: Wanted) -> Iterator[Row]:
    """If no answers are needed, a text file with no header has a prompt on each line."""
    is_table = content.unit != "line" or plain_name(content.path).endswith((".csv", ".tsv"))
    if not (wanted.need_answers or wanted.named or is_table or content.rows):
        top = list(itertools.islice(content.lines, _ROWS_TO_CHOOSE_FROM))
        lines = itertools.chain(top, content.lines)
        content, first = content._replace(lines=lines), "".join(top).lstrip().partition("\n")[0]
        names = list(map(column_key, re.split("[,;|\t]", first)))
        if not (wanted.rate(names) > 1 or any(re.match(r'\s*\{\s*"', line) for line in top)):
            content.usage.notes.add("Each line is a prompt.")
            texts = enumerate((line.rstrip("\r\n") for line in lines), 1)
            return (Row(number, ["prompt"], [text]) for number, text in texts if text.strip())
    rows = rows_of(content, wanted.rate, wanted.named)
    return map(_with_inner_fields, rows) if "." in wanted.prompt + wanted.response else rows


def _with_inner_fields(row: Row) -> Row:
    """Adds the fields of each object in a row as columns named `column.field`."""
    objects = (x for x in zip(row.keys, row.values, strict=False) if isinstance(x[1], dict))
    inner = {f"{key}.{column_key(name)}": x for key, each in objects for name, x in each.items()}
    return row._replace(keys=[*row.keys, *inner], values=[*row.values, *inner.values()])


def _choose(content: Content, wanted: Wanted) -> tuple[Columns, list[Row], Iterator[Row]]:
    """Chooses the file's columns. Also returns the rows that it looked at, and the rest."""
    rows = _rows(content, wanted)
    head, causes = list(itertools.islice(rows, _ROWS_TO_CHOOSE_FROM)), []
    for row in head:
        for fuller in head:  # A JSON row may leave out a column that its neighbours have.
            row = fuller if row.keys and set(fuller.keys) > set(row.keys) else row
        try:
            if row.keys:
                return wanted.choose(row), head, rows
            causes.append(f"{content.place(row.number)}: {row.fault or 'the row is empty'}.")
        except UserError as error:
            causes.append(f"{content.path}: {error}.")
    raise UserError(causes[0] if causes else f"{content.path} has no rows.")


class _Reader:
    """Turns each row of one file into its examples. `head` has its first rows."""

    def __init__(self, columns: Columns, wanted: Wanted, usage: Usage, head: list[Row]) -> None:
        self._columns, self._wanted, self._usage = columns, wanted, usage
        self._left_out, self._counts_from = LeftOut(columns), first_number(head, columns.response)

    def read(self, row: Row) -> list[Pair]:
        if row.fault:
            raise UserError(row.fault)
        fields, completes = self._fields(row), self._columns.response == "completion"
        marks = {x: str(row.get(x)).lower() for x in _KEPT_IF if x in row.keys and x not in fields}
        marks = {k: x for k, x in marks.items() if k != "label" or x == "false" or completes}
        if self._wanted.need_answers and not {"false", "0", "0.0"}.isdisjoint(marks.values()):
            self._usage.notes.add("Left out the rows that are marked as rejected, as in KTO.")
            return []
        turns, others = self._prompt(fields), list[str]()
        if column := self._columns.response:
            reply, others = self._reply(turns, fields, column)
            turns = [each._replace(learnt=False) for each in turns] + reply
        turns = self._with_context(fields, turns)
        try:
            "".join([*(x.turn.content + x.thought for x in turns), *others]).encode()
        except UnicodeEncodeError:
            raise UserError(NOT_UTF_8) from None
        pairs = _examples(turns, others) if self._wanted.need_answers else [_question(turns)]
        if not self._wanted.prompt:
            earlier, prompt, (answer, *_), _ = pairs[-1]
            self._left_out.check(row, [*(turn.content for turn in earlier), prompt], answer)
        return pairs

    def _fields(self, row: Row) -> dict[str, Any]:
        columns, roles = self._columns, self._columns.roles
        fields = {name: row.get(name) for name in row.keys if name in roles}
        self._usage.see_row(row, roles)
        medium = next((x for x in row.keys if x in MEDIA and row.get(x)), None)
        if medium and (columns.conversation or not self._wanted.named):
            remedy = "" if columns.conversation else "; name the text's columns to do without it"
            raise UserError(f"the row has {medium}, and only text can be learnt{remedy}")
        for name in filter(None, (columns.main, columns.response)):
            if fields.get(name) is None:
                raise UserError(f"the {name!r} is missing")
        for name, text in fields.items() if row.flat else ():
            is_list = name in (*CHOICES, "history", "answers") and _LIST.match(text or "")
            if is_list or _STRUCTURE.match(text or ""):
                fields[name] = parse_cell(text, name)
        return fields

    def _reply(self, prompt: list[Marked], fields: dict, name: str) -> tuple[list[Marked], list]:
        """Returns the turns that follow the prompt, and any further right answers."""
        value = [fields[name]] if is_turns([fields[name]]) else fields[name]
        if not is_turns(value):
            value, named = label_of(value, fields, self._counts_from), bool(self._wanted.response)
            answers = filter(str.strip, dict.fromkeys(answers_of(value, name, named)))
            return [Marked(Turn("assistant", next(answers, "")))], list(answers)
        # Preference datasets repeat the prompt's turns before the answer.
        known, (*turns, last) = {x.turn for x in prompt}, read_turns(value, name, self._usage)
        reply = [*itertools.dropwhile(lambda marked: marked.turn in known, turns), last]
        if reply[0].turn.role != "assistant":
            raise UserError(f"the {name!r} does not follow the prompt; use it as --prompt_column")
        return reply, []

    def _prompt(self, fields: dict[str, Any]) -> list[Marked]:
        main, names = self._columns.main, self._columns.prompt
        if self._columns.conversation or is_turns(fields[main]):
            if other := next((x for x in names if x != main and fields.get(x)), None):
                raise UserError(f"the {main!r} is a list of turns, so the {other!r} has no place")
            return read_turns(fields[main], main, self._usage)
        if not (self._wanted.prompt or isinstance(fields[main], str | dict)):
            fields[main] = text_of(fields[main], main)  # A list is a prompt only if it is named.
        parts = {x: part_of(fields[x], x, main) for x in names if fields.get(x) is not None}
        if not any(text.strip() for name, text in parts.items() if name not in {*CHOICES} - {main}):
            raise UserError(f"the {main!r} is empty")
        return [Marked(Turn("user", "\n\n".join(filter(str.strip, parts.values()))))]

    def _with_context(self, fields: dict[str, Any], turns: list[Marked]) -> list[Marked]:
        """Adds the system turn, and the turns of a `history` column."""
        roles = self._columns.roles
        if fields.get("history") and roles["history"] == "earlier turns":
            turns = read_turns(fields["history"], "history", self._usage) + turns
        texts = [text_of(x, name) for name, x in fields.items() if x and roles[name] == "system"]
        if not (system := "\n\n".join(text for text in texts if text.strip())):
            return turns
        if not turns or turns[0].turn.role != "system":
            return [Marked(Turn("system", system)), *turns]
        if turns[0].turn.content != system:
            raise UserError("the row has a system column, and another system turn")
        return turns


def _examples(marked: list[Marked], others: list[str]) -> list[Pair]:
    """Makes an example of each assistant turn to train on, except a greeting before the user's."""
    turns, pairs, asked = tuple(each.turn for each in marked), [], False
    for i, ((role, text), learnt, thought) in enumerate(marked):
        asked = asked or role == "user"
        if role == "assistant" and learnt and asked:
            if not text.strip():
                raise UserError("the response is empty")
            pairs.append(_pair(turns, i, (text, *(others if i == len(turns) - 1 else ())), thought))
    if not pairs:
        raise UserError("the conversation has no answer to a turn of the user's")
    return pairs


def _question(marked: list[Marked]) -> Pair:
    """Makes an example with no answer from the turns up to the user's last one."""
    if not (asked := [i for i, each in enumerate(marked) if each.turn.role == "user"]):
        raise UserError("the conversation has no turn of the user's")
    return _pair(tuple(each.turn for each in marked), asked[-1] + 1, ("",))


def _pair(turns: Turns, index: int, responses: tuple[str, ...], thought: str = "") -> Pair:
    role, prompt = turns[index - 1]
    if role != "user":
        raise UserError(f"turn {index + 1} is an answer, and the one before it is not the user's")
    if not prompt.strip():
        raise UserError(f"turn {index}, the user's, is empty")
    return Pair(turns[: index - 1], prompt, responses, thought)
