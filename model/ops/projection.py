"""The forms that a projection's weight can take, and the one function that applies them."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.ad_checkpoint import checkpoint_name
from jax.custom_derivatives import SymbolicZero
from jax.sharding import PartitionSpec

from ...common.shapes import Float
from ...common.trees import flatten, nest
from ..chips import Kind
from ..sharding import MODEL, current

PROJECTED = "projected"  # The `checkpoint_name` of every projection's output, for remat policies.
FORMATS = {"int8": jnp.int8, "fp8": jnp.float8_e4m3fn}


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Quantized:
    """A weight in 8 bits, with a scale for each output.

    Attributes:
      values: the 8-bit values, in the weight's shape.
      scale: the scales, in the weight's shape without its input axes.
      inputs_too: whether to quantize the activations as well, on a chip with 8-bit matmuls. That is
        faster and less exact, and has no gradient.
    """

    values: jax.Array
    scale: Float[Array, "*outputs"]
    inputs_too: bool = dataclasses.field(default=False, metadata={"static": True})


class ByOutput(NamedTuple):
    """A weight with its input axes moved last, which is how a CPU reads it fastest."""

    values: Float[Array, "*outputs_and_inputs"]


class LowRank(NamedTuple):
    base: jax.Array | Quantized
    a: Float[Array, "*inputs rank"]
    b: Float[Array, "rank *outputs"]


type Weight = jax.Array | Quantized | ByOutput | LowRank
type Contract = Callable[[jax.Array, jax.Array, tuple[int, ...]], jax.Array]


def accumulator(dtype: Any) -> Any:
    return jnp.int32 if dtype == jnp.int8 else jnp.float32


def product(multiply: Callable[..., jax.Array], x: jax.Array, y: jax.Array) -> jax.Array:
    """Computes `multiply(x, y)` with 32-bit accumulation.

    The cotangent is then float32, which a CPU multiplies three times slower than bfloat16. So on a
    CPU, the derivative is computed in the operands' dtype.
    """
    wide = functools.partial(multiply, preferred_element_type=accumulator(x.dtype))
    if x.dtype != jnp.bfloat16 or current().kind is not Kind.CPU or current().sampling:
        return wide(x, y)

    def derivative(primals: tuple, tangents: tuple) -> tuple:
        (x, y), (dx, dy) = primals, tangents
        pairs = [p for p in ((dx, y), (x, dy)) if not any(isinstance(t, SymbolicZero) for t in p)]
        # Without the barrier, XLA drops the gradient's cast, and multiplies in float32 after all.
        terms = [jax.lax.optimization_barrier(multiply(*p)).astype(jnp.float32) for p in pairs]
        return wide(x, y), functools.reduce(jnp.add, terms)

    narrow = jax.custom_jvp(lambda x, y: wide(x, y))
    narrow.defjvp(derivative, symbolic_zeros=True)
    return narrow(x, y)


def _is_thin(x: jax.Array, w: jax.Array) -> bool:
    """Whether a sampler on a CPU multiplies a few tokens by a large float32 matrix."""
    on_cpu = current().sampling and current().kind is Kind.CPU and x.dtype == jnp.float32
    return on_cpu and w.size >= 2**16 and x.size <= 128 * x.shape[-1]


def tensordot(
    x: Float[Array, "... *inputs"], w: Float[Array, "*weight"], axes: tuple[int, ...]
) -> Float[Array, "... *outputs"]:
    # A GPU's or TPU's compiler fuses this cast into the product, which so reads the stored bytes.
    w, last = w.astype(x.dtype), tuple(range(-len(axes), 0))
    if axes == last and w.ndim > 2:  # Given more than a matrix, XLA would transpose the weight.
        size = math.prod(w.shape[last[0] :])
        y = tensordot(x.reshape(-1, size), w.reshape(-1, size), (-1,))
        return y.reshape(*x.shape[: last[0]], *w.shape[: last[0]])
    if axes == last and _is_thin(x, w):
        # A CPU repacks its right operand at each call, so that should be the small one. The
        # barriers keep XLA from swapping them back.
        columns = jax.lax.optimization_barrier(x.reshape(-1, x.shape[-1]).T)
        return jax.lax.optimization_barrier(w @ columns).T.reshape(*x.shape[:-1], -1)
    return product(functools.partial(jnp.tensordot, axes=(last, axes)), x, w)


def project(
    x: Float[Array, "... *inputs"],
    w: Weight,
    axes: tuple[int, ...],
    contract: Contract = tensordot,
    *,
    split: bool = False,
) -> Float[Array, "... *outputs"]:
    """Contracts the last axes of `x` with `axes` of `w`, whose other axes follow in order.

    Args:
      split: each device along `model` has a part of the inputs, and their results are summed.
    """

    def apply(w: Weight) -> Float[Array, "... *outputs"]:
        match w:
            case Quantized(inputs_too=True) if _chip_multiplies(w.values.dtype):
                narrow, scale = _round(x, tuple(range(-len(axes), 0)), w.values.dtype, split)
                y = contract(narrow, w.values, axes).astype(jnp.float32)
                return y * w.scale * scale.reshape(*scale.shape, *[1] * (y.ndim - scale.ndim))
            case Quantized():
                return contract(x, w.values, axes) * w.scale
            case ByOutput():
                return contract(x, w.values, tuple(range(-len(axes), 0)))
            case LowRank():
                # Axes count from the end, so that an axis of experts may stand in front: the inputs
                # of `a` lie just before its rank, and the rank of `b` just before its outputs.
                low = contract(x, w.a, tuple(range(-len(axes) - 1, -1))).astype(x.dtype)
                low = checkpoint_name(low, PROJECTED)
                y = apply(w.base)
                return y + contract(low, w.b, (x.ndim - len(axes) - y.ndim - 1,))
            case _:
                return contract(x, w, axes)

    # The parts are summed in float32, as they are inside one device's matmul.
    y = jax.lax.psum(apply(w), MODEL) if split else apply(w)
    return checkpoint_name(y.astype(x.dtype), PROJECTED)


def _chip_multiplies(dtype: Any) -> bool:
    return dtype == jnp.int8 or current().kind is Kind.HOPPER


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
    w: Float[Array, "*weight"], axes: tuple[int, ...], format_name: str, inputs_too: bool = False
) -> Quantized:
    return Quantized(*_round(w, axes, FORMATS[format_name]), inputs_too)


def quantized_axes(path: str, input_axes: Callable[[str], tuple[int, ...]]) -> tuple[int, ...]:
    """Returns no axes for a weight to leave as it is. Routers are tiny, and errors swap experts."""
    return () if "router" in path else input_axes(path)


def quantize(
    params: dict[str, Any], input_axes: Callable[[str], tuple[int, ...]], format_name: str
) -> dict[str, Any]:
    """Quantizes every projection for sampling, so that both of its operands have 8 bits."""

    def convert(w: Any, axes: tuple[int, ...]) -> Weight:
        if isinstance(w, LowRank):
            return w._replace(base=convert(w.base, axes))  # type: ignore[arg-type]
        return quantize_weight(widen(w, axes), axes, format_name, inputs_too=True)

    return nest(
        {
            path: convert(w, axes) if (axes := quantized_axes(path, input_axes)) else w
            for path, w in flatten(params).items()
        }
    )


def widen(w: Any, axes: tuple[int, ...]) -> Any:
    """Dequantizes a `Quantized` weight to float32, and returns any other weight unchanged."""
    if not isinstance(w, Quantized):
        return w
    rest = [1 if axis in axes else w.values.shape[axis] for axis in range(-w.values.ndim, 0)]
    return w.values.astype(jnp.float32) * w.scale.reshape(rest)


def shape_of(w: Weight) -> tuple[int, ...]:
    return jax.tree.leaves(w)[0].shape


def part_specs(w: Weight, spec: PartitionSpec, axes: tuple[int, ...]) -> Any:
    """Returns a spec for each array in `w`, given the `spec` of the plain weight."""
    sides = (*spec, *[None] * (len(shape_of(w)) - len(spec)))
    outputs = [sides[axis] for axis in range(-len(sides), 0) if axis not in axes]
    match w:
        case Quantized():
            return Quantized(spec, PartitionSpec(*outputs), w.inputs_too)  # type: ignore[arg-type]
        case ByOutput():  # Only ever on one device.
            return ByOutput(spec)  # type: ignore[arg-type]
        case LowRank():
            lead = w.a.ndim - len(axes) - 1  # 1 if there is an axis of experts.
            a = PartitionSpec(*outputs[:lead], *(sides[axis] for axis in axes), None)
            b = PartitionSpec(*outputs[:lead], None, *outputs[lead:])
            return LowRank(part_specs(w.base, spec, axes), a, b)  # type: ignore[arg-type]
        case _:
            return spec


def size_in_bytes(tree: Any) -> int:
    return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(tree))
