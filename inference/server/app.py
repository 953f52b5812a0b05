"""The routes, and what guards them."""

import asyncio
import concurrent.futures
import contextlib
import functools
import re
import secrets
import time
import traceback
from collections.abc import AsyncIterator, Iterator, Mapping

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response, StreamingResponse
from starlette.routing import Route
from starlette.types import ASGIApp, Receive, Scope, Send

from ...common.errors import UserError
from ...common.phases import say
from ...common.trees import Json
from ...model.engine.driver import Driver
from ..asking.answerer import Answerer
from .bodies import Body, ChatBody, TextBody
from .errors import ApiError
from .listening import is_loopback
from .logprobs import logprobs
from .responses import Logprobs, Responder
from .worker import Worker


def make_app(answerers: Mapping[str, Answerer], *, api_key: str | None, max_queue: int) -> ASGIApp:
    """Each answerer is a model name, and the first is the default."""
    service = _Service(answerers, max_queue)
    routes = [
        Route("/health", service.health),
        Route("/v1/models", service.models),
        Route("/v1/models/{name}", service.model),
        Route("/v1/completions", _Completions(service, TextBody), methods=["POST"]),
        Route("/v1/chat/completions", _Completions(service, ChatBody), methods=["POST"]),
    ]
    handlers = dict.fromkeys((HTTPException, ApiError), _refuse)
    return _Guard(
        Starlette(routes=routes, exception_handlers=handlers, lifespan=service.running), api_key
    )


class _Service:
    def __init__(self, answerers: Mapping[str, Answerer], max_queue: int) -> None:
        self._answerers, self._max_queue, self._held = answerers, max_queue, 0
        self._worker, self._started = Worker(), int(time.time())
        self._compiler = concurrent.futures.ThreadPoolExecutor(1)
        self._drivers: dict[str, asyncio.Future[Driver]] = {}

    @contextlib.asynccontextmanager
    async def running(self, app: Starlette) -> AsyncIterator[None]:
        with self._worker, self._compiler:
            yield

    async def health(self, request: Request) -> Response:
        return JSONResponse({"status": "ok", "answers": max(self._held, self._worker.load)})

    async def models(self, request: Request) -> Response:
        return JSONResponse({"object": "list", "data": list(map(self._card, self._answerers))})

    async def model(self, request: Request) -> Response:
        return JSONResponse(self._card(self._name(request.path_params["name"])))

    async def answer(self, body: Body, scope: Scope, receive: Receive, send: Send) -> None:
        answerer = self._answerers[name := self._name(body.model)]
        with self._place_for(len(body.prompts) * body.n):
            questions = await asyncio.to_thread(body.questions, answerer)
            responder = Responder(body, name, questions, body.echoes(answerer))
            for request in responder.requests:
                request.check(answerer.decoder)
            driver = await self._driver(name)
            updates = self._worker.updates(driver, responder.requests, only_last=not body.stream)
            async with contextlib.aclosing(updates):
                if not body.stream:
                    whole = await responder.whole(updates, self._logprobs(body, answerer))
                    return await JSONResponse(whole)(scope, receive, send)
                events, headers = responder.events(updates), {"Cache-Control": "no-cache"}
                stream = StreamingResponse(events, headers=headers, media_type="text/event-stream")
                await stream.stream_response(send)

    def _logprobs(self, body: Body, answerer: Answerer) -> Logprobs | None:
        """Choices are scored one by one, so the engines get their turns in between."""
        if not isinstance(body, TextBody) or body.logprobs is None:
            return None
        score = functools.partial(logprobs, answerer, ranks=body.logprobs, echo=body.echo)
        return lambda *choice: self._worker.call(functools.partial(score, *choice))

    def _name(self, name: str | None) -> str:
        if name is None:
            return next(iter(self._answerers))
        if name not in self._answerers:
            message = (
                f"There is no model {name!r:.100}. Choose among: {', '.join(self._answerers)}."
            )
            raise ApiError(404, message, param="model", code="model_not_found")
        return name

    def _card(self, name: str) -> Json:
        return {"id": name, "object": "model", "created": self._started, "owned_by": "diffcanvas"}

    @contextlib.contextmanager
    def _place_for(self, answers: int) -> Iterator[None]:
        if answers > self._max_queue:
            message = f"This asks for {answers:,} answers, and the limit is {self._max_queue:,}."
            raise ApiError(400, message, param="n")
        if self._held + answers > self._max_queue:
            raise ApiError(429, "The queue is full. Try again soon.", code="queue_full")
        self._held += answers
        try:
            yield
        finally:
            self._held -= answers

    async def _driver(self, name: str) -> Driver:
        """A model compiles at its first request, while the others go on answering."""
        known = self._drivers.get(name)
        if not known or (known.done() and known.exception()):
            self._drivers[name] = asyncio.wrap_future(
                self._compiler.submit(self._answerers[name].driver)
            )
        return await asyncio.shield(self._drivers[name])


class _Completions:
    """Answers one kind of body, for as long as its client is there."""

    def __init__(self, service: _Service, kind: type[Body]) -> None:
        self._service, self._kind = service, kind

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            body = await self._kind.read(Request(scope, receive))
        except ClientDisconnect:
            return
        answering = asyncio.ensure_future(self._service.answer(body, scope, receive, send))
        leaving = asyncio.ensure_future(receive())  # After the body, only a disconnection can come.
        try:
            await asyncio.wait([answering, leaving], return_when=asyncio.FIRST_COMPLETED)
        finally:
            leaving.cancel()
            answering.cancel()
        (error,) = await asyncio.gather(answering, return_exceptions=True)
        if isinstance(error, Exception):
            if not isinstance(error, ApiError | UserError):
                say("".join(traceback.format_exception(error)))
            raise ApiError.of(error)


class _Guard:
    """Asks for the key. Without one, it takes only requests that are addressed to localhost."""

    def __init__(self, app: ASGIApp, api_key: str | None) -> None:
        self._app, self._key = app, api_key

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        refusal = self._refusal(Request(scope)) if scope["type"] == "http" else None
        await (refusal.response() if refusal else self._app)(scope, receive, send)

    def _refusal(self, request: Request) -> ApiError | None:
        if self._key:
            scheme, _, given = request.headers.get("authorization", "").partition(" ")
            is_right = secrets.compare_digest(given.strip().encode("latin-1"), self._key.encode())
            if request.scope["path"] == "/health" or (scheme.lower() == "bearer" and is_right):
                return None
            return ApiError(401, "Send the API key as a Bearer token.", code="invalid_api_key")
        # A web page can reach a local server under its own domain's name, by rebinding it.
        host = re.sub(r":\d+$", "", request.headers.get("host", "localhost")).strip("[]")
        if not is_loopback(host):
            return ApiError(403, "A server with no API key answers only to localhost.")
        return None


def _refuse(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        return ApiError(error.status_code, f"{error.detail}.").response()
    return ApiError.of(error).response()
