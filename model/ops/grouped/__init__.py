"""The grouped matmul of a mixture of experts: each run of rows meets its own group's matrix.

`jax.lax.ragged_dot` has this meaning, but XLA compiles it to a product of every row with every
matrix. A kernel here is a module with two functions, from which the gradient is put together:

    matmul(x, w, counts, transposed)    each group's rows of x, times its matrix
    outer(x, y, counts)                 for each group, its rows of x, transposed, times those of y
"""

import functools
import importlib.util
from typing import Any

import jax
import jax.numpy as jnp

from ...chips import Kind
from ...sharding import current
from . import hopper, tiles, tpu
from .tiles import Counts, Inputs, Matrices, Outputs


def kernel_for(dtype: Any, w: Any) -> Any:
    """Picks a kernel. `tiles` handles what the libraries cannot: 8 bits, and narrow matrices."""
    if current().plain:
        return tiles
    regular = w.dtype.itemsize > 1 and w.shape[-1] % 64 == w.shape[-2] % 64 == 0
    if regular and current().kind is Kind.HOPPER and dtype in (jnp.bfloat16, jnp.float16):
        return hopper if importlib.util.find_spec("absl") else tiles  # JAX alone lacks it.
    if regular and current().kind is Kind.TPU and dtype in (jnp.bfloat16, jnp.float32):
        return tpu
    return tiles


@functools.partial(jax.custom_vjp, nondiff_argnums=(3,))
def matmul(x: Inputs, w: Matrices, counts: Counts, transposed: bool = False) -> Outputs:
    """Multiplies the first `counts[0]` rows by `w[0]`, and so on. Leftover rows are undefined.

    Args:
      transposed: `w` is `[groups, outputs, inputs]`. No kernel makes a transposed copy of it.
    """
    return _matmul(kernel_for(x.dtype, w), transposed, x, w, counts)


def _forward(x: Inputs, w: Matrices, counts: Counts, transposed: bool) -> tuple[Any, Any]:
    return matmul(x, w, counts, transposed), (x, w, counts)


def _backward(transposed: bool, saved: Any, dy: Any) -> tuple[Any, Any, None]:
    x, w, counts = saved
    kernel, dy = kernel_for(x.dtype, w), dy.astype(x.dtype)
    dx = _matmul(kernel, not transposed, dy, w, counts).astype(x.dtype)
    dx = jnp.where(jnp.arange(len(x))[:, None] < counts.sum(), dx, 0)
    if w.dtype.itemsize == 1:
        return dx, None, None
    # For a frozen weight nothing reads this, and it is compiled away.
    dw = _outer(kernel, *((dy, x) if transposed else (x, dy)), counts)
    return dx, dw.astype(w.dtype), None


matmul.defvjp(_forward, _backward)


# Jitted, so that all layers share one traced kernel.
@functools.partial(jax.jit, static_argnums=(0, 1))
def _matmul(kernel: Any, transposed: bool, x: Any, w: Any, counts: Any) -> Any:
    return kernel.matmul(x, w, counts, transposed)


@functools.partial(jax.jit, static_argnums=0)
def _outer(kernel: Any, x: Any, y: Any, counts: Any) -> Any:
    return kernel.outer(x, y, counts)
