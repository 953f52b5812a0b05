"""The denoiser of an autoregressive model: what one pass reads, and which tokens see each other.

Such a model has learnt to predict each token at the position before. So a canvas is read shifted by
one, after the last clean token. Its tokens before the first mask attend causally, as they would in
the encoder, and the others see the whole canvas. The first masked token is therefore predicted
exactly as the encoder would predict it, and diffusion differs from greedy decoding only where it
reveals more.

The two roles share every weight, so the same pass can also encode clean tokens.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ....common.shapes import Bool, Float, Int
from ...ops.attention import Keys, attend
from .config import Heads
from .positions import KV, Positions


class Shifted(NamedTuple):
    """The clean tokens of one pass, and then its canvases."""

    tokens: Int[Array, "batch length"]
    positions: Int[Array, "batch length"]
    sees: Bool[Array, "batch length length"]
    cached: Int[Array, "batch length"]  # How many of the cache's entries each token sees.

    def attend(
        self, heads: Heads, q: Float[Array, "batch length heads size"], own: KV, past: KV | None
    ) -> Float[Array, "batch length heads size"]:
        def in_window(keys: Int[Array, "#batch keys"]) -> Bool[Array, "batch length keys"] | bool:
            return not heads.window or keys[:, None] > self.positions[..., None] - heads.window

        runs = [Keys(*own, self.sees & in_window(self.positions))]
        if past:
            entries = jnp.arange(past[0].shape[1])[None]
            runs.append(Keys(*past, (entries < self.cached[..., None]) & in_window(entries)))
        return attend(q, runs)


class Joined(NamedTuple):
    """Examples that share an shared_prefix, end to end after one copy of it, in one row for each device.

    The shared_prefix so needs no pass of its own, and only attention takes the examples apart again.
    """

    tokens: Int[Array, "rows length"]
    positions: Int[Array, "rows length"]
    examples: Shifted  # As if the shared_prefix were their cache.

    @classmethod
    def of(cls, shared_prefix: Int[Array, "shared"], examples: Shifted, rows: int) -> "Joined":
        def join(shared: Array, own: Array) -> Int[Array, "rows length"]:
            return jnp.hstack([jnp.tile(shared, (rows, 1)), own.reshape(rows, -1)])

        positions = join(jnp.arange(len(shared_prefix)), examples.positions)
        return cls(join(shared_prefix, examples.tokens), positions, examples)

    def split(self, x: Array) -> tuple[Array, Array]:
        """The shared_prefix's part of each row, and the part of each example."""
        shape = self.examples.tokens.shape
        shared, own = jnp.split(x, [x.shape[1] - shape[0] // len(x) * shape[1]], 1)
        return shared, own.reshape(*shape, *x.shape[2:])

    def attend(
        self, heads: Heads, q: Float[Array, "rows length heads size"], own: KV, past: KV | None
    ) -> Float[Array, "rows length heads size"]:
        shared, each = zip(*map(self.split, (q, *own)), strict=True)
        positions = self.split(self.positions)[0]
        first = Positions().attend_causally(heads, shared[0], shared[1:], None, positions)
        cache = jax.tree.map(lambda x: x.repeat(len(each[0]) // len(q), 0), shared[1:])
        rest = self.examples.attend(heads, each[0], each[1:], cache)
        return jnp.hstack([first, rest.reshape(len(q), -1, *q.shape[2:])])


def arrange(
    clean: Int[Array, "batch clean"],
    canvases: Int[Array, "batch canvases canvas"],
    *,
    start: Int[Array, "batch"],
    count: Int[Array, "batch"],
    last: Int[Array, "batch 1"],
    mask: int,
) -> Shifted:
    """Each canvas sees the clean text before it, and no other canvas.

    Args:
      clean: these follow the `start` tokens of the cache, of which `last` is the last, or `mask`
        if there is none.
      count: how many of them stand before the first canvas. The others are the clean canvases.
    """
    (batch, number, size), width = canvases.shape, clean.shape[1]
    offsets = count[:, None] + size * jnp.arange(number)
    before = jnp.take_along_axis(jnp.hstack([last, clean]), offsets, 1, mode="clip")
    shifted = jnp.concatenate([before[..., None], canvases[..., :-1]], -1)
    begins = jnp.maximum(start[:, None] + offsets - 1, 0)[..., None]

    # Other noise than masks leaves no token that is known to be clean.
    masked, places = canvases == mask, jnp.arange(size)
    causal = masked.any(-1, keepdims=True) & (places <= masked.argmax(-1, keepdims=True))

    def joined(of_clean: Array, of_canvases: Array) -> Int[Array, "batch length"]:
        of_canvases = jnp.broadcast_to(of_canvases, canvases.shape).reshape(batch, -1)
        return jnp.hstack([jnp.broadcast_to(of_clean, clean.shape), of_canvases])

    in_order = start[:, None] + jnp.arange(width)
    positions = joined(in_order, begins + places)
    first = joined(start[:, None], begins)[..., None]  # Of the run of tokens that each belongs to.
    reach = joined(in_order, begins + jnp.where(causal, places, size))[..., None]
    run, keys = np.repeat(np.arange(number + 1), [width] + [size] * number), positions[:, None]
    sees = jnp.where(run[:, None] == run, keys <= reach, (run == 0) & (keys < first))
    cached = jnp.minimum(first[..., 0], start[:, None])
    return Shifted(joined(clean, shifted), positions, sees, cached)
