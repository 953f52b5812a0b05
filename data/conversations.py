"""Parses conversations in the common chat formats, such as OpenAI's and ShareGPT's."""

import re
from typing import Any, NamedTuple

from ..common.errors import UserError
from ..common.limits import MAX_TURNS
from .importing.formats.json_rows import parse_json
from .importing.formats.rows import Usage

ROLES = ("system", "user", "assistant")
_SPELLINGS = {"developer": "system", "human": "user"}
_SPELLINGS |= dict.fromkeys(("gpt", "model", "chatgpt", "bard", "bing"), "assistant")
_ARRAY = re.compile(r"\s*\[\s*[{\]]")
TEXT_PARTS = ("text", "input_text", "output_text")
_TOOLS = ("tool", "function", "function_call", "function_response", "observation", "ipython")
_WEIGHTS = ("weight", "loss_weight", "train", "loss")  # With 0 or false, a turn is only context.
THOUGHT_KEYS = ("reasoning_content", "reasoning", "thinking")
_READ = {"role", "from", "content", "value", *_WEIGHTS, *THOUGHT_KEYS}
MEDIA = ("image", "images", "audio", "audios", "video", "videos")


class Turn(NamedTuple):
    role: str  # One of `ROLES`.
    content: str


type Turns = tuple[Turn, ...]


class Marked(NamedTuple):
    turn: Turn
    learnt: bool = True
    thought: str = ""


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


def role_of(turn: Any) -> str:
    spelt = turn.get("role") or turn.get("from") if isinstance(turn, dict) else None
    return _SPELLINGS.get(role := str(spelt or "").strip().lower(), role)


def parse_cell(text: str, column: str) -> Any:
    advice = "pandas writes a list in Python's spelling, so save JSON Lines or Parquet instead"
    return parse_json(text, f"the {column!r} is not JSON. {advice}")


def read_turns(value: Any, column: str, usage: Usage) -> list[Marked]:
    value = parse_cell(value, column) if isinstance(value, str) else value
    if isinstance(value, list) and all(type(pair) is list and len(pair) == 2 for pair in value):
        value = [text for pair in value for text in pair]  # Questions and answers, as in Alpaca.
    if isinstance(value, list) and all(isinstance(turn, str) for turn in value):  # As in LIMA.
        value = [{"role": ROLES[1 + i % 2], "content": text} for i, text in enumerate(value)]
    if not isinstance(value, list) or not all(isinstance(turn, dict) for turn in value):
        raise UserError(f"the {column!r} is not a list of turns, each with a role and its content")
    if len(value) > MAX_TURNS:
        raise UserError(f"there are {len(value):,} turns, over the limit of {MAX_TURNS:,}")
    usage.see(f"{column}.{key}" for turn in value for key in turn.keys() - _READ if turn[key])
    return [_turn(turn, f"turn {i} of the {column!r} ") for i, turn in enumerate(value, 1)]


def _turn(fields: dict[str, Any], which: str) -> Marked:
    role = role_of(fields)
    if role in _TOOLS or fields.get("tool_calls") or fields.get("function_call"):
        raise UserError(f"{which}is a tool's call or result, and only text can be learnt")
    if role not in ROLES:
        raise UserError(f"{which}has the role {role[:60]!r}, which is not {', '.join(ROLES)}")
    content = fields.get("value") if fields.get("content") is None else fields["content"]
    if isinstance(content, list):
        content = "".join(text_of_part(part, which) for part in content)
    if not isinstance(content, str):
        raise UserError(f"{which}has no text as its 'content'")
    if medium := next(filter(fields.get, MEDIA), None):
        raise UserError(f"{which}has {medium}, and only text can be learnt")
    learnt = all(fields.get(key) not in (0, "0", "0.0", "false") for key in _WEIGHTS)
    thought = next((x for x in map(fields.get, THOUGHT_KEYS) if x and isinstance(x, str)), "")
    return Marked(Turn(role, content), learnt, thought)


def text_of_part(part: Any, which: str) -> str:
    if isinstance(part, dict):
        if (kind := part.get("type") or "text") not in TEXT_PARTS:
            raise UserError(f"{which}has a part of type {str(kind)[:60]!r}, which is not text")
        part = part.get("value") if part.get("text") is None else part["text"]
    if not isinstance(part, str):
        raise UserError(f"{which}has a part with no 'text'")
    return part
