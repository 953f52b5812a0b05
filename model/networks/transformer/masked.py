"""What the backbones of masked diffusion checkpoints, such as LLaDA and SDAR, have in common."""

import abc
import dataclasses
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jax import Array

from ....common.errors import UserError
from ....common.ranges import Whole, check_fields
from ....common.shapes import Int
from ...arrays import CanvasHidden, Hidden, Lengths, Tokens
from ...backbone import Abilities, Cache, Denoised, Params
from .positions import KV
from .row import Row
from .stack import Transformer


@dataclasses.dataclass(frozen=True, kw_only=True)
class MaskedTransformer(Transformer):
    """A transformer that was trained to fill in masks, and has no causal encoder.

    Attributes:
      mask_token: the mask's id in the vocabulary. Only shapes can be computed without it.
    """

    layout: ClassVar[None] = None
    mask_token: Whole | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        check_fields(self)
        config = self.config
        if config.denoiser_weights or config.adds_mask or "L" in config.attention_types:
            raise UserError(
                f"{type(self).__name__} takes no denoiser_weights, adds_mask or local layers."
            )
        if (self.mask_token or 0) >= self.vocab_size:
            raise UserError(
                f"mask_token is {self.mask_token}, and the model has only {self.vocab_size} tokens."
            )

    @property
    def abilities(self) -> Abilities:
        return dataclasses.replace(super().abilities, mask_token=self.mask_token)

    @property
    def mask(self) -> int:
        if self.mask_token is None:
            raise UserError(f"{type(self).__name__} needs its mask_token.")
        return self.mask_token

    @abc.abstractmethod
    def denoise_answer(
        self, params: Params, prompt: Tokens, length: Lengths, clean: Tokens, noisy: Tokens
    ) -> Hidden:
        """Predicts a whole `noisy` answer in one pass, as training does."""

    def _joined(self, text: Tokens, length: Lengths, new: Tokens, places: Any) -> Tokens:
        """Returns the tokens at some places of `text[:length]`, followed by `new` and by masks."""
        offsets = places - length[:, None]
        earlier = jnp.take_along_axis(text, jnp.broadcast_to(places, offsets.shape), 1, mode="clip")
        later = jnp.take_along_axis(new, offsets, 1, mode="fill", fill_value=self.mask)
        return jnp.where(offsets < 0, earlier, later)

    def _read(
        self, params: Params, row: Row, length: Lengths, cache: Cache | None = None
    ) -> tuple[Hidden, list[KV | None]]:
        """`length` only marks the idle rows."""
        x = self._embed(params, row.tokens, None)
        return self._blocks(params, row.tokens, x, length, cache, encoder=False, row=row)


def usual_canvas_size(backbone: Transformer) -> int:
    """A block-causal model's canvas is its block. LLaDA decodes in blocks of 32."""
    return backbone.abilities.block_length or 32


def window(hidden: Hidden, first: Lengths, size: int) -> Hidden:
    """Returns `size` states of each row, from `first` on. Those beyond it repeat its last."""
    places = jnp.clip(first[:, None] + jnp.arange(size), 0, hidden.shape[1] - 1)
    return jnp.take_along_axis(hidden, places[..., None], 1)


def written[T](old: T, new: T, first: Int[Array, "batch"]) -> T:
    """Writes into a cache from `first` on. What does not fit is padding, and is dropped."""

    def write(old: Array, new: Array, first: Array) -> Array:
        places = first + jnp.arange(len(new))
        return old.at[places].set(new, mode="drop", unique_indices=True, indices_are_sorted=True)

    return jax.tree.map(lambda a, b: jax.vmap(write)(a, b, jnp.maximum(first, 0)), old, new)


def denoised(hidden: CanvasHidden) -> Denoised:
    return Denoised(hidden, (), jnp.full(len(hidden), -jnp.inf))
