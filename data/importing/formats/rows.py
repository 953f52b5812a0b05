"""Rows with named columns: what every format gives, and every task reads."""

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
    keys: list[str]  # Each from `column_key`.
    values: list[Any]  # Text, lists, dicts, or None where there is none. A number is its spelling.
    fault: str = ""  # Why this row cannot be read, although later ones can.
    flat: bool = False  # A table's, in whose cells even a list is text.


@dataclasses.dataclass(frozen=True, kw_only=True)
class Format:
    """A module in this folder that sets `FORMAT` to one of these is found without more ado.

    Attributes:
      suffixes: the endings of its files' names, in lower case.
      read: streams a file's rows, and raises `UserError` for a file that is damaged.
    """

    suffixes: tuple[str, ...]
    read: Callable[[str], Iterator[Row]]


@dataclasses.dataclass
class Usage:
    """What a reader has made of a file so far, for `convert` to tell the user."""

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


@functools.lru_cache(maxsize=64)
def column_key(name: str) -> str:
    """A header or JSON key, whatever its case, quotes and spacing."""
    return re.sub(r"[\s_-]+", "_", name.strip(" \t\r\n\"'#\ufeff\xa0").lower())


def find_column(keys: list[str], names: tuple[str, ...]) -> int | None:
    """The column with the earliest of `names` that is there."""
    for name in names:
        if name in keys:
            if keys.count(name) > 1:
                raise UserError(f"there are {keys.count(name)} columns named {name!r}; keep one")
            return keys.index(name)
    return None


def check_nesting(values: list[Any]) -> None:
    for _ in range(MAX_NESTING):
        nested = (x.values() if type(x) is dict else x for x in values if type(x) in (list, dict))
        if not (values := [inner for each in nested for inner in each]):
            return
    raise too_deep()


def too_deep() -> UserError:
    return UserError(f"its lists and objects are nested over the limit of {MAX_NESTING} levels")
