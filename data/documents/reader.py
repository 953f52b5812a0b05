"""Reads documents: a text file is one, and so is each row of a table or of JSON."""

import collections
import contextlib
import itertools
import re
from collections.abc import Callable, Iterator
from typing import NamedTuple

from ...common.errors import UserError
from ..importing import formats
from ..importing.formats import streams
from ..importing.formats.headers import FULL_MARKS, rows_of
from ..importing.formats.rows import Content, File, Row, Usage, column_key, listed
from ..importing.values import text_of
from .parts import in_parts

_COLUMNS = ("text", "content", "document", "body", "article", "story")  # By preference.
_TABLES = (".csv", ".tsv", ".json", ".jsonl", ".ndjson")
_JSON_ROW = re.compile(r'\s*\{\s*"[^\n]*(\}\s*\n\s*\{|\}\s*$|$)')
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
    if column or file.rows or is_table(file):
        yield from _rows(formats.read(file), column, on_bad_row)
        return
    # It is read twice, so that a file with a fault is left out whole, and not from there on.
    has_text, line = False, 1
    for block in streams.read_blocks(file):
        if fault := _fault(block):
            on_bad_row(f"{file.path}, line {line + block.count(chr(10), 0, fault[0])}: {fault[1]}.")
            return
        has_text, line = has_text or not block.isspace(), line + block.count("\n")
    if has_text:
        yield Document(file.path, in_parts(streams.read_blocks(file)))


def looks_like_raw_text(file: File) -> bool:
    """Whether a file that has no prompts and responses is prose, or has a column of texts."""
    with contextlib.suppress(UserError):
        if is_table(file):
            content = formats.read(file)
            rows = itertools.islice(rows_of(content, _rating(_COLUMNS), ()), _ROWS_TO_CHOOSE_FROM)
            return any(row.first_of(_COLUMNS) for row in rows)
        top = next(streams.read_blocks(file), "")
        lines = [line for line in top.split("\n")[:100] if line.strip()]
        # A table's lines have the same number of one separator.
        forms = collections.Counter(
            (x, line.count(x)) for line in lines for x in ",;|\t" if x in line
        )
        is_regular = len(lines) > 1 and max(forms.values(), default=0) > 0.8 * len(lines)
        return bool(lines) and not is_regular and not _fault(top) and top.lstrip()[0] not in "[{"
    return False


def _rows(content: Content, column: str, on_bad_row: Callable[[str], None]) -> Iterator[Document]:
    named = list(filter(None, map(column_key, column.split(","))))
    rows = rows_of(content, _rating(tuple(named[:1]) or _COLUMNS), named)
    head = list(itertools.islice(rows, _ROWS_TO_CHOOSE_FROM))
    keys = list(dict.fromkeys(key for row in head for key in row.keys))
    chosen = named or [name for name in _COLUMNS if name in keys][:1]
    if keys and not (chosen and set(chosen) <= set(keys)):
        raise UserError(
            f"{content.path} has no column {column or _COLUMNS[0]!r}. It has {listed(keys)}. Name "
            "the text's with --prompt_column."
        )
    for row in itertools.chain(head, rows):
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
