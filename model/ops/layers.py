"""Gemma's norm, gated MLP and rotary positions, as functions of their weights."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ...common.shapes import Float, Int
from .projection import Weight, project


def rms_norm(
    x: Float[Array, "*shape"],
    eps: float,
    scale: Float[Array, "features"] | None = None,
    axis: int = -1,
) -> Float[Array, "*shape"]:
    wide = x.astype(jnp.float32)
    wide *= jax.lax.rsqrt(jnp.square(wide).mean(axis, keepdims=True) + eps)
    return (wide if scale is None else wide * scale).astype(x.dtype)


def gated(gate_and_up: Float[Array, "*shape 2 hidden"]) -> Float[Array, "*shape hidden"]:
    return jax.nn.gelu(gate_and_up[..., 0, :]) * gate_and_up[..., 1, :]


def feed_forward(
    params: dict[str, Weight], x: Float[Array, "*shape embed"], *, split: bool = False
) -> Float[Array, "*shape embed"]:
    """`split` says that `params` holds only this device's part of the hidden axis."""
    hidden = gated(project(x, params["gating_einsum"], (-1,)))
    return project(hidden, params["linear"], (-2,), split=split)


def rotate(
    x: Float[Array, "batch length heads size"],
    positions: Int[Array, "batch length"],
    base: float,
    proportion: float,
) -> Float[Array, "batch length heads size"]:
    """Turns the fastest `proportion` of each head's pairs, which lie half a head apart."""
    half = x.shape[-1] // 2
    rates = (base ** (-np.arange(half) / half)).astype(np.float32)
    rates[int(proportion * half) :] = 0
    angles = positions[:, :, None, None] * rates
    sin, cos = jnp.sin(angles), jnp.cos(angles)
    first, second = x[..., :half], x[..., half:]
    turned = jnp.concatenate([first * cos - second * sin, second * cos + first * sin], -1)
    return turned.astype(x.dtype)
