"""A pretrained model in memory, to call directly."""

import dataclasses
import os
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ...common.errors import UserError
from ...common.limits import MAX_INPUT_TOKENS, check_length
from ...common.ranges import Count, check_value
from ...common.shapes import Float, Int
from ...common.special_tokens import SpecialTokens
from ..backbone import Params
from ..engine.driver import Driver, decoder_for
from ..engine.engine import Engine
from ..engine.requests import Request
from ..networks.transformer.masked import usual_canvas_size
from ..networks.transformer.stack import Transformer
from ..noise import MaskingNoise
from ..objectives.objective import length_before_padding
from ..ops.readout import mix
from ..placement import weight_shardings
from ..samplers import Sampler
from ..sharding import Arrangement, Mesh
from .pretrained import Pretrained

_SLOTS = 8


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Model:
    """A backbone with its weights, and with its family's own sampler if that has one."""

    backbone: Transformer = dataclasses.field(metadata={"static": True})
    params: Params = dataclasses.field(repr=False)
    special_tokens: SpecialTokens | None = dataclasses.field(
        default=None, metadata={"static": True}
    )
    sampler: Sampler | None = dataclasses.field(default=None, metadata={"static": True})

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
        self._check_range(canvas[canvas != self.backbone.abilities.mask_token])
        count = self._admit("denoise", prompt, prompt_length)
        with _arrangement().tracing():
            return self._denoise(prompt, count, canvas, self_conditioning_logits)

    def next_token_logits(
        self, tokens: Int[Any, "batch length"], *, prompt_length: Int[Any, "batch"] | None = None
    ) -> Float[Array, "batch length vocab"]:
        """Returns the causal encoder's logits after each token. Right padding has no effect."""
        if not self.backbone.abilities.is_causal:
            raise UserError(f"A {type(self.backbone).__name__} model predicts no next token.")
        if (tokens := np.asarray(tokens)).ndim != 2:
            raise UserError(f"Expected [B, P] tokens, got {tokens.shape}.")
        count = self._admit("next_token_logits", tokens, prompt_length)
        with _arrangement().tracing():
            return self._next_token_logits(tokens, count)

    def generate(
        self,
        prompts: Sequence[Sequence[int]],
        max_tokens: int,
        *,
        sampler: Sampler | None = None,
        canvas_size: int | None = None,
        approximate_cache: bool = False,
    ) -> list[list[int]]:
        """Has a masked diffusion model write `max_tokens` tokens after each unpadded prompt.

        It needs no tokenizer, and goes on after a stop token. `diffcanvas.load` works with text.
        """
        if not self.sampler:
            raise UserError("Only a masked diffusion model generates here. Use diffcanvas.load.")
        check_value("max_tokens", max_tokens, Count)
        check_value("canvas_size", canvas_size, Count | None)
        rows = [np.asarray(prompt, np.int32) for prompt in prompts]
        if not rows or any(row.ndim != 1 or not row.size for row in rows):
            raise UserError("Expected a list of prompts, each a list of at least one token.")
        for number, row in enumerate(rows):
            self._check_range(row)
            check_length(f"generate(), row {number}", "prompt", len(row), MAX_INPUT_TOKENS)
        decoder = decoder_for(
            self.backbone,
            sampler or self.sampler,
            noise=MaskingNoise(mask_token=self.backbone.abilities.mask_token),
            canvas_size=canvas_size or usual_canvas_size(self.backbone),
            max_tokens=max_tokens,
            approximate_cache=approximate_cache,
        )
        slots, longest = min(len(rows), _SLOTS), max(map(len, rows))
        engine = Engine(decoder, self.params, slots=slots, buckets=[longest], widths=[])
        return [x.tokens for x in Driver(engine, self.params).generate(list(map(Request, rows)))]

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


def from_pretrained(
    folder_or_hub_id: str | os.PathLike[str],
    *,
    dtype: str = "float32",
    mask_token: int | None = None,
    block_length: int | None = None,
) -> Model:
    """Loads a checkpoint. Weights keep their stored dtype, and `dtype` is the compute dtype.

    Args:
      mask_token: a masked diffusion model's mask, if its files do not name it.
      block_length: a block-causal model's, if it is not that of its family.
    """
    checkpoint = Pretrained(os.fspath(folder_or_hub_id))
    backbone = checkpoint.backbone(
        dtype=dtype,
        draft_mlp=checkpoint.draft_mlp_width,
        mask_token=mask_token,
        block_length=block_length,
    )
    shapes = checkpoint.describe(jax.eval_shape(backbone.init, jax.random.key(0)))
    shardings = weight_shardings(Mesh().in_sampling(), backbone, shapes)
    placed = jax.tree.map(lambda shape, to: shape.update(sharding=to), shapes, shardings)
    params = checkpoint.with_draft_mlp(checkpoint.load(placed))
    return Model(backbone, params, checkpoint.special_tokens, checkpoint.family.sampler)
