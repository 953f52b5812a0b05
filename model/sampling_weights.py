"""Copies of the weights that a sampler reads faster: with the LoRA merged in, or in 8 bits."""

import dataclasses
import functools
import math
import re
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp

from ..common.trees import flatten, nest
from .backbone import Backbone, Params
from .lora import TARGETS, fuse
from .networks.transformer import draft_mlp
from .networks.transformer.parameters import INPUT_TABLE, OUTPUT_TABLE, logical_axes
from .ops.projection import ByOutput, LowRank, shape_of
from .ops.quantized import Quantized, quantize_weight, quantized_axes, widen

_DENSE = f"{TARGETS['attention']}|{TARGETS['mlp']}|.*/{draft_mlp.NAME}/.*"

type InputAxes = Callable[[str], tuple[int, ...]]  # As `Backbone.input_axes`.


def fuse_all(params: Params, backbone: Backbone) -> Params:
    """Merges every LoRA for sampling, in the compute dtype and with its base weight's sharding.

    A pass then needs no casts and a third of the matmuls. An 8-bit base is left unmerged.
    """

    def convert(path: str, weight: Any) -> Any:
        base, axes = _base_of(weight), backbone.input_axes(path)
        if _is_copied(weight, backbone.dtype):
            run = jax.jit(_in_dtype, static_argnums=(1, 2), out_shardings=base.sharding)
            weight = run(weight, axes, backbone.dtype)
        return _by_output(path, weight, axes) if isinstance(weight, jax.Array) else weight

    return nest({path: convert(path, weight) for path, weight in flatten(params).items()})


def fused_shapes(shapes: Params, dtype: str) -> tuple[Params, list[Any]]:
    """Returns the shapes that `fuse_all` gives on an accelerator, and the originals it copies."""
    weights = flatten(shapes)
    copied = {path: weight for path, weight in weights.items() if _is_copied(weight, dtype)}
    fused = {path: _base_of(weight).update(dtype=dtype) for path, weight in copied.items()}
    return nest(weights | fused), list(copied.values())


def quantize(params: Params, input_axes: InputAxes, format_name: str) -> Params:
    """Merges every LoRA, and rounds the projections and the token tables to 8 bits.

    Their inputs are then rounded too. Only one weight at a time is held in float32.
    """
    weights = flatten(params)
    for path, axes, in_8_bits in _roundings(weights, input_axes, format_name):
        weights[path] = _by_output(path, in_8_bits(weights[path]), axes)
    return nest(weights)


def quantized_shapes(
    shapes: Params, input_axes: InputAxes, format_name: str
) -> tuple[Params, list[Any]]:
    """Does for `quantize` what `fused_shapes` does for `fuse_all`."""
    weights, originals = flatten(shapes), []
    for path, _, in_8_bits in _roundings(weights, input_axes, format_name):
        originals.append(weight := weights[path])
        narrow = jax.eval_shape(in_8_bits, weight)
        values = narrow.values.update(sharding=jax.tree.leaves(weight)[0].sharding)
        weights[path] = dataclasses.replace(narrow, values=values)
    return nest(weights), originals


def _roundings(
    weights: dict[str, Any], input_axes: InputAxes, format_name: str
) -> Iterator[tuple[str, tuple[int, ...], Callable[[Any], Quantized]]]:
    """Yields the path and input axes of each weight to round, and the function that does it."""
    for path, weight in weights.items():
        is_table = path in (INPUT_TABLE, OUTPUT_TABLE)
        if axes := (-1,) if is_table else quantized_axes(path, input_axes):
            # Allowing for 8 parts in any case gives the same weights on 1, 2, 4 and 8 devices.
            may_split = logical_axes(path, len(shape_of(weight)))[axes[-1]] == "hidden"
            parts = math.lcm(8, jax.device_count()) if may_split else 1
            given = {"axes": axes, "format_name": format_name, "parts": parts}
            yield path, axes, functools.partial(_in_8_bits, **given)


@functools.partial(jax.jit, static_argnames=("axes", "format_name", "parts"))
def _in_8_bits(weight: Any, axes: tuple[int, ...], format_name: str, parts: int) -> Quantized:
    plain = fuse(weight, axes, jnp) if isinstance(weight, LowRank) else widen(weight, axes)
    return quantize_weight(plain, axes, format_name, inputs_too=True, parts=parts)


def _by_output(path: str, weight: Any, axes: tuple[int, ...]) -> Any:
    """Lays a dense projection out for a single CPU, if that is what samples."""
    one_cpu = jax.device_count() == 1 and jax.default_backend() == "cpu"
    if not (one_cpu and axes and re.fullmatch(_DENSE, path)):
        return weight
    move = functools.partial(jnp.moveaxis, source=axes, destination=range(-len(axes), 0))
    if isinstance(weight, Quantized):
        return ByOutput(dataclasses.replace(weight, values=move(weight.values)))
    return ByOutput(move(weight))


def _is_copied(weight: Any, dtype: str) -> bool:
    base = _base_of(weight)
    is_matrix = isinstance(base, jax.Array | jax.ShapeDtypeStruct) and base.ndim >= 2
    return is_matrix and (weight is not base or base.dtype != dtype)


def _base_of(weight: Any) -> Any:
    return weight.base if isinstance(weight, LowRank) else weight


def _in_dtype(weight: Any, axes: tuple[int, ...], dtype: str) -> jax.Array:
    return (fuse(weight, axes, jnp) if isinstance(weight, LowRank) else weight).astype(dtype)
