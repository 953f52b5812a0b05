"""The two ways to corrupt a token. At noise level t, each token is corrupted with probability t."""

import dataclasses
from typing import ClassVar, Protocol

import jax
import jax.numpy as jnp

from .backbone import Backbone


class Noise(Protocol):
    visible: ClassVar[bool]
    """Whether the model can tell a corrupted token from a clean one."""

    def sample(self, key: jax.Array, shape: tuple[int, ...], backbone: Backbone) -> jax.Array: ...


@dataclasses.dataclass(frozen=True)
class UniformNoise:
    """Any token of the vocabulary or, with a layout, any answer token."""

    visible: ClassVar[bool] = False

    def sample(self, key: jax.Array, shape: tuple[int, ...], backbone: Backbone) -> jax.Array:
        if backbone.layout:
            return jax.random.choice(key, jnp.array(backbone.layout.answer_tokens), shape)
        return jax.random.randint(key, shape, 0, backbone.vocab_size)


@dataclasses.dataclass(frozen=True, kw_only=True)
class MaskingNoise:
    visible: ClassVar[bool] = True
    mask_token: int = 4

    def sample(self, key: jax.Array, shape: tuple[int, ...], backbone: Backbone) -> jax.Array:
        return jnp.full(shape, self.mask_token, jnp.int32)


def alphabet_size(backbone: Backbone) -> int:
    """How many tokens uniform noise draws from."""
    return len(backbone.layout.answer_tokens) if backbone.layout else backbone.vocab_size
