"""The diffusion training objective: denoise one canvas, and predict the encoder's next tokens."""

import dataclasses
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from ...common.errors import UserError
from ...common.ranges import Count, NonNegative, Share, check_fields
from ...common.shapes import Bool, Float, Int, Key
from ..arrays import Canvas, Hidden, RowMask
from ..backbone import (
    BOS_ONLY,
    UNKNOWN,
    Backbone,
    Cache,
    Params,
    State,
    abilities_of,
    known_tokens,
    reads_prompt_from_cache,
)
from ..noise import Noise, UniformNoise
from ..ops.readout import Readout, argmax, cross_entropy
from ..ops.softmax import summarize
from .objective import Batch, Losses, Objective, Packing, Part, PerToken, prompt_lengths
from .renaming import renamed

# A check shows the model nearly all of an answer, and so do the examples that train it for one.
_CLEAN_FOR_CHECKS = 0.8


class Corrupted(NamedTuple):
    """One canvas of each example."""

    canvas_index: Int[Array, "batch"]
    clean: Int[Array, "batch canvas"]
    noisy: Int[Array, "batch canvas"]
    scored: Bool[Array, "batch canvas"]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Denoising(Objective):
    """The standard diffusion loss on one random canvas per example, plus a next-token loss.

    Attributes:
      noise: how tokens are corrupted, in training and in sampling.
      num_canvases: the number of canvases in each example of a batch. A config may give None, for
        its job to fill in.
      self_conditioning: the fraction of examples whose denoiser sees its own prediction from a
        first pass. That pass has no gradient.
      encoder_weight: the weight of the encoder's next-token loss over the prompt and the canvases.
      max_clean, skew: the fraction of tokens left clean is `max_clean * U(0, 1)**skew`.
      wholly_corrupted: this share of the canvases has no clean token, as in a sampler's first pass.
      score_prompt: if False, the next-token loss covers only the canvases.
      prompt_dropout: the fraction of examples whose denoiser sees no prompt or earlier canvas. They
        teach it what makes an answer sound in itself, which `CheckedSearch` can then ask.
      renaming: the fraction of examples in which a token that the answer copies from the prompt is
        swapped in both. They teach the denoiser to take such a token from the prompt, even where
        the rest of the answer suggests another.
    """

    loss_names: ClassVar[tuple[str, ...]] = ("canvas", "encoder")
    noise: Noise = dataclasses.field(default_factory=UniformNoise)
    num_canvases: Count = 1
    self_conditioning: Share = 0.5
    encoder_weight: NonNegative = 1.0
    max_clean: Share = 1.0
    skew: NonNegative = 1.0
    wholly_corrupted: Share = 0.0
    score_prompt: bool = True
    prompt_dropout: Share = 0.0
    renaming: Share = 0.0

    def __post_init__(self) -> None:
        check_fields(self, num_canvases=Count | None)
        if self.prompt_dropout + self.renaming > 1:
            raise UserError("Denoising's prompt_dropout and renaming must add up to 1 or less.")

    def start(self, backbone: Backbone, batch: Batch) -> Any:
        if self.encoder_weight and not abilities_of(backbone).is_causal:
            raise UserError(
                f"A {type(backbone).__name__} model has no causal encoder to train. Set "
                "Denoising's encoder_weight to 0, or use MaskedDiffusion or MaskedBlocks."
            )
        if (self.prompt_dropout or self.renaming) and not reads_prompt_from_cache(backbone):
            raise UserError(
                "Denoising's prompt_dropout and renaming need a causal encoder and no layout. "
                "Set them to 0."
            )
        return ()

    def corrupt(self, backbone: Backbone, batch: Batch, key: Key[Array, ""]) -> Corrupted:
        """Draws one of each example's canvases, and a noise level for it."""
        which_key, level_key, flip_key, noise_key = jax.random.split(key, 4)
        size = len(batch["canvas"])
        used = batch["canvas_mask"].reshape(size, self.num_canvases, -1).any(-1).sum(-1)
        index = jax.random.randint(which_key, (size,), 0, jnp.maximum(used, 1))
        canvases = jnp.asarray(batch["canvas"]).reshape(size, self.num_canvases, -1)
        clean = canvases[jnp.arange(size), index]
        free = known_tokens(backbone.layout, batch["prompt"], clean.shape[1]) == UNKNOWN
        level = jax.random.uniform(level_key, (size, 1)) - self.wholly_corrupted
        clean_share = self.max_clean * (level / (1 - self.wholly_corrupted or 1)) ** self.skew
        clean_share = jnp.where(level >= 0, clean_share, 0)
        is_dropped, is_renamed = self.rows_for_checks(batch, key)
        clean_share = jnp.where((is_dropped | is_renamed)[:, None], _CLEAN_FOR_CHECKS, clean_share)
        corrupted = free & (jax.random.uniform(flip_key, clean.shape) >= clean_share)
        noisy = jnp.where(corrupted, self.noise.sample(noise_key, clean.shape, backbone), clean)
        # A model that can see which tokens are clean would only copy them. A row that uses no
        # canvas is the filler of an evaluation's last batch.
        scored = (corrupted if self.noise.visible else free) & (used > 0)[:, None]
        return Corrupted(index, clean, noisy, scored)

    def rows_for_checks(self, batch: Batch, key: Key[Array, ""]) -> tuple[RowMask, RowMask]:
        """Draws the examples that lose their prompt, and those to rename. `key` is `corrupt`'s."""
        draws = jax.random.uniform(jax.random.fold_in(key, 4), (len(batch["canvas"]),))
        return draws < self.prompt_dropout, draws >= 1 - self.renaming

    def __call__(
        self, backbone: Backbone, params: Params, batch: Batch, key: Key[Array, ""], carry: Any
    ) -> tuple[Losses, Any]:
        part = Part.of(batch, key)
        corrupt_key, condition_key = jax.random.split(part.key)
        is_dropped, is_renamed = self.rows_for_checks(part.whole, corrupt_key)
        if self.renaming:
            whole = renamed(part.whole, is_renamed, jax.random.fold_in(corrupt_key, 5))
            batch = part = dataclasses.replace(part, whole=whole)
        corrupted = self.corrupt(backbone, part.whole, corrupt_key)
        index, clean, noisy, scored = part.take(corrupted)
        size, readout = clean.shape[1], backbone.readout(params)

        # The encoder reads the canvases right after the last real prompt token. The last canvas is
        # needed only for the next-token loss.
        encoded_canvases = self.num_canvases if self.encoder_weight else self.num_canvases - 1
        sequence, packing = packed(batch, encoded_canvases * size)
        # The cache ends before the chosen canvas, which hides its clean tokens from the denoiser.
        visible = jnp.where(part.take(is_dropped), BOS_ONLY, packing.lengths + index * size)
        encoded, cache = backbone.encode(params, sequence, visible)

        shown = jax.random.bernoulli(
            condition_key, float(self.self_conditioning), (len(corrupted.clean),)
        )
        state = self.first_state(backbone, params, noisy, cache, part.take(shown))
        hidden = backbone.denoise(params, noisy, cache, state).hidden
        canvas_loss = cross_entropy(readout, hidden, clean)
        losses = Losses(
            {"canvas": part.mean(canvas_loss, corrupted.scored), "encoder": jnp.float32(0)}
        )
        losses.tokens["canvas"] = PerToken.of(
            loss=self._among_all_canvases(canvas_loss, index),
            prediction=self._among_all_canvases(argmax(readout, hidden), index),
            target=batch["canvas"][..., 0],
            mask=self._among_all_canvases(scored, index),
        )
        if self.trains_encoder(cache):
            losses["encoder"], losses.tokens["encoder"] = self.encoder_loss(readout, encoded, part)
        return losses, carry

    def trains_encoder(self, cache: Cache) -> bool:
        """A backbone that caches nothing, like the lattice, has no encoder to train."""
        return bool(self.encoder_weight and jax.tree.leaves(cache.layers))

    def encoder_loss(
        self, readout: Readout, encoded: Hidden, part: Part
    ) -> tuple[Float[Array, ""], PerToken]:
        """Scores the hidden states of a `packed` batch, in the order of `encoder_target`."""
        packing = Packing(prompt_lengths(part), part["prompt"].shape[1])
        target, counted = jnp.asarray(part["encoder_target"]), self._predicted(readout, part.whole)
        loss = packing.unpack(cross_entropy(readout, encoded, packing.pack(target)))
        tokens = PerToken.of(
            loss=loss,
            prediction=packing.unpack(argmax(readout, encoded)),
            target=target,
            mask=part.take(counted),
        )
        return self.encoder_weight * part.mean(loss, counted), tokens

    def first_state(
        self, backbone: Backbone, params: Params, noisy: Canvas, cache: Cache, shown: RowMask
    ) -> State:
        """Returns the initial state. Rows in `shown` are self-conditioned on a first pass."""
        size = len(noisy)
        state = backbone.start(*noisy.shape)
        if not self.self_conditioning:
            return state
        params, cache = jax.lax.stop_gradient((params, cache))
        hidden = backbone.denoise(params, noisy, cache, state).hidden
        keys = jax.random.split(jax.random.key(0), size)  # They seed a sample that goes unused.
        expected = summarize(backbone.readout(params), hidden, jnp.ones(size), keys).expected
        return backbone.feed_back(state, jnp.where(shown[:, None, None], expected, 0))

    def _among_all_canvases(self, x: Any, index: Int[Array, "batch"]) -> Any:
        """Scatters `[batch, canvas]` into canvas `index` of each row, with zeros in the others."""
        chosen = (index[:, None] == jnp.arange(self.num_canvases))[..., None]
        return jnp.where(chosen, x[:, None], jnp.zeros((), x.dtype)).reshape(len(x), -1)

    def _predicted(self, readout: Readout, batch: Batch) -> Bool[Array, "batch length"]:
        """Marks the targets to score. A layout's readout has no logit for tokens like a blank."""
        target = jnp.asarray(batch["encoder_target"])
        counted = jnp.logical_and(batch["encoder_target_mask"], readout.covers(target))
        if self.score_prompt:
            return counted
        return counted & (jnp.arange(target.shape[1]) >= prompt_lengths(batch)[:, None] - 1)


def packed(batch: Batch, count: int) -> tuple[Int[Array, "batch length"], Packing]:
    """Appends the first `count` canvas tokens to each prompt, with no padding in between."""
    packing = Packing(prompt_lengths(batch), batch["prompt"].shape[1])
    return packing.pack(jnp.hstack([batch["prompt"], batch["canvas"][:, :count, 0]])), packing
