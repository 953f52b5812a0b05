"""Position encodings and attention masks, for plain sequences and for a task's layout."""

import dataclasses
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ....common.ranges import Count, check_fields
from ....common.shapes import Bool, Float, Int
from ....layout import Layout
from ...arrays import ByHead, CanvasByHead, Hidden, Lengths, Places
from ...backbone import Params
from ...ops.attention import Keys, attend
from ...ops.layers import rotate
from ...sharding import MODEL, current
from .config import GemmaConfig, Heads
from .parameters import Shapes

type KV = tuple[
    Float[Array, "batch length kv_heads size"], Float[Array, "batch length kv_heads size"]
]

_BIAS_GAIN = 8.0  # Scores must move by several units, and an optimizer suits weights of 0.1.


@dataclasses.dataclass(frozen=True)
class Positions:
    """A sequence, with rotary positions. A canvas continues from the tokens before it."""

    rotary: ClassVar[bool] = True

    def shapes(self, config: GemmaConfig) -> Shapes:
        """Returns the shapes of the weights that this encoding adds to the model."""
        return {}

    def for_layer(self, index: int) -> "Positions":
        return self

    def embed(self, params: Params, x: Hidden, start: Lengths | None) -> Hidden:
        """Adds position embeddings from `start` on. A `start` of None means a canvas."""
        return x

    def rotate(self, heads: Heads, x: ByHead, positions: Places) -> ByHead:
        if not self.rotary:
            return x
        settings = heads.base_frequency, heads.rope_proportion, heads.rope_scaling
        if not (size := heads.rotary_dim):
            return rotate(x, positions, *settings)
        return jnp.concatenate([rotate(x[..., :size], positions, *settings), x[..., size:]], -1)

    def mask(
        self, heads: Heads, queries: Int[Array, "batch queries"], keys: Int[Array, "#batch keys"]
    ) -> Bool[Array, "batch queries keys"]:
        """Returns the causal mask, limited to the layer's sliding window."""
        queries, keys = queries[:, :, None], keys[:, None, :]
        mask = keys <= queries
        return mask & (keys > queries - heads.window) if heads.window else mask

    def attend_causally(
        self, heads: Heads, q: ByHead, own: KV, past: KV | None, positions: Places
    ) -> ByHead:
        """The encoder's attention."""
        runs = [Keys(*own, self.mask(heads, positions, positions))]
        if past:
            runs.append(self._cached(heads, past, positions, positions[:, :1]))
        return attend(q, runs)

    def attend_canvas(
        self, params: Params, heads: Heads, q: CanvasByHead, own: KV, past: KV, positions: Places
    ) -> CanvasByHead:
        """Attends to the whole canvas, and to the cache within the first position's window."""
        first = positions[:, :1]
        return attend(q, [Keys(*own), self._cached(heads, past, first, first)])

    def _cached(self, heads: Heads, past: KV, queries: Places, end: Int[Array, "batch 1"]) -> Keys:
        """Masks the cache from `end` on, where it holds padding or the clean answer."""
        entries = jnp.arange(past[0].shape[1])[None]
        return Keys(*past, self.mask(heads, queries, entries) & (entries < end[..., None]))


@dataclasses.dataclass(frozen=True, kw_only=True)
class LearnedPositions(Positions):
    """Learned absolute positions, with which a model discovers a fixed-shape task's structure.

    Each position has an embedding. Each denoiser head also has a bias for every pair of positions.

    Attributes:
      context: the most tokens that the encoder reads, counting the prompt and the answer.
      canvas_size: the dataset's canvas size.
    """

    rotary: ClassVar[bool] = False
    context: Count
    canvas_size: Count

    def __post_init__(self) -> None:
        check_fields(self)

    def shapes(self, config: GemmaConfig) -> Shapes:
        pairs = (config.num_heads, self.canvas_size, self.canvas_size + self.context)
        return {
            "embedder/context_places": (self.context, config.embed_dim),
            "embedder/canvas_places": (self.canvas_size, config.embed_dim),
            **{f"layer_{i}/attn/place_bias": pairs for i in range(len(config.attention_types))},
        }

    def embed(self, params: Params, x: Hidden, start: Lengths | None) -> Hidden:
        if start is None:
            return x + params["embedder"]["canvas_places"].astype(x.dtype)
        places = start[:, None] + jnp.arange(x.shape[1])  # Only padding lies beyond the table.
        return x + params["embedder"]["context_places"].take(places, 0, mode="clip").astype(x.dtype)

    def attend_canvas(
        self, params: Params, heads: Heads, q: CanvasByHead, own: KV, past: KV, positions: Places
    ) -> CanvasByHead:
        first, capacity = positions[:, :1], past[0].shape[1]
        to_own, to_past = jnp.split(_BIAS_GAIN * params["place_bias"], [self.canvas_size], -1)
        to_past = jnp.pad(to_past, ((0, 0), (0, 0), (0, max(0, capacity - self.context))))
        cached = self._cached(heads, past, first, first)._replace(bias=to_past[..., :capacity])
        return attend(q, [Keys(*own, bias=to_own), cached])


