"""Rows out of files.

A `Format` is chosen by a file's suffix. Any other file is lines of text, which people name
carelessly, so CSV and JSON Lines are told apart by their content.
"""

from collections.abc import Callable, Iterator

from ...common.plugins import find_in
from .lines import require_file
from .rows import Format, Row


def read_rows(path: str) -> Iterator[Row] | None:
    """The rows of a file whose suffix a format claims, and None for any other."""
    if (found := _format_of(path)) is None:
        return None
    require_file(path)
    return found.read(path)


def places_in(path: str) -> Callable[[int], str]:
    """Names a numbered place in a file, for messages."""
    unit = "row" if _format_of(path) else "line"
    return lambda number: f"{path}, {unit} {number}"


def _format_of(path: str) -> Format | None:
    name = str(path).lower()
    return next((f for f in find_in(__name__, "FORMAT") if name.endswith(f.suffixes)), None)
