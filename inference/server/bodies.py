"""Reads and checks the JSON of a request. A parameter is honoured or refused, never ignored."""

import asyncio
import re
import secrets
from typing import Annotated, Any, Literal, Self

import pydantic
import pydantic_core
from pydantic import Field
from starlette.requests import Request

from ...common.limits import MAX_RECORD_BYTES
from ...model.likelihood.spans import EXACT
from ..asking.answerer import Answerer
from ..asking.options import Options
from ..asking.question import Question
from .errors import ApiError

_BODY_SECONDS = 30
_ALTERNATIVE = re.compile(r"(constrained-)?(str|int)|.*\]")
_Stop = Annotated[str, Field(min_length=1, max_length=256)]
# Clients send these parameters, which we lack. Each is accepted with a value that asks for nothing.
_IDLE_VALUES: dict[str, tuple[Any, ...]] = {
    **dict.fromkeys(("frequency_penalty", "presence_penalty", "min_p", "top_logprobs"), (0,)),
    **dict.fromkeys(("repetition_penalty", "best_of"), (1,)),
    **dict.fromkeys(("logprobs", "echo", "store"), (False,)),
    **dict.fromkeys(("tools", "functions", "tool_calls", "annotations"), ([],)),
    "top_k": (-1, 0),
    "logit_bias": ({},),
    "suffix": ("",),
    "tool_choice": ("none",),
}


class _Strict(pydantic.BaseModel):
    model_config = pydantic.ConfigDict(strict=True, extra="forbid")

    @pydantic.model_validator(mode="before")
    @classmethod
    def _without_idle_values(cls, fields: Any) -> Any:
        if not isinstance(fields, dict):
            return fields
        return {name: x for name, x in fields.items() if not _asks_for_nothing(name, x)}


def _asks_for_nothing(name: str, value: Any) -> bool:
    """`logprobs: 0` asks for something, although Python takes 0 for False."""
    same_kind = (
        x for x in _IDLE_VALUES.get(name, ()) if (type(x) is bool) == (type(value) is bool)
    )
    return value is None or value in same_kind


class _StreamOptions(_Strict):
    include_usage: bool = False
    continuous_usage_stats: bool = False


class _Schema(_Strict):
    name: str = ""
    description: str = ""  # Like those inside a schema, it constrains nothing.
    strict: bool = True  # It is followed strictly in any case.
    value: dict[str, Any] = Field(alias="schema")


class _ResponseFormat(_Strict):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: _Schema | None = None

    @pydantic.model_validator(mode="after")
    def _has_its_schema(self) -> Self:
        if (self.type == "json_schema") != (self.json_schema is not None):
            raise ValueError("a json_schema goes with the type json_schema, and with no other")
        return self

    def wanted(self) -> dict[str, Any] | None:
        if self.json_schema:
            return self.json_schema.value
        return {"type": "object"} if self.type == "json_object" else None


class Body(_Strict):
    """What both kinds of request have."""

    model: str | None = None
    max_tokens: Annotated[int, Field(ge=1)] | None = None
    max_completion_tokens: Annotated[int, Field(ge=1)] | None = None
    temperature: Annotated[float, Field(ge=0, le=2)] | None = None
    top_p: Annotated[float, Field(ge=0, le=1)] | None = None
    seed: int | None = None
    n: Annotated[int, Field(ge=1, le=128)] = 1
    stop: _Stop | Annotated[list[_Stop], Field(max_length=16)] = []
    ignore_eos: bool = False
    response_format: _ResponseFormat | None = None
    skeleton: list[str | int] | None = None
    stream: bool = False
    stream_options: _StreamOptions = _StreamOptions()
    user: str = ""  # It names the caller, and asks for nothing.

    @classmethod
    async def read(cls, request: Request) -> Self:
        if (
            request.headers.get("content-type", "").partition(";")[0].strip().lower()
            != "application/json"
        ):
            # A web page can send any other type to a local server without asking.
            raise ApiError(415, "Send the body with the header Content-Type: application/json.")
        try:
            return cls.model_validate(
                pydantic_core.from_json(await _bytes(request), allow_inf_nan=False)
            )
        except pydantic.ValidationError as error:
            raise _refusal(error) from None
        except ValueError as error:
            raise ApiError(400, f"The body is not JSON: {error}.") from None

    @property
    def prompts(self) -> list[Any]:
        raise NotImplementedError

    def questions(self, answerer: Answerer) -> list[Question]:
        raise NotImplementedError

    def echoes(self, answerer: Answerer) -> list[str]:
        """Returns what stands before each prompt's answers."""
        return [""] * len(self.prompts)

    def _options(self, answerer: Answerer) -> Options:
        limits = {self.max_tokens, self.max_completion_tokens} - {None}
        if len(limits) > 1:
            raise ApiError(400, "max_tokens and max_completion_tokens differ.", param="max_tokens")
        drawing = Options(temperature=self.temperature, top_p=self.top_p).of_evaluator()
        is_random = self.seed is None and answerer.evaluator.replace(**drawing).draws
        return Options(
            max_tokens=next(iter(limits), None) or None,
            seed=secrets.randbits(32) if is_random else self.seed,
            stop=self.stop,
            ignore_eos=self.ignore_eos,
            skeleton=self.skeleton,
            json_schema=self.response_format.wanted() if self.response_format else None,
            **drawing,
        )


