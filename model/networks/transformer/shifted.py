"""The denoiser of an autoregressive model: the inputs of one pass, and their attention mask.

Such a model predicts each token from the position before it. A canvas is therefore shifted right by
one, and starts with the last clean token. Tokens before the first mask attend causally, as in the
encoder, and the others attend to the whole canvas. So the first masked token is predicted exactly
as the encoder would predict it. Diffusion differs from greedy decoding only where a pass reveals
more than that token.

The encoder and the denoiser share every weight, so the same pass can also encode clean tokens.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ....common.shapes import Bool, Float, Int
from ...arrays import Lengths
from .config import Heads
from .positions import KV, Positions
from .row import Row


class Joined(NamedTuple):
    """Examples with a shared prefix, packed after one copy of it into one row per device.

    The prefix then needs no pass of its own. Only attention separates the examples again.
    """

    tokens: Int[Array, "rows length"]
    positions: Int[Array, "rows length"]
    is_draft: Bool[Array, "rows length"]
    examples: Row  # They treat the prefix as their cache.

    @classmethod
    def of(cls, shared_prefix: Int[Array, "shared"], examples: Row, rows: int) -> "Joined":
        def join(shared: Array, own: Any) -> Int[Array, "rows length"]:
            return jnp.hstack([jnp.tile(shared, (rows, 1)), own.reshape(rows, -1)])

        positions = join(jnp.arange(len(shared_prefix)), examples.positions)
        is_draft = join(jnp.zeros(len(shared_prefix), bool), examples.is_draft)
        return cls(join(shared_prefix, examples.tokens), positions, is_draft, examples)

    def split(self, x: Array) -> tuple[Array, Array]:
        """Splits packed rows into the prefix's part and each example's part."""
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


class Pieces(NamedTuple):
    """Lets training denoise more in one pass: several copies of a canvas, each cut into pieces.

    A piece is a shorter canvas. It sees itself, and the clean text before its first place.
    """

    number: Int[Array, "canvases"]  # Which of the answer's canvases each one is a copy of.
    first: Int[Array, "batch canvases canvas"]  # For each place, the first place of its piece.


def arrange(
    clean: Int[Array, "batch clean"],
    canvases: Int[Array, "batch canvases canvas"],
    *,
    start: Lengths,
    count: Lengths,
    last: Int[Array, "batch 1"],
    mask: int,
    kept: Int[Array, "batch packed"] | None = None,
    pieces: Pieces | None = None,
    look_ahead: Bool[Array, "batch"] | None = None,
) -> Row:
    """Lays out one pass, in which each canvas sees the clean text before it and no other canvas.

    Args:
      clean: the clean tokens that follow the `start` tokens in the cache.
      count: how many of `clean` precede the first canvas. The rest are the clean canvases.
      last: the last token in the cache, or `mask` if the cache is empty.
      kept: if given, the pass has only these of its places, which leaves out padding.
      pieces: by default, the canvases are whole and follow each other.
      look_ahead: the rows whose first masked token is predicted from the whole canvas too.
    """
    (batch, number, size), width = canvases.shape, clean.shape[1]
    pieces = pieces or Pieces(jnp.arange(number), jnp.zeros_like(canvases))
    offsets, places = (count[:, None] + size * pieces.number)[..., None], jnp.arange(size)
    text = jnp.hstack([last, clean])[:, None]
    before = jnp.take_along_axis(text, offsets + pieces.first, 2, mode="clip")
    shifted = jnp.where(places == pieces.first, before, jnp.roll(canvases, 1, -1))
    begins = jnp.maximum(start[:, None, None] + offsets - 1, 0)

    # Without masking noise, no token is known to be clean, so none attends causally.
    masked = canvases == mask
    last_mask = jax.lax.cummax(jnp.where(shifted == mask, places, 0), 2)
    causal = masked.any(-1, keepdims=True) & (last_mask <= pieces.first)
    if look_ahead is not None:
        causal &= ~(look_ahead[:, None, None] & masked)

    def joined(of_clean: Any, of_canvases: Any) -> Int[Array, "batch length"]:
        of_canvases = jnp.broadcast_to(of_canvases, canvases.shape).reshape(batch, -1)
        whole = jnp.hstack([jnp.broadcast_to(of_clean, clean.shape), of_canvases])
        return whole if kept is None else jnp.take_along_axis(whole, kept, 1)

    in_order = start[:, None] + jnp.arange(width)
    positions = joined(in_order, begins + places)
    first = joined(start[:, None], begins + pieces.first)[..., None]  # Where its piece starts.
    reach = joined(in_order, begins + jnp.where(causal, places, size))[..., None]
    run = joined(0, size * np.c_[1 : number + 1] + pieces.first)[:, None]  # 0 is the clean text.
    keys = positions[:, None]
    sees = jnp.where(run.mT == run, keys <= reach, (run == 0) & (keys < first))
    cached = jnp.minimum(first[..., 0], start[:, None])
    return Row(joined(clean, shifted), positions, sees, cached, joined(False, ~causal))


def with_masks(
    tokens: Int[Array, "batch length"], start: Lengths, count: Lengths, masks: int, mask: int
) -> Row:
    """Lays out `count` clean tokens, whose padding begins with a canvas of so many `masks`."""
    places, count = jnp.arange(tokens.shape[1]), count[:, None]
    is_draft = places >= count
    sees = places < jnp.where(is_draft, count + masks, places + 1)[..., None]
    cached = jnp.broadcast_to(start[:, None], tokens.shape)
    return Row(jnp.where(is_draft, mask, tokens), cached + places, sees, cached, is_draft)
