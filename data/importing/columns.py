"""Finds a file's prompt and response columns by name. An ambiguous choice is an error."""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

from ...common.errors import UserError
from ..conversations import holds_turns
from .formats.headers import FULL_MARKS
from .formats.rows import Row, column_advice, column_key, listed

# The second tuple's names are used only if the file has none from the first. For example, next to
# a `prompt` column, a `source` column only says where the row came from.
_PROMPTS = (
    ("prompt", "question", "instruction", "input", "inputs", "query", "problem"),
    ("source", "src", "text", "context", "document", "article", "dialogue", "conversation", "user"),
)
_RESPONSES = (
    ("response", "completion", "answer", "answers", "output", "target", "targets", "solution"),
    ("reference", "references", "responses", "outputs", "tgt", "summary", "assistant"),
)
_CONVERSATIONS = ("messages", "conversations", "conversation")
_SYSTEMS = ("system", "system_prompt", "system_message")
_NESTED = (
    ", and name a field inside a column as COLUMN.FIELD. JSON needs an object for each example, "
    "with at most an array around them, as pandas writes with orient='records'"
)


class NoReadingError(UserError):
    """This row lacks a needed column, but another row may have it."""


class Columns(NamedTuple):
    """The columns chosen for a file. If `response` is None, a conversation holds the answers."""

    prompt: tuple[str, ...]  # Joined by a blank line. A row may lack all but the first.
    response: str | None
    system: tuple[str, ...]
    conversation: bool


@dataclasses.dataclass(frozen=True)
class Wanted:
    """What the task and the user ask for.

    Attributes:
      features: the task's own column names, which take priority over the usual ones.
      prompt, response: the columns that the user named, if any. `prompt` may list several.
    """

    features: tuple[str, str] = ("prompt", "response")
    prompt: str = ""
    response: str = ""
    need_answers: bool = True

    @property
    def named(self) -> bool:
        return bool(self.prompt or self.response)

    def rate(self, keys: list[str]) -> int:
        """Scores how much a line's cells look like the header, from 0 to `FULL_MARKS`."""
        prompt, response = bool(self._prompts(keys)), bool(self._responses(keys))
        if prompt and response:
            return FULL_MARKS
        turns = not set(keys).isdisjoint(_CONVERSATIONS) and (prompt or not self.prompt)
        if turns or (prompt and not self.need_answers):
            return FULL_MARKS - 1
        return int(prompt or response)

    def choose(self, row: Row) -> Columns:
        keys = row.keys
        for name in filter(None, (*self._named_prompts(keys), column_key(self.response))):
            if name not in keys:
                raise NoReadingError(_advice(f"there is no column {name!r}", row))
        chats = [key for key, value in zip(keys, row.values, strict=False) if holds_turns(value)]
        prompts, responses = self._prompts(keys), self._responses(keys)

        if self.prompt:
            whole = prompts[0][0] in chats and (prompts[0][0] in _CONVERSATIONS or not responses)
            chats = [prompts[0][0]] if whole else []
        else:
            chats = [key for key in chats if key in _CONVERSATIONS]
        prompts = [prompt for prompt in prompts if prompt[0] not in chats]
        if chats and self.response:  # Its turns are then only the prompt.
            prompts, chats = prompts or [(key,) for key in chats], []
        if chats:
            # A `prompt` with no response beside it only repeats the first turn.
            rivals = [prompt[0] for prompt in prompts if responses]
            chat = _only("prompt", chats + rivals, row)
            return Columns((chat,), None, _SYSTEMS, conversation=True)

        first = _only(self.features[0], [prompt[0] for prompt in prompts], row)
        response = _only(self.features[1], responses, row) if self.need_answers else None
        if first == response:
            raise UserError(_advice(f"{first!r} cannot be the prompt and the response", row))
        prompt = tuple(name for name in prompts[0] if name != response)
        system = tuple(name for name in _SYSTEMS if name not in (*prompt, response))
        return Columns(prompt, response, system, conversation=False)

    def _named_prompts(self, keys: list[str]) -> tuple[str, ...]:
        whole = column_key(self.prompt)
        return tuple(filter(None, [whole] if whole in keys else map(column_key, whole.split(","))))

    def _prompts(self, keys: list[str]) -> list[tuple[str, ...]]:
        """Returns each candidate prompt, as a tuple of the columns that make it up."""
        if named := self._named_prompts(keys):
            return [named] if named[0] in keys else []
        free = [key for key in keys if not self.response or key != column_key(self.response)]
        found = _best(free, self.features[0], _PROMPTS)
        if "instruction" in found:  # Alpaca's `input` is what the instruction is about.
            found = [name for name in found if name != "input"]
        extras = {"instruction": ("input", "context"), "context": ()}
        return [(name, *extras.get(name, ("context",))) for name in found]

    def _responses(self, keys: list[str]) -> list[str]:
        if named := column_key(self.response):
            return [named] if named in keys else []
        taken = self._named_prompts(keys)
        return _best([key for key in keys if key not in taken], self.features[1], _RESPONSES)


def _best(keys: list[str], feature: str, ranks: Sequence[tuple[str, ...]]) -> list[str]:
    own = () if feature == ranks[0][0] else (column_key(feature),)
    return next(filter(None, ([n for n in rank if n in keys] for rank in (own, *ranks))), [])


def _only(role: str, names: list[str], row: Row) -> str:
    if not names:
        raise NoReadingError(_advice(f"no column has a usual name for the {role}", row))
    if len(names) > 1:
        raise UserError(_advice(f"the {role} could be {listed(names, ' or ')}", row))
    return names[0]


def _advice(cause: str, row: Row) -> str:
    nested = any(isinstance(value, dict | list) for value in row.values)
    named = [key for key in row.keys if key]
    return f"{cause}. {column_advice(named)}{_NESTED if nested else ''}"
