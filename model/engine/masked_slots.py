"""The device side of sampling from a `BlockCausal` or a `Bidirectional` model.

Their canvases are not all of one size. The first block begins with the prompt's last tokens, and a
bidirectional answer ends at its request's limit. A slot's canvas always begins with the answer's
next token, and the positions that are left over at its end are marked as known.
"""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ...common.errors import UserError
from ...common.shapes import Bool, Float, Int
from ..arrays import CanvasHidden
from ..backbone import IDLE, Cache, Params, widened
from ..networks.transformer.bidirectional import Bidirectional
from ..networks.transformer.block_causal import BlockCausal
from ..networks.transformer.masked import MaskedTransformer
from ..ops.draw import WORD, Choice
from ..ops.softmax import Belief
from ..samplers import Confidence
from .slots import Decoder, Stepped, allowed_by, live_cache
from .state import Allowed, Opening, Orders, Seeds, Slots, Status

_NARROWEST = 64


@dataclasses.dataclass(frozen=True, kw_only=True)
class _MaskedDecoder(Decoder):
    """The mask is a token of these models' vocabulary. It is never chosen for an answer."""

    backbone: MaskedTransformer

    def __post_init__(self) -> None:
        super().__post_init__()
        if isinstance(self.sampler, Confidence) and self.sampler.trial is not None:
            raise UserError(
                f"Confidence.trial needs a causal encoder, which a {type(self.backbone).__name__} "
                "model lacks."
            )

    def fresh(self, params: Params, cache: Cache, opening: Opening) -> Slots:
        slots = super().fresh(params, cache, opening)
        written = self.canvas_length(cache.length, opening.settings.end)
        return self._without_left_over(slots._replace(written=written))

    def _obey(self, params: Params, slots: Slots, orders: Orders) -> Slots:
        return self._without_left_over(super()._obey(params, slots, orders))

    def _without_left_over(self, slots: Slots) -> Slots:
        left_over = jnp.arange(self.canvas_size) >= slots.written[:, None]
        return slots._replace(known=jnp.where(left_over, self.backbone.mask, slots.known))

    def _believe(
        self,
        params: Params,
        hidden: CanvasHidden,
        temperature: Float[Array, "slots"],
        keys: Seeds,
        ranks: int,
        live: Bool[Array, "slots"],
    ) -> Belief:
        """Skips the mask among the likeliest tokens. The probabilities stay the model's own."""
        belief = super()._believe(params, hidden, temperature, keys, ranks + 1, live)
        skips = jnp.cumsum(belief.top_tokens[..., :-1] == self.backbone.mask, -1) > 0
        tokens, probs = (
            jnp.where(skips, x[..., 1:], x[..., :-1]) for x in (belief.top_tokens, belief.top_probs)
        )
        sample = jnp.where(belief.sample == self.backbone.mask, tokens[..., 0], belief.sample)
        return belief._replace(sample=sample, top_tokens=tokens, top_probs=probs)

    def _permitted(self, allowed: Allowed | None) -> Allowed | None:
        if allowed is None:  # The readout has only the task's tokens.
            return None
        word, bit = divmod(self.backbone.mask, WORD)
        return allowed.at[..., word].set(allowed[..., word] & ~np.uint32(1 << bit))


@dataclasses.dataclass(frozen=True, kw_only=True)
class BlockDecoder(_MaskedDecoder):
    """Each canvas is one block. The pass that begins a block also caches the one before it."""

    backbone: BlockCausal

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.canvas_size != self.backbone.block_length:
            raise UserError(
                f"The model has blocks of {self.backbone.block_length} tokens, and the dataset a "
                f"canvas_size of {self.canvas_size}. They must be equal."
            )

    @property
    def turns(self) -> bool:
        return True

    @property
    def advances(self) -> bool:
        return False

    @property
    def room(self) -> int:
        """An answer may begin in the middle of a block, and so reach into one more."""
        return (self.num_canvases + 1) * self.canvas_size

    def canvas_length(self, start: Any, end: Any, xp: Any = jnp) -> Any:
        return self.canvas_size - start % self.canvas_size

    def turn(self, params: Params, slots: Slots, orders: Orders) -> Stepped:
        finished, count, before = slots.answer, orders.turning * slots.written, slots.cache
        key = jnp.where(orders.turning[:, None], orders.key, slots.key)
        slots = slots._replace(cache=before._replace(length=before.length + count))
        slots = self._obey(params, self._begin(params, slots, orders.turning, key), orders)
        live = before._replace(length=jnp.where(slots.active, before.length, IDLE))
        denoised, cache = self.backbone.denoise_next(params, finished, count, slots.canvas, live)
        after = self._move(params, slots._replace(cache=cache), denoised, allowed_by(orders))
        return after, Status.packed(after)

    def step(self, params: Params, slots: Slots, allowed: Allowed | None) -> Slots:
        denoised = self.backbone.denoise_block(params, slots.canvas, live_cache(slots))
        return self._move(params, slots, denoised, allowed)


