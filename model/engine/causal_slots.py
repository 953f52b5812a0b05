"""The device side of autoregressive and speculative decoding."""

import dataclasses
from typing import Any, ClassVar, NamedTuple, cast

import jax
import jax.numpy as jnp
from jax import Array

from ...common.errors import UserError
from ...common.shapes import Float, Int
from ..arrays import Hidden, Lengths, Tokens
from ..backbone import Cache, Params, abilities_of, widened
from ..chips import Kind
from ..ops.draw import EVERY, Choice
from ..ops.softmax import likeliest
from ..samplers.causal import Speculative
from .drafting import Drafting, span_for
from .slots import Decoder, Reader, live_cache
from .state import Allowed, Opening, Orders, Seen, Slots


class _WithFirstStates(NamedTuple):
    """A prompt's `Cache.layers`, with the hidden states that predict the answer's first tokens."""

    layers: Any
    hidden: Float[Array, "batch 1+masks embed"]
    drafted: Lengths  # How many of the masks the prompt's pass had room for.


@dataclasses.dataclass(frozen=True)
class _PredictingReader(Reader):
    """A piece's padding is computed in any case. With `masks`, it makes the first draft."""

    masks: int

    def prefill(self, capacity: int, params: Params, tokens: Tokens, count: Lengths) -> Cache:
        hidden, cache = self.backbone.encode(params, tokens, count)
        return self._with_states(hidden, count, jnp.zeros_like(count), widened(cache, capacity))

    def extend(self, params: Params, tokens: Tokens, count: Lengths, cache: Cache) -> Cache:
        cache, backbone = cache._replace(layers=cache.layers.layers), cast(Any, self.backbone)
        if self.masks:
            hidden, cache = backbone.encode_and_draft(params, tokens, count, cache, self.masks)
        else:
            hidden, cache = backbone.encode(params, tokens, count, cache)
        return self._with_states(hidden, count, tokens.shape[1] - count, cache)

    def _with_states(self, hidden: Hidden, count: Lengths, room: Lengths, cache: Cache) -> Cache:
        places = jnp.maximum(count - 1, 0)[:, None] + jnp.arange(1 + self.masks)
        first = jnp.take_along_axis(hidden, places[..., None], 1, mode="clip")
        drafted = jnp.minimum(room, self.masks)
        return cache._replace(layers=_WithFirstStates(cache.layers, first, drafted))


