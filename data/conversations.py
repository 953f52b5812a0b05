"""Parses conversations in the common chat formats, such as OpenAI's and ShareGPT's."""

import json
import re
from typing import Any, NamedTuple

from ..common.errors import UserError
from ..common.limits import MAX_TURNS
from .importing.formats.json_rows import parse_json
from .importing.formats.rows import Usage

ROLES = ("system", "user", "assistant")
_SPELLINGS = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "model", "chatgpt", "bard", "bing"), "assistant"),
}
_ARRAY = re.compile(r"\s*\[\s*[{\]]")
_TEXT_PARTS = ("text", "input_text", "output_text")
_TOOLS = ("tool", "function", "function_call", "function_response", "observation", "ipython")
_READ = {"role", "from", "content", "value", "weight"}
MEDIA = ("image", "images", "audio", "audios", "video", "videos")


class Turn(NamedTuple):
    role: str  # One of `ROLES`.
    content: str


type Turns = tuple[Turn, ...]


def transcript(turns: Turns) -> str:
    """Formats turns as `role: text` paragraphs. A single turn gives just its text."""
    return "\n\n".join(f"{role}: {text}" if len(turns) > 1 else text for role, text in turns)


def holds_turns(value: Any) -> bool:
    """Whether a value could be a conversation: a list, or a JSON array in a table's cell."""
    return isinstance(value, list) or (isinstance(value, str) and bool(_ARRAY.match(value)))


def is_turns(value: Any) -> bool:
    """Whether a value is clearly a conversation: a list whose first item names a role."""
    first = value[0] if isinstance(value, list) and value else None
    return isinstance(first, dict) and ("role" in first or "from" in first)


def parse_cell(text: str, column: str) -> Any:
    try:
        return parse_json(text)
    except json.JSONDecodeError as error:
        raise UserError(
            f"the {column!r} is not JSON ({error.msg}). pandas writes lists and objects into a "
            "table in Python's spelling, so save it as JSON Lines or Parquet instead"
        ) from None


def read_turns(value: Any, column: str, usage: Usage) -> list[tuple[Turn, bool]]:
    """Returns each turn and whether to train on it. OpenAI's `weight: 0` excludes a turn."""
    value = parse_cell(value, column) if isinstance(value, str) else value
    if isinstance(value, list) and all(isinstance(turn, str) for turn in value):  # As in LIMA.
        value = [{"role": ROLES[1 + i % 2], "content": text} for i, text in enumerate(value)]
    if not isinstance(value, list) or not all(isinstance(turn, dict) for turn in value):
        raise UserError(f"the {column!r} is not a list of turns, each with a role and its content")
    if len(value) > MAX_TURNS:
        raise UserError(
            f"the conversation has {len(value):,} turns, over the limit of {MAX_TURNS:,}"
        )
    turns = []
    for number, fields in enumerate(value, 1):
        try:
            turns.append((_turn(fields), fields.get("weight") not in (0, "0", "0.0")))
        except UserError as error:
            raise UserError(f"turn {number} of the {column!r} {error}") from None
        if not fields.keys() <= _READ:
            usage.see(f"{column}.{key}" for key in fields if fields[key] and key not in _READ)
    return turns


def _turn(fields: dict[str, Any]) -> Turn:
    role = str(fields.get("role") or fields.get("from") or "").strip().lower()
    if role in _TOOLS or fields.get("tool_calls") or fields.get("function_call"):
        raise UserError("is a tool's call or result, and only text can be learnt")
    if role not in _SPELLINGS:
        raise UserError(f"has the role {role[:60]!r}, which is not {', '.join(ROLES)}")
    if len(fields) > 2 and (medium := next(filter(fields.get, MEDIA), None)):
        raise UserError(f"has {medium}, and only text can be learnt")
    content = fields.get("value") if fields.get("content") is None else fields["content"]
    if isinstance(content, list):
        content = "".join(map(text_of_part, content))
    if not isinstance(content, str):
        raise UserError("has no text as its 'content'")
    return Turn(_SPELLINGS[role], content)


def text_of_part(part: Any) -> str:
    if isinstance(part, dict):
        if (kind := part.get("type") or "text") not in _TEXT_PARTS:
            raise UserError(f"has a part of type {str(kind)[:60]!r}, and only text can be learnt")
        part = part.get("text")
    if not isinstance(part, str):
        raise UserError("has a part with no 'text'")
    return part
