"""JSON Lines, and JSON texts that hold rows: in an array, under keys, or inside a wrapper."""

import functools
import itertools
import json
import re
from collections import Counter
from collections.abc import Iterator
from decimal import Decimal
from typing import Any

import fsspec
import ijson

from ....common.errors import UserError, first_line
from ....common.limits import MAX_JSON_PART, MAX_NESTING
from . import streams
from .rows import File, Row, column_key, listed

NO_DATA = re.compile(r"(#|//|```).{0,200}\s*|\s*")
_TOO_DEEP = f"its lists and objects are nested over the limit of {MAX_NESTING} levels"
_NAN = re.compile(r'(?<=[^\s\\\[,:]": )NaN(?=\s*[,}]|\s*$)')  # How Python writes a missing value.
_PART_KEYS = {"type", "text", "value", "label"}


def parse_json(text: str, syntax: str = "this is not JSON") -> Any:
    """Numbers with a point become `Decimal`s, which keep their digits. NaN becomes None."""
    try:
        value = _DECODER.decode(text.lstrip("\ufeff"))
    except RecursionError:
        raise UserError(_TOO_DEEP) from None
    except (ValueError, ArithmeticError) as error:
        raise UserError(f"{syntax} ({first_line(error)})") from None
    return check_nesting(value) if text.count("[") + text.count("{") >= MAX_NESTING else value


def check_nesting(value: Any, depth: int = 1) -> Any:
    if isinstance(value, list | dict):
        if depth > MAX_NESTING:
            raise UserError(_TOO_DEEP)
        for inner in value.values() if isinstance(value, dict) else value:
            check_nesting(inner, depth + 1)
    return value


def line_row(number: int, line: str) -> Row:
    try:
        return _row(number, parse_json(line, "JSON Lines needs one whole object on each line"))
    except UserError as error:
        return Row(number, [], [], str(error))


def line_rows(lines: Iterator[str]) -> Iterator[Row]:
    return (line_row(i, line) for i, line in enumerate(lines, 1) if not NO_DATA.fullmatch(line))


def is_one_row(lines: list[str]) -> bool:
    """Whether a file's lines are a single one, which is a row and holds no rows."""
    values = line_row(1, lines[0]).values
    holds_rows = _are_keyed(values) or any(x and type(x) is list and _is_row(x[0]) for x in values)
    return len(lines) == 1 and lines[0].rstrip().endswith("}") and not holds_rows


def nested(rows: Iterator[Row], path: str) -> Iterator[Row]:
    """Replaces each row by the rows at a path inside it, if there is a path."""
    for row in rows:
        fields = dict(zip(row.keys, row.values, strict=False)) if path else None
        inside = (_row(row.number, each) for each in _inside(fields, path.split("."), {}))
        yield from inside if fields else [row]


def document_rows(file: File) -> Iterator[Row]:
    fields, lists = _outline(file, fsspec.url_to_fs(file.path)[0].ukey(file.path))
    if len(lists) > 1 and not file.rows:
        raise UserError(f"{file.path} has rows under {listed(lists)}. Name one with --rows.")
    columns = list(fields.values())
    if _are_keyed(columns) and all(key.isdigit() for each in columns for key in each):  # pandas'.
        fields = {"": [{name: x.get(i) for name, x in fields.items()} for i in columns[0]]}
    top = fields.get("") or fields | {key: items(file, key) for key in lists} or items(file)
    path = file.rows.split(".") if file.rows else lists
    yield from map(_row, itertools.count(1), _inside(top, path, {}))


def items(file: File, key: str | None = None) -> Iterator[Any]:
    """Streams the values at the top of a JSON text, or only those under one key."""
    return (value for own, _, value in _parts(file) if key in (None, own))


@functools.lru_cache(maxsize=2)
def _outline(file: File, version: str) -> tuple[dict[str, Any], list[str]]:
    """Returns a wrapper's other fields and the keys of its lists of rows, if the text is one."""
    fields, lists = dict[str, Any](), dict[str, None]()
    for key, is_item, value in _parts(file):
        if not key or (len(fields) == 100 and _are_keyed([*fields.values()])):
            return {}, []
        if not is_item:
            fields[key] = value
        elif key in lists or _is_row(value):
            lists[key] = None
        else:
            fields.setdefault(key, []).append(value)
    return fields, list(lists)


