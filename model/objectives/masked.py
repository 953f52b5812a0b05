"""The fine-tuning losses of masked diffusion checkpoints: LLaDA, Dream, SDAR and LLaDA2."""

import dataclasses
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jax import Array

from ...common.errors import UserError
from ...common.ranges import Count, Share, Whole, check_fields
from ...common.shapes import Bool, Float, Key
from ..arrays import Lengths, Tokens
from ..backbone import Backbone, Params, abilities_of
from ..noise import MaskingNoise, Noise
from ..ops.readout import argmax, cross_entropy
from .objective import Batch, Losses, Objective, Part, PerToken, prompt_lengths

_WEIGHTINGS = ("inverse_rate", "uniform", "context")

type Marks = Bool[Array, "batch answer"]


@dataclasses.dataclass(frozen=True, kw_only=True)
class MaskedAnswer(Objective):
    """Masks each answer at a random rate, and scores the masked tokens. The prompt stays clean.

    Attributes:
      weighting: "inverse_rate" divides each loss by the mask rate, and averages over all tokens,
        which bounds the negative log-likelihood. "uniform" averages over the masked tokens. So does
        "context", with Dream's weights: a clean token at distance `d` adds `p * (1-p)**(d-1) / 2`.
      context_decay: that `p`.
      min_rate, max_rate: the mask rate is uniform between these.
      fill_token: follows the answer's stop token. A trainer replaces None by the tokenizer's EOS.
    """

    loss_names: ClassVar[tuple[str, ...]] = ("canvas",)
    noise: Noise = dataclasses.field(default_factory=MaskingNoise)
    weighting: str = "inverse_rate"
    context_decay: Share = 0.1
    min_rate: Share = 1e-3
    max_rate: Share = 1.0
    fill_token: Whole | None = None

    def __post_init__(self) -> None:
        check_fields(self)
        name = type(self).__name__
        if self.weighting not in _WEIGHTINGS:
            raise UserError(
                f"{name}.weighting must be one of {', '.join(_WEIGHTINGS)}, not {self.weighting!r}."
            )
        if not 0 < self.min_rate <= self.max_rate:
            raise UserError(f"{name}.min_rate must be above 0, and at most its max_rate.")
        if not isinstance(self.noise, MaskingNoise):
            raise UserError(f"{name} needs MaskingNoise.")

    def extent(self, batch: Batch) -> tuple[int, Lengths]:
        """Returns the width of the noisy answers, and how many tokens of each are trained on."""
        raise NotImplementedError

    def __call__(
        self, backbone: Any, params: Params, batch: Batch, key: Key[Array, ""], carry: Any
    ) -> tuple[Losses, Any]:
        part = Part.of(batch, key)
        whole, (width, counts) = part.whole, self.extent(part.whole)
        # A row that uses no canvas is the filler of an evaluation's last batch.
        real = (jnp.arange(width) < counts[:, None]) & whole["canvas_mask"].any(1, keepdims=True)
        rate, masked = self._draw(part.key, real)
        weight, counted = self._weights(rate, masked, real, prompt_lengths(whole))

        clean, size = self._filled(batch, width), batch["canvas"].shape[1]
        scored, readout = part.take(masked), backbone.readout(params)
        noisy = jnp.where(scored | ~part.take(real), backbone.mask, clean)
        hidden = backbone.denoise_answer(
            params, batch["prompt"], prompt_lengths(batch), clean[:, :size], noisy
        )
        loss = cross_entropy(readout, hidden, clean, scored)
        tokens = PerToken.of(
            loss=loss[:, :size],
            prediction=argmax(readout, hidden[:, :size]),
            target=clean[:, :size],
            mask=scored[:, :size],
        )
        mean = part.mean(loss * part.take(weight), counted)
        return Losses({"canvas": mean}, {"canvas": tokens}), carry

    def _filled(self, batch: Batch, width: int) -> Tokens:
        """Returns each answer and its stop token, followed by the fill."""
        tokens, places = jnp.asarray(batch["canvas"])[..., 0], jnp.arange(width)
        stop = batch["answer_length"][:, None]
        filled = jnp.take_along_axis(tokens, jnp.minimum(places, stop), 1, mode="clip")
        if self.fill_token is None:
            return filled
        return jnp.where(places > stop, self.fill_token, filled)

    def _draw(self, key: Key[Array, ""], real: Marks) -> tuple[Float[Array, "batch 1"], Marks]:
        """Each position has its own key, so its noise does not depend on the batch's width."""
        (rows, width), (rate_key, mask_key) = real.shape, jax.random.split(key)
        rate = jax.random.uniform(rate_key, (rows, 1), minval=self.min_rate, maxval=self.max_rate)

        def column(place: Array) -> Float[Array, "batch"]:
            return jax.random.uniform(jax.random.fold_in(mask_key, place), (rows,))

        return rate, real & (jax.vmap(column, out_axes=1)(jnp.arange(width)) < rate)

    def _weights(
        self, rate: Float[Array, "batch 1"], masked: Marks, real: Marks, prompts: Lengths
    ) -> tuple[Float[Array, "batch answer"], Marks]:
        """Returns each token's weight, and the tokens that the loss is a mean over."""
        if self.weighting == "inverse_rate":
            return masked / rate, real
        if self.weighting == "uniform":
            return masked.astype(float), masked
        places, kept = jnp.arange(masked.shape[1]), 1 - self.context_decay
        distance = jnp.maximum(abs(places[:, None] - places), 1)
        from_answer = (real & ~masked) @ (self.context_decay * kept ** (distance - 1.0))
        from_prompt = kept**places * (1 - kept ** prompts[:, None])  # A geometric series.
        return masked * (from_answer + from_prompt) / 2, masked


@dataclasses.dataclass(frozen=True, kw_only=True)
class MaskedDiffusion(MaskedAnswer):
    """For a `Bidirectional` model. The fill runs to the last canvas's end, and is scored too.

    That teaches the model to end an answer before the masks do, which is what a sampler needs.

    Attributes:
      num_canvases: the dataset's. A config may give None, for its job to fill in.
    """

    num_canvases: Count | None = 1

    def start(self, backbone: Backbone, batch: Batch) -> Any:
        if abilities_of(backbone).clean_attention != "full":
            raise UserError("MaskedDiffusion needs a Bidirectional model, such as LLaDA or Dream.")
        return ()

    def extent(self, batch: Batch) -> tuple[int, Lengths]:
        rows, width = batch["canvas"].shape[:2]
        return width, jnp.full(rows, width)


@dataclasses.dataclass(frozen=True, kw_only=True)
class MaskedBlocks(MaskedAnswer):
    """For a `BlockCausal` model. The fill runs to the end of the stop token's block.

    Attributes:
      canvas_size: the dataset's, which must be the model's block length.
    """

    canvas_size: Count = 4

    def start(self, backbone: Backbone, batch: Batch) -> Any:
        if abilities_of(backbone).block_length != self.canvas_size:
            raise UserError(
                "MaskedBlocks needs a BlockCausal model, such as SDAR or LLaDA2, whose "
                f"block_length is its canvas_size of {self.canvas_size}."
            )
        return ()

    def extent(self, batch: Batch) -> tuple[int, Lengths]:
        size, width, answers = self.canvas_size, batch["canvas"].shape[1], batch["answer_length"]
        to_block_end = size - (prompt_lengths(batch) + answers) % size
        # An answer that fills every canvas has no stop token, and so no fill either.
        return width + size, jnp.where(answers < width, answers + to_block_end, width)
