"""The norm, the gate of an MLP, and rotary positions."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ...common.shapes import Float
from ..arrays import ByHead, Places

ACTIVATIONS = {"gelu": jax.nn.gelu, "silu": jax.nn.silu}


def rms_norm(
    x: Float[Array, "*shape"], eps: float, scale: Float[Array, "features"] | None = None
) -> Float[Array, "*shape"]:
    wide = x.astype(jnp.float32)
    wide *= jax.lax.rsqrt(jnp.square(wide).mean(-1, keepdims=True) + eps)
    return (wide if scale is None else wide * scale).astype(x.dtype)


def gated(
    gate_and_up: Float[Array, "*shape 2 hidden"], activation: str = "gelu"
) -> Float[Array, "*shape hidden"]:
    gate, up = jnp.unstack(gate_and_up, axis=-2)
    return ACTIVATIONS[activation](gate) * up


@dataclasses.dataclass(frozen=True)
class RopeScaling:
    """Slows the rotation, so that a model reads texts longer than it was first trained on.

    Attributes:
      factor: the rotation frequencies are divided by this.
      wavelengths: Llama 3's `(short, long)` limits, in tokens. Wavelengths below `short` are not
        scaled, those above `long` are scaled in full, and those in between are interpolated.
    """

    factor: float
    wavelengths: tuple[float, float] | None = None

    def __call__(self, rates: Float[np.ndarray, "pairs"]) -> Float[np.ndarray, "pairs"]:
        if self.wavelengths is None:
            return rates / self.factor
        fast, slow = (2 * np.pi / length for length in self.wavelengths)
        return rates * np.interp(rates, (slow, fast), (1 / self.factor, 1))


def rotate(
    x: ByHead, positions: Places, base: float, proportion: float, scaling: RopeScaling | None = None
) -> ByHead:
    """Applies RoPE to the fastest `proportion` of the pairs `(i, i + size / 2)` in each head."""
    half = x.shape[-1] // 2
    rates = base ** (-np.arange(half) / half)
    rates = (scaling(rates) if scaling else rates).astype(np.float32)
    rates[int(proportion * half) :] = 0
    angles = positions[:, :, None, None] * rates
    # Without the barrier, a CPU computes these again for every head.
    sin, cos = jax.lax.optimization_barrier((jnp.sin(angles), jnp.cos(angles)))
    first, second = jnp.split(x, 2, -1)
    turned = jnp.concatenate([first * cos - second * sin, second * cos + first * sin], -1)
    return turned.astype(x.dtype)
