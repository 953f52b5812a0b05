"""Holds an answer to its guide, such as a JSON schema or a skeleton. This runs between passes.

A guide reads from the left, and a pass may write many tokens at once. So the guide follows the
tokens that the slot proposes as far as it accepts them, and gives a mask for each of those
positions and for the next. Whatever it refuses is taken back. The next pass then chooses that token
under its mask, so the answer always grows.
"""

import abc
import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from ...common.errors import UserError
from ..backbone import UNKNOWN
from ..ops.draw import WORD
from .requests import Guide, Mask
from .slots import Decoder
from .state import Status

_STUCK = "The model gives no token that the request allows. Are its weights finite?"


class _Place(NamedTuple):
    mask: Mask | None
    forced: int | None


class _Trail:
    """The tokens that a guide has accepted, and what it said at each place, the next included."""

    def __init__(self, guide: Guide, stop_tokens: Sequence[int]) -> None:
        self.guide, self.tokens, self._stop_tokens = guide, list[int](), stop_tokens
        self.places = {0: self._ask()}

    @property
    def has_ended(self) -> bool:
        return bool(self.tokens) and self.tokens[-1] in self._stop_tokens

    def follow(self, tokens: list[int], *, settled: bool) -> bool:
        """Goes as far along `tokens` as the guide allows. Returns whether it refused none."""
        if tokens[: len(self.tokens)] != self.tokens:
            pairs = enumerate(zip(tokens, self.tokens, strict=False))
            same = next((i for i, (new, old) in pairs if new != old), len(tokens))
            self.guide.pop(len(self.tokens) - same)
            del self.tokens[same:]
        for token in tokens[len(self.tokens) :]:
            if self.has_ended:
                break
            if not self._push(token):
                if settled:
                    self.guide.overrule(token)
                    self.places[len(self.tokens)] = self._ask()
                return False
        return True

    def add_forced(self, length: int) -> None:
        """Appends the tokens in which the model has no choice, up to this length."""
        while len(self.tokens) < length:
            if (token := self.places[len(self.tokens)].forced) is None or not self._push(token):
                return

    def forget_before(self, place: int) -> None:
        self.places = {at: each for at, each in self.places.items() if at >= place}

    def _push(self, token: int) -> bool:
        if accepted := self.guide.push(token):
            self.tokens.append(token)
            self.places[len(self.tokens)] = _Place(None, None) if self.has_ended else self._ask()
        return accepted

    def _ask(self) -> _Place:
        return _Place(self.guide.allowed(), self.guide.forced())


