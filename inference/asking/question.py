"""An admitted prompt, which knows how to read its answer's tokens."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import NamedTuple

from ...data.thoughts import Reply
from ...data.tokenizing.replies import without_partial
from ...model.engine.requests import Completion, Request

type Decode = Callable[[Sequence[int]], Reply]


class Answer(NamedTuple):
    text: str
    thought: str | None
    finish_reason: str | None  # "stop" or "length". It is None while more may come.
    tokens: int  # Without the stop token.


@dataclasses.dataclass(frozen=True, kw_only=True)
class Question:
    """The engine's request, and how its tokens become text.

    Attributes:
      decode, decode_unfinished: as in `Replies`.
      given: how many of the answer's first tokens the user wrote.
      is_complete: the task's method of that name.
      usual_form: gives a finished text the task's usual form. Such an answer comes in one piece.
    """

    request: Request
    decode: Decode
    decode_unfinished: Decode
    stop: Sequence[str] = ()
    given: int = 0
    is_complete: Callable[[str], bool]
    usual_form: Callable[[str, bool], str] | None = None

    def asked(self, draw: int = 0, *, traced: bool = False) -> Request:
        ends = self._has_stop_string if self.stop else None
        return dataclasses.replace(self.request, draw=draw, traced=traced, ends=ends)

    def answer(self, done: Completion) -> Answer:
        text, thought = self.decode(tokens := done.tokens[self.given :])
        text = self._before_stop(text)
        is_finished = done.stopped or self.is_complete(text)
        if self.usual_form:
            text = self.usual_form(text, is_finished)
        return Answer(text, thought, "stop" if is_finished else "length", len(tokens))

    def so_far(self, done: Completion) -> Answer:
        """Returns as much of an unfinished answer as is sure to begin the finished one."""
        text, thought = self.decode_unfinished(tokens := done.tokens[self.given :])
        text = "" if self.usual_form else without_partial(self._before_stop(text), self.stop)
        return Answer(text, thought, None, len(tokens))

    def _has_stop_string(self, tokens: Sequence[int]) -> bool:
        text = self.decode(tokens[self.given :]).answer
        return any(stop in text for stop in self.stop)

    def _before_stop(self, text: str) -> str:
        return text[: min((text.index(stop) for stop in self.stop if stop in text), default=None)]
