"""JSON Lines."""

import json
from typing import Any

from ...common.errors import UserError
from .rows import column_key

_NOT_JSON_LINES = "JSON Lines needs one whole object on each line, with no array around them"


def json_row(line: str) -> tuple[list[str], list[Any]]:
    """The keys and values of one line's object. Numbers keep their spelling, as strings."""
    try:
        pairs = json.loads(line, object_pairs_hook=tuple, parse_int=str, parse_float=str)
    except (ValueError, RecursionError) as error:
        raise UserError(f"{_NOT_JSON_LINES} ({error})") from None
    if not isinstance(pairs, tuple):
        raise UserError(_NOT_JSON_LINES)
    return [column_key(key) for key, _ in pairs], [value for _, value in pairs]
