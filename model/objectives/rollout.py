"""Training on the states that `Search` visits, with each episode carried across optimizer steps."""

import dataclasses
from typing import ClassVar, TypedDict

import jax
import jax.numpy as jnp
from jax import Array

from ...common.errors import UserError
from ...common.ranges import Count, NonNegative, Share, Whole, check_fields
from ...common.shapes import Bool, Float, Int, Key
from ..backbone import UNKNOWN, Backbone, Params, State, known_tokens
from ..noise import MaskingNoise
from ..ops.readout import cross_entropy
from ..ops.softmax import Belief, summarize
from ..samplers.search import Search
from .objective import Batch, Losses, Objective, Part, PerToken, prompt_lengths

_NOTICED = 0.98  # A doubt this high has seen the wrong guess, and leaves no more to learn there.


class Episode(TypedDict):
    """One attempt at one example, in each row. The keys are names in checkpoints."""

    prompt: Int[Array, "batch prompt"]
    prompt_length: Int[Array, "batch"]
    clean: Int[Array, "batch canvas"]
    canvas: Int[Array, "batch canvas"]  # The known tokens and the guesses so far; masks elsewhere.
    state: State
    age: Int[Array, "batch"]  # Steps so far.
    dead_for: Int[Array, "batch"]  # Steps since the first wrong guess.


class Carry(TypedDict):
    episode: Episode
    ended: Bool[Array, "batch"]
    seen: Int[
        Array, "batch"
    ]  # Optimizer steps so far, in every row: a carry is sharded like a batch.


