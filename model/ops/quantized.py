"""Weights in 8 bits, and the rounding of the activations that they multiply."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ...common.shapes import Float
from ..chips import Kind
from ..sharding import MODEL, current

FORMATS = {"int8": jnp.int8, "fp8": jnp.float8_e4m3fn}
_BLOCK = 64  # The most inputs that `rotated` mixes.


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Quantized:
    """A weight in 8 bits, with a scale for each output.

    Attributes:
      values: the 8-bit values, in the weight's shape.
      scale: the scales, in the weight's shape without its input axes.
      inputs_too: whether to quantize the activations as well, on a chip with 8-bit matmuls. That is
        faster and less exact, and has no gradient.
      block: the last input axis was `rotated` in blocks of this size, so the inputs must be too.
    """

    values: jax.Array
    scale: Float[Array, "*outputs"]
    inputs_too: bool = dataclasses.field(default=False, metadata={"static": True})
    block: int = dataclasses.field(default=1, metadata={"static": True})

    def __len__(self) -> int:
        return len(self.values)

    def multiply(
        self,
        contract: Callable[[jax.Array, jax.Array], jax.Array],
        x: Float[Array, "... *inputs"],
        axes: int = 1,
        split: bool = False,
    ) -> Float[Array, "... *outputs"]:
        """Computes `contract(x, weight)`, which sums over so many of the last `axes` of `x`."""
        x, dtype = rotated(x, self.block), self.values.dtype
        if not (self.inputs_too and (dtype == jnp.int8 or current().kind is Kind.HOPPER)):
            return contract(x, self.values) * self.scale
        narrow, scale = _round(x, tuple(range(-axes, 0)), dtype, split)
        y = contract(narrow, self.values).astype(jnp.float32)
        return y * self.scale * scale.reshape(*scale.shape, *[1] * (y.ndim - scale.ndim))


def rotated(x: Float[Array, "*shape"], block: int, axis: int = -1) -> Float[Array, "*shape"]:
    """Multiplies each block of an axis by a Hadamard matrix, which is its own inverse.

    A few of a trained model's activations are far larger than the rest, which would round to 0.
    The rotation spreads them out. Applied to both operands, it leaves their product unchanged.
    """
    if block == 1:
        return x
    signs = functools.reduce(np.kron, [np.array([[1, 1], [1, -1]])] * (block.bit_length() - 1))
    x = jnp.moveaxis(x, axis, -1)
    mixed = x.reshape(*x.shape[:-1], -1, block).astype(jnp.float32) @ np.float32(signs / block**0.5)
    return jnp.moveaxis(mixed.reshape(x.shape), -1, axis)


def _round(
    x: Float[Array, "*shape"], axes: tuple[int, ...], dtype: Any, split: bool = False
) -> tuple[jax.Array, Float[Array, "*rest"]]:
    """Quantizes `x` to 8 bits by its absolute maximum along `axes`, and also returns the scales."""
    largest = 127.0 if dtype == jnp.int8 else float(jnp.finfo(dtype).max)
    top = abs(x).max(axes, keepdims=True).astype(jnp.float32)
    scale = jnp.maximum(jax.lax.pmax(top, MODEL) if split else top, 1e-30) / largest
    values = jnp.round(x / scale) if dtype == jnp.int8 else x / scale
    return values.astype(dtype), scale.squeeze(axes)


def quantize_weight(
    w: Float[Array, "*weight"],
    axes: tuple[int, ...],
    format_name: str,
    inputs_too: bool = False,
    parts: int = 1,
) -> Quantized:
    """Rounds a weight whose last input axis may be split into so many `parts`, over devices."""
    block = 1
    if inputs_too and format_name == "int8":  # A float has an exponent, which copes with outliers.
        size = w.shape[axes[-1]]
        block = math.gcd(size // math.gcd(size, parts), _BLOCK)
    values, scale = _round(rotated(w, block, axes[-1]), axes, FORMATS[format_name])
    return Quantized(values, scale, inputs_too, block)


def quantized_axes(path: str, input_axes: Callable[[str], tuple[int, ...]]) -> tuple[int, ...]:
    """Returns no axes for a weight to leave as it is. Routers are tiny, and errors swap experts."""
    return () if "router" in path else input_axes(path)


def widen(w: Any, axes: tuple[int, ...]) -> Any:
    """Dequantizes a `Quantized` weight to float32, and returns any other weight unchanged."""
    if not isinstance(w, Quantized):
        return w
    rest = [1 if axis in axes else w.values.shape[axis] for axis in range(-w.values.ndim, 0)]
    return rotated(w.values.astype(jnp.float32) * w.scale.reshape(rest), w.block, axes[-1])


def rows_of[T](table: T, indices: Any) -> T:
    """Indexes a table that may be `Quantized`."""
    return jax.tree.map(lambda x: x[indices], table)
