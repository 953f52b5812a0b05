"""The objective that adapts an autoregressive model to diffusion, and keeps it able to do both."""

import dataclasses
import functools
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ...common.errors import UserError
from ...common.ranges import Count, NonNegative, Share
from ...common.shapes import Bool, Float, Int, Key
from ..backbone import Backbone, Params, abilities_of
from ..networks.transformer.shifted import Pieces
from ..noise import MaskingNoise, Noise
from ..ops.readout import argmax, cross_entropy
from .objective import Batch, Losses, Objective, Packing, Part, PerToken, prompt_lengths


class Corrupted(NamedTuple):
    noisy: Int[Array, "batch answer"]
    weight: Float[Array, "batch answer"]  # Each position's weight in the loss.
    first: Int[Array, "batch answer"]  # As in `Pieces`.


@dataclasses.dataclass(frozen=True, kw_only=True)
class BlockDiffusion(Objective):
    """Denoises all of an answer's canvases in one pass, each given the clean text before it.

    Each canvas draws its own noise. Samplers finish a canvas roughly from left to right, so the
    noise leaves early tokens clean more often than late ones.

    Attributes:
      noise: how tokens are corrupted, in training and in sampling.
      canvas_size: the dataset's canvas size. A batch may hold any number of canvases.
      encoder_weight: the weight of the next-token loss, which keeps the model autoregressive.
      score_prompt: whether the next-token loss also covers the prompt.
      fill_weight: the loss weight of the EOS tokens that fill the canvas after an answer's first
        EOS. Every other token has weight 1.
      falloff: a token's weight is multiplied by `falloff**n`, where `n` counts the corrupted tokens
        directly before it. Tokens far from clean text are guesses, whose gradient is mostly noise.
      max_clean_start: a canvas's clean prefix is the fraction `max_clean_start * U(0, 1)**2` of it.
      max_clean: in half of the canvases, a fraction `U(0, max_clean)` of the rest is also clean.
      cut: corrupt the clean prefix too, as a shorter canvas of its own. The rest of the canvas then
        reads that prefix from the encoder, which is the same, and more tokens are scored.
      streak: a token's weight is multiplied by `streak + (1 - streak) * p` for each corrupted token
        before it in its canvas, where `p` is the model's probability of that token. A draft is only
        of use up to its first mistake, so this trains the tokens that would lengthen it.
      copies: how many times each canvas is denoised, with different noise. All share one encoding.
    """

    loss_names: ClassVar[tuple[str, ...]] = ("canvas", "encoder")
    noise: Noise = dataclasses.field(default_factory=MaskingNoise)
    canvas_size: Count = 8
    encoder_weight: NonNegative = 1.0
    score_prompt: bool = False
    fill_weight: Share = 0.1
    falloff: Share = 0.8
    max_clean_start: Share = 1.0
    max_clean: Share = 0.6
    cut: bool = False
    streak: Share = 1.0
    copies: Count = 1

    def start(self, backbone: Backbone, batch: Batch) -> Any:
        if not abilities_of(backbone).joint_passes:
            raise UserError(
                "BlockDiffusion needs a Gemma backbone whose config is shifted, as that of an "
                "autoregressive checkpoint is. Train this one with Denoising."
            )
        return ()

    def corrupt(self, backbone: Backbone, batch: Batch, key: Key[Array, ""]) -> Corrupted:
        clean = jnp.asarray(batch["canvas"])[..., 0]
        rows, width = clean.shape

        def draw(index: Int[Array, ""]) -> tuple[jax.Array, ...]:
            """Each canvas has its own key, so its noise does not depend on how many follow."""
            level_key, flip_key, noise_key = jax.random.split(jax.random.fold_in(key, index), 3)
            shape = (rows, self.canvas_size)
            prefix_draw, level = jax.random.uniform(level_key, (2, rows, 1))
            first = jnp.floor(self.max_clean_start * prefix_draw**2 * self.canvas_size)
            flipped = jax.random.uniform(flip_key, shape) >= self.max_clean * (2 * level - 1)
            places = jnp.arange(self.canvas_size)
            piece = jnp.where(self.cut & (places >= first), first, 0).astype(jnp.int32)
            first = piece if self.cut else first
            corrupted = (places == first) | ((places > first) & flipped)
            last_clean = jax.lax.cummax(jnp.where(corrupted, piece - 1, places), 1)
            weight = self.falloff ** jnp.maximum(places - last_clean - 1, 0)
            return corrupted, weight, self.noise.sample(noise_key, shape, backbone), piece

        drawn = jax.vmap(draw, out_axes=1)(jnp.arange(width // self.canvas_size))
        corrupted, weight, noise, piece = (x.reshape(rows, width) for x in drawn)
        # A model that can see which tokens are clean would only copy them.
        scored = batch["canvas_mask"] & (corrupted | (not self.noise.visible))
        # A piece that begins in the fill would read clean fill, which a packed row leaves out.
        begins = jnp.arange(width) // self.canvas_size * self.canvas_size + piece
        scored &= begins <= batch["answer_length"][:, None]
        weight *= scored * jnp.where(_up_to_eos(batch), 1, self.fill_weight)
        return Corrupted(jnp.where(corrupted, noise, clean), weight, piece)

    def __call__(
        self, backbone: Any, params: Params, batch: Batch, key: Key[Array, ""], carry: Any
    ) -> tuple[Losses, Any]:
        part = Part.of(batch, key)
        keys = [part.key, *(jax.random.fold_in(part.key, 2**30 + i) for i in range(1, self.copies))]
        copies = [self.corrupt(backbone, part.whole, each) for each in keys]
        corrupted = Corrupted(*map(jnp.hstack, zip(*copies, strict=True)))
        clean, own = jnp.asarray(batch["canvas"])[..., 0], part.take(corrupted)
        encoded, denoised = self._read(backbone, params, batch, own)

        targets, counted = clean, _up_to_eos(part.whole)
        if self.score_prompt:
            targets = jnp.hstack([batch["prompt"][:, 1:], clean])
            places = jnp.arange(1, batch["prompt"].shape[1])
            counted = jnp.hstack([places < prompt_lengths(part.whole)[:, None], counted])

        readout, tiled = backbone.readout(params), functools.partial(jnp.tile, reps=self.copies)
        sides = (
            (denoised, tiled(clean), tiled(batch["canvas_mask"])),
            (encoded, targets, part.take(counted)),
        )
        if self.encoder_weight:  # Both losses take one sweep over the vocabulary.
            both = cross_entropy(readout, *map(jnp.hstack, zip(*sides, strict=True)))
            canvas_loss, encoder_loss = jnp.split(both, [denoised.shape[1]], 1)
            weighted = self.encoder_weight * part.mean(encoder_loss, counted)
        else:  # XLA removes the second sweep, unless a metric reads it.
            canvas_loss, encoder_loss = (cross_entropy(readout, *side) for side in sides)
            weighted = jnp.float32(0)
        losses = {
            "canvas": part.mean(canvas_loss * self._reached(canvas_loss, own), corrupted.weight),
            "encoder": weighted,
        }
        one = np.s_[:, : clean.shape[1]]  # Metrics see the first copy.
        tokens = {
            name: PerToken.of(
                loss=loss, prediction=argmax(readout, hidden), target=target, mask=part.take(mask)
            )
            for name, loss, hidden, target, mask in (
                ("canvas", canvas_loss[one], denoised[one], clean, corrupted.weight[one] > 0),
                ("encoder", encoder_loss, encoded, targets, counted),
            )
        }
        return Losses(losses, tokens), carry

    def _reached(
        self, loss: Float[Array, "batch answer"], corrupted: Corrupted
    ) -> Float[Array, "batch answer"]:
        """Returns the factor that `streak` describes. It has no gradient."""
        shape, places = (len(loss), -1, self.canvas_size), jnp.arange(self.canvas_size)
        right = jnp.where(corrupted.weight > 0, jnp.exp(-jax.lax.stop_gradient(loss)), 1)
        factors = (self.streak + (1 - self.streak) * right).reshape(shape)
        earlier = (places >= corrupted.first.reshape(shape)[..., None]) & (places < places[:, None])
        return jnp.where(earlier, factors[..., None, :], 1).prod(-1).reshape(loss.shape)

    def _read(
        self, backbone: Any, params: Params, batch: Batch, corrupted: Corrupted
    ) -> tuple[Float[Array, "batch targets embed"], Float[Array, "batch answer embed"]]:
        """Returns the encoder's and the denoiser's hidden states, aligned with their targets."""
        prompt, answer = jnp.asarray(batch["prompt"]), batch["canvas"][..., 0]
        # A prefix that all prompts share, such as a system turn, is encoded only once.
        sharing = "shared_prompt" in batch and not self.score_prompt
        shared = batch["shared_prompt"].shape[1] if sharing else 0
        packing = Packing(prompt_lengths(batch) - shared, prompt.shape[1] - shared)
        sequence = packing.pack(jnp.hstack([prompt[:, shared:], answer]))
        shape, number = (len(answer), -1, self.canvas_size), answer.shape[1] // self.canvas_size
        pieces = Pieces(jnp.tile(jnp.arange(number), self.copies), corrupted.first.reshape(shape))
        kept = None
        if "packed_mask" in batch:  # The row's real tokens move to its front, and the rest is cut.
            ends = packing.lengths + batch["answer_length"]
            in_text = jnp.arange(sequence.shape[1]) < ends[:, None]
            real = jnp.hstack([in_text, jnp.tile(batch["canvas_mask"], self.copies)])
            width = batch["packed_mask"].shape[1] - shared + (self.copies - 1) * answer.shape[1]
            kept = jnp.argsort(~real, 1, stable=True)[:, :width]
        canvases = corrupted.noisy.reshape(shape)
        encoded, denoised = backbone.denoise_all(
            params, prompt[0, :shared], sequence, packing.lengths, canvases, kept, pieces
        )
        places = jnp.maximum(packing.lengths[:, None] - 1 + jnp.arange(answer.shape[1]), 0)
        before_answer = jnp.take_along_axis(encoded, places[..., None], 1)
        in_prompt = encoded[:, : prompt.shape[1] - 1 if self.score_prompt else 0]
        return jnp.hstack([in_prompt, before_answer]), denoised


def _up_to_eos(batch: Batch) -> Bool[Array, "batch answer"]:
    """Marks the answer and its first EOS, but not the EOS tokens that fill the canvas."""
    places = jnp.arange(batch["canvas"].shape[1])
    return batch["canvas_mask"] & (places <= batch["answer_length"][:, None])