def _is_row(value: Any) -> bool:
    """Whether an item of a list is an object, and not a turn, a part or an answer of one row."""
    keys = set(value) if isinstance(value, dict) else set()
    return not (keys & {"role", "from", "answer_start"} or keys <= _PART_KEYS)


def _are_keyed(values: list[Any]) -> bool:
    return len(values) > 1 and all(isinstance(value, dict) for value in values)


def _inside(value: Any, path: list[str], around: dict, is_item: bool = False) -> Iterator[Any]:
    """Yields the objects at a path, each with the fields of those around it, or else an error."""
    fields = {column_key(k): x for k, x in value.items()} if isinstance(value, dict) else {}
    if path and (inner := fields.pop(column_key(path[0]), None)) is not None:
        others = {key: x for key, x in fields.items() if not isinstance(x, Iterator)}
        yield from _inside(inner, path[1:], around | others)
    elif not is_item and (isinstance(value, list | Iterator) or _are_keyed([*fields.values()])):
        for each in fields.values() or value:
            yield from _inside(each, path, around, is_item=True)
    elif path:
        yield UserError(f"--rows names {path[0]!r}, and the fields there are {listed([*fields])}")
    else:
        yield {k: x for k, x in around.items() if k not in fields} | value if fields else value


def _row(number: int, value: Any) -> Row:
    if isinstance(value, dict):
        return Row(number, list(map(column_key, value)), list(value.values()))
    return Row(number, [], [], str(value) if type(value) is UserError else "the row is no object")


def _parts(file: File) -> Iterator[tuple[str, bool, Any]]:
    """Streams the top array's items, or the top object's values and the items of its arrays.

    Yields (key, whether it is an item, value). In a top array, the key is empty.
    """
    size = count = 0

    def pieces() -> Iterator[bytes]:
        nonlocal size
        was_split = False  # A piece of a very long line may lie inside a string.
        for line in streams.read_lines(file):
            if (size := size + len(line)) > max(MAX_JSON_PART, file.longest_row):
                raise ValueError(f"the row is over the limit of {MAX_JSON_PART:,} characters")
            is_piece, was_split = was_split, not line.endswith(("\n", "\r"))
            if is_piece or not NO_DATA.fullmatch(line):
                yield (_NAN.sub("null", line) if "NaN" in line else line).encode()

    def members() -> Iterator[tuple[str, str, Any]]:
        """Yields the key and the first event of each value in the open array or object."""
        for event, value in iter(events.__next__, ("end_array", None)):
            if event == "end_map":
                return
            yield (value, *next(events)) if event == "map_key" else ("", event, value)

    def built(event: str, value: Any, depth: int = 1) -> Any:
        if event not in ("start_map", "start_array"):
            return value
        if depth > MAX_NESTING:
            raise ValueError(_TOO_DEEP)
        pairs = [(key, built(event, value, depth + 1)) for key, event, value in members()]
        return _object(pairs) if event == "start_map" else [inner for _, inner in pairs]

    try:
        first = next(events := ijson.basic_parse(ijson.from_iter(pieces())))
        for key, *start in members() if first[0] == "start_map" else [("", *first)]:
            is_array = start[0] == "start_array"
            for _, event, value in members() if is_array else [("", *start)]:
                yield key, is_array, built(event, value)
                size, count = 0, count + 1
        next(events, None)  # Fails if the text goes on.
    except (ijson.JSONError, ValueError, ArithmeticError) as error:
        cause = streams.NOT_UTF_8 if isinstance(error, UnicodeError) else first_line(error)
        if isinstance(error, ijson.JSONError):
            cause = f"this is not valid JSON ({cause})"
        raise UserError(f"{file.path}, row {count + 1}: {cause.rstrip('.')}.") from None


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(fields := dict(pairs)) < len(pairs):
        ((twice, _),) = Counter(key for key, _ in pairs).most_common(1)
        raise ValueError(f"an object has two keys named {twice[:60]!r}; keep one")
    return fields


_HOOKS: Any = {"object_pairs_hook": _object, "parse_float": Decimal, "parse_constant": {}.get}
_DECODER = json.JSONDecoder(**_HOOKS)
