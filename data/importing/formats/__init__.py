"""Reads rows from files. A file's suffix selects its `Format`, and any other file is text.

Text files are often misnamed, so tables, JSON Lines and other JSON are told apart by their content.
"""

import itertools
import re

from ....common.errors import UserError
from ....common.plugins import find_in
from . import json_rows, streams
from .rows import Content, File, Format, Usage

_ARRAY = re.compile(r'\s*\[\s*(\{\s*["}]|\{\s*$|\]\s*$)')
_OBJECT = re.compile(r'\s*\{(([^\n]*[{\[,:])?\s*\n|\s*"[^\n]*\s*$)')  # On many lines, or alone.


def read(file: File) -> Content:
    path, found, usage = file.path, format_of(file.path), Usage()
    if found and found.read:
        return Content(path, usage, json_rows.nested(found.read(path), file.rows))
    if found and found.lines:
        return Content(path, usage, None, found.lines(file))
    pieces, head, start = streams.read_lines(file), list[str](), list[str]()
    while len(start) < 3 and len(head) < 100 and (piece := next(pieces, "")):
        head.append(piece)
        if not json_rows.NO_DATA.fullmatch(piece):
            start.append(piece)
    top = "".join(start).replace("\r", "\n")
    if _ARRAY.match(top) or (_OBJECT.match(top) and not json_rows.is_one_row(start)):
        return Content(path, usage, json_rows.document_rows(file))
    lines = streams.whole_lines(file, itertools.chain(head, pieces))
    if file.rows and not top.lstrip().startswith("{"):
        raise UserError(f"{path} has no nested rows for --rows to name.")
    rows = json_rows.nested(json_rows.line_rows(lines), file.rows) if file.rows else None
    return Content(path, usage, rows, lines, "line", file.longest_row)


def format_of(path: str) -> Format | None:
    name = streams.plain_name(path)
    return next((f for f in find_in(__name__, "FORMAT") if name.endswith(f.suffixes)), None)
