"""Reads documents: a text file is one, and so is each row of a table or of JSON."""

import collections
import contextlib
import itertools
import re
from collections.abc import Callable, Iterator
from typing import NamedTuple

from ...common.errors import UserError
from ..importing import formats
from ..importing.formats import json_rows, streams
from ..importing.formats.headers import FULL_MARKS, rows_of
from ..importing.formats.rows import Content, File, Row, Usage, column_key, listed
from ..importing.values import text_of
from .parts import in_parts

_COLUMNS = ("text", "content", "document", "body", "article", "story")  # By preference.
_TABLES = (".csv", ".tsv", ".json", ".jsonl", ".ndjson")
_JSON_ROW = re.compile(r'\s*\{\s*"[^\n]*(\}\s*\n\s*\{|\}\s*$|$)')
_JSON = re.compile(r'\s*[\[{]\s*["{\[]')
_HEADER = re.compile(r"\s*\w+([,;|\t]\w+)+\r?\n")
_ROWS_TO_CHOOSE_FROM = 20


class Document(NamedTuple):
    place: str
    parts: Iterator[str]
    usage: Usage | None = None
    is_held_out: bool = False  # By a `split` column.


def is_table(file: File) -> bool:
    """Goes by the name. Only JSON Lines is known by its content too, since it is often piped."""
    if formats.format_of(file.path) or streams.plain_name(file.path).endswith(_TABLES):
        return True
    return bool(_JSON_ROW.match(next(streams.read_blocks(file), "")))


def documents(file: File, column: str, on_bad_row: Callable[[str], None]) -> Iterator[Document]:
    """Yields those that have any text. A file's parts are streamed."""
    if file.rows or is_table(file):
        yield from _rows(file, column, on_bad_row)
        return
    # It is read twice, so that a file with a fault is left out whole, and not from there on.
    has_text, line = False, 1
    for block in streams.read_blocks(file):
        if fault := _fault(block):
            on_bad_row(f"{file.path}, line {line + block.count(chr(10), 0, fault[0])}: {fault[1]}.")
            return
        has_text, line = has_text or not block.isspace(), line + block.count("\n")
    if has_text:
        usage = (
            Usage(notes={"It is not named as a table, so it is one document."}) if column else None
        )
        yield Document(file.path, in_parts(streams.read_blocks(file)), usage)


def columns_beside_text(file: File) -> list[str] | None:
    """Returns a table's columns if one has texts, [] for prose, and None for anything else."""
    with contextlib.suppress(UserError):
        if is_table(file):
            return _head(file, [])[2] or None  # With no columns, its first rows are faulty.
        top = next(streams.read_blocks(file), "")
        lines = [line for line in top.split("\n")[:100] if line.strip()]
        # A table's lines have the same number of one separator.
        forms = collections.Counter(
            (x, line.count(x)) for line in lines for x in ",;|\t" if x in line
        )
        is_regular = len(lines) > 1 and max(forms.values(), default=0) > 0.8 * len(lines)
        if lines and not (is_regular or _fault(top) or _JSON.match(top) or _HEADER.match(top)):
            return []
    return None


def _head(file: File, named: list[str]) -> tuple[Content, Iterator[Row], list[str]]:
    """Opens a table that has the wanted columns. Returns its rows and all of its columns too."""
    content, wanted = formats.read(file), tuple(named[:1]) or _COLUMNS
    rows = _strings(file) or rows_of(content, _rating(wanted), named)
    head = list(itertools.islice(rows, _ROWS_TO_CHOOSE_FROM))
    keys = list(dict.fromkeys(key for row in head for key in row.keys))
    if not head:
        raise UserError(f"{file.path} has no rows.")
    if keys and (set(wanted).isdisjoint(keys) or not set(named) <= set(keys)):
        missing = next((name for name in named if name not in keys), wanted[0])
        raise UserError(
            f"{file.path} has no column {missing!r}. It has {listed(keys)}. Name the text's with "
            "--prompt_column."
        )
    return content, itertools.chain(head, rows), keys


def _strings(file: File) -> Iterator[Row] | None:
    """Reads JSON whose rows are bare strings: in an array, or one on each line."""
    if not streams.plain_name(file.path).endswith((".json", ".jsonl", ".ndjson")):
        return None
    if not (found := re.match(r'\s*(\[)?\s*"', next(streams.read_blocks(file), ""))):
        return None
    lines = (line for line in streams.read_lines(file) if not line.isspace())
    values = (
        json_rows.items(file)
        if found[1]
        else (json_rows.parse_json(x, f"{file.path} is not JSON") for x in lines)
    )
    return (Row(number, [_COLUMNS[0]], [value]) for number, value in enumerate(values, 1))


def _rows(file: File, column: str, on_bad_row: Callable[[str], None]) -> Iterator[Document]:
    named = list(filter(None, map(column_key, column.split(","))))
    try:
        content, rows, keys = _head(file, named)
    except UserError as error:  # In a folder of texts, it may be a stray file.
        on_bad_row(str(error))
        return
    chosen = named or [name for name in _COLUMNS if name in keys][:1]
    for row in rows:
        try:
            content.usage.see_row(row, dict.fromkeys(chosen, "text"))
            text = _text(row, chosen)
        except UserError as error:
            on_bad_row(f"{content.place(row.number)}: {error}.")
            continue
        if text.strip():
            is_held_out = row.number in content.usage.held_out
            yield Document(content.place(row.number), in_parts([text]), content.usage, is_held_out)
        else:
            content.usage.notes.add("Passed over the rows that have no text.")


def _rating(names: tuple[str, ...]) -> Callable[[list[str]], int]:
    return lambda keys: 0 if set(names).isdisjoint(keys) else FULL_MARKS


def _text(row: Row, columns: list[str]) -> str:
    if row.fault:
        raise UserError(row.fault)
    if row.first_of(columns) is None:
        raise UserError(f"the {(columns or _COLUMNS)[0]!r} is missing")
    texts = (text_of(value, name) for name in columns if (value := row.get(name)) is not None)
    text = "\n\n".join(filter(None, texts))
    if fault := _fault(text):
        raise UserError(fault[1])
    return text.replace("\r\n", "\n") if row.flat else text


def _fault(text: str) -> tuple[int, str] | None:
    """Returns the offset and the cause, if something in it is not text."""
    if "\0" in text:
        return text.index("\0"), "it has a NUL, so it is not text"
    try:
        text.encode()
    except UnicodeEncodeError as error:
        return error.start, streams.NOT_UTF_8
    return None
