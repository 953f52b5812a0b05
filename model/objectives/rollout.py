"""Training on the states that `Search` visits, with each episode carried across optimizer steps."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp

from ..backbone import UNKNOWN, Backbone, Params, known_tokens
from ..noise import MaskingNoise
from ..ops.readout import believe, cross_entropy
from ..samplers.search import Search
from .denoising import Batch, Losses, prompt_lengths


@dataclasses.dataclass(frozen=True, kw_only=True)
class Rollout:
    """See `Objective`. Each row of the batch is an episode on one canvas.

    A step runs one pass with gradients, and may then write a guess where the search would.
    The canvas loss counts while every guess is right; the doubt loss teaches the model to say when
    one is not. An episode that ends takes its row's example from the current batch.

    Attributes:
      guess_rate: the chance of a guess after each step.
      coached: the share of guesses that take the true token, not one drawn by the search's weights.
      warm_up: optimizer steps during which all guesses are coached. The share then falls over as
        many steps again. Without this, nearly every episode of a young model is a dead end.
      max_steps, max_dead_steps: the length of an episode, and of its part after a wrong guess.
      eased: the share of episodes that start with up to `max_reveal` of their blanks revealed.
    """

    noise: MaskingNoise = dataclasses.field(default_factory=MaskingNoise)
    search: Search = dataclasses.field(default_factory=Search)
    guess_rate: float = 0.8
    coached: float = 0.4
    warm_up: int = 600
    max_steps: int = 16
    max_dead_steps: int = 3
    doubt_weight: float = 0.3
    eased: float = 0.3
    max_reveal: float = 0.3

    def start(self, backbone: Backbone, batch: Batch) -> dict[str, Any]:
        size, canvas_size = batch["canvas"].shape[:2]
        zeros = jnp.zeros(size, jnp.int32)
        episode = self._begin(backbone, batch, jnp.zeros((size, canvas_size), bool))
        return {"episode": episode, "ended": jnp.ones(size, bool), "seen": zeros}

    def __call__(
        self, backbone: Backbone, params: Params, batch: Batch, key: jax.Array, kept: Any
    ) -> tuple[Losses, Any]:
        reveal_key, chance_key, position_key, token_key = jax.random.split(key, 4)
        size, canvas_size = batch["canvas"].shape[:2]
        ease, share, guess_draw, coach_draw = jax.random.uniform(chance_key, (4, size))
        share = (ease < self.eased) * share**2 * self.max_reveal
        revealed = jax.random.uniform(reveal_key, (size, canvas_size)) < share[:, None]
        episode = jax.tree.map(
            jax.vmap(jnp.where),
            jax.tree.map(lambda _: kept["ended"], kept["episode"]),
            self._begin(backbone, batch, revealed),
            kept["episode"],
        )
        canvas, clean, state = episode["canvas"], episode["clean"], episode["state"]
        masked = canvas == self.noise.mask_token
        dead = (~masked & (canvas != clean)).any(1)
        readout = backbone.readout(params)
        cache = backbone.encode(params, episode["prompt"], prompt_lengths(episode["prompt"]))[1]

        hidden, state, doubt = backbone.denoise(params, canvas, cache, state)
        losses = {
            "canvas": (cross_entropy(readout, hidden, clean) * ~dead[:, None]).mean(),
            "doubt": self.doubt_weight * jax.nn.softplus(jnp.where(dead, -doubt, doubt)).mean(),
        }
        keys = jax.random.split(position_key, size)
        belief = believe(readout, hidden, jnp.ones(size), keys, self.search.ranks)
        state = backbone.feed_back(state, belief.expected)

        rows, age, dead_for = jnp.arange(size), episode["age"] + 1, episode["dead_for"] + dead
        position, weights = jax.vmap(self.search.pick)(belief.top_probs, masked, keys)
        drawn = belief.top_tokens[rows, position, jax.random.categorical(token_key, weights)]
        on_its_own = (1 - self.coached) * jnp.clip(kept["seen"] / self.warm_up - 1, 0, 1)
        token = jnp.where(coach_draw < on_its_own, drawn, clean[rows, position])
        settled = self.search.settled(belief.top_probs, masked)
        guessing = (guess_draw < self.guess_rate) & ~settled
        canvas = jnp.where(guessing[:, None], canvas.at[rows, position].set(token), canvas)

        solved = settled & ~dead & (belief.top_tokens[..., 0] == clean).all(1)
        noticed = dead & (jax.nn.sigmoid(doubt) > 0.98)
        ended = solved | noticed | (age >= self.max_steps) | (dead_for >= self.max_dead_steps)
        episode |= {"canvas": canvas, "state": state, "age": age, "dead_for": dead_for}
        return losses, {"episode": episode, "ended": ended, "seen": kept["seen"] + 1}

    def _begin(self, backbone: Backbone, batch: Batch, revealed: jax.Array) -> dict[str, Any]:
        clean = batch["canvas"][..., 0]
        known = known_tokens(backbone.layout, batch["prompt"], clean.shape[1]) != UNKNOWN
        zeros = jnp.zeros(len(clean), jnp.int32)
        return {
            "prompt": batch["prompt"],
            "clean": clean,
            "canvas": jnp.where(known | revealed, clean, self.noise.mask_token),
            "state": backbone.start(*clean.shape),
            "age": zeros,
            "dead_for": zeros,
        }
