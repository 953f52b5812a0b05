"""Finds a file's prompt and response columns by name. An ambiguous choice is an error."""

import dataclasses
import re
from typing import NamedTuple

from ...common.errors import UserError
from ..conversations import holds_turns, is_turns, role_of
from .formats.headers import FULL_MARKS
from .formats.rows import Row, column_advice, column_key, listed

# The second tuple's names are used only if the file has none from the first. For example, next to
# a `prompt` column, a `source` column only says where the row came from.
PROMPTS = (
    ("prompt", "question", "instruction", "input", "inputs", "query", "problem"),
    ("source", "src", "text", "context", "document", "article", "dialogue", "conversation", "user"),
)
RESPONSES = (
    ("response", "completion", "answer", "answers", "output", "target", "targets", "solution"),
    ("reference", "references", "responses", "outputs", "tgt", "summary", "assistant"),
    ("chosen", "answerkey", "answer_key"),
)
CHOICES = ("choices", "options", "endings")
_AFTER_PROMPT = ("context", "passage", *CHOICES)
OPTION = re.compile(r"(option|choice|op|ending|answer|sol)_?[a-j0-9]|[a-d]")
_CONVERSATIONS = ("messages", "conversations", "conversation")
_SYSTEMS = ("system", "system_prompt", "system_message")
_CONTEXT = dict.fromkeys(_SYSTEMS, "system") | {"history": "earlier turns"}


class Columns(NamedTuple):
    """The columns chosen for a file. If `response` is None, a conversation holds the answers."""

    main: str  # The one of `prompt` that every row must have.
    prompt: tuple[str, ...]  # Joined by a blank line.
    response: str | None
    conversation: bool  # Whether `main` is a list of turns.
    roles: dict[str, str]  # Of every column that is read, if a row has it.


@dataclasses.dataclass(frozen=True)
class Wanted:
    """The task's own column names, which come before the usual ones, and those the user named."""

    features: tuple[str, str] = ("prompt", "response")
    prompt: str = ""  # It may list several.
    response: str = ""
    need_answers: bool = True

    @property
    def named(self) -> list[str]:
        return list(filter(None, map(column_key, [*self.prompt.split(","), self.response])))

    def rate(self, keys: list[str]) -> int:
        """Scores how much a line's cells look like the header, from 0 to `FULL_MARKS`."""
        prompt, response = bool(self._prompts(keys)), bool(self._responses(keys))
        turns = not set(keys).isdisjoint(_CONVERSATIONS) and (prompt or not self.prompt)
        if prompt and response:
            return FULL_MARKS
        return FULL_MARKS - 1 if turns or (prompt and not self.need_answers) else prompt + response

    def choose(self, row: Row) -> Columns:
        keys, named = row.keys, self._named_prompts(row.keys)
        for name in filter(None, (*named, column_key(self.response))):
            if name not in keys:
                raise _refusal(f"there is no column {name!r}", row)
        prompts, responses = self._prompts(keys), self._responses(keys)
        chats = [key for key in named[:1] or _CONVERSATIONS if holds_turns(row.get(key))]
        chats = [key for key in chats if key in _CONVERSATIONS or not responses]
        prompts = [key for key in prompts if key not in chats]
        # With a response beside them, turns that end in the user's are only the prompt.
        lists = filter(is_turns, map(row.get, chats))
        asks = responses and any(role_of(turns[-1]) == "user" for turns in lists)
        if chats and not (self.response or asks):
            # A `prompt` with no response beside it only repeats the first turn.
            chat = _only("prompt", chats + (prompts if responses else []), row)
            return Columns(chat, (chat,), None, True, _CONTEXT | {chat: "turns"})

        main = _only(self.features[0], prompts or chats, row)
        response = _only(self.features[1], responses, row) if self.need_answers else None
        if main == response:
            raise _refusal(f"{main!r} cannot be the prompt and the response", row)
        after = ("input", *_AFTER_PROMPT) if main == "instruction" else _AFTER_PROMPT
        story = "body" in keys[: keys.index(main)]  # A body that comes first leads up to it.
        usual = ("body", main, *after) if story else (main, "body", *after)
        prompt = tuple(name for name in dict.fromkeys(named or usual) if name != response)
        roles = dict.fromkeys(prompt, "prompt") | ({response: "response"} if response else {})
        roles |= {name: role for name, role in _CONTEXT.items() if name not in roles}
        return Columns(main, prompt, response, main in chats, roles)

    def _named_prompts(self, keys: list[str]) -> tuple[str, ...]:
        whole = column_key(self.prompt)
        return tuple(filter(None, [whole] if whole in keys else map(column_key, whole.split(","))))

    def _prompts(self, keys: list[str]) -> list[str]:
        if named := self._named_prompts(keys):
            return [name for name in named[:1] if name in keys]
        free = [key for key in keys if not self.response or key != column_key(self.response)]
        found = _best(free, self.features[0], PROMPTS)
        # Alpaca's `input` is what the instruction is about.
        return [name for name in found if name != "input" or "instruction" not in found]

    def _responses(self, keys: list[str]) -> list[str]:
        if named := column_key(self.response):
            return [named] if named in keys else []
        taken = self._named_prompts(keys)
        return _best([key for key in keys if key not in taken], self.features[1], RESPONSES)


def _best(keys: list[str], feature: str, ranks: tuple[tuple[str, ...], ...]) -> list[str]:
    own = () if feature == ranks[0][0] else (column_key(feature),)
    return next(filter(None, ([n for n in rank if n in keys] for rank in (own, *ranks))), [])


def _only(role: str, names: list[str], row: Row) -> str:
    if len(names) > 1:
        raise _refusal(f"the {role} could be {listed(names, ' or ')}", row)
    if not names:
        raise _refusal(f"no column has a usual name for the {role}", row)
    return names[0]


def _refusal(cause: str, row: Row) -> UserError:
    more = ". If the table has no header, give numbers, from 1" if row.flat else ""
    if any(isinstance(value, dict | list) for value in row.values):
        more = ", a field in a column as COLUMN.FIELD, and nested rows with --rows=FIELD.FIELD"
    return UserError(f"{cause}. {column_advice(row.keys)}{more}")