@dataclasses.dataclass(frozen=True, kw_only=True)
class CausalDecoder(Decoder):
    """Decodes token by token. A slot's `answer` is the whole answer.

    The answer's last token is not in the cache yet, so the next pass reads it first. `canvas` holds
    the rest of that pass's input. That is a draft, which joint passes follow with masks.

    Attributes:
      span: a pass computes only so many of the `positions`. The slots' shapes do not depend on it.
    """

    token_by_token: ClassVar[bool] = True
    span: int | None = None

    def __post_init__(self) -> None:
        if not abilities_of(self.backbone).is_causal:
            raise UserError(
                f"The {type(self.sampler).__name__} sampler needs a causal encoder, which a "
                f"{type(self.backbone).__name__} model lacks. Use MostConfident."
            )
        if self.backbone.layout:
            raise UserError(
                f"The {type(self.sampler).__name__} sampler does not work on a model with a "
                "layout, whose encoder never reads an answer."
            )

    @property
    def reader(self) -> Reader:
        return _PredictingReader(self.backbone, self.positions - 1 if self._joint else 0)

    @property
    def positions(self) -> int:
        return self.canvas_size if isinstance(self.sampler, Speculative) else 1

    @property
    def turns(self) -> bool:
        return False

    @property
    def advances(self) -> bool:
        return False

    @property
    def room(self) -> int:
        """The cache needs an extra canvas, since a draft is written whole even at the very end."""
        return (self.num_canvases + 1) * self.canvas_size

    @property
    def blank(self) -> int:
        """What fills the positions after a draft."""
        return cast(int, abilities_of(self.backbone).mask_token) if self._joint else 0

    @property
    def _joint(self) -> bool:
        """Whether the pass that checks a draft also makes the next."""
        return self.positions > 1 and self.noise.visible and self._has_joint_passes

    @property
    def _drafts_apart(self) -> bool:
        return self._span > 1 and not self._joint

    @property
    def _span(self) -> int:
        return min(self.span or self.positions, self.positions)

    def at_width(self, slots: int, kind: Kind) -> "CausalDecoder":
        if not isinstance(self.sampler, Speculative):
            return self
        span = self.sampler.span or span_for(slots, self.positions, kind)
        if not (self._joint or self.sampler.span) and span < self.positions:
            span = 1  # A draft of its own takes the whole canvas, however little of it is checked.
        return dataclasses.replace(self, span=span)

    def drafting(self, slots: int, kind: Kind) -> Drafting | None:
        span = self.at_width(slots, kind)._span
        if span == 1 or cast(Speculative, self.sampler).span:
            return None
        return Drafting(slots, span, kind)

    def record(self, slots: Slots) -> Float[Array, "slots answer 1"]:
        """A replay needs only the probabilities of the answer's tokens."""
        return slots.seen.probs

    def fresh(self, params: Params, cache: Cache, opening: Opening) -> Slots:
        answer = jnp.zeros((1, self.answer_limit), jnp.int32)
        slots = Slots(
            active=jnp.ones(1, bool),
            step=jnp.zeros(1, jnp.int32),
            key=opening.key,
            settings=opening.settings,
            known=answer[:, :0],
            canvas=self._blanks(1),
            answer=answer,
            written=jnp.zeros(1, jnp.int32),
            cache=cache._replace(layers=cache.layers.layers),
            state=(),
            memory=(),
            seen=Seen.nothing(*answer.shape, 1),
        )
        hidden, allowed = cache.layers.hidden[:, : self._span], opening.allowed
        if allowed is not None:  # That is for the first token. A guide checks a draft afterwards.
            widths = (0, 0), (0, hidden.shape[1] - 1), (0, 0)
            allowed = jnp.pad(allowed, widths, constant_values=jnp.uint32(EVERY))
        first = self._predict(params, slots, hidden, slots.written, allowed)
        after = _appended(slots, first, jnp.ones(1, jnp.int32))
        if self._drafts_apart:
            return after._replace(canvas=self._draft(params, after))
        if not self._joint:
            return after
        is_real = jnp.arange(self._span) <= cache.layers.drafted[:, None]
        first = first._replace(prob=jnp.where(is_real, first.prob, 0))
        return after._replace(canvas=self._next_draft(slots.canvas, jnp.zeros(1, int), first))

    def step(self, params: Params, slots: Slots, allowed: Allowed | None) -> Slots:
        """Runs one encoder pass. Without joint passes, the next draft takes a denoiser pass."""
        draft, joint = slots.canvas[:, : self._span - 1], self._joint and self._span > 1
        tokens, cache = jnp.hstack([_last_token(slots), draft]), live_cache(slots)
        if joint:
            hidden, cache = cast(Any, self.backbone).check_and_draft(params, tokens, cache)
        else:
            hidden, cache = self.backbone.encode(params, tokens, jnp.zeros_like(slots.step), cache)
        allowed = None if allowed is None else allowed[:, : self._span]
        expected = self._predict(params, slots, hidden, slots.written, allowed)

        # Accept the longest prefix of the draft that the encoder agrees with, plus its next token.
        agreed = jnp.cumprod(draft == expected.token[:, :-1], 1).sum(1)
        gained = jnp.where(slots.active, agreed + 1, 0)
        after = _appended(slots, expected, gained)
        real = jnp.arange(after.answer.shape[1]) < after.written[:, None]
        stopped = (real & jnp.isin(after.answer, jnp.array(self.stop_tokens, jnp.int32))).any(1)
        ended = (stopped & slots.settings.stops) | (after.written >= slots.settings.limit)
        after = after._replace(
            active=slots.active & ~ended,
            step=slots.step + slots.active * (2 if self._drafts_apart else 1),
            cache=Cache(slots.cache.length + gained, cache.layers),
        )
        if joint:
            return after._replace(canvas=self._next_draft(draft, agreed, expected))
        if self._drafts_apart:
            draft = jax.lax.cond(
                after.active.any(), lambda: self._draft(params, after), lambda: after.canvas
            )
            return after._replace(canvas=draft)
        return after._replace(canvas=self._blanks(len(draft)))

    def _obey(self, params: Params, slots: Slots, orders: Orders) -> Slots:
        """A guide may take tokens back, replace the last one, and change the draft."""
        active = slots.active & ~orders.drop
        if not (guidance := orders.guidance):
            return slots._replace(active=active)
        guided = guidance.guided
        written = jnp.where(guided, guidance.written, slots.written)
        is_last = guided[:, None] & (jnp.arange(slots.answer.shape[1]) == written[:, None] - 1)
        return slots._replace(
            active=active | guided,
            canvas=jnp.where(guided[:, None], guidance.canvas[:, 1:], slots.canvas),
            answer=jnp.where(is_last, guidance.canvas[:, :1], slots.answer),
            written=written,
            cache=slots.cache._replace(length=slots.cache.length + written - slots.written),
        )

    def _predict(
        self, params: Params, slots: Slots, hidden: Hidden, first: Lengths, allowed: Allowed | None
    ) -> Choice:
        """A token's random numbers depend only on its place in the answer, and so not on drafts."""

        def greedy() -> Choice:
            return Choice(*likeliest(self._readout(params), hidden, slots.active))

        return self._choose(params, slots, hidden, first, allowed, greedy)

    def _draft(self, params: Params, slots: Slots) -> Int[Array, "slots canvas-1"]:
        """Drafts in one denoiser pass, on a canvas that starts with the answer's last token."""
        noise = jax.vmap(self._noise)(jax.vmap(jax.random.fold_in)(slots.key, slots.step))
        canvas = noise.at[:, :1].set(_last_token(slots))
        state = self.backbone.start(*canvas.shape)
        hidden = self.backbone.denoise(params, canvas, live_cache(slots), state).hidden
        return self._predict(params, slots, hidden[:, 1:], slots.written, None).token

    def _next_draft(
        self, draft: Int[Array, "slots span-1"], agreed: Int[Array, "slots"], expected: Choice
    ) -> Int[Array, "slots canvas-1"]:
        """Drafts from the predictions at the masks, unless they followed a rejected token."""
        masks = self._blanks(len(agreed))
        places = agreed[:, None] + 1 + jnp.arange(masks.shape[1])
        chance = jnp.take_along_axis(expected.prob, places, 1, mode="fill", fill_value=0).cumprod(1)
        all_agreed = agreed == (draft != self.blank).sum(1)
        kept = all_agreed[:, None] & (chance > cast(Speculative, self.sampler).threshold)
        return jnp.where(kept, jnp.take_along_axis(expected.token, places, 1, mode="clip"), masks)

    def _blanks(self, slots: int) -> Int[Array, "slots positions-1"]:
        return jnp.full((slots, self.positions - 1), self.blank, jnp.int32)


def _last_token(slots: Slots) -> Int[Array, "slots 1"]:
    return jnp.take_along_axis(slots.answer, slots.written[:, None] - 1, 1, mode="clip")


def _appended(slots: Slots, new: Choice, count: Lengths) -> Slots:
    """Adds the first `count` of each slot's new tokens to its answer."""
    offsets = jnp.arange(slots.answer.shape[1]) - slots.written[:, None]

    def placed(new: Array, old: Array) -> Array:
        moved = jnp.take_along_axis(new, offsets, 1, mode="clip")
        return jnp.where((offsets >= 0) & (offsets < count[:, None]), moved, old)

    answer, probs = placed(new.token, slots.answer), placed(new.prob, slots.seen.probs[..., 0])
    seen = slots.seen._replace(tokens=answer[..., None], probs=probs[..., None])
    return slots._replace(answer=answer, written=slots.written + count, seen=seen)
