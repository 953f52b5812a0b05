"""The pretraining objective, whose loss is the bound on the negative log-likelihood itself."""

import dataclasses
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jax import Array

from ...common.errors import UserError
from ...common.ranges import Count, NonNegative
from ...common.shapes import Bool, Float, Key
from ..arrays import Hidden, Tokens
from ..backbone import Backbone, Params, abilities_of
from ..noise import MaskingNoise, Noise
from ..ops.readout import argmax, cross_entropy
from .objective import Batch, Losses, Objective, Part, PerToken


@dataclasses.dataclass(frozen=True, kw_only=True)
class Elbo(Objective):
    """Block diffusion on packed documents, with every canvas of a sequence denoised in one pass.

    The loss `canvas` is the negative evidence lower bound (ELBO), in nats for each token of text.
    `likelihood/bound.py` has its formula. With a canvas of one token, it is the next-token loss.

    Attributes:
      canvas_size: the dataset's canvas size.
      encoder_weight: the weight of the encoder's next-token loss. It gives the model its exact
        likelihood, and its autoregressive and speculative decoding.
    """

    loss_names: ClassVar[tuple[str, ...]] = ("canvas", "encoder")
    reads_documents: ClassVar[bool] = True
    noise: Noise = dataclasses.field(default_factory=MaskingNoise)
    canvas_size: Count = 16
    encoder_weight: NonNegative = 1.0

    def start(self, backbone: Backbone, batch: Batch) -> Any:
        if not abilities_of(backbone).joint_passes:
            raise UserError(
                "Elbo needs a Gemma backbone whose config is shifted, as that of an autoregressive "
                "checkpoint is."
            )
        if not self.noise.visible:
            raise UserError("Elbo is the bound for MaskingNoise, and takes no other noise.")
        return ()

    def corrupt(
        self, batch: Batch, key: Key[Array, ""]
    ) -> tuple[Bool[Array, "batch length"], Float[Array, "batch length"]]:
        """Returns the tokens to mask, and their weights. Each row stratifies its noise levels."""
        (rows, length), size = batch["text_mask"].shape, self.canvas_size
        shape = (rows, length // size)
        strata_key, level_key, order_key = jax.random.split(key, 3)
        strata = jax.random.uniform(strata_key, shape).argsort(1)
        shares = (strata + jax.random.uniform(level_key, shape)) / shape[1]
        counts = jnp.minimum(1 + jnp.floor(shares * size), size)[..., None]
        masked = jax.random.uniform(order_key, (*shape, size)).argsort(2) < counts
        return masked.reshape(rows, length), (masked * size / counts).reshape(rows, length)

    def __call__(
        self, backbone: Any, params: Params, batch: Batch, key: Key[Array, ""], carry: Any
    ) -> tuple[Losses, Any]:
        part, readout = Part.of(batch, key), backbone.readout(params)
        masked, weight = part.take(self.corrupt(part.whole, part.key))
        clean, in_text = jnp.asarray(batch["canvas"])[..., 0], batch["text_mask"]
        noisy = jnp.where(masked, self.noise.sample(key, clean.shape, backbone), clean)
        encoded, denoised = self._read(backbone, params, batch, noisy)

        encoder_loss = canvas_loss = cross_entropy(readout, encoded, clean)
        if self.canvas_size > 1:
            canvas_loss = cross_entropy(readout, denoised, clean, masked)
        # The EOS tokens that fill a document's last canvas are in the bound, but are not text.
        per_token = part.count / part.whole["text_mask"].sum()
        losses = {
            "canvas": (canvas_loss * weight).sum() * per_token,
            "encoder": self.encoder_weight * (encoder_loss * in_text).sum() * per_token,
        }
        tokens = {
            name: PerToken.of(
                loss=loss, prediction=argmax(readout, hidden), target=clean, mask=mask
            )
            for name, loss, hidden, mask in (
                ("canvas", canvas_loss, denoised, masked),
                ("encoder", encoder_loss, encoded, in_text),
            )
        }
        return Losses(losses, tokens), carry

    def _read(
        self, backbone: Any, params: Params, batch: Batch, noisy: Tokens
    ) -> tuple[Hidden, Hidden]:
        """Returns the encoder's and the denoiser's hidden states, aligned with their targets."""
        clean, document = jnp.asarray(batch["canvas"])[..., 0], jnp.asarray(batch["document"])
        # Each place reads the token before it. A document's first reads the start token.
        begins = jnp.diff(document, prepend=-1) != 0
        inputs = jnp.where(begins, batch["prompt"], jnp.roll(clean, 1, 1))
        if self.canvas_size == 1:  # The denoiser would only repeat the encoder's pass.
            places = jnp.broadcast_to(jnp.arange(clean.shape[1]), clean.shape)
            sees = jnp.tril(document[..., None] == document[:, None])
            return (backbone.encode_with_mask(params, inputs, places, sees),) * 2
        canvases, first = (
            noisy.reshape(len(noisy), -1, self.canvas_size),
            jnp.ones_like(clean[:, 0]),
        )
        return backbone.denoise_all(
            params, clean[0, :0], inputs, first, canvases, documents=jnp.tile(document, 2)
        )
