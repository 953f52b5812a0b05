"""Where a token is, and which others it sees: in a sequence, or in the structure of a layout."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ....common.shapes import Bool, Float, Int
from ....layout import Layout
from ...backbone import Params
from ...ops.attention import Keys, attend
from ...ops.layers import rotate
from .config import Heads
from .parameters import Shapes

type KV = tuple[
    Float[Array, "batch length kv_heads size"], Float[Array, "batch length kv_heads size"]
]


@dataclasses.dataclass(frozen=True)
class Positions:
    """A sequence, with rotary positions. A canvas continues from the tokens before it."""

    def shapes(self, width: int) -> Shapes:
        """The weights that it adds to the model."""
        return {}

    def for_layer(self, index: int) -> "Positions":
        return self

    def embed(
        self,
        params: Params,
        x: Float[Array, "batch length embed"],
        start: Int[Array, "batch"] | None,
    ) -> Float[Array, "batch length embed"]:
        """Adds positions to the embeddings of tokens from `start` on or, with None, of a canvas."""
        return x

    def rotate(
        self,
        heads: Heads,
        x: Float[Array, "batch length heads size"],
        positions: Int[Array, "batch length"],
    ) -> Float[Array, "batch length heads size"]:
        return rotate(x, positions, heads.base_frequency, heads.rope_proportion, heads.rope_scaling)

    def mask(
        self, heads: Heads, queries: Int[Array, "batch queries"], keys: Int[Array, "#batch keys"]
    ) -> Bool[Array, "batch queries keys"]:
        """Which key positions each query position sees, causally."""
        queries, keys = queries[:, :, None], keys[:, None, :]
        mask = keys <= queries
        return mask & (keys > queries - heads.window) if heads.window else mask

    def attend_causally(
        self,
        heads: Heads,
        q: Float[Array, "batch length heads size"],
        own: KV,
        past: KV | None,
        positions: Int[Array, "batch length"],
    ) -> Float[Array, "batch length heads size"]:
        """The encoder's attention."""
        runs = [Keys(*own, self.mask(heads, positions, positions))]
        if past:
            runs.append(self._cached(heads, past, positions, positions[:, :1]))
        return attend(q, runs)

    def attend_canvas(
        self,
        heads: Heads,
        q: Float[Array, "batch canvas heads size"],
        own: KV,
        past: KV,
        positions: Int[Array, "batch canvas"],
    ) -> Float[Array, "batch canvas heads size"]:
        """The denoiser's: the canvas sees all of itself, and shares its first position's window."""
        first = positions[:, :1]
        return attend(q, [Keys(*own), self._cached(heads, past, first, first)])

    def _cached(
        self,
        heads: Heads,
        past: KV,
        queries: Int[Array, "batch queries"],
        end: Int[Array, "batch 1"],
    ) -> Keys:
        """What lies in the cache from `end` on is padding, or the answer."""
        entries = jnp.arange(past[0].shape[1])[None]
        return Keys(*past, self.mask(heads, queries, entries) & (entries < end[..., None]))


@dataclasses.dataclass(frozen=True)
class LayoutPositions(Positions):
    """A layout. Each coordinate has an embedding, and layers attend along the axes in turn."""

    layout: Layout
    axis: int = 0  # The one along which this layer attends.

    def shapes(self, width: int) -> Shapes:
        axes = enumerate(self.layout.coordinates)
        return {f"embedder/axis_{axis}": (max(values) + 1, width) for axis, values in axes}

    def for_layer(self, index: int) -> "LayoutPositions":
        return LayoutPositions(self.layout, index % len(self.layout.coordinates))

    def embed(
        self,
        params: Params,
        x: Float[Array, "batch length embed"],
        start: Int[Array, "batch"] | None,
    ) -> Float[Array, "batch length embed"]:
        # A canvas position gets the embedding of the prompt position that it mirrors.
        start = jnp.full(1, self.layout.prompt_start) if start is None else start
        positions = start[:, None] + jnp.arange(x.shape[1])
        for axis in range(len(self.layout.coordinates)):
            table = params["embedder"][f"axis_{axis}"].astype(x.dtype)
            x += (
                jax.nn.one_hot(self._coordinate(axis, positions), len(table), dtype=x.dtype) @ table
            )
        return x

    def rotate(
        self,
        heads: Heads,
        x: Float[Array, "batch length heads size"],
        positions: Int[Array, "batch length"],
    ) -> Float[Array, "batch length heads size"]:
        return x

    def mask(
        self, heads: Heads, queries: Int[Array, "batch queries"], keys: Int[Array, "#batch keys"]
    ) -> Bool[Array, "batch queries keys"]:
        groups = self._coordinate(self.axis, queries), self._coordinate(self.axis, keys)
        return super().mask(heads, queries, keys) & (groups[0][:, :, None] == groups[1][:, None])

    def attend_canvas(
        self,
        heads: Heads,
        q: Float[Array, "batch canvas heads size"],
        own: KV,
        past: KV,
        positions: Int[Array, "batch canvas"],
    ) -> Float[Array, "batch canvas heads size"]:
        """Each position sees its group, on the canvas and in the prompt."""
        # Groups become rows of the batch. A mask would score all pairs, only to discard most.
        coordinates = self.layout.coordinates[self.axis]
        order, size = np.argsort(coordinates, kind="stable"), coordinates.count(coordinates[0])

        def grouped(
            x: Float[Array, "batch length *head"], first: int = 0
        ) -> Float[Array, "groups size *head"]:
            return x[:, first + order].reshape(-1, size, *x.shape[2:])

        runs = [
            Keys(grouped(k, first), grouped(v, first))
            for (k, v), first in ((own, 0), (past, self.layout.prompt_start))
        ]
        return attend(grouped(q), runs).reshape(q.shape)[:, np.argsort(order)]

    def _coordinate(self, axis: int, positions: Int[Array, "*shape"]) -> Int[Array, "*shape"]:
        """Of positions in the prompt; -1 for those outside the part that the canvas mirrors."""
        table = jnp.array([-1, *self.layout.coordinates[axis], -1])
        return table[jnp.clip(positions - self.layout.prompt_start + 1, 0, len(table) - 1)]


def positions_for(layout: Layout | None) -> Positions:
    return Positions() if layout is None else LayoutPositions(layout)
