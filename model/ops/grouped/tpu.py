"""The grouped matmul on a TPU, by JAX's megablox kernels."""

import jax.numpy as jnp
from jax import Array

from ....common.shapes import Float, Int

_ROWS = 128


def _whole_tiles(x: Float[Array, "rows width"]) -> Float[Array, "padded width"]:
    return jnp.pad(x, ((0, -len(x) % _ROWS), (0, 0)))


def matmul(
    x: Float[Array, "rows inputs"],
    w: Float[Array, "groups inputs outputs"],
    counts: Int[Array, "groups"],
    transposed: bool,
) -> Float[Array, "rows outputs"]:
    from jax.experimental.pallas.ops.tpu.megablox.gmm import gmm

    # Two tiles of the weights must fit in a v5e's 16 MiB of scratch memory, beside the rest.
    side = 1408 if x.dtype.itemsize == 2 else 768
    tiling = (_ROWS, min(side, x.shape[1]), min(side, w.shape[1 if transposed else 2]))
    y = gmm(_whole_tiles(x), w.astype(x.dtype), counts, x.dtype, tiling, transpose_rhs=transposed)
    return y[: len(x)]


def outer(
    x: Float[Array, "rows inputs"], y: Float[Array, "rows outputs"], counts: Int[Array, "groups"]
) -> Float[Array, "groups inputs outputs"]:
    from jax.experimental.pallas.ops.tpu.megablox.gmm import tgmm

    tiling = (_ROWS, min(1408, x.shape[1]), min(512, y.shape[1]))  # Its sum is held in float32.
    return tgmm(_whole_tiles(x).T, _whole_tiles(y), counts, x.dtype, tiling)