@dataclasses.dataclass(frozen=True)
class LayoutPositions(Positions):
    """Axial attention on a layout. Each coordinate has an embedding, and each layer one axis."""

    rotary: ClassVar[bool] = False
    layout: Layout
    axis: int = 0  # The axis along which this layer attends.

    def shapes(self, config: GemmaConfig) -> Shapes:
        sizes = enumerate(max(values) + 1 for values in self.layout.coordinates)
        return {f"embedder/axis_{axis}": (size, config.embed_dim) for axis, size in sizes}

    def for_layer(self, index: int) -> "LayoutPositions":
        return dataclasses.replace(self, axis=index % len(self.layout.coordinates))

    def embed(self, params: Params, x: Hidden, start: Lengths | None) -> Hidden:
        # A canvas position gets the embedding of the prompt position that it mirrors.
        start = jnp.full(1, self.layout.prompt_start) if start is None else start
        positions = start[:, None] + jnp.arange(x.shape[1])
        for axis in range(len(self.layout.coordinates)):
            table = params["embedder"][f"axis_{axis}"].astype(x.dtype)
            coordinates = self._coordinate(axis, positions)
            x += jax.nn.one_hot(coordinates, len(table), dtype=x.dtype) @ table
        return x

    def mask(
        self, heads: Heads, queries: Int[Array, "batch queries"], keys: Int[Array, "#batch keys"]
    ) -> Bool[Array, "batch queries keys"]:
        groups = self._coordinate(self.axis, queries), self._coordinate(self.axis, keys)
        return super().mask(heads, queries, keys) & (groups[0][:, :, None] == groups[1][:, None])

    def attend_canvas(
        self, params: Params, heads: Heads, q: CanvasByHead, own: KV, past: KV, positions: Places
    ) -> CanvasByHead:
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
        """Returns prompt positions' coordinates, or -1 outside the part that the canvas mirrors."""
        table = jnp.array([-1, *self.layout.coordinates[axis], -1])
        return table[jnp.clip(positions - self.layout.prompt_start + 1, 0, len(table) - 1)]


@dataclasses.dataclass(frozen=True)
class AxesByHead(LayoutPositions):
    """Gives each denoiser head its own axis, so that one layer sees all of a position's groups.

    The denoiser does not attend to the prompt, because the known tokens are also on the canvas.
    """

    def attend_canvas(
        self, params: Params, heads: Heads, q: CanvasByHead, own: KV, past: KV, positions: Places
    ) -> CanvasByHead:
        axes, count = np.array(self.layout.coordinates), q.shape[2]
        first: Any = self.axis  # Counts on to this device's first head.
        if current().splits("heads", heads.queries):
            first += count * jax.lax.axis_index(MODEL)
        orders = np.argsort(axes, 1, kind="stable")
        chosen = (first + np.arange(count)) % len(axes)

        def reordered(x: Array, orders: np.ndarray) -> CanvasByHead:
            own_heads = np.arange(count) * x.shape[2] // count
            return x[:, jnp.asarray(orders)[chosen].T, own_heads]

        size = (axes[0] == axes[0, 0]).sum()
        grouped = [reordered(x, orders).reshape(-1, size, *q.shape[2:]) for x in (q, *own)]
        mixed = attend(grouped[0], [Keys(*grouped[1:])]).reshape(q.shape)
        return reordered(mixed, orders.argsort(1))
