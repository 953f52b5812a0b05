"""One request on its way through the engine: its answer so far, and what its slot needs next."""

import dataclasses
import zlib
from typing import Any

import numpy as np

from ...common.shapes import Int
from . import messages
from .requests import Completion, Request, Update
from .slots import Decoder
from .state import OWN_TEMPERATURE, Slots, Status
from .steering import CanvasSteering, Steering, TokenSteering
from .trace import Pass, describe, doubt_of, written

_HOTTEST = 1e30  # Still finite in float32.


class Job:
    """The host's record of a request.

    Attributes:
      step: the passes that the slot's present canvas has had.
      between: whether a canvas is committed, and the next one has not begun.
      end: the length of the prompt and of the longest answer together.
    """

    def __init__(self, ticket: int, request: Request, decoder: Decoder) -> None:
        self.request, self._decoder = request, decoder
        self.completion = Completion(ticket, begun_by_prefill=decoder.token_by_token)
        self.step, self.between, self.is_over = 0, False, False
        self.steering: Steering | None = None
        self._limit = request.max_tokens or decoder.answer_limit
        self.end = len(request.prompt) + self._limit
        self._shown = np.zeros(0, int)  # The canvas as the trace last showed it.

    @property
    def needs_every_pass(self) -> bool:
        reads_text = self.request.ends and self._decoder.token_by_token
        return bool(self.steering or self.request.traced or reads_text)

    def key(self) -> Int[np.ndarray, "2"]:
        """Derives a key from the seed, prompt, draw and canvas index, but never from the slot."""
        prompt = np.asarray(self.request.prompt, np.int32)
        draw = str(self.request.draw or "").encode()
        salt = zlib.crc32(prompt.tobytes() + draw, self.completion.canvases)
        return np.array([self.request.seed % 2**32, salt], np.uint32)

    def open(self, longest: int) -> Any:
        """Starts the guide, and returns the slot's `Opening`."""
        request, opening = self.request, messages.blank_opening(self._decoder, longest)
        opening.prompt[0, : len(request.prompt)], opening.key[0] = request.prompt, self.key()
        temperature = OWN_TEMPERATURE if request.temperature is None else request.temperature
        stops = not request.ignore_eos
        values = (min(temperature, _HOTTEST), request.top_p, self._limit, stops, self.end)
        for field, value in zip(opening.settings, values, strict=True):
            field[0] = value
        if request.guide:
            kind = TokenSteering if self._decoder.token_by_token else CanvasSteering
            self.steering = kind(request.guide(), self._decoder, self._limit, self.end)
            if opening.allowed is not None:
                self.steering.write_masks(opening.allowed[0])
        return opening

    def read(self, status: Status, slot: Slots | None = None) -> Update | None:
        """Takes in what a slot has done. With the slot's arrays, it also traces the pass."""
        done, before = self.completion, len(self.completion.tokens)
        done.steps += status.step - self.step
        canvas = done.canvases
        if self._decoder.token_by_token:
            self.step = status.step
            self._set(self.steering.review(status) if self.steering else status.answer)  # type: ignore[arg-type]
            # The first token needs no pass, but every answer is counted with at least one.
            self.is_over &= status.step > 0
            done.canvases = int(self.is_over)
        else:
            self.step = status.step if status.active else 0
            finished = None if status.active else status.answer
            if finished := self.steering.review(status) if self.steering else finished:
                self._set(done.tokens + finished)
                done.canvases += 1
                self.between = not self.is_over
        traced = self._trace(slot, canvas) if slot else None
        if traced or len(done.tokens) > before or done.canvases > canvas:
            return Update(dataclasses.replace(done), self.is_over, traced)
        return None

    def _set(self, answer: list[int]) -> None:
        """Keeps an answer up to its first stop token, its limit or the point where it `ends`."""
        done, ends = self.completion, self.request.ends
        tokens, stopped = self._cut(answer)
        done.stop_token = int(answer[len(tokens)]) if stopped else None
        if ends and ends(tokens):
            sizes = range(len(done.tokens), len(tokens) + 1)
            tokens, stopped = next(tokens[:n] for n in sizes if ends(tokens[:n])), True
            done.stop_token = None
        done.tokens, done.stopped = tokens, stopped
        self.is_over = stopped or len(tokens) == self._limit

    def _cut(self, answer: list[int]) -> tuple[list[int], bool]:
        answer = answer[: self._limit]
        stop_tokens = () if self.request.ignore_eos else self._decoder.stop_tokens
        stops = [answer.index(token) for token in stop_tokens if token in answer]
        return answer[: min(stops, default=None)], bool(stops)

    def _trace(self, slot: Slots, canvas: int) -> Pass:
        done, after = self.completion, written(self._decoder, slot)
        positions = describe(self._shown, after, slot)
        goes_on = self._decoder.token_by_token or done.canvases == canvas
        self._shown = after if goes_on else after[:0]
        answer = done.tokens
        if goes_on and not self._decoder.token_by_token:
            answer = self._cut(answer + slot.answer[: slot.written].tolist())[0]
        return Pass(done.steps, canvas, *positions, doubt_of(slot), answer)
