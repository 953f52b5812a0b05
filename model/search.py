"""A sampler that can think longer: it guesses, and backs up when the model doubts the canvas."""

import dataclasses
from collections.abc import Callable
from typing import ClassVar, NamedTuple

import jax
import jax.numpy as jnp
from jax.scipy.special import logit

from .backbone import State
from .samplers import Move, View

_SPENT = -1


class Trail(NamedTuple):
    """The open guesses. Level 0 is the start, and level `i` is the moment before guess `i`."""

    depth: jax.Array
    wait: jax.Array  # Passes until the next guess.
    restarts: jax.Array
    canvases: jax.Array
    states: State
    positions: jax.Array
    untried: jax.Array  # [levels, ranks - 1] tokens, or `_SPENT`.


@dataclasses.dataclass(frozen=True, kw_only=True)
class Search:
    """Depth-first search in which every judgement is the model's own.

    Only guesses are written on the canvas; what follows from them lives in the model's state. With
    no alternative left, it starts again, and chance picks other positions.

    Attributes:
      steps: the budget of forward passes.
      first_wait, wait: passes before the first guess, and after each.
      sure: done when every position's best token is this likely and the model has no doubt.
      give_up: back up when the model's probability of a dead end is above this.
      caution: a restart means that a good path was given up. Each of the first three adds this
        to the logit of `give_up`, and more chance to the choice of positions.
      floor: an alternative less likely than this is not tried.
      verifier: whether a full canvas obeys the task's rules. With one, it alone decides when the
        search is done, and the evaluator's name must say so.
    """

    ranks: ClassVar[int] = 4
    masking: ClassVar[bool | None] = True
    steps: int = 4096
    first_wait: int = 12
    wait: int = 6
    sure: float = 0.9
    give_up: float = 0.9
    caution: float = 1.0
    floor: float = 0.02
    max_depth: int = 12
    jitter: float = 0.05
    verifier: Callable[[jax.Array], jax.Array] | None = None

    def start(self, canvas: jax.Array, state: State) -> Trail:
        levels = self.max_depth + 2  # The last is scratch space.
        canvases, states = jax.tree.map(
            lambda x: jnp.broadcast_to(x, (levels, *x.shape)), (canvas, state)
        )
        untried = jnp.full((levels, self.ranks - 1), _SPENT, jnp.int32)
        positions = jnp.zeros(levels, jnp.int32)
        zero, wait = jnp.int32(0), jnp.int32(self.first_wait)
        return Trail(zero, wait, zero, canvases, states, positions, untried)

    def temperature_at(self, step: jax.Array) -> jax.Array:
        return jnp.float32(1)

    def pick(
        self, top_probs: jax.Array, masked: jax.Array, key: jax.Array, boldness: jax.Array | int = 1
    ) -> jax.Array:
        """The position closest to an even choice between two tokens: either answer tells much."""
        first, second = top_probs[:, 0], top_probs[:, 1]
        score = 2 * (first + second) - abs(first - 0.55)
        score += boldness * self.jitter * jax.random.uniform(key, score.shape)
        return jnp.where(masked, score, -jnp.inf).argmax()

    def move(self, view: View, memory: Trail) -> Move:
        probs, tokens = view.belief.top_probs, view.belief.top_tokens
        masked = view.free & (view.canvas == view.noise)
        answer = jnp.where(masked, tokens[:, 0], view.canvas)
        settled = (~masked | (probs[:, 0] > self.sure)).all()
        done = self.verifier(answer) if self.verifier else settled & (view.doubt < 0)
        due = memory.wait <= 1
        # Before the first guess nothing can be wrong, whatever the model fears.
        lessons = jnp.minimum(memory.restarts, 3)
        stuck = (view.doubt > logit(self.give_up) + self.caution * lessons) & (memory.depth > 0)
        stuck |= due & (memory.depth == self.max_depth)
        stuck |= settled & (memory.wait <= -self.wait)
        guessing = due & ~settled & ~stuck

        # Writing the next level on every pass, needed or not, lets XLA update the trail in place.
        position = self.pick(probs, masked, view.key, 1 + 3 * lessons)
        others = jnp.where(probs[position, 1:] > self.floor, tokens[position, 1:], _SPENT)
        canvases, states, positions, untried = jax.tree.map(
            lambda levels, x: levels.at[memory.depth + 1].set(x),
            tuple(memory[3:]),
            (view.canvas, view.state, position, others),
        )
        levels = jnp.arange(len(untried))
        back = jnp.where((levels <= memory.depth) & (untried[:, 0] != _SPENT), levels, 0).max()
        retry = canvases[back].at[positions[back]].set(untried[back, 0])
        retry = jnp.where(back > 0, retry, canvases[0])
        rest = jnp.append(untried[back, 1:], _SPENT)
        untried = jnp.where(stuck & (levels == back)[:, None], rest, untried)

        guess = view.canvas.at[position].set(tokens[position, 0])
        wait = jnp.where(stuck & (back == 0), self.first_wait, self.wait)
        trail = Trail(
            jnp.where(stuck, back, memory.depth + guessing),
            jnp.where(stuck | guessing, wait, memory.wait - 1),
            memory.restarts + (stuck & (back == 0)),
            canvases,
            states,
            positions,
            untried,
        )
        state = jax.tree.map(lambda old, x: jnp.where(stuck, old[back], x), states, view.state)
        return Move(
            jnp.select([stuck, guessing], [retry, guess], view.canvas), answer, done, trail, state
        )
