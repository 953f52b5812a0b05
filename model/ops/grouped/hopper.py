"""The grouped matmul on an H100 or H200, by Mosaic kernels."""

import importlib.util

import jax

from . import tiles
from .tiles import Counts, Inputs, Matrices, Outputs

_ROWS = 64  # The least that a tensor-core instruction takes.
_ROWS_CONTRACTED = jax.lax.RaggedDotDimensionNumbers((((0,), (0,)), ((), ())), [0], [])


def matmul(x: Inputs, w: Matrices, counts: Counts, transposed: bool) -> Outputs:
    """Uses JAX's kernel. tokamax's takes one orientation only, and would copy 1 GB per layer."""
    from jax.experimental.pallas.ops.gpu.ragged_dot_mgpu import ragged_dot

    outputs = w.shape[1 if transposed else 2]
    return ragged_dot(
        tiles.whole(x, _ROWS),
        w.astype(x.dtype),
        group_sizes=counts,
        block_m=_ROWS,
        block_n=64 if outputs % 128 else 128,
        block_k=64,
        max_concurrent_steps=6,
        grid_block_n=8,
        transpose_rhs=transposed,
    )[: len(x)]


def outer(x: Inputs, y: Outputs, counts: Counts) -> Matrices:
    """Uses tokamax, from the `cuda` extra, because JAX's kernel queries the local GPU."""
    if not importlib.util.find_spec("tokamax"):
        return tiles.outer(x, y, counts)
    import tokamax

    x, y = tiles.whole(x, 2 * _ROWS), tiles.whole(y, 2 * _ROWS)
    return tokamax.ragged_dot_general(x, y, counts, _ROWS_CONTRACTED, implementation="mosaic")
