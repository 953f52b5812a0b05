"""The backbone of SDAR and LLaDA2, in which a token sees its own block and all earlier ones.

The blocks are counted from position 0, prompt included. A whole block's keys and values never
change, so the cache is exact. A text's last, partial block is read again with whatever follows it.
"""

import dataclasses

import jax
import jax.numpy as jnp
from jax import Array

from ....common.errors import UserError
from ....common.ranges import Count
from ....common.shapes import Bool
from ...arrays import Canvas, Hidden, Lengths, Places, Tokens
from ...backbone import Abilities, Cache, Denoised, Params, State
from .masked import MaskedTransformer, denoised, window, written
from .row import Row
from .stack import KVAndTokens, extended


@dataclasses.dataclass(frozen=True, kw_only=True)
class BlockCausal(MaskedTransformer):
    """A masked diffusion model with block-causal attention. Its canvas is one block."""

    block_length: Count

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.config.shifted:
            raise UserError("A BlockCausal model cannot be shifted.")

    @property
    def abilities(self) -> Abilities:
        return dataclasses.replace(
            super().abilities, clean_attention="block_causal", block_length=self.block_length
        )

    @jax.named_scope("encoder")
    def encode(
        self, params: Params, tokens: Tokens, count: Lengths, cache: Cache | None = None
    ) -> tuple[Hidden, Cache]:
        tokens, size = jnp.asarray(tokens, jnp.int32), tokens.shape[1]
        length = jnp.zeros_like(count) if cache is None else cache.length
        text = tokens if cache is None else cache.layers.tokens
        width = size if cache is None else size + self.block_length - 1
        row = self._row(text, length, tokens, width)
        row = row._replace(sees=row.sees & (row.positions < (length + count)[:, None])[:, None])
        hidden, found = self._read(params, row, length, cache)
        layers = KVAndTokens(found, row.tokens)
        if cache is not None:
            layers = written(cache.layers, layers, row.positions[:, 0])
        return window(hidden, length % self.block_length, size), Cache(length + count, layers)

    @jax.named_scope("denoiser")
    def denoise(self, params: Params, canvas: Canvas, cache: Cache, state: State) -> Denoised:
        """Takes a canvas of any size. Masks fill out its last block."""
        blocks = -(-(canvas.shape[1] - 1) // self.block_length) + 1
        return self._denoise(params, canvas, cache, blocks * self.block_length)

    @jax.named_scope("denoiser")
    def denoise_block(self, params: Params, canvas: Canvas, cache: Cache) -> Denoised:
        """Reads a canvas only as far as the end of the block in which it begins."""
        return self._denoise(params, canvas, cache, self.block_length)

    def denoise_next(
        self, params: Params, finished: Tokens, count: Lengths, canvas: Canvas, cache: Cache
    ) -> tuple[Denoised, Cache]:
        """Encodes a `finished` block, and does `denoise_block` on the next, in one pass.

        Args:
          count: how many tokens of `finished` complete their block, or 0 for a row with none.
        """
        size, text, length = self.block_length, cache.layers.tokens, cache.length
        clean = self._row(text, length, finished, size)
        row = self._side_by_side(clean, self._row(text, length + count, canvas, size))
        hidden, found = self._read(params, row, length, cache)
        layers = KVAndTokens(jax.tree.map(lambda x: x[:, :size], found), clean.tokens)
        after = extended(cache._replace(length=clean.positions[:, 0]), layers, count, hidden)
        hidden = window(hidden[:, size:], (length + count) % size, size)
        return denoised(hidden), after._replace(length=length + count)

    def denoise_answer(
        self, params: Params, prompt: Tokens, length: Lengths, clean: Tokens, noisy: Tokens
    ) -> Hidden:
        """Each noisy block sees the clean blocks before it.

        The noisy row is as wide as `noisy`, and begins with the prompt's partial block. So `noisy`
        needs a block to spare at its end.
        """
        width = prompt.shape[1] + clean.shape[1]
        text = self._joined(prompt, length, clean, jnp.arange(width))
        whole = self._row(text, jnp.zeros_like(length), text, width)
        row = self._side_by_side(whole, self._row(prompt, length, noisy, noisy.shape[1]))
        hidden = self._read(params, row, length)[0]
        return window(hidden[:, width:], length % self.block_length, noisy.shape[1])

    def _denoise(self, params: Params, canvas: Canvas, cache: Cache, width: int) -> Denoised:
        row = self._row(cache.layers.tokens, cache.length, jnp.asarray(canvas), width)
        hidden = self._read(params, row, cache.length, cache)[0]
        return denoised(window(hidden, cache.length % self.block_length, canvas.shape[1]))

    def _row(self, text: Tokens, length: Lengths, new: Tokens, width: int) -> Row:
        """Lays out the partial block at the end of `text[:length]`, followed by `new`."""
        first = jnp.maximum(length - length % self.block_length, 0)[:, None]
        positions = first + jnp.arange(width)
        sees = ~self._is_earlier(positions, positions).mT
        return Row(self._joined(text, length, new, positions), positions, sees, first)

    def _side_by_side(self, clean: Row, noisy: Row) -> Row:
        """A noisy token sees its own noisy block, and the clean blocks before that."""
        to_clean = self._is_earlier(noisy.positions, clean.positions)
        sees = jnp.block(
            [[clean.sees, jnp.zeros_like(to_clean).mT], [to_clean, noisy.sees & noisy.sees.mT]]
        )
        tokens, positions = (jnp.hstack(pair) for pair in zip(clean[:2], noisy[:2], strict=True))
        return Row(tokens, positions, sees, clean.cached)

    def _is_earlier(self, queries: Places, keys: Places) -> Bool[Array, "batch queries keys"]:
        """Whether a key's block lies before the query's."""
        return keys[:, None] // self.block_length < queries[..., None] // self.block_length
