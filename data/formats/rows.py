"""Rows with named columns: what every format gives, and every task reads."""

import dataclasses
import re
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from ...common.errors import UserError


class Row(NamedTuple):
    number: int  # Counted from 1, for messages.
    keys: list[str]  # Each from `column_key`.
    values: list[Any]  # Text, lists, or None where there is none. A number is its spelling.


@dataclasses.dataclass(frozen=True, kw_only=True)
class Format:
    """A module in this folder that sets `FORMAT` to one of these is found without more ado.

    Attributes:
      suffixes: the endings of its files' names, in lower case.
      read: streams a file's rows, and raises `UserError` for a file that is damaged.
    """

    suffixes: tuple[str, ...]
    read: Callable[[str], Iterator[Row]]


def column_key(name: str) -> str:
    """A header or JSON key, whatever its case, quotes and spacing."""
    return re.sub(r"[\s_-]+", "_", name.strip(" \t\r\n\"'#\ufeff\xa0").lower())


def find_column(keys: list[str], names: tuple[str, ...]) -> int | None:
    """The column with the earliest of `names` that is there."""
    for name in names:
        if keys.count(name) > 1:
            raise UserError(f"there are {keys.count(name)} columns named {name!r}; keep one")
        if name in keys:
            return keys.index(name)
    return None
