"""The input of a pass that has positions and an attention mask of its own."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from ....common.shapes import Bool, Int
from ...arrays import ByHead
from ...ops.attention import Keys, attend
from .config import Heads
from .positions import KV


class Row(NamedTuple):
    tokens: Int[Array, "batch length"]
    positions: Int[Array, "batch length"]
    sees: Bool[Array, "batch #length length"]
    cached: Int[Array, "batch #length"]  # How many of the cache's entries each token sees.
    is_draft: Bool[Array, "batch length"] | None = None  # Which tokens use the `draft_mlp`.
    stale: Bool[Array, "batch capacity"] | None = None  # Entries of the cache that none sees.
    # The only places whose output is needed. It needs `sees` to be the same for all tokens.
    outputs: Int[Array, "batch outputs"] | None = None

    def attend(self, heads: Heads, q: ByHead, own: KV, past: KV | None) -> ByHead:
        def in_window(keys: Int[Array, "#batch keys"]) -> Bool[Array, "batch length keys"] | bool:
            return not heads.window or keys[:, None] > self.positions[..., None] - heads.window

        runs = [Keys(*own, self.sees & in_window(self.positions))]
        if past:
            entries = jnp.arange(past[0].shape[1])[None]
            seen = (entries < self.cached[..., None]) & in_window(entries)
            runs.append(Keys(*past, seen if self.stale is None else seen & ~self.stale[:, None]))
        return attend(q, runs)
