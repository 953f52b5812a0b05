"""Training on the states that `Search` visits, with each episode carried across optimizer steps."""

import dataclasses
from typing import Any, ClassVar, TypedDict

import jax
import jax.numpy as jnp
from jax import Array

from ...common.ranges import Count, NonNegative, Share, Whole
from ...common.shapes import Bool, Float, Int, Key
from ..arrays import Canvas, CanvasMask, RowMask
from ..backbone import Backbone, Cache, Params, State, by_row
from ..noise import MaskingNoise, Noise
from ..ops.readout import cross_entropy
from ..ops.softmax import Belief, summarize
from ..samplers.search import Search
from .denoising import Denoising, packed
from .objective import Batch, Losses, Objective, Part, PerToken

_DETECTED = 0.98  # At this doubt the model has detected a wrong guess, and has no more to learn.


class Episode(TypedDict):
    """Each row is one attempt at one example. Checkpoints store these keys."""

    prompt: Int[Array, "batch prompt"]  # Includes any canvases before this one.
    prompt_length: Int[Array, "batch"]
    clean: Int[Array, "batch canvas"]
    canvas: Int[Array, "batch canvas"]  # The known tokens and the guesses so far; masks elsewhere.
    state: State
    age: Int[Array, "batch"]  # Steps so far.
    dead_for: Int[Array, "batch"]  # Steps since the first wrong guess.


class Carry(TypedDict):
    episode: Episode
    ended: Bool[Array, "batch"]
    seen: Int[Array, "batch"]  # The optimizer step, repeated since a carry is sharded by row.


