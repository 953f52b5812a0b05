"""The forms that a projection's weight can take, and the one function that applies them."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp


class Quantized(NamedTuple):
    values: jax.Array
    scale: jax.Array  # One for each output: the weight's shape without its input axes.


class LowRank(NamedTuple):
    base: jax.Array | Quantized
    a: jax.Array  # [*inputs, rank]
    b: jax.Array  # [rank, *outputs]


type Weight = jax.Array | Quantized | LowRank
type Contract = Callable[[jax.Array, jax.Array, tuple[int, ...]], jax.Array]

FORMATS = {"int8": (jnp.int8, 127.0), "fp8": (jnp.float8_e4m3fn, 448.0)}


def _tensordot(x: jax.Array, w: jax.Array, axes: tuple[int, ...]) -> jax.Array:
    w, last = w.astype(x.dtype), tuple(range(-len(axes), 0))
    if axes == (-1,) and w.ndim > 2:  # Given more than a matrix, XLA would transpose the weight.
        y = _tensordot(x.reshape(-1, x.shape[-1]), w.reshape(-1, w.shape[-1]), axes)
        return y.reshape(*x.shape[:-1], *w.shape[:-1])
    return jnp.tensordot(x, w, (last, axes), preferred_element_type=jnp.float32)


def project(
    x: jax.Array, w: Weight, axes: tuple[int, ...], contract: Contract = _tensordot
) -> jax.Array:
    """Contracts the last axes of `x` with `axes` of `w`, whose other axes follow in order."""
    match w:
        case Quantized():
            y = contract(x, w.values, axes) * w.scale
        case LowRank():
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


def flatten(tree: Mapping[str, Any]) -> dict[str, Any]:
    """`{"a": {"b": x}}` as `{"a/b": x}`."""
    flat: dict[str, Any] = {}
    for name, value in tree.items():
        if isinstance(value, Mapping):
            flat |= {f"{name}/{path}": leaf for path, leaf in flatten(value).items()}
        else:
            flat[name] = value
    return flat


def nest(flat: Mapping[str, Any]) -> dict[str, Any]:
    tree: dict[str, Any] = {}
    for path, value in flat.items():
        *parents, name = path.split("/")
        node = tree
        for parent in parents:
            node = node.setdefault(parent, {})
        node[name] = value
    return tree


def size_in_bytes(tree: Any) -> int:
    return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(tree))
