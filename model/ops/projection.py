"""The forms that a projection's weight can take, and the one function that applies them."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from ...common.shapes import Float
from ...common.trees import flatten, nest


class Quantized(NamedTuple):
    values: jax.Array  # In 8 bits, and of the weight's shape.
    scale: Float[Array, "*outputs"]  # The weight's shape without its input axes.


class LowRank(NamedTuple):
    base: jax.Array | Quantized
    a: Float[Array, "*inputs rank"]
    b: Float[Array, "rank *outputs"]


type Weight = jax.Array | Quantized | LowRank
type Contract = Callable[[jax.Array, jax.Array, tuple[int, ...]], jax.Array]

FORMATS = {"int8": (jnp.int8, 127.0), "fp8": (jnp.float8_e4m3fn, 448.0)}


def _tensordot(
    x: Float[Array, "... *inputs"], w: Float[Array, "*weight"], axes: tuple[int, ...]
) -> Float[Array, "... *outputs"]:
    w, last = w.astype(x.dtype), tuple(range(-len(axes), 0))
    if axes == (-1,) and w.ndim > 2:  # Given more than a matrix, XLA would transpose the weight.
        y = _tensordot(x.reshape(-1, x.shape[-1]), w.reshape(-1, w.shape[-1]), axes)
        return y.reshape(*x.shape[:-1], *w.shape[:-1])
    return jnp.tensordot(x, w, (last, axes), preferred_element_type=jnp.float32)


def project(
    x: Float[Array, "... *inputs"],
    w: Weight,
    axes: tuple[int, ...],
    contract: Contract = _tensordot,
) -> Float[Array, "... *outputs"]:
    """Contracts the last axes of `x` with `axes` of `w`, whose other axes follow in order."""
    match w:
        case Quantized():
            y = contract(x, w.values, axes) * w.scale
        case LowRank():
            # Axes count from the end, so that an axis of experts may stand in front: the inputs of
            # `a` lie just before its rank, and the rank of `b` just before its outputs.
            low = contract(x, w.a, tuple(range(-len(axes) - 1, -1))).astype(x.dtype)
            y = project(x, w.base, axes, contract)
            y += contract(low, w.b, (x.ndim - len(axes) - y.ndim - 1,))
        case _:
            y = contract(x, w, axes)
    return y.astype(x.dtype)


def quantize(
    params: dict[str, Any], input_axes: Callable[[str], tuple[int, ...]], format_name: str
) -> dict[str, Any]:
    """Stores every projection in 8 bits, with a scale for each output. Arithmetic is unchanged."""
    dtype, largest = FORMATS[format_name]

    def convert(w: Any, axes: tuple[int, ...]) -> Weight:
        if isinstance(w, LowRank):
            return w._replace(base=convert(w.base, axes))  # type: ignore[arg-type]
        scale = jnp.maximum(abs(w).max(axes, keepdims=True).astype(jnp.float32), 1e-30) / largest
        values = jnp.round(w / scale) if dtype == jnp.int8 else w / scale
        return Quantized(values.astype(dtype), scale.squeeze(axes))

    return nest(
        {
            path: convert(w, axes) if (axes := input_axes(path)) else w
            for path, w in flatten(params).items()
        }
    )


def size_in_bytes(tree: Any) -> int:
    return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(tree))
