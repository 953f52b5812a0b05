"""The diffusion training objective: denoise one canvas, and predict the encoder's next tokens."""

import dataclasses
from collections.abc import Mapping
from typing import Any, Protocol

import jax
import jax.numpy as jnp

from ..backbone import UNKNOWN, Backbone, Params, known_tokens
from ..noise import Noise, UniformNoise
from ..ops.readout import believe, cross_entropy

type Batch = Mapping[str, jax.Array]
type Losses = dict[str, jax.Array]

PAD = 0


class Objective(Protocol):
    @property
    def noise(self) -> Noise: ...

    def start(self, backbone: Backbone, batch: Batch) -> Any:
        """What is kept from one optimizer step to the next: a pytree, batch axis first."""

    def __call__(
        self, backbone: Backbone, params: Params, batch: Batch, key: jax.Array, kept: Any
    ) -> tuple[Losses, Any]:
        """Weighted scalar losses, whose sum is minimised, and what to keep."""


def prompt_lengths(prompt: jax.Array) -> jax.Array:
    """Up to the last token that is not padding."""
    return ((prompt != PAD) * jnp.arange(1, prompt.shape[1] + 1)).max(1)


def masked_mean(values: jax.Array, mask: jax.Array) -> jax.Array:
    return jnp.where(mask, values, 0).sum() / jnp.maximum(mask.sum(), 1)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Denoising:
    """See `Objective`.

    Attributes:
      num_canvases: how many canvases a batch's `canvas` holds.
      self_conditioning: the share of examples that see a first, gradient-free prediction.
      encoder_weight: of the next-token loss over prompt and canvases.
      max_clean, skew: the share of tokens left clean is `max_clean * u**skew`, for uniform `u`.
    """

    noise: Noise = dataclasses.field(default_factory=UniformNoise)
    num_canvases: int = 1
    self_conditioning: float = 0.5
    encoder_weight: float = 1.0
    max_clean: float = 1.0
    skew: float = 1.0

    def start(self, backbone: Backbone, batch: Batch) -> Any:
        return ()

    def corrupt(
        self, backbone: Backbone, batch: Batch, key: jax.Array
    ) -> tuple[jax.Array, jax.Array, jax.Array, jax.Array]:
        """Draws a canvas of each example: its index, clean and noisy tokens, and loss mask."""
        which_key, level_key, flip_key, noise_key = jax.random.split(key, 4)
        size = len(batch["canvas"])
        used = batch["canvas_mask"].reshape(size, self.num_canvases, -1).any(-1).sum(-1)
        index = jax.random.randint(which_key, (size,), 0, jnp.maximum(used, 1))
        canvases = jnp.asarray(batch["canvas"]).reshape(size, self.num_canvases, -1)
        clean = canvases[jnp.arange(size), index]
        free = known_tokens(backbone.layout, batch["prompt"], clean.shape[1]) == UNKNOWN
        kept_share = self.max_clean * jax.random.uniform(level_key, (size, 1)) ** self.skew
        corrupted = free & (jax.random.uniform(flip_key, clean.shape) >= kept_share)
        noisy = jnp.where(corrupted, self.noise.sample(noise_key, clean.shape, backbone), clean)
        scored = (corrupted if self.noise.visible else free) & (used > 0)[:, None]
        return index, clean, noisy, scored

    def __call__(
        self, backbone: Backbone, params: Params, batch: Batch, key: jax.Array, kept: Any
    ) -> tuple[Losses, Any]:
        corrupt_key, condition_key = jax.random.split(key)
        index, clean, noisy, scored = self.corrupt(backbone, batch, corrupt_key)
        size, canvas_size = clean.shape
        readout = backbone.readout(params)

        # The encoder reads the canvases right after the last real prompt token. Only its own loss
        # needs the last of them.
        prompt_len = batch["prompt"].shape[1]
        prompt_count = prompt_lengths(batch["prompt"])
        read = self.num_canvases if self.encoder_weight else self.num_canvases - 1
        places = jnp.arange(prompt_len + read * canvas_size)
        source = places + (places >= prompt_count[:, None]) * (prompt_len - prompt_count[:, None])

        def packed(x: jax.Array) -> jax.Array:
            return jnp.take_along_axis(x, source, 1, mode="fill", fill_value=0)

        tokens = packed(jnp.concatenate([batch["prompt"], batch["canvas"][..., 0]], 1))
        # The cache ends before the chosen canvas, which hides its clean tokens from the denoiser.
        encoded, cache = backbone.encode(params, tokens, prompt_count + index * canvas_size)

        state = backbone.start(size, canvas_size)
        if self.self_conditioning:
            fixed, fixed_cache = jax.lax.stop_gradient((params, cache))
            first = backbone.denoise(fixed, noisy, fixed_cache, state)
            keys = jax.random.split(condition_key, size)
            expected = believe(backbone.readout(fixed), first.hidden, jnp.ones(size), keys).expected
            shown = jax.random.bernoulli(condition_key, self.self_conditioning, (size, 1, 1))
            state = backbone.feed_back(state, jnp.where(shown, expected, 0))
        hidden = backbone.denoise(params, noisy, cache, state).hidden
        losses = {"canvas": masked_mean(cross_entropy(readout, hidden, clean), scored)}
        losses["encoder"] = jnp.float32(0)
        if self.encoder_weight:
            next_token = cross_entropy(readout, encoded, packed(batch["encoder_target"]))
            counted = packed(batch["encoder_target_mask"])
            losses["encoder"] = self.encoder_weight * masked_mean(next_token, counted)
        return losses, kept
