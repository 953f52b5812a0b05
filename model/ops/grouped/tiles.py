"""The grouped matmul from plain matmuls, each on a tile of one group's rows. It runs anywhere."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from ....common.shapes import Float, Int
from ...chips import Kind
from ...sharding import current
from ..projection import accumulator

type Inputs = Float[Array, "rows inputs"]
type Outputs = Float[Array, "rows outputs"]
type Matrices = Float[Array, "groups inputs outputs"]
type Counts = Int[Array, "groups"]


def whole(x: Float[Array, "rows width"], size: int) -> Float[Array, "padded width"]:
    """Pads `x` with rows of zeros to a multiple of `size` rows."""
    return jnp.pad(x, ((0, -len(x) % size), (0, 0)))


class _Tiles(NamedTuple):
    """The tiles, in row order. Only the first `used` are real."""

    group: Int[Array, "tiles"]
    start: Int[Array, "tiles"]
    end: Int[Array, "tiles"]  # The group's end, which its last tile may reach past.
    used: Int[Array, ""]


def _cut(counts: Counts, rows: int, size: int, skip: int = 0) -> _Tiles:
    """Covers each group, after its first `skip` rows, with tiles of `size` rows."""
    ends = jnp.cumsum(counts)
    each = (jnp.maximum(counts - skip, 0) + size - 1) // size
    tile_ends, tiles = jnp.cumsum(each), jnp.arange(rows // size + len(counts))
    group = (tiles[:, None] >= tile_ends[:-1]).sum(1)
    start = (ends - counts + skip)[group] + size * (tiles - (tile_ends - each)[group])
    return _Tiles(group, start, ends[group], tile_ends[-1])


def _tile_size(rows: int, groups: int) -> int:
    """A small tile wastes little on padding, and a large one pays for reading its matrix."""
    if current().kind is Kind.CPU:
        return min(128, max(16, rows // groups // 16 * 16))
    return min(256, max(64, rows // groups // 32 * 64))


def _first_rows(x: jax.Array, w: jax.Array) -> int:
    """Returns how many rows of each group go into one batched matmul. The rest go tile by tile.

    That matmul reads the weights in place, and keeps every core busy. But it also computes padding
    rows, and if the dtypes differ, a CPU would first cast all of the weights.
    """
    size = _tile_size(len(x), len(w))
    if current().kind is not Kind.CPU:
        return size
    return min(size, 48) if w.dtype == x.dtype else 0


def matmul(x: Inputs, w: Matrices, counts: Counts, transposed: bool) -> Outputs:
    rows, size, skip = len(x), _tile_size(len(x), len(w)), _first_rows(x, w)
    dtype = jnp.float32 if x.dtype.itemsize == 1 else x.dtype
    x = jnp.pad(x, ((0, size), (0, 0)))

    def product(tile: Float[Array, "*groups tile inputs"], matrix: jax.Array) -> jax.Array:
        equation = "...ti,...oi->...to" if transposed else "...ti,...io->...to"
        wide = accumulator(x.dtype)
        y = jnp.einsum(equation, tile, matrix.astype(x.dtype), preferred_element_type=wide)
        return y.astype(dtype)

    if skip:
        starts = jnp.cumsum(counts) - counts
        with jax.named_scope("flops=0"):  # The loop below declares the FLOPs of all rows.
            firsts = product(x[starts[:, None] + jnp.arange(skip)], w)
        group = (jnp.arange(len(x))[:, None] >= starts[1:]).sum(1)
        y = firsts[group, jnp.minimum(jnp.arange(len(x)) - starts[group], skip - 1)]
    else:
        y = jnp.zeros((len(x), w.shape[1 if transposed else 2]), dtype)
    tiles = _cut(counts, rows, size, skip)

    def add_tile(i: Int[Array, ""], y: jax.Array) -> jax.Array:
        start = tiles.start[i]
        tile = jax.lax.dynamic_slice_in_dim(x, start, size)
        new = product(tile, w[tiles.group[i]])
        if skip:  # Without a batched product, a later tile overwrites the rows past the group.
            inside = start + jnp.arange(size)[:, None] < tiles.end[i]
            new = jnp.where(inside, new, jax.lax.dynamic_slice_in_dim(y, start, size))
        return jax.lax.dynamic_update_slice_in_dim(y, new, start, 0)

    with jax.named_scope(f"flops={2 * rows * w.shape[1] * w.shape[2]}"):  # For `planning/costs.py`.
        return jax.lax.fori_loop(0, tiles.used, add_tile, y)[:rows]


def outer(x: Inputs, y: Outputs, counts: Counts) -> Matrices:
    size = _tile_size(len(x), len(counts))
    tiles = _cut(counts, len(x), size)
    padded = [jnp.pad(each, ((0, size), (0, 0))) for each in (x, y)]

    def add_tile(i: Int[Array, ""], carry: tuple[jax.Array, jax.Array]) -> tuple:
        """The running sum of the current group is float32. The whole result need not be."""
        (result, running), start, group = carry, tiles.start[i], tiles.group[i]
        inside = start + jnp.arange(size)[:, None] < tiles.end[i]
        left, right = (
            jnp.where(inside, jax.lax.dynamic_slice_in_dim(each, start, size), 0) for each in padded
        )
        running = jnp.where((i > 0) & (group == tiles.group[i - 1]), running, 0)
        running += jnp.einsum("ti,to->io", left, right, preferred_element_type=jnp.float32)
        return result.at[group].set(running.astype(result.dtype)), running

    shape = (x.shape[1], y.shape[1])
    zeros = jnp.zeros((len(counts), *shape), x.dtype), jnp.zeros(shape, jnp.float32)
    with jax.named_scope(f"flops={2 * x.size * y.shape[1]}"):
        return jax.lax.fori_loop(0, tiles.used, add_tile, zeros)[0]