class TextBody(Body):
    prompt: str | Annotated[list[str] | list[int] | list[list[int]], Field(min_length=1)]
    max_tokens: Annotated[int, Field(ge=0)] | None = None
    echo: bool = False
    logprobs: Annotated[int, Field(ge=0, le=20)] | None = None

    @property
    def prompts(self) -> list[Any]:
        is_one = isinstance(self.prompt, str) or isinstance(self.prompt[0], int)
        return [self.prompt] if is_one else list(self.prompt)

    def questions(self, answerer: Answerer) -> list[Question]:
        if self.max_tokens == 0 and (self.stream or not self.echo):
            raise ApiError(400, "max_tokens=0 needs echo, and no stream.", param="max_tokens")
        if self.logprobs is not None:
            if self.stream:
                raise ApiError(400, "logprobs cannot be streamed.", param="logprobs")
            answerer.likelihoods.kind(EXACT)
        return answerer.admit.texts(self.prompts, self._options(answerer))

    def echoes(self, answerer: Answerer) -> list[str]:
        decode = answerer.evaluator.ds.loaded_tokenizer.decode
        texts = (each if isinstance(each, str) else decode(each) for each in self.prompts)
        return list(texts) if self.echo else super().echoes(answerer)


class _Part(_Strict):
    type: Literal["text"]
    text: str


class _Message(_Strict):
    role: Literal["system", "developer", "user", "assistant"]
    content: str | list[_Part]
    reasoning_content: str = ""  # Of an earlier answer. Chat templates drop those.


class ChatBody(Body):
    messages: Annotated[list[_Message], Field(min_length=1)]

    @property
    def prompts(self) -> list[Any]:
        return [[each.model_dump(include={"role", "content"}) for each in self.messages]]

    def questions(self, answerer: Answerer) -> list[Question]:
        return answerer.admit.prompts(self.prompts, self._options(answerer))


async def _bytes(request: Request) -> bytes:
    too_large = ApiError(413, f"The body is over the limit of {MAX_RECORD_BYTES:,} bytes.")
    if int(request.headers.get("content-length", 0)) > MAX_RECORD_BYTES:
        raise too_large
    body = bytearray()
    try:
        async with asyncio.timeout(_BODY_SECONDS):
            async for chunk in request.stream():
                body += chunk
                if len(body) > MAX_RECORD_BYTES:
                    raise too_large
    except TimeoutError:
        raise ApiError(408, f"The body did not arrive within {_BODY_SECONDS} seconds.") from None
    return bytes(body)


def _refusal(error: pydantic.ValidationError) -> ApiError:
    """Of a union's errors, the deepest is about the alternative that was meant."""
    errors = error.errors(include_input=False, include_url=False)
    first = max(
        (x for x in errors if x["loc"][:1] == errors[0]["loc"][:1]), key=lambda x: len(x["loc"])
    )
    # A location also names the alternatives, as in `list[str]`.
    parts = [str(x) for x in first["loc"] if not _ALTERNATIVE.fullmatch(str(x))]
    param = ".".join(parts)[:100] or None
    if first["type"] == "extra_forbidden":
        message = f"The parameter {param} is not supported, or not with this value."
        return ApiError(400, message, param=param, code="unsupported_parameter")
    return ApiError(400, f"{param or 'The body'}: {first['msg']}.", param=param)
