"""A search for a model without a doubt, which checks each of its answers by masking it again."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from ...common.errors import UserError
from ...common.ranges import Count, NonNegative, Share
from ...common.shapes import Bool, Float, Int
from ..backbone import State
from .frontier import Attempt, Frontier
from .sampler import Move, View
from .search import Rated, Search


class Check(NamedTuple):
    """The check of one full canvas, which is over when nothing is `unchecked`."""

    rated: Rated  # Its score is the sum over the tokens checked so far.
    unchecked: Bool[Array, "canvas"]


class Memory(NamedTuple):
    frontier: Frontier
    check: Check
    best: Rated  # Among the answers whose checks ran to the end.
    surprise: Float[Array, "canvas"]  # Each position's -log p when it was last checked.


@dataclasses.dataclass(frozen=True, kw_only=True)
class CheckedSearch(Search):
    """A `Search` that rates each full canvas by its pseudo-likelihood under the same model.

    A denoiser that has guessed badly still finishes its answer, with a step that is false. Shown
    the rest of that answer, it would seldom write the false step again. So each pass of a check
    masks one token and asks for it back. All copies of the token are masked with it, since the
    model would otherwise copy one. The answer's score is the sum of their log-probabilities.

    A check is dropped as soon as it falls below the best so far. To make that early, it begins
    at the positions that did worst in earlier checks.

    Attributes:
      sure: the search is done when an answer's pseudo-likelihood is above this.
    """

    steps: Count = 1024
    sure: NonNegative = 0.75
    reveal: Share | None = 0.95

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.verifier:
            raise UserError("CheckedSearch is its own verifier. Give yours to Search.")

    def start(self, canvas: Int[Array, "canvas"], state: State) -> Any:
        frontier, nothing = super().start(canvas, state)
        check = Check(nothing, jnp.zeros(len(canvas), bool))
        return Memory(frontier, check, nothing, jnp.zeros(len(canvas)))

    def attempt(self, restarts: Int[Array, ""], caution: Float[Array, ""]) -> Attempt:
        """It has no floor, since the answer to a hard problem is one that looked unlikely."""
        return Attempt(restarts, caution, jnp.float32(-jnp.inf))

    def move(self, view: View, memory: Memory) -> Move:
        was_checking = memory.check.unchecked.any()
        searched = memory._replace(
            frontier=memory.frontier.push(self.expand(view, memory.frontier))
        )
        memory = _choose(was_checking, _after_checking(view, memory), searched)

        # Unless a check goes on, take the next node. If its canvas is full, begin to check that.
        canvas, state, frontier = memory.frontier.pop(self.next_attempt(view, memory.frontier))
        is_full = ~(view.free & (canvas == view.noise)).any()
        check = Check(Rated(jnp.float32(0), canvas), view.free & is_full)
        onward = memory._replace(frontier=frontier, check=check)
        memory = _choose(memory.check.unchecked.any(), memory, onward)

        # A check starts from the root's state, because a later one may remember the masked tokens.
        question = _question(view, memory), memory.frontier.root[1]
        canvas, state = _choose(memory.check.unchecked.any(), question, (canvas, state))
        has_answer = memory.best.score > -jnp.inf
        answer = jnp.where(has_answer, memory.best.answer, self.rate(view).answer)
        return Move(canvas, answer, jnp.exp(memory.best.score) > self.sure, memory, state)


def _question(view: View, memory: Memory) -> Int[Array, "canvas"]:
    """Masks every copy of the next token to check."""
    answer, unchecked = memory.check.rated.answer, memory.check.unchecked
    token = answer[jnp.where(unchecked, memory.surprise, -1).argmax()]
    return jnp.where(unchecked & (answer == token), view.noise, answer)


def _after_checking(view: View, memory: Memory) -> Memory:
    """Adds what a pass said of the masked tokens to their answer's score."""
    score, answer = memory.check.rated
    tokens, probs = view.belief.top_tokens, view.belief.top_probs
    # A token that is not among the likeliest gets the probability of the last of them, as a bound.
    prob = jnp.where(tokens == answer[:, None], probs, probs[:, -1:]).max(1)
    surprise = -jnp.log(jnp.maximum(prob, jnp.finfo(prob.dtype).tiny))
    rated = Rated(score - jnp.where(view.masked, surprise, 0).sum(), answer)
    unchecked = memory.check.unchecked & ~view.masked
    return memory._replace(
        check=Check(rated, unchecked & (rated.score > memory.best.score)),
        best=_choose(unchecked.any(), memory.best, memory.best.or_better(rated)),
        surprise=jnp.where(view.masked, surprise, memory.surprise),
    )


def _choose[T](condition: Bool[Array, ""], then: T, otherwise: T) -> T:
    return jax.tree.map(lambda a, b: jnp.where(condition, a, b), then, otherwise)
