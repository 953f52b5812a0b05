"""The backbone of LLaDA and Dream, in which every token sees every other.

The prompt sees the answer, so nothing can be computed ahead. The cache holds only the tokens, and
each pass reads the whole sequence. That includes the masks between the canvas and the answer's end.
"""

import dataclasses

import jax
import jax.numpy as jnp

from ...arrays import Canvas, Hidden, Lengths, Tokens
from ...backbone import Abilities, Cache, Denoised, Params, State
from ...sharding import current
from .masked import MaskedTransformer, denoised, window, written
from .positions import KV
from .row import Row
from .stack import KVAndTokens


@dataclasses.dataclass(frozen=True, kw_only=True)
class Bidirectional(MaskedTransformer):
    """A masked diffusion model with full attention."""

    @property
    def abilities(self) -> Abilities:
        return dataclasses.replace(super().abilities, clean_attention="full")

    def encode(
        self, params: Params, tokens: Tokens, count: Lengths, cache: Cache | None = None
    ) -> tuple[Hidden, Cache]:
        """Only stores the tokens. The hidden states that it returns are zeros."""
        tokens = jnp.asarray(tokens, jnp.int32)
        hidden = jnp.zeros((*tokens.shape, self.config.embed_dim), self.dtype)
        if cache is None:
            return hidden, Cache(count, KVAndTokens([], tokens))
        text = written(cache.layers.tokens, tokens, cache.length)
        return hidden, Cache(cache.length + count, cache.layers._replace(tokens=text))

    def denoise(self, params: Params, canvas: Canvas, cache: Cache, state: State) -> Denoised:
        """The sequence ends with the canvas."""
        size, capacity = canvas.shape[1], cache.layers.tokens.shape[1]
        return self.denoise_until(params, canvas, cache, cache.length + size, capacity + size)[0]

    @jax.named_scope("denoiser")
    def denoise_until(
        self, params: Params, canvas: Canvas, cache: Cache, end: Lengths, width: int
    ) -> tuple[Denoised, list[KV | None]]:
        """Denoises a canvas in a sequence of `end` tokens. Also returns all keys and values.

        Args:
          width: how many positions are computed. It must be at least `end`.
        """
        positions = jnp.broadcast_to(jnp.arange(width), (len(canvas), width))
        tokens = self._joined(cache.layers.tokens, cache.length, jnp.asarray(canvas), positions)
        row = Row(tokens, positions, (positions < end[:, None])[:, None], positions[:, :1])
        first, size = cache.length - self._shift, canvas.shape[1]
        if current().sampling and size < width:  # Training's scan needs layers that are all alike.
            outputs = jnp.clip(first[:, None] + jnp.arange(size), 0, width - 1)
            hidden, found = self._read(params, row._replace(outputs=outputs), cache.length)
            return denoised(hidden), found
        hidden, found = self._read(params, row, cache.length)
        return denoised(window(hidden, first, size)), found

    @jax.named_scope("denoiser")
    def denoise_cached(
        self, params: Params, canvas: Canvas, cache: Cache, end: Lengths
    ) -> Denoised:
        """Approximates `denoise_until` by reading only the canvas.

        For all other positions, `cache` has the keys and values that an earlier call of that gave.
        """
        first = jnp.maximum(cache.length - self._shift, 0)[:, None]
        positions = first + jnp.arange(self._shift + canvas.shape[1])
        tokens = self._joined(cache.layers.tokens, cache.length, canvas, positions)
        entries = jnp.arange(cache.layers.tokens.shape[1])
        stale = (entries >= first) & (entries <= positions[:, -1:])
        sees = (positions < end[:, None])[:, None]
        row = Row(tokens, positions, sees, end[:, None], stale=stale)
        return denoised(self._read(params, row, cache.length, cache)[0][:, : canvas.shape[1]])

    def denoise_answer(
        self, params: Params, prompt: Tokens, length: Lengths, clean: Tokens, noisy: Tokens
    ) -> Hidden:
        return self.denoise(params, noisy, self.encode(params, prompt, length)[1], ()).hidden

    @property
    def _shift(self) -> int:
        """How far before a token the state lies that predicts it."""
        return int(self.config.shifted)
