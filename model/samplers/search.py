"""A sampler that can think longer: it guesses, and backs up when the model doubts the canvas."""

import dataclasses
from collections.abc import Callable
from typing import ClassVar, NamedTuple

import jax
import jax.numpy as jnp
from jax.scipy.special import logit

from ...common.errors import UserError
from ..backbone import State
from .sampler import Move, View


class Forks(NamedTuple):
    """Moments at which the search could write any of a position's likeliest tokens."""

    canvas: jax.Array
    state: State
    position: jax.Array
    tokens: jax.Array
    paths: jax.Array  # For each token, the summed log-weights of the guesses up to and with it.
    promise: jax.Array  # `paths` less the model's doubt; -inf once a token has been tried.


class Frontier(NamedTuple):
    forks: Forks  # Every array has `width` rows.
    path: jax.Array  # Of the canvas now being denoised.
    forgotten: jax.Array  # The best promise that there was no room for.
    origin: tuple[jax.Array, State]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Search:
    """Best-first search in which every judgement is the model's own.

    Each pass leaves a fork, and the next starts from the most promising untried token of any fork.
    Only guesses are written on the canvas; what follows from them lives in the model's state.
    Doubt postpones a fork but never rules it out, because the model also doubts some right paths.

    Attributes:
      steps: the budget of forward passes.
      width: the forks kept, each with a copy of the model's state. When a forgotten one would be
        next, the search starts again, and chance picks other positions.
      sure: done when every position's best token, and the canvas being sound, are this likely.
      trust: a guess weighs its probability to this power, which gives long shots an earlier turn.
      jitter: the part that chance has in the choice of a position.
      verifier: whether a full canvas obeys the task's rules. With one, it alone decides when the
        search is done, and the evaluator's name must say so.
    """

    ranks: ClassVar[int] = 4
    masking: ClassVar[bool | None] = True
    steps: int = 4096
    width: int = 128
    sure: float = 0.9
    trust: float = 0.5
    jitter: float = 0.15
    verifier: Callable[[jax.Array], jax.Array] | None = None

    def __post_init__(self) -> None:
        if self.width < 1:
            raise UserError(f"A search needs a width of at least 1, not {self.width}.")

    def start(self, canvas: jax.Array, state: State) -> Frontier:
        never = jnp.float32(-jnp.inf)
        tokens, weights = jnp.zeros(self.ranks, jnp.int32), jnp.zeros(self.ranks)
        shapes = Forks(canvas, state, jnp.int32(0), tokens, weights, weights)
        forks = jax.tree.map(lambda x: jnp.zeros((self.width, *x.shape), x.dtype), shapes)
        forks = forks._replace(promise=jnp.full_like(forks.promise, never))
        return Frontier(forks, jnp.float32(0), never, (canvas, state))

    def temperature_at(self, step: jax.Array) -> jax.Array:
        return jnp.float32(1)

    def pick(
        self, top_probs: jax.Array, masked: jax.Array, key: jax.Array
    ) -> tuple[jax.Array, jax.Array]:
        """The position nearest an even choice between two tokens, and its tokens' log-weights."""
        first, second = top_probs[:, 0], top_probs[:, 1]
        score = 2 * (first + second) - abs(first - 0.55)
        score += self.jitter * jax.random.uniform(key, score.shape)
        position = jnp.where(masked, score, -jnp.inf).argmax()
        return position, self.trust * jnp.log(top_probs[position])

    def settled(self, top_probs: jax.Array, masked: jax.Array) -> jax.Array:
        return (~masked | (top_probs[..., 0] > self.sure)).all(-1)

    def move(self, view: View, memory: Frontier) -> Move:
        probs, tokens = view.belief.top_probs, view.belief.top_tokens
        masked = view.free & (view.canvas == view.noise)
        answer = jnp.where(masked, tokens[:, 0], view.canvas)
        if self.verifier:
            done = self.verifier(answer)
        else:
            done = self.settled(probs, masked) & (view.doubt < -logit(self.sure))

        position, weights = self.pick(probs, masked, view.key)
        paths = memory.path + weights
        promise = jnp.where(masked.any(), paths + jax.nn.log_sigmoid(-view.doubt), -jnp.inf)
        fork = Forks(view.canvas, view.state, position, tokens[position], paths, promise)
        hopes = memory.forks.promise.max(1)
        forks = jax.tree.map(lambda rows, x: rows.at[hopes.argmin()].set(x), memory.forks, fork)
        forgotten = jnp.maximum(memory.forgotten, hopes.min())

        row, rank = jnp.divmod(forks.promise.argmax(), self.ranks)
        best = jax.tree.map(lambda rows: rows[row], forks)
        restart = best.promise[rank] <= forgotten
        canvas, state, path, forgotten, untried = jax.tree.map(
            lambda anew, onward: jnp.where(restart, anew, onward),
            (*memory.origin, 0.0, -jnp.inf, -jnp.inf),
            (
                best.canvas.at[best.position].set(best.tokens[rank]),
                best.state,
                best.paths[rank],
                forgotten,
                forks.promise.at[row, rank].set(-jnp.inf),
            ),
        )
        frontier = Frontier(forks._replace(promise=untried), path, forgotten, memory.origin)
        return Move(canvas, answer, done, frontier, state)
