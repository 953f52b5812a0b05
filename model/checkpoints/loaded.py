"""A pretrained model in memory, to call directly."""

import dataclasses
import os
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ...common.errors import UserError
from ...common.limits import MAX_INPUT_TOKENS, check_length
from ...common.shapes import Float, Int
from ...common.special_tokens import SpecialTokens
from ..backbone import Params
from ..networks.transformer.gemma import Gemma
from ..objectives.objective import length_before_padding
from ..ops.readout import mix
from ..placement import weight_shardings
from ..sharding import Arrangement, Mesh
from .pretrained import Pretrained


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Model:
    """A backbone with its weights."""

    backbone: Gemma = dataclasses.field(metadata={"static": True})
    params: Params = dataclasses.field(repr=False)
    special_tokens: SpecialTokens | None = dataclasses.field(
        default=None, metadata={"static": True}
    )

    def denoise(
        self,
        prompt: Int[Any, "batch prompt"],
        canvas: Int[Any, "batch canvas"],
        self_conditioning_logits: Float[Any, "batch canvas vocab"] | None = None,
        *,
        prompt_length: Int[Any, "batch"] | None = None,
    ) -> Float[Array, "batch canvas vocab"]:
        """Returns the logits of a noisy canvas after each right-padded prompt.

        Args:
          prompt_length: without it, a prompt ends at its last token that is not the model's pad.
        """
        prompt, canvas = np.asarray(prompt), np.asarray(canvas)
        if prompt.ndim != 2 or canvas.ndim != 2 or len(prompt) != len(canvas):
            raise UserError(
                f"Expected [B, P] and [B, L] tokens, got {prompt.shape}, {canvas.shape}."
            )
        self._check_range(canvas[canvas != self.backbone.mask_token])
        count = self._admit("denoise", prompt, prompt_length)
        with _arrangement().tracing():
            return self._denoise(prompt, count, canvas, self_conditioning_logits)

    def next_token_logits(
        self, tokens: Int[Any, "batch length"], *, prompt_length: Int[Any, "batch"] | None = None
    ) -> Float[Array, "batch length vocab"]:
        """Returns the causal encoder's logits after each token. Right padding has no effect."""
        if (tokens := np.asarray(tokens)).ndim != 2:
            raise UserError(f"Expected [B, P] tokens, got {tokens.shape}.")
        count = self._admit("next_token_logits", tokens, prompt_length)
        with _arrangement().tracing():
            return self._next_token_logits(tokens, count)

    def _admit(
        self, method: str, prompt: Int[Any, "batch prompt"], given: Any
    ) -> Int[Any, "batch"]:
        self._check_range(prompt)
        count = self._lengths(prompt, given)
        for row, length in enumerate(count.tolist()):
            check_length(f"{method}(), row {row}", "prompt", length, MAX_INPUT_TOKENS)
        return count

    def _check_range(self, tokens: Int[Any, "*shape"]) -> None:
        if ((tokens < 0) | (tokens >= self.backbone.vocab_size)).any():
            raise UserError(f"Tokens must lie in 0 to {self.backbone.vocab_size - 1}.")

    def _lengths(self, prompt: Int[Any, "batch prompt"], given: Any) -> Int[Any, "batch"]:
        if given is None:
            pad = self.special_tokens.pad if self.special_tokens else 0
            return length_before_padding(prompt, pad)
        lengths, (rows, width) = np.asarray(given), prompt.shape
        if lengths.shape != (rows,) or not np.isin(lengths, np.arange(width + 1)).all():
            raise UserError(f"prompt_length needs {rows} whole numbers from 0 to {width}.")
        return lengths.astype(np.int32)

    @jax.jit
    def _next_token_logits(
        self, tokens: Int[Array, "batch length"], count: Int[Array, "batch"]
    ) -> Float[Array, "batch length vocab"]:
        hidden = self.backbone.encode(self.params, tokens, count)[0]
        return self.backbone.readout(self.params).logits(hidden)

    @jax.jit
    def _denoise(
        self,
        prompt: Int[Array, "batch prompt"],
        count: Int[Array, "batch"],
        canvas: Int[Array, "batch canvas"],
        logits: Float[Array, "batch canvas vocab"] | None,
    ) -> Float[Array, "batch canvas vocab"]:
        cache = self.backbone.encode(self.params, prompt, count)[1]
        readout, state = self.backbone.readout(self.params), self.backbone.start(*canvas.shape)
        if logits is not None:
            expected = mix(jax.nn.softmax(logits.astype(jnp.float32)), readout.table)
            state = self.backbone.feed_back(state, expected)
        return readout.logits(self.backbone.denoise(self.params, canvas, cache, state).hidden)


def _arrangement() -> Arrangement:
    """The weights stay in place, as in the engine, but a caller may take gradients."""
    return dataclasses.replace(Mesh().in_sampling(), sampling=False)


def from_pretrained(folder_or_hub_id: str | os.PathLike[str], *, dtype: str = "float32") -> Model:
    """Loads a checkpoint. Weights keep their stored dtype, and `dtype` is the compute dtype."""
    checkpoint = Pretrained(os.fspath(folder_or_hub_id))
    backbone = Gemma(config=checkpoint.config, dtype=dtype, draft_mlp=checkpoint.draft_mlp_width)
    shapes = checkpoint.describe(jax.eval_shape(backbone.init, jax.random.key(0)))
    shardings = weight_shardings(Mesh().in_sampling(), backbone, shapes)
    placed = jax.tree.map(lambda shape, to: shape.update(sharding=to), shapes, shardings)
    params = checkpoint.with_draft_mlp(checkpoint.load(placed))
    return Model(backbone, params, checkpoint.special_tokens)
