"""The grouped matmul on a TPU, by JAX's megablox kernels."""

from jax import Array

from ....common.shapes import Float, Int
from .tiles import whole

_ROWS = 128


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
    y = gmm(whole(x, _ROWS), w.astype(x.dtype), counts, x.dtype, tiling, transpose_rhs=transposed)
    return y[: len(x)]


def outer(
    x: Float[Array, "rows inputs"], y: Float[Array, "rows outputs"], counts: Int[Array, "groups"]
) -> Float[Array, "groups inputs outputs"]:
    from jax.experimental.pallas.ops.tpu.megablox.gmm import tgmm

    tiling = (_ROWS, min(1408, x.shape[1]), min(512, y.shape[1]))  # Its sum is held in float32.
    return tgmm(whole(x, _ROWS).T, whole(y, _ROWS), counts, x.dtype, tiling)