@dataclasses.dataclass(frozen=True, kw_only=True)
class SequenceDecoder(_MaskedDecoder):
    """The model sees masks up to the request's limit, so an answer depends on that limit.

    Attributes:
      approximate_cache: read the whole sequence only when a canvas begins, and keep its keys and
        values for that canvas's passes. This is Fast-dLLM's dual cache.
      span: how many positions a read of the whole sequence computes. None takes all of the cache.
    """

    backbone: Bidirectional
    approximate_cache: bool = False
    span: int | None = None

    @property
    def room(self) -> int:
        return self.answer_limit

    @property
    def rereads(self) -> bool:
        return not self.approximate_cache

    def canvas_length(self, start: Any, end: Any, xp: Any = jnp) -> Any:
        return xp.minimum(self.canvas_size, end - start)

    def reach(self, program: str, end: int) -> int | None:
        """Each doubling has four widths, so that at most a fifth of a pass is padding."""
        if program not in (("insert", "advance") if self.approximate_cache else ("run",)):
            return None
        step = 1 << max(0, end.bit_length() - 3)
        return max(_NARROWEST, -(-end // step) * step)

    def fresh(self, params: Params, cache: Cache, opening: Opening) -> Slots:
        slots = super().fresh(params, cache, opening)
        if not (self.approximate_cache and cache.layers):  # A canvas that restarts keeps its cache.
            return slots
        span, capacity = self._span(cache), cache.layers.tokens.shape[1]
        bare = widened(cache._replace(layers=cache.layers._replace(kv=[])), max(span, capacity))
        kv = self.backbone.denoise_until(params, slots.canvas, bare, opening.settings.end, span)[1]
        return slots._replace(cache=bare._replace(layers=bare.layers._replace(kv=kv)))

    def step(self, params: Params, slots: Slots, allowed: Allowed | None) -> Slots:
        inputs = params, slots.canvas, live_cache(slots), slots.settings.end
        if self.approximate_cache:
            denoised = self.backbone.denoise_cached(*inputs)
        else:
            denoised = self.backbone.denoise_until(*inputs, self._span(slots.cache))[0]
        return self._move(params, slots, denoised, allowed)

    def _span(self, cache: Cache) -> int:
        return self.span or cache.layers.tokens.shape[1]

    def _believe(self, params: Params, hidden: CanvasHidden, *others: Any) -> Belief:  # type: ignore[override]
        return self._padded(super()._believe(params, self._cut(hidden), *others))

    def _choose(
        self,
        params: Params,
        slots: Slots,
        hidden: CanvasHidden,
        first: Int[Array, "slots"],
        allowed: Allowed | None,
        likeliest: Callable[[], Choice],
    ) -> Choice:
        hidden, allowed, best = self._cut((hidden, allowed, likeliest()))
        return self._padded(super()._choose(params, slots, hidden, first, allowed, lambda: best))

    def _cut[T](self, canvases: T) -> T:
        """A canvas for the whole answer may be far longer than any running request needs."""
        return jax.tree.map(lambda x: x[:, : self.span], canvases)

    def _padded[T](self, cut: T) -> T:
        def pad(x: Array) -> Array:
            return jnp.pad(
                x, [(0, 0), (0, self.canvas_size - x.shape[1])] + [(0, 0)] * (x.ndim - 2)
            )

        return jax.tree.map(pad, cut)
