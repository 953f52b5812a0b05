"""Gemma's norm, gated MLP and rotary positions, as functions of their weights."""

import jax
import jax.numpy as jnp
import numpy as np

from .projection import Weight, project


def rms_norm(x: jax.Array, eps: float, scale: jax.Array | None = None, axis: int = -1) -> jax.Array:
    wide = x.astype(jnp.float32)
    wide *= jax.lax.rsqrt(jnp.square(wide).mean(axis, keepdims=True) + eps)
    return (wide if scale is None else wide * scale).astype(x.dtype)


def gated(gate_and_up: jax.Array) -> jax.Array:
    """`[..., 2, hidden]` to `[..., hidden]`."""
    return jax.nn.gelu(gate_and_up[..., 0, :]) * gate_and_up[..., 1, :]


def feed_forward(params: dict[str, Weight], x: jax.Array) -> jax.Array:
    return project(gated(project(x, params["gating_einsum"], (-1,))), params["linear"], (-2,))


def rotate(x: jax.Array, positions: jax.Array, base: float, proportion: float) -> jax.Array:
    """Turns the fastest `proportion` of the pairs in `[batch, length, heads, size]`."""
    half = x.shape[-1] // 2
    rates = (base ** (-np.arange(half) / half)).astype(np.float32)
    rates[int(proportion * half) :] = 0
    angles = positions[:, :, None, None] * rates
    sin, cos = jnp.sin(angles), jnp.cos(angles)
    first, second = x[..., :half], x[..., half:]
    turned = jnp.concatenate([first * cos - second * sin, second * cos + first * sin], -1)
    return turned.astype(x.dtype)
