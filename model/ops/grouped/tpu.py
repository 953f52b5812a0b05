"""The grouped matmul on a TPU, by JAX's megablox kernels."""

from .tiles import Counts, Inputs, Matrices, Outputs, whole

_ROWS = 128


def matmul(x: Inputs, w: Matrices, counts: Counts, transposed: bool) -> Outputs:
    from jax.experimental.pallas.ops.tpu.megablox.gmm import gmm

    # Two tiles of the weights must fit in a v5e's 16 MiB of scratch memory, beside the rest.
    side = 1408 if x.dtype.itemsize == 2 else 768
    tiling = (_ROWS, min(side, x.shape[1]), min(side, w.shape[1 if transposed else 2]))
    y = gmm(whole(x, _ROWS), w.astype(x.dtype), counts, x.dtype, tiling, transpose_rhs=transposed)
    return y[: len(x)]


def outer(x: Inputs, y: Outputs, counts: Counts) -> Matrices:
    from jax.experimental.pallas.ops.tpu.megablox.gmm import tgmm

    tiling = (_ROWS, min(1408, x.shape[1]), min(512, y.shape[1]))  # Its sum is held in float32.
    return tgmm(whole(x, _ROWS).T, whole(y, _ROWS), counts, x.dtype, tiling)