class Steering(abc.ABC):
    """One request's guide, and what it has decided for the next pass."""

    def __init__(self, guide: Guide, decoder: Decoder, limit: int, end: int) -> None:
        self._trail, self._decoder, self._limit = _Trail(guide, decoder.stop_tokens), decoder, limit
        self._end = end  # As in `Job`.
        self._start = 0  # The place in the answer that the pass predicts first.

    @abc.abstractmethod
    def review(self, status: Status) -> list[int] | None:
        """Returns the slot's answer as far as it stands, or None if its canvas must go on."""

    @abc.abstractmethod
    def write(self, guidance: Any, slot: int) -> None:
        """Fills in the slot's row of a `Guidance` of NumPy arrays."""

    def write_masks(self, allowed: np.ndarray) -> None:
        for at in range(self._start, min(len(self._trail.tokens) + 1, self._start + len(allowed))):
            mask, forced = self._trail.places[at]
            if mask is not None:
                allowed[at - self._start] = mask[: allowed.shape[1]]
            elif forced is not None and self._decoder.token_by_token:  # It has no known positions.
                allowed[at - self._start] = 0
                allowed[at - self._start, forced // WORD] = 1 << forced % WORD

    def _move_to(self, start: int) -> None:
        self._start = start
        self._trail.forget_before(start)


class TokenSteering(Steering):
    """For autoregressive and speculative decoding. Forced tokens join the draft."""

    def review(self, status: Status) -> list[int]:
        trail, draft = self._trail, status.canvas
        if not trail.follow(status.answer[: self._limit], settled=True):
            trail.add_forced(len(trail.tokens) + 1)
            draft = []
        if len(answer := list(trail.tokens)) <= self._start < self._limit and not trail.has_ended:
            raise UserError(_STUCK)
        self._move_to(len(answer))
        # A blank that is a real token does no harm here, since a draft is only a guess.
        trail.follow(answer + self._before_masks(draft), settled=False)
        trail.add_forced(len(answer) + self._decoder.positions - 1)
        return answer

    def write(self, guidance: Any, slot: int) -> None:
        tokens = self._trail.tokens[self._start - 1 :]
        guidance.guided[slot], guidance.written[slot] = True, self._start
        guidance.canvas[slot] = self._decoder.blank  # type: ignore[attr-defined]
        guidance.canvas[slot, : len(tokens)] = tokens
        self.write_masks(guidance.allowed[slot])

    def _before_masks(self, draft: list[int]) -> list[int]:
        vocab_size = self._decoder.backbone.vocab_size  # An adapted decoder's mask lies beyond it.
        return list(itertools.takewhile(lambda token: token < vocab_size, draft))


class CanvasSteering(Steering):
    """For diffusion. Fixed text is pinned to the canvas, where the model can see it."""

    def __init__(self, guide: Guide, decoder: Decoder, limit: int, end: int) -> None:
        super().__init__(guide, decoder, limit, end)
        self._known, self._canvas = list[int](), list[int]()  # As in `Guidance`.
        self._pinned, self._restarts = 0, False  # The canvas began with so many tokens given.
        self._begin()

    def review(self, status: Status) -> list[int] | None:
        self._restarts = False
        if not status.active:
            return self._review_finished(status.answer)
        if self._decoder.noise.visible:
            self._review_revealed(status.canvas[: self._size])
        else:  # No token is final yet, so the model's present guess only places the masks.
            self._follow(status.answer, settled=False)
            self._canvas = self._known
        return None

    def write(self, guidance: Any, slot: int) -> None:
        guidance.guided[slot], guidance.restart[slot] = True, self._restarts
        own = np.s_[slot, : self._size]
        guidance.known[own], guidance.canvas[own] = self._known, self._canvas
        self.write_masks(guidance.allowed[slot])

    @property
    def _size(self) -> int:
        start = self._end - self._limit + self._start
        return int(self._decoder.canvas_length(start, self._end, np))

    @property
    def _tokens(self) -> list[int]:
        """Those of this canvas."""
        return self._trail.tokens[self._start :]

    def _begin(self) -> None:
        """Starts the canvas from noise, with all that the guide has accepted pinned."""
        self._trail.add_forced(self._start + self._size)
        self._pinned, self._restarts = len(self._tokens), True
        self._known = self._canvas = self._pins()

    def _review_finished(self, canvas: list[int]) -> list[int] | None:
        pinned = self._pinned
        if self._follow(canvas, settled=True):
            if not self._trail.has_ended and len(self._trail.tokens) < self._limit:
                self._move_to(len(self._trail.tokens))
                self._begin()
                self._restarts = False  # The engine begins each new canvas.
            return canvas
        self._begin()
        if self._pinned <= pinned:
            raise UserError(_STUCK)
        return None

    def _review_revealed(self, canvas: list[int]) -> None:
        size, mask, known = len(canvas), self._decoder.mask_token, self._known
        stands = self._follow(canvas[: [*canvas, mask].index(mask)], settled=True)
        self._trail.add_forced(self._start + size - 1)  # A sampler needs a mask to work on.
        self._known, tokens = self._pins(), self._tokens
        rest = canvas[len(tokens) :] if stands and self._known == known else [mask] * size
        pairs = zip(self._known, tokens + rest, strict=False)
        self._canvas = [token if pin == UNKNOWN else pin for pin, token in pairs]

    def _follow(self, tokens: list[int], *, settled: bool) -> bool:
        whole = self._trail.tokens[: self._start] + tokens
        end = max(self._limit, self._start + self._pinned)
        return self._trail.follow(whole[:end], settled=settled)

    def _pins(self) -> list[int]:
        def is_pinned(offset: int) -> bool:
            mask, forced = self._trail.places[self._start + offset]
            return offset < self._pinned or (mask is None and forced is not None)

        pins = [token if is_pinned(i) else UNKNOWN for i, token in enumerate(self._tokens)]
        return pins + self._trail.guide.ahead(self._size - len(pins))
