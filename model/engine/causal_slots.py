"""The device side of autoregressive and speculative decoding."""

import dataclasses
from typing import Any, ClassVar, NamedTuple, cast

import jax
import jax.numpy as jnp
from jax import Array

from ...common.errors import UserError
from ...common.shapes import Float, Int
from ..arrays import Hidden, Lengths, Tokens
from ..backbone import IDLE, Backbone, Cache, Params, widened
from ..ops.softmax import likeliest
from ..samplers.causal import Speculative
from .slots import Decoder, Reader, Seeds, Seen, Slots


class _WithNextToken(NamedTuple):
    """A cache's `layers`, with the encoder's predicted next token and its probability."""

    layers: Any
    token: Int[Array, "batch 1"]
    prob: Float[Array, "batch 1"]


@dataclasses.dataclass(frozen=True)
class _PredictingReader(Reader):
    """A `Reader` whose prefill also predicts the first token of the answer."""

    def prefill(self, capacity: int, params: Params, tokens: Tokens, count: Lengths) -> Cache:
        hidden, cache = self.backbone.encode(params, tokens, count)
        return self._with_token(params, hidden, count, widened(cache, capacity))

    def extend(self, params: Params, tokens: Tokens, count: Lengths, cache: Cache) -> Cache:
        cache = cache._replace(layers=cache.layers.layers)
        hidden, cache = self.backbone.encode(params, tokens, count, cache)
        return self._with_token(params, hidden, count, cache)

    def _with_token(self, params: Params, hidden: Hidden, count: Lengths, cache: Cache) -> Cache:
        last = hidden[:, jnp.maximum(count - 1, 0)]
        token, prob = likeliest(self.readout(params), last)
        return cache._replace(layers=_WithNextToken(cache.layers, token, prob))


