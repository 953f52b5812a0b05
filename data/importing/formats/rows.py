"""Rows with named columns, which every file format yields and every task reads."""

import dataclasses
import functools
import re
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

from ....common.errors import UserError
from ....common.limits import MAX_NESTING

_LISTED = 30


class Row(NamedTuple):
    number: int  # Counted from 1, for messages.
    keys: list[str]  # The column names, normalised by `column_key`.
    values: list[Any]  # Text, lists, dicts, or None if missing. Numbers are kept as text.
    fault: str = ""  # Why this row cannot be read, although later ones can.
    flat: bool = False  # True for a CSV or TSV row, where even a list is stored as text.


@dataclasses.dataclass(frozen=True, kw_only=True)
class Format:
    """A file format. To add one, put a module in this folder that sets `FORMAT` to an instance.

    Attributes:
      suffixes: the endings of its files' names, in lower case.
      read: streams a file's rows, and raises `UserError` for a file that is damaged.
    """

    suffixes: tuple[str, ...]
    read: Callable[[str], Iterator[Row]]


@dataclasses.dataclass
class Usage:
    """Tracks which columns a reader has used or left out, so that `convert` can report them."""

    used: dict[str, str] = dataclasses.field(default_factory=dict)  # Each column's role.
    seen: dict[str, None] = dataclasses.field(default_factory=dict)  # An ordered set.
    notes: dict[str, None] = dataclasses.field(default_factory=dict)

    def see(self, keys: Iterable[str]) -> None:
        if len(self.seen) <= _LISTED:
            self.seen.update(dict.fromkeys(keys))

    @property
    def left_out(self) -> list[str]:
        return [key for key in self.seen if key and key not in self.used]

    def __str__(self) -> str:
        roles = {
            role: [k for k, r in self.used.items() if r == role] for role in self.used.values()
        }
        used = "; ".join(f"{role} from {listed(keys, ' + ')}" for role, keys in roles.items())
        left = listed(self.left_out) or "no column"
        return " ".join([f"{used}. Left out: {left}." if used else "no columns.", *self.notes])


def listed(keys: list[str], separator: str = ", ") -> str:
    more = ["…"] if len(keys) > _LISTED else []
    return separator.join([repr(key[:60]) for key in keys[:_LISTED]] + more)


def column_advice(keys: list[str]) -> str:
    return f"The columns are {listed(keys)}. Choose with --prompt_column and --response_column"


@functools.lru_cache(maxsize=64)
def column_key(name: str) -> str:
    """Normalises a column name or JSON key, so that case, quotes and spacing do not matter."""
    return re.sub(r"[\s_-]+", "_", name.strip(" \t\r\n\"'#\ufeff\xa0").lower())


def find_column(keys: list[str], names: tuple[str, ...]) -> int | None:
    """Returns the index of the column that matches the earliest of `names`, or None."""
    for name in names:
        if name in keys:
            if keys.count(name) > 1:
                raise UserError(f"there are {keys.count(name)} columns named {name!r}; keep one")
            return keys.index(name)
    return None


def too_deep() -> UserError:
    return UserError(f"its lists and objects are nested over the limit of {MAX_NESTING} levels")
