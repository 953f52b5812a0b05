"""A model may think before it answers, between `<think>` and `</think>`. That is not scored."""

import re
from typing import NamedTuple

OPENS, CLOSES = "<think>", "</think>"
_MARK = re.compile(f"({OPENS}|{CLOSES})")


class Reply(NamedTuple):
    answer: str
    thought: str | None  # None if there is no block.


def split_thought(text: str) -> Reply:
    """An unclosed thought runs to the end. One that was never opened began in the prompt."""
    first, *rest = _MARK.split(text)
    if not rest:
        return Reply(text, None)
    marks = [OPENS if rest[0] == CLOSES else CLOSES, *rest[::2]]
    parts = list(zip(marks, [first, *rest[1::2]], strict=True))
    answer = "".join(part for mark, part in parts if mark == CLOSES)
    thoughts = (part.strip() for mark, part in parts if mark == OPENS)
    return Reply(answer.lstrip("\n"), "\n".join(filter(None, thoughts)))