@dataclasses.dataclass(frozen=True, kw_only=True)
class CausalDecoder(Decoder):
    """Decodes token by token. A slot's `answer` is the whole answer, and `memory` its length.

    The answer's last token is not in the cache yet, so the next pass reads it first. With joint
    passes, `canvas` holds the rest of that pass's input: a draft, followed by masks.
    """

    token_by_token: ClassVar[bool] = True

    def __post_init__(self) -> None:
        if self.backbone.layout:
            raise UserError(
                f"The {type(self.sampler).__name__} sampler does not work on a model with a "
                "layout, whose encoder never reads an answer."
            )

    @property
    def reader(self) -> Reader:
        return _PredictingReader(self.backbone, self.answer_tokens)

    @property
    def commits(self) -> int:
        return 1

    @property
    def room(self) -> int:
        """The cache needs an extra canvas, since a draft is written whole even at the very end."""
        return (self.num_canvases + 1) * self.canvas_size

    @property
    def _joint(self) -> bool:
        """Whether the pass that checks a draft also makes the next."""
        able = self.noise.visible and getattr(self.backbone, "joint_passes", False)
        return able and isinstance(self.sampler, Speculative)

    def fresh(self, cache: Cache, prompt: Int[Array, "1 prompt"], seeds: Seeds) -> Slots:
        blank = (*self.stop_tokens, 0)[0]
        answer = jnp.full((1, self.answer_limit), blank, jnp.int32)
        answer, seen = answer.at[:, :1].set(cache.layers.token), Seen.nothing(*answer.shape, 1)
        return Slots(
            active=jnp.ones(1, bool),
            step=jnp.zeros(1, jnp.int32),
            key=seeds,
            known=answer[:, :0],
            canvas=self._masks(1) if self._joint else answer[:, :0],
            answer=answer,
            cache=cache,
            state=(),
            memory=jnp.ones(1, jnp.int32),
            seen=seen._replace(probs=seen.probs.at[:, :1, 0].set(cache.layers.prob)),
        )

    def step(self, params: Params, slots: Slots) -> Slots:
        """Runs one encoder pass. Without joint passes, a draft takes a denoiser pass before it."""
        written = slots.memory
        separate_draft = isinstance(self.sampler, Speculative) and not self._joint
        length = jnp.where(slots.active, slots.cache.length, IDLE)
        cache = Cache(length, slots.cache.layers.layers)
        tokens = jnp.take_along_axis(slots.answer, jnp.maximum(written - 1, 0)[:, None], 1)
        if self._joint:
            tokens = jnp.hstack([tokens, slots.canvas])
            hidden, cache = cast(Any, self.backbone).check_and_draft(params, tokens, cache)
        else:
            tokens = self._draft(params, slots, cache, tokens) if separate_draft else tokens
            hidden, cache = self.backbone.encode(params, tokens, jnp.zeros_like(written), cache)
        expected, prob = likeliest(self.reader.readout(params), hidden, slots.active)

        # Accept the longest prefix of the draft that the encoder agrees with, plus its next token.
        agreed = jnp.cumprod(tokens[:, 1:] == expected[:, :-1], 1).sum(1)
        gained = jnp.where(slots.active, agreed + 1, 0)
        offsets = jnp.arange(slots.answer.shape[1]) - written[:, None]
        real = offsets < gained[:, None]

        def placed(new: Array, old: Array) -> Array:
            moved = jnp.take_along_axis(new, offsets, 1, mode="clip")
            return jnp.where((offsets >= 0) & real, moved, old)

        answer, probs = placed(expected, slots.answer), placed(prob, slots.seen.probs[..., 0])
        stopped = (real & jnp.isin(answer, jnp.array(self.stop_tokens, jnp.int32))).any(1)
        layers = slots.cache.layers._replace(layers=cache.layers)
        return slots._replace(
            active=slots.active & ~stopped & ~real[:, -1],
            step=slots.step + slots.active * (2 if separate_draft else 1),
            canvas=self._next_draft(slots, agreed, expected, prob) if self._joint else slots.canvas,
            answer=answer,
            cache=Cache(slots.cache.length + gained, layers),
            memory=written + gained,
            seen=slots.seen._replace(tokens=answer[..., None], probs=probs[..., None]),
        )

    def _draft(
        self, params: Params, slots: Slots, cache: Cache, first: Int[Array, "slots 1"]
    ) -> Int[Array, "slots canvas"]:
        """Drafts a canvas in one denoiser pass. The canvas starts with the answer's last token."""
        backbone: Backbone = self.backbone
        noise = jax.vmap(self._noise)(jax.vmap(jax.random.fold_in)(slots.key, slots.step))
        canvas = noise.at[:, :1].set(first)
        hidden = backbone.denoise(params, canvas, cache, backbone.start(*canvas.shape)).hidden
        return likeliest(self.reader.readout(params), hidden, slots.active)[0].at[:, :1].set(first)

    def _next_draft(
        self,
        slots: Slots,
        agreed: Int[Array, "slots"],
        expected: Int[Array, "slots canvas"],
        prob: Float[Array, "slots canvas"],
    ) -> Int[Array, "slots canvas-1"]:
        """Drafts from the predictions at the masks, unless they followed a rejected token."""
        masks = self._masks(len(agreed))
        places = agreed[:, None] + 1 + jnp.arange(masks.shape[1])
        chance = jnp.take_along_axis(prob, places, 1, mode="fill", fill_value=0).cumprod(1)
        all_agreed = agreed == (slots.canvas != masks).sum(1)
        kept = all_agreed[:, None] & (chance > cast(Speculative, self.sampler).threshold)
        return jnp.where(kept, jnp.take_along_axis(expected, places, 1, mode="clip"), masks)

    def _masks(self, slots: int) -> Int[Array, "slots canvas-1"]:
        mask = cast(Any, self.backbone).mask_token
        return jnp.full((slots, self.canvas_size - 1), mask, jnp.int32)
