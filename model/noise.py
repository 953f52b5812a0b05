"""The two ways to corrupt a token. At noise level t, each token is corrupted with probability t."""

import dataclasses
from typing import ClassVar, Protocol

import jax
import jax.numpy as jnp
from jax import Array

from ..common.ranges import Whole, check_fields
from ..common.shapes import Int, Key
from .backbone import Backbone


class Noise(Protocol):
    visible: ClassVar[bool]
    """Whether the model can tell a corrupted token from a clean one."""

    def sample(
        self, key: Key[Array, ""], shape: tuple[int, ...], backbone: Backbone
    ) -> Int[Array, "*shape"]: ...


@dataclasses.dataclass(frozen=True)
class UniformNoise:
    """Any token of the vocabulary or, with a layout, any answer token."""

    visible: ClassVar[bool] = False

    def sample(
        self, key: Key[Array, ""], shape: tuple[int, ...], backbone: Backbone
    ) -> Int[Array, "*shape"]:
        if backbone.layout:
            return jax.random.choice(key, jnp.array(backbone.layout.answer_tokens), shape)
        return jax.random.randint(key, shape, 0, backbone.vocab_size)


class DefaultToken(int):
    """An id that nobody chose, so that a trainer may put its tokenizer's in its place."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class MaskingNoise:
    """A mask token in place of each corrupted one.

    Attributes:
      mask_token: unless it is given, a trainer sets it to its tokenizer's. Outside a trainer it is
        that of the built-in tokenizers.
    """

    visible: ClassVar[bool] = True
    mask_token: Whole = DefaultToken(4)  # noqa: RUF009

    def __post_init__(self) -> None:
        check_fields(self)

    def sample(
        self, key: Key[Array, ""], shape: tuple[int, ...], backbone: Backbone
    ) -> Int[Array, "*shape"]:
        return jnp.full(shape, int(self.mask_token), jnp.int32)


def alphabet_size(backbone: Backbone) -> int:
    """How many tokens uniform noise draws from."""
    return len(backbone.layout.answer_tokens) if backbone.layout else backbone.vocab_size
