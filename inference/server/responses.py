"""Writes answers in OpenAI's form, whole or as server-sent events."""

import json
import time
import uuid
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence

from ...common.trees import Json
from ...model.engine.requests import Completion, Update
from ..asking.question import Answer, Question
from .bodies import Body, ChatBody
from .errors import ApiError

type Updates = AsyncIterator[tuple[int, Update]]
type Logprobs = Callable[[Question, Completion | None], Awaitable[Json]]

_NOTHING = Answer("", None, None, 0)


class Responder:
    """Choice `i` is draw `i % n` of question `i // n`."""

    def __init__(
        self, body: Body, model: str, questions: Sequence[Question], echoes: Sequence[str]
    ) -> None:
        self._body, self._questions, self._is_chat = body, questions, isinstance(body, ChatBody)
        self._echoes, self._tokens = echoes, [0] * (len(questions) * body.n)
        asked = questions if body.max_tokens != 0 else ()
        self.requests = [each.asked(draw) for each in asked for draw in range(body.n)]
        kind = "chat.completion.chunk" if body.stream else "chat.completion"
        self._head = {
            "id": f"{'chatcmpl' if self._is_chat else 'cmpl'}-{uuid.uuid4().hex}",
            "object": kind if self._is_chat else "text_completion",
            "created": int(time.time()),
            "model": model,
        }

    async def whole(self, updates: Updates, logprobs: Logprobs | None) -> Json:
        last, choices = {index: update async for index, update in updates}, []
        for index in range(len(self._tokens)):
            update, asked = last.get(index), index // self._body.n
            answer = (
                self._read(index, update)
                if update
                else Answer(self._echoes[asked], None, "length", 0)
            )
            choices.append(choice := self._choice(index, answer, "message"))
            if logprobs:
                done = update.completion if update else None
                choice["logprobs"] = await logprobs(self._questions[asked], done)
        return self._head | {"choices": choices, "usage": self._usage()}

    async def events(self, updates: Updates) -> AsyncIterator[str]:
        """A choice's first event has text, since benchmarks take it for the first token."""
        options, sent = self._body.stream_options, dict[int, Answer]()
        try:
            async for index, update in updates:
                answer, before = self._read(index, update), sent.get(index, _NOTHING)
                text = _added(before.text, answer.text, update.is_last and bool(answer.thought))
                thought = _added(before.thought or "", answer.thought or "", False)
                if not (text or thought or update.is_last):
                    continue
                choice = self._choice(index, answer._replace(text=text, thought=thought), "delta")
                if index in sent:
                    choice.get("delta", {}).pop("role", None)
                sent[index] = Answer(before.text + text, (before.thought or "") + thought, None, 0)
                usage = {"usage": self._usage()} if options.continuous_usage_stats else {}
                yield _event(self._head | {"choices": [choice]} | usage)
        except Exception as error:  # The status has been sent, so the error becomes an event.
            yield _event(ApiError.of(error).body)
            return
        if options.include_usage:
            yield _event(self._head | {"choices": [], "usage": self._usage()})
        yield "data: [DONE]\n\n"

    def _read(self, index: int, update: Update) -> Answer:
        question = self._questions[asked := index // self._body.n]
        answer = (question.answer if update.is_last else question.so_far)(update.completion)
        self._tokens[index] = answer.tokens
        return answer._replace(text=self._echoes[asked] + answer.text)

    def _choice(self, index: int, answer: Answer, key: str) -> Json:
        choice: Json = {"index": index, "logprobs": None, "finish_reason": answer.finish_reason}
        if not self._is_chat:
            return choice | {"text": answer.text}
        thought = {"reasoning_content": answer.thought} if answer.thought else {}
        return choice | {key: {"role": "assistant", "content": answer.text, **thought}}

    def _usage(self) -> Json:
        prompt = sum(len(each.request.prompt) + each.given for each in self._questions)
        answer = sum(self._tokens)
        return {
            "prompt_tokens": prompt,
            "completion_tokens": answer,
            "total_tokens": prompt + answer,
        }


def _added(sent: str, text: str, follows_a_thought: bool) -> str:
    """Returns the new part of a text.

    A model may close a thought that it never opened. What has been sent was that thought, and the
    answer follows it at the end.
    """
    if text.startswith(sent):
        return text[len(sent) :]
    return text if follows_a_thought else ""


def _event(fields: Json) -> str:
    return f"data: {json.dumps(fields)}\n\n"
