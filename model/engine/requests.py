"""What a caller gives the engine, and what it gets back."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from ...common.errors import UserError
from ...common.shapes import Int
from .messages import Unpadded
from .slots import Decoder
from .trace import Pass

type Mask = Int[np.ndarray, "words"]  # As in `ops/draw.py`. It may have words to spare.


class Guide(Protocol):
    """Follows one answer token by token, and says what may come next. It runs on the host."""

    def allowed(self) -> Mask | None:
        """None leaves the choice to the model, although `push` may still refuse it."""

    def forced(self) -> int | None:
        """The next token, if the model has no choice. Without a mask, it is fixed text."""

    def ahead(self, count: int) -> list[int]:
        """The fixed text among the next `count` tokens, and `UNKNOWN` elsewhere."""

    def push(self, token: int) -> bool:
        """Appends a token, if it may come next."""

    def pop(self, count: int) -> None:
        """Takes the last tokens back."""

    def overrule(self, token: int) -> None:
        """The model has settled on a token that `push` refused. The guide may force another."""


@dataclasses.dataclass(frozen=True)
class Request:
    """An answer depends only on these fields, and not on its slot or its neighbours.

    Attributes:
      max_tokens: the default is the decoder's limit.
      temperature: None leaves it to the sampler, and 0 takes the likeliest tokens.
      draw: the number of the sample. With the same seed, another number gives another sample.
      ignore_eos: go on after a stop token.
      ends: says whether an answer's tokens are enough, as they are once they hold a stop string.
      guide: makes the request's own `Guide`, when it gets a slot.
      traced: report every pass.
      recorded: report each finished canvas with its `Decoder.record`.
    """

    prompt: Unpadded
    _: dataclasses.KW_ONLY
    max_tokens: int | None = None
    temperature: float | None = None
    top_p: float = 1.0
    seed: int = 0
    draw: int = 0
    ignore_eos: bool = False
    ends: Callable[[Sequence[int]], bool] | None = None
    guide: Callable[[], Guide] | None = None
    traced: bool = False
    recorded: bool = False

    def check(self, decoder: Decoder) -> None:
        """Refuses what the decoder's programs cannot do."""
        if (self.max_tokens or 0) > decoder.answer_limit:
            raise UserError(f"An answer can have at most {decoder.answer_limit:,} tokens here.")
        if self.temperature and not decoder.steerable:
            raise UserError(f"The {type(decoder.sampler).__name__} sampler takes no temperature.")
        if self.guide and not decoder.guidable:
            who = "A model that writes only its task's tokens"
            if not decoder.steerable:
                who = f"The {type(decoder.sampler).__name__} sampler"
            raise UserError(f"{who} takes no skeleton, schema or last assistant turn.")


@dataclasses.dataclass
class Completion:
    """One request's outcome so far. A `Driver` fills in the times, in seconds since its start."""

    index: int
    arrival: float = 0.0
    tokens: list[int] = dataclasses.field(default_factory=list)  # Without the stop token or fill.
    canvases: int = 0
    steps: int = 0
    first_canvas: float = 0.0
    end: float = 0.0
    turns: int = 0  # Steps that also encoded a finished canvas; see `Decoder.turn`.
    stopped: bool = False  # Whether the answer ended before the limit on its length.
    stop_token: int | None = None  # The one that ended it, if any did.
    begun_by_prefill: bool = False  # Whether the prompt's pass gave its first token.

    @property
    def tokens_from_passes(self) -> int:
        """The tokens to credit to `passes`. A stop token makes up for one that the prefill gave."""
        is_one_free = self.begun_by_prefill and self.stop_token is None and len(self.tokens) > 1
        return len(self.tokens) - is_one_free

    @property
    def passes(self) -> int:
        """The passes after prefill: the steps, plus any separate ones that encode a canvas."""
        return self.steps + max(0, self.canvases - 1) - self.turns


class Update(NamedTuple):
    """News of one request. Tokens that have been reported never change."""

    completion: Completion  # A copy. Its `index` is the number that `submit` returned.
    is_last: bool
    traced: Pass | None = None
    error: UserError | None = None  # Why the request could not go on.
    record: Any = None  # See `Request.recorded`.
