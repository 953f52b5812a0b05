"""A fingerprint of every bit of a checkpoint's weights, taken on the devices as they are loaded.

It needs no second read, and does not depend on the file format, sharding or chip. It detects
differences that come from accidents or training, but is not secure against forgery.
"""

import hashlib
import math

import jax
import jax.numpy as jnp
from jax import Array

from ...common.shapes import Int


class Fingerprint:
    def __init__(self) -> None:
        self._sums: dict[str, tuple[tuple[int, ...], str, int]] = {}

    def add(self, path: str, weight: Array) -> None:
        self._sums[path] = weight.shape, str(weight.dtype), int(jax.device_get(_sum(weight)))

    def hexdigest(self) -> str:
        return hashlib.sha256(repr(sorted(self._sums.items())).encode()).hexdigest()[:32]


@jax.jit
def _sum(weight: Array) -> Int[Array, ""]:
    """Sums a hash of each value's bits and index. An integer sum is the same in any order."""
    bits = jax.lax.bitcast_convert_type(weight, jnp.dtype(f"uint{8 * weight.dtype.itemsize}"))
    mixed = bits.astype(jnp.uint32)
    for axis in range(weight.ndim):  # A flat index would need a reshape across the shards.
        stride = math.prod(weight.shape[axis + 1 :]) * 0x9E3779B9 % 2**32
        mixed += jax.lax.broadcasted_iota(jnp.uint32, weight.shape, axis) * jnp.uint32(stride)
    for shift, odd in ((16, 0x85EBCA6B), (13, 0xC2B2AE35)):  # Each step is invertible.
        mixed = (mixed ^ (mixed >> shift)) * jnp.uint32(odd)
    return mixed.sum(dtype=jnp.uint32)