@dataclasses.dataclass(frozen=True, kw_only=True)
class Rollout(Objective):
    """Trains on the states that `Search` visits. Each row of the batch is an episode on one canvas.

    An optimizer step runs one pass with gradients, and then writes what the search would. The
    canvas and the state are carried to the next step. This trains long chains of passes at the cost
    of one, like truncated backpropagation through time. When an episode ends, its row starts on the
    example that the current batch has in that row.

    A canvas with a wrong guess is a dead end. The `canvas` loss applies until then, and the `doubt`
    loss trains the model to recognise dead ends.

    Attributes:
      noise: `Search` needs masking noise. Under other noise a wrong guess would look like noise, so
        all guesses are teacher-forced. That trains the state, but not the doubt.
      search: chooses where to guess.
      teacher_forcing: the fraction of guesses that write the true token. The others are sampled
        from the model's likeliest tokens.
      warm_up: all guesses are teacher-forced for this many optimizer steps. The fraction then falls
        linearly to `teacher_forcing` over as many steps again. Without a warm-up, nearly every
        early episode is a dead end.
      max_steps, max_dead_steps: the most steps in an episode, and the most after a wrong guess.
      doubt_weight: the weight of the doubt loss, which is 0 if the backbone does not model doubt.
      near_miss_rate: the probability that a correctly finished canvas has one of its last-written
        tokens replaced by the model's second choice. A search must reject such near misses, and a
        good model makes too few of them to learn from.
      max_clean, skew, self_conditioning, num_canvases: as in `Denoising`, which draws an episode's
        first canvas and state.
      encoder_weight, score_prompt: as in `Denoising`, whose next-token loss is applied to each
        step's batch. Any weight other than None, even 0, adds a third loss named `encoder`.
    """

    loss_names: ClassVar[tuple[str, ...]] = ("canvas", "doubt")
    trains_recurrence: ClassVar[bool] = True
    noise: Noise = dataclasses.field(default_factory=MaskingNoise)
    search: Search = dataclasses.field(default_factory=Search)
    teacher_forcing: Share = 0.4
    warm_up: Whole = 600
    max_steps: Count = 16
    max_dead_steps: Count = 3
    doubt_weight: NonNegative = 0.3
    near_miss_rate: Share = 0.0
    max_clean: Share = 0.0
    skew: NonNegative = 1.0
    self_conditioning: Share = 0.0
    num_canvases: Count = 1
    encoder_weight: NonNegative | None = None
    score_prompt: bool = True

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.encoder_weight is not None:
            object.__setattr__(self, "loss_names", (*Rollout.loss_names, "encoder"))

    def start(self, backbone: Backbone, batch: Batch) -> Carry:
        """Marks every episode as ended, so that the first step starts one in every row."""
        episode = self._begin(backbone, Part(batch), jax.random.key(0))
        size = len(episode["age"])
        return Carry(episode=episode, ended=jnp.ones(size, bool), seen=jnp.zeros(size, jnp.int32))

    def __call__(
        self, backbone: Backbone, params: Params, batch: Batch, key: Key[Array, ""], carry: Carry
    ) -> tuple[Losses, Carry]:
        part = Part.of(batch, key)
        begin_key, forcing_key, position_key, token_key = jax.random.split(part.key, 4)
        size = len(part.whole["canvas"])
        forcing_draw = part.take(jax.random.uniform(forcing_key, (size,)))
        keys = part.take(jax.random.split(position_key, size))
        gumbel = part.take(jax.random.gumbel(token_key, (size, self.search.ranks)))

        episode = _replace_ended(carry, self._begin(backbone, part, begin_key))
        canvas, clean = episode["canvas"], episode["clean"]
        masked = canvas != clean  # Without a mask token, the wrong tokens count as the noise.
        if self.noise.visible:
            masked = canvas == self.noise.sample(begin_key, canvas.shape, backbone)
        wrong = (~masked & (canvas != clean)).sum(1)
        dead_end = wrong > 0  # No answer extends this canvas.
        # A near miss keeps its canvas loss. That locates the error, which the doubt cannot do.
        near_miss = (wrong == 1) & ~masked.any(1) & bool(self.near_miss_rate)

        cache = backbone.encode(params, episode["prompt"], episode["prompt_length"])[1]
        state = self._state(backbone, params, episode, cache, part)
        hidden, state, doubt = backbone.denoise(params, canvas, cache, state)
        readout = backbone.readout(params)
        belief = summarize(readout, hidden, jnp.ones(len(keys)), keys, self.search.ranks)
        # False only in an evaluation's filler rows.
        real = jnp.asarray(part.whole["canvas_mask"])[:, : clean.shape[1]]
        tokens = PerToken.of(
            loss=cross_entropy(readout, hidden, clean),
            prediction=belief.top_tokens[..., 0],
            target=clean,
            mask=part.take(real) & (near_miss | ~dead_end)[:, None],
        )
        scalars = {
            # Dead ends count as zeros, so that the last live row does not take all the gradient.
            "canvas": part.mean(tokens.loss * tokens.mask, real[..., None]),
            "doubt": self.doubt_weight * part.mean(_doubt_loss(doubt, dead_end), real.any(1)),
        }
        losses = Losses(
            dict.fromkeys(self.loss_names, jnp.float32(0)) | scalars, {"canvas": tokens}
        )
        if (denoising := self._denoising).trains_encoder(cache):
            sequence, packing = packed(batch, batch["canvas"].shape[1])
            encoded = backbone.encode(params, sequence, packing.lengths)[0]
            encoder = denoising.encoder_loss(readout, encoded, part)
            losses["encoder"], losses.tokens["encoder"] = encoder

        # The rest has no gradient. It advances each episode as the search would.
        ramp = jnp.clip(carry["seen"] / (self.warm_up or 1) - 1, 0, 1)
        on_policy = (1 - self.teacher_forcing) * ramp
        forced = forcing_draw >= on_policy * self.noise.visible
        guessed = self._guess(episode, belief, masked, forced, keys, gumbel)
        episode["canvas"] = self._write(canvas, guessed, belief, masked)
        if self.near_miss_rate:
            episode["canvas"] = self._near_miss(episode, belief, masked, keys)
        episode["state"] = backbone.feed_back(state, belief.expected)
        episode["age"] += 1
        episode["dead_for"] += dead_end
        ended = self._ended(episode, belief, masked, dead_end, doubt)
        return losses, Carry(episode=episode, ended=ended, seen=carry["seen"] + 1)

    @property
    def _denoising(self) -> Denoising:
        shared = ("noise", "num_canvases", "self_conditioning", "max_clean", "skew", "score_prompt")
        fields: dict[str, Any] = {name: getattr(self, name) for name in shared}
        return Denoising(**fields, encoder_weight=self.encoder_weight or 0.0)

    def _begin(self, backbone: Backbone, part: Part, key: Key[Array, ""]) -> Episode:
        """Starts episodes from `Denoising`'s canvases."""
        corrupted = self._denoising.corrupt(backbone, part.whole, jax.random.fold_in(key, 1))
        index, clean, noisy, _ = part.take(corrupted)
        context, packing = packed(part, (self.num_canvases - 1) * clean.shape[1])
        zeros = jnp.zeros(len(clean), jnp.int32)
        return Episode(
            prompt=context,
            prompt_length=packing.lengths + index * clean.shape[1],
            clean=clean,
            canvas=noisy,
            state=backbone.start(*clean.shape),
            age=zeros,
            dead_for=zeros,
        )

    def _state(
        self, backbone: Backbone, params: Params, episode: Episode, cache: Cache, part: Part
    ) -> State:
        """Returns the carried state, or a self-conditioned one for some new episodes."""
        if not self.self_conditioning:
            return episode["state"]
        draw = jax.random.uniform(jax.random.fold_in(part.key, 4), part.whole["canvas"].shape[:1])
        shown = part.take(draw) < self.self_conditioning
        first = self._denoising.first_state(backbone, params, episode["canvas"], cache, shown)
        return by_row(episode["age"] == 0, first, episode["state"])

    def _guess(
        self,
        episode: Episode,
        belief: Belief,
        masked: CanvasMask,
        forced: RowMask,
        position_keys: Key[Array, "batch"],
        gumbel: Float[Array, "batch ranks"],
    ) -> Canvas:
        """Writes one more token on each canvas, at the position where the search would branch."""
        rows = jnp.arange(len(masked))
        position = jax.vmap(self.search.pick)(belief.top_probs, masked, position_keys)
        rank = (jnp.log(belief.top_probs[rows, position]) + gumbel).argmax(-1)
        drawn = belief.top_tokens[rows, position, rank]
        token = jnp.where(forced, episode["clean"][rows, position], drawn)
        return episode["canvas"].at[rows, position].set(token)

    def _write(self, canvas: Canvas, guessed: Canvas, belief: Belief, masked: CanvasMask) -> Canvas:
        """Writes the tokens that the search would reveal or, if there are none, the guess."""
        revealed = self.search.revealed(belief.top_probs, masked)
        stuck = ~self.search.settled(belief.top_probs, masked) & ~revealed.any(1)
        sure = jnp.where(revealed, belief.top_tokens[..., 0], canvas)
        return jnp.where(stuck[:, None], guessed, sure)

    def _ended(
        self,
        episode: Episode,
        belief: Belief,
        masked: CanvasMask,
        dead_end: RowMask,
        doubt: Float[Array, "batch"],
    ) -> RowMask:
        settled = self.search.settled(belief.top_probs, masked)
        solved = settled & ~dead_end & (belief.top_tokens[..., 0] == episode["clean"]).all(1)
        detected = dead_end & (jax.nn.sigmoid(doubt) > _DETECTED)
        if self.search.reveal is not None:
            detected |= settled  # A full canvas has no next step.
        spent = (episode["age"] >= self.max_steps) | (episode["dead_for"] >= self.max_dead_steps)
        return solved | detected | spent

    def _near_miss(
        self, episode: Episode, belief: Belief, written: CanvasMask, keys: Key[Array, "batch"]
    ) -> Canvas:
        """In some canvases that were just solved, swaps one new token for its runner-up."""
        canvas, clean = episode["canvas"], episode["clean"]
        keys = jax.vmap(jax.random.fold_in, (0, None))(keys, 1)
        draws = jax.vmap(lambda key: jax.random.uniform(key, (canvas.shape[1] + 1,)))(keys)
        chosen = (canvas == clean).all(1) & (draws[:, 0] < self.near_miss_rate)
        place = jnp.arange(canvas.shape[1]) == (draws[:, 1:] * written).argmax(1, keepdims=True)
        return jnp.where(chosen[:, None] & place & written, belief.top_tokens[..., 1], canvas)


def _replace_ended(carry: Carry, new: Episode) -> Episode:
    # A batch may be padded to a short length bucket, but the carry has one shape for all steps.
    missing = carry["episode"]["prompt"].shape[1] - new["prompt"].shape[1]
    new["prompt"] = jnp.pad(new["prompt"], ((0, 0), (0, missing)), mode="edge")
    return by_row(carry["ended"], new, carry["episode"])


def _doubt_loss(doubt: Float[Array, "batch"], label: RowMask) -> Float[Array, "batch"]:
    """Binary cross-entropy. It is 0 where doubt is not modelled, or a dead end's would be inf."""
    modelled = ~jnp.isneginf(doubt)
    doubt = jnp.where(modelled, doubt, 0)  # Masking the loss alone would leave NaN in the gradient.
    return jnp.where(modelled, jax.nn.softplus(jnp.where(label, -doubt, doubt)), 0)
