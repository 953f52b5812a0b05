"""Reads rows from files.

A file's suffix selects its `Format`. Any other file is read as text. Text files are often misnamed,
so CSV, JSON Lines and JSON arrays are told apart by their content.
"""

import itertools
import os
import re
import shutil
import tempfile
from collections.abc import Iterator
from typing import NamedTuple

from ....common.errors import UserError
from ....common.plugins import find_in
from . import streams
from .json_rows import array_rows
from .rows import Format, Row

_ARRAY = re.compile(r'\s*\[\s*(\{\s*["}]|\{\s*$|\]\s*$)')
_COMMENT = re.compile(r"#|//|```")
# Matches leading lines that do not yet show whether the file is a JSON array.
_BEFORE_ROWS = re.compile(r"(#|//|```).{0,200}\s*|\s*+\[?\s*")


class Content(NamedTuple):
    """A file's parsed `rows`, or its raw `lines` if it is text that is still to be parsed."""

    path: str
    rows: Iterator[Row] | None
    lines: Iterator[str] = iter(())
    before: int = 0  # The number of blank lines that were skipped before `lines`.

    def place(self, number: int) -> str:
        return f"{self.path}, {'line' if self.rows is None else 'row'} {number}"


def read(path: str) -> Content:
    if found := format_of(path):
        streams.require_file(path)
        packed = streams.plain_name(path) != str(path).lower()
        return Content(path, _read_unpacked(found, path) if packed else found.read(path))
    pieces = streams.read_pieces(path)
    before, first = next(((i, p) for i, p in enumerate(pieces) if not p.isspace()), (0, ""))
    head = [first] if first else []
    while head and len(head) < 100 and _BEFORE_ROWS.fullmatch(head[-1]):
        if not (more := next(pieces, "")):
            break
        head.append(more)
    start = [piece for piece in head if not _COMMENT.match(piece)]
    if _ARRAY.match("".join(start)):
        return Content(path, array_rows(path, itertools.chain(start, pieces)))
    pieces = itertools.chain(head, pieces)
    return Content(path, None, streams.whole_lines(path, pieces, before), before)


def format_of(path: str) -> Format | None:
    name = streams.plain_name(path)
    return next((f for f in find_in(__name__, "FORMAT") if name.endswith(f.suffixes)), None)


def _read_unpacked(found: Format, path: str) -> Iterator[Row]:
    """Decompresses the file to disk and reads that copy, since a format may need to seek."""
    with tempfile.TemporaryDirectory() as folder:
        copy = os.path.join(folder, os.path.basename(streams.plain_name(path)))
        with streams.unpacked(path) as source, open(copy, "wb") as target:
            shutil.copyfileobj(source, target)
        try:
            yield from found.read(copy)
        except UserError as error:
            raise type(error)(str(error).replace(copy, str(path))) from None
