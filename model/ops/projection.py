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
from ..chips import Kind
from ..sharding import MODEL, current
from .quantized import Quantized

PROJECTED = "projected"  # The `checkpoint_name` of every projection's output, for remat policies.


class ByOutput(NamedTuple):
    """A weight with its input axes moved last, which is how a CPU reads it fastest."""

    values: Float[Array, "*outputs_and_inputs"] | Quantized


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
    """Whether a sampler on a CPU multiplies a few tokens by a large matrix."""
    on_cpu = current().sampling and current().kind is Kind.CPU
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
    if axes == last and _is_thin(x, w) and x.dtype in (jnp.int8, jnp.float32):
        # A CPU repacks its right operand at each call, so that should be the small one. The
        # barriers keep XLA from swapping them back. Its fast kernel for 8 bits needs two tokens.
        rows = x.reshape(-1, x.shape[-1])
        extra = int(len(rows) == 1 and x.dtype == jnp.int8)
        padded = jax.lax.optimization_barrier(jnp.pad(rows, ((0, extra), (0, 0))))
        y = jnp.inner(w, padded, preferred_element_type=accumulator(x.dtype))
        return jax.lax.optimization_barrier(y).T[: len(rows)].reshape(*x.shape[:-1], -1)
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

    def apply(w: Weight, axes: tuple[int, ...] = axes) -> Float[Array, "... *outputs"]:
        match w:
            case Quantized():
                return w.multiply(lambda x, values: contract(x, values, axes), x, len(axes), split)
            case ByOutput():
                return apply(w.values, tuple(range(-len(axes), 0)))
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


def shape_of(w: Weight) -> tuple[int, ...]:
    return jax.tree.leaves(w)[0].shape


def part_specs(w: Weight, spec: PartitionSpec, axes: tuple[int, ...]) -> Any:
    """Returns a spec for each array in `w`, given the `spec` of the plain weight."""
    sides = (*spec, *[None] * (len(shape_of(w)) - len(spec)))
    axes = axes or (-1,)  # A table has no input axes, and is quantized by row.
    outputs = [sides[axis] for axis in range(-len(sides), 0) if axis not in axes]
    match w:
        case Quantized():
            return dataclasses.replace(w, values=spec, scale=PartitionSpec(*outputs))  # type: ignore[arg-type]
        case ByOutput():  # Only ever on one device.
            return jax.tree.map(lambda _: PartitionSpec(), w)
        case LowRank():
            lead = w.a.ndim - len(axes) - 1  # 1 if there is an axis of experts.
            a = PartitionSpec(*outputs[:lead], *(sides[axis] for axis in axes), None)
            b = PartitionSpec(*outputs[:lead], None, *outputs[lead:])
            return LowRank(part_specs(w.base, spec, axes), a, b)  # type: ignore[arg-type]
        case _:
            return spec


def size_in_bytes(tree: Any) -> int:
    return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(tree))
