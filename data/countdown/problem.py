"""A problem, and its text: the numbers and then the target, as in `15,44,79,50`."""

import re
from typing import NamedTuple

from ...common.errors import UserError

MAX_NUMBERS = 6  # As in the television game. A seventh would multiply the search by 84.
MAX_VALUE = 1000  # The product of six such numbers still fits 64 bits.

_SEPARATORS = re.compile(r"\s*[,;]\s*|\s+")
_WHOLE = re.compile(r"[0-9]{1,9}(\.0*)?")  # A spreadsheet may write 44 as 44.0.


class Problem(NamedTuple):
    numbers: tuple[int, ...]
    target: int

    def __str__(self) -> str:
        return ",".join(map(str, (*self.numbers, self.target)))

    @classmethod
    def of(cls, values: list[int]) -> "Problem":
        """Builds a problem from a list of its numbers followed by its target."""
        if not 2 <= len(values) - 1 <= MAX_NUMBERS:
            raise UserError(
                f"a problem has 2 to {MAX_NUMBERS} numbers and a target, not {len(values)} in all"
            )
        if not all(1 <= value <= MAX_VALUE for value in values):
            raise UserError(f"a problem's numbers and target must lie from 1 to {MAX_VALUE}")
        return cls(tuple(values[:-1]), values[-1])

    @classmethod
    def parse(cls, text: str) -> "Problem":
        return cls.of(whole_numbers(text))


def whole_numbers(text: str) -> list[int]:
    """Parses integers separated by commas, semicolons or spaces, with or without brackets."""
    words = _SEPARATORS.split(text.strip().strip("[]()").strip())
    if wrong := [word for word in words if not _WHOLE.fullmatch(word)]:
        fault = f"{wrong[0][:40]!r} is not a whole number"
        raise UserError(fault if wrong[0] else "a number is missing")
    return [int(word.partition(".")[0]) for word in words]
