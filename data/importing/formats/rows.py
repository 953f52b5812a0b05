"""Rows with named columns, which every file format yields and every task reads."""

import dataclasses
import functools
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from ....common.errors import UserError
from ....common.limits import MAX_RECORD_BYTES

_TESTS = "(test|dev|val|valid|eval|h[eo]ld.?out)(ing|set|data|mini|u?ation)?"
HELD_OUT = re.compile(f"(?<![a-z]){_TESTS}(?![a-z])", re.IGNORECASE)
_LISTED = 30


class FileError(UserError):
    """A row shows that the whole file is misread, so skipping that row would not help."""


class File(NamedTuple):
    """A user's file, with the flags `--rows` and `--encoding`."""

    path: str
    rows: str = ""
    encoding: str = ""
    longest_row: int = MAX_RECORD_BYTES  # In characters.


class Row(NamedTuple):
    number: int  # Counted from 1, for messages.
    keys: list[str]  # The column names, normalised by `column_key`.
    values: list[Any]  # Text, numbers, lists, dicts, or None if missing.
    fault: str = ""  # Why this row cannot be read, although later ones can.
    flat: bool = False  # True for a table's row, where even a list is stored as text.

    def first_of(self, names: Iterable[str]) -> str | None:
        return next((name for name in names if name in self.keys), None)

    def get(self, name: str | None) -> Any:
        if name not in self.keys:
            return None
        if self.keys.count(name) > 1:
            raise UserError(f"there are several columns named {name!r}; keep one")
        return self.values[index] if (index := self.keys.index(name)) < len(self.values) else None


@dataclasses.dataclass(frozen=True, kw_only=True)
class Format:
    """A file format. To add one, put a module in this folder that sets `FORMAT` to an instance.

    Attributes:
      suffixes: the endings of its files' names, in lower case.
      read: streams the rows at a path, and raises `UserError` for a file that is damaged.
      lines: in place of `read`, gives a table whose header is still to be found, as lines of CSV.
    """

    suffixes: tuple[str, ...]
    read: Callable[[str], Iterator[Row]] | None = None
    lines: Callable[[File], Iterator[str]] | None = None


@dataclasses.dataclass
class Usage:
    """Tracks which columns a reader has used or left out, so that `convert` can report them."""

    used: dict[str, str] = dataclasses.field(default_factory=dict)  # Each column's role.
    seen: dict[str, None] = dataclasses.field(default_factory=dict)  # An ordered set.
    notes: set[str] = dataclasses.field(default_factory=set)
    held_out: set[int] = dataclasses.field(default_factory=set)  # Rows that a `split` column marks.

    def see(self, keys: Iterable[str]) -> None:
        if len(self.seen) <= _LISTED:
            self.seen.update(dict.fromkeys(keys))

    def note_title(self, last_line: int) -> None:
        if last_line:
            self.notes.add(f"Passed over a title, up to line {last_line}.")

    def see_row(self, row: Row, roles: Mapping[Any, str]) -> None:
        self.see(row.keys)
        self.used |= {key: role for key, role in roles.items() if key in row.keys}
        key = row.first_of(("split", "data_split", "dataset_split"))
        is_split = key and self.used.setdefault(key, "split") == "split"
        if is_split and HELD_OUT.search(str(row.get(key))):
            self.held_out.add(row.number)

    @property
    def left_out(self) -> list[str]:
        return [key for key in self.seen if key and key not in self.used]

    def __str__(self) -> str:
        roles = {r: [k for k in self.used if self.used[k] == r] for r in self.used.values()}
        used = "; ".join(f"{role} from {listed(keys, ' + ')}" for role, keys in roles.items())
        left, notes = listed(self.left_out) or "no column", sorted(self.notes)
        return " ".join([f"{used}. Left out: {left}." if used else "no columns.", *notes])


class Content(NamedTuple):
    """A file's parsed `rows`, or its raw `lines` if it is text that is still to be parsed."""

    path: str
    usage: Usage
    rows: Iterator[Row] | None
    lines: Iterator[str] = iter(())
    unit: str = "row"
    longest_row: int = MAX_RECORD_BYTES

    def place(self, number: int) -> str:
        return f"{self.path}, {self.unit} {number}"


def listed(keys: list[str], separator: str = ", ") -> str:
    more = ["…"] if len(keys) > _LISTED else []
    return separator.join([repr(key[:60]) for key in keys[:_LISTED]] + more)


def column_advice(keys: list[str]) -> str:
    flags = "--prompt_column, which must list all parts of the question, and --response_column"
    return f"The columns are {listed(list(filter(None, keys)))}. Choose with {flags}"


@functools.lru_cache(maxsize=64)
def column_key(name: str) -> str:
    """Normalises a column name or JSON key, so that case, quotes and spacing do not matter."""
    return re.sub(r"[\s_-]+", "_", name.strip(" \t\r\n\"'#\ufeff\xa0").lower())
