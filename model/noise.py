"""The two ways to corrupt a token. At noise level t, each token is corrupted with probability t."""

import dataclasses
from typing import ClassVar, Protocol

import jax
import jax.numpy as jnp
from jax import Array

from ..common.ranges import Whole, check_fields
from ..common.shapes import Int, Key
from ..common.special_tokens import BUILT_IN_MASK
from .backbone import Backbone


class Noise(Protocol):
    visible: ClassVar[bool]
    """Whether the model can tell a corrupted token from a clean one."""

    def sample(
        self, key: Key[Array, ""], shape: tuple[int, ...], backbone: Backbone
    ) -> Int[Array, "*shape"]: ...


@dataclasses.dataclass(frozen=True)
class UniformNoise:
    """Draws uniformly from the vocabulary or, with a layout, from its answer tokens."""

    visible: ClassVar[bool] = False

    def sample(
        self, key: Key[Array, ""], shape: tuple[int, ...], backbone: Backbone
    ) -> Int[Array, "*shape"]:
        if backbone.layout:
            return jax.random.choice(key, jnp.array(backbone.layout.answer_tokens), shape)
        return jax.random.randint(key, shape, 0, backbone.vocab_size)


@dataclasses.dataclass(frozen=True, kw_only=True)
class MaskingNoise:
    """Replaces each corrupted token by a mask token.

    Attributes:
      mask_token: the id of the mask. A trainer replaces None by the model's or the tokenizer's
        mask. Outside a trainer, None means the mask of the built-in tokenizers.
    """

    visible: ClassVar[bool] = True
    mask_token: Whole | None = None

    def __post_init__(self) -> None:
        check_fields(self)

    def sample(
        self, key: Key[Array, ""], shape: tuple[int, ...], backbone: Backbone
    ) -> Int[Array, "*shape"]:
        token = BUILT_IN_MASK if self.mask_token is None else self.mask_token
        return jnp.full(shape, token, jnp.int32)


def alphabet_size(backbone: Backbone) -> int:
    """How many tokens uniform noise draws from."""
    return len(backbone.layout.answer_tokens) if backbone.layout else backbone.vocab_size