@dataclasses.dataclass(frozen=True, kw_only=True)
class Rollout(Objective):
    """See `Objective`. Each row of the batch is an episode on one canvas.

    A step runs one pass with gradients, and may then write a guess where the search would. The
    state goes on to the next optimizer step, which trains long chains of passes at the cost of one.
    The canvas loss counts while every guess is right; the doubt loss teaches the model to say when
    one is not. An episode that ends takes its row's example from the current batch.

    Attributes:
      noise: must be masking, since a guess is a token written over a mask.
      search: chooses where to guess.
      guess_rate: the chance of a guess after each step.
      coached: the share of guesses that take the true token, not one drawn by the search's weights.
      warm_up: optimizer steps during which all guesses are coached. The share then falls over as
        many steps again. Without this, nearly every episode of a young model is a dead end.
      max_steps, max_dead_steps: the length of an episode, and of its part after a wrong guess.
      doubt_weight: of the doubt loss, which is zero for a backbone that does not model doubt.
      eased, max_reveal: the share of episodes that start with some of their blanks revealed, and
        the most that is revealed.
    """

    loss_names: ClassVar[tuple[str, ...]] = ("canvas", "doubt")
    noise: MaskingNoise = dataclasses.field(default_factory=MaskingNoise)
    search: Search = dataclasses.field(default_factory=Search)
    guess_rate: Share = 0.8
    coached: Share = 0.4
    warm_up: Whole = 600
    max_steps: Count = 16
    max_dead_steps: Count = 3
    doubt_weight: NonNegative = 0.3
    eased: Share = 0.3
    max_reveal: Share = 0.3

    def __post_init__(self) -> None:
        check_fields(self)
        if not self.noise.visible:
            raise UserError(f"Rollout needs MaskingNoise, not {type(self.noise).__name__}.")

    def start(self, backbone: Backbone, batch: Batch) -> Carry:
        """Every episode has ended, so the first step takes all of its batch."""
        size, canvas_size = batch["canvas"].shape[:2]
        episode = self._begin(backbone, batch, jnp.zeros((size, canvas_size), bool))
        return Carry(episode=episode, ended=jnp.ones(size, bool), seen=jnp.zeros(size, jnp.int32))

    def __call__(
        self, backbone: Backbone, params: Params, batch: Batch, key: Key[Array, ""], carry: Carry
    ) -> tuple[Losses, Carry]:
        part = Part.of(batch, key)
        reveal_key, chance_key, position_key, token_key = jax.random.split(part.key, 4)
        size, canvas_size = part.whole["canvas"].shape[:2]
        draws = tuple(jax.random.uniform(chance_key, (4, size)))
        ease_draw, share_draw, guess_draw, coach_draw = part.take(draws)
        keys = part.take(jax.random.split(position_key, size))
        gumbel = part.take(jax.random.gumbel(token_key, (size, self.search.ranks)))

        share = (ease_draw < self.eased) * share_draw**2 * self.max_reveal  # Mostly small.
        revealed = part.take(jax.random.uniform(reveal_key, (size, canvas_size))) < share[:, None]
        episode = _replace_ended(carry, self._begin(backbone, batch, revealed))
        canvas, clean = episode["canvas"], episode["clean"]
        masked = canvas == int(self.noise.mask_token)
        dead = (~masked & (canvas != clean)).any(1)  # A guess is wrong, so no answer extends it.

        cache = backbone.encode(params, episode["prompt"], episode["prompt_length"])[1]
        hidden, state, doubt = backbone.denoise(params, canvas, cache, episode["state"])
        readout = backbone.readout(params)
        belief = summarize(readout, hidden, jnp.ones(len(keys)), keys, self.search.ranks)
        best = belief.top_tokens[..., 0]
        real = jnp.asarray(part.whole["canvas_mask"])  # False only in an evaluation's filler rows.
        tokens = PerToken.of(
            loss=cross_entropy(readout, hidden, clean),
            prediction=best,
            target=clean,
            mask=part.take(real) & ~dead[:, None],
        )
        scalars = {
            # Dead rows count as zeros, so that the last live row does not take the whole gradient.
            "canvas": part.mean(tokens.loss * tokens.mask, real[..., None]),
            "doubt": self.doubt_weight * part.mean(_doubt_loss(doubt, dead), real.any(1)),
        }

        # The rest has no gradient. It moves each episode on, as the search would.
        settled = self.search.settled(belief.top_probs, masked)
        on_policy = (1 - self.coached) * jnp.clip(carry["seen"] / (self.warm_up or 1) - 1, 0, 1)
        guessed = self._guess(episode, belief, masked, coach_draw >= on_policy, keys, gumbel)
        guessing = (guess_draw < self.guess_rate) & ~settled
        episode["canvas"] = jnp.where(guessing[:, None], guessed, canvas)
        episode["state"] = backbone.feed_back(state, belief.expected)
        episode["age"] += 1
        episode["dead_for"] += dead

        solved = settled & ~dead & (best == clean).all(1)
        noticed = dead & (jax.nn.sigmoid(doubt) > _NOTICED)
        spent = (episode["age"] >= self.max_steps) | (episode["dead_for"] >= self.max_dead_steps)
        carry = Carry(episode=episode, ended=solved | noticed | spent, seen=carry["seen"] + 1)
        return Losses(scalars, {"canvas": tokens}), carry

    def _begin(
        self, backbone: Backbone, batch: Batch, revealed: Bool[Array, "batch canvas"]
    ) -> Episode:
        clean = batch["canvas"][..., 0]
        known = known_tokens(backbone.layout, batch["prompt"], clean.shape[1]) != UNKNOWN
        zeros = jnp.zeros(len(clean), jnp.int32)
        return Episode(
            prompt=batch["prompt"],
            prompt_length=prompt_lengths(batch),
            clean=clean,
            canvas=jnp.where(known | revealed, clean, int(self.noise.mask_token)),
            state=backbone.start(*clean.shape),
            age=zeros,
            dead_for=zeros,
        )

    def _guess(
        self,
        episode: Episode,
        belief: Belief,
        masked: Bool[Array, "batch canvas"],
        coached: Bool[Array, "batch"],
        position_keys: Key[Array, "batch"],
        gumbel: Float[Array, "batch ranks"],
    ) -> Int[Array, "batch canvas"]:
        """Each canvas with one more token, at the position where the search would branch."""
        rows = jnp.arange(len(masked))
        position, log_weights = jax.vmap(self.search.pick)(belief.top_probs, masked, position_keys)
        drawn = belief.top_tokens[rows, position, (log_weights + gumbel).argmax(-1)]
        token = jnp.where(coached, episode["clean"][rows, position], drawn)
        return episode["canvas"].at[rows, position].set(token)


def _replace_ended(carry: Carry, new: Episode) -> Episode:
    # A batch may be padded to a short length bucket, but the carry has one shape for all steps.
    missing = carry["episode"]["prompt"].shape[1] - new["prompt"].shape[1]
    new["prompt"] = jnp.pad(new["prompt"], ((0, 0), (0, missing)), mode="edge")
    return jax.tree.map(
        lambda new, old: jax.vmap(jnp.where)(carry["ended"], new, old), new, carry["episode"]
    )


def _doubt_loss(doubt: Float[Array, "batch"], dead: Bool[Array, "batch"]) -> Float[Array, "batch"]:
    """Binary cross-entropy. Where doubt is not modelled, a dead row's would be infinite."""
    modelled = ~jnp.isneginf(doubt)
    doubt = jnp.where(modelled, doubt, 0)  # Masking the loss alone would leave NaN in the gradient.
    return jnp.where(modelled, jax.nn.softplus(jnp.where(dead, -doubt, doubt)), 0)
