"""A search for a model without a doubt, which checks each of its answers by masking it again."""

import dataclasses
from typing import Any, ClassVar, NamedTuple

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

# A position can be asked for in two ways, which are the rows of a "2 canvas" array.
_WITH_PROMPT, _WITHOUT_PROMPT = 0, 1


class Check(NamedTuple):
    """The check of one full canvas, which is over when nothing is `unchecked`."""

    rated: Rated  # Its score is the sum over the questions asked so far.
    unchecked: Bool[Array, "2 canvas"]


class Memory(NamedTuple):
    frontier: Frontier
    check: Check
    best: Rated  # Among the answers whose checks ran to the end.
    surprise: Float[Array, "2 canvas"]  # What each question cost when it was last asked.

    @property
    def question(self) -> tuple[Int[Array, ""], Int[Array, ""]]:
        """The way and the position of the check's next question."""
        index = jnp.where(self.check.unchecked, self.surprise, -1).argmax()
        return jnp.divmod(index, self.surprise.shape[1])


@dataclasses.dataclass(frozen=True, kw_only=True)
class CheckedSearch(Search):
    """A `Search` that rates each full canvas by its pseudo-likelihood under the same model.

    A denoiser that has guessed badly still finishes its answer, with a step that is false. Shown
    the rest of that answer, it would seldom write the false step again. So each pass of a check
    masks one token and asks for it back. All copies of the token are masked with it, since the
    model would otherwise copy one. The answer's score is the sum of their log-probabilities.

    A check is dropped as soon as it falls below the best so far. To make that early, it begins
    with the questions that did worst in earlier checks.

    Attributes:
      sure: the search is done when an answer's pseudo-likelihood is above this.
      hides_prompt: each position is also asked for alone, with the prompt hidden. That catches a
        false step whose result the prompt dictates. The model needs `Denoising(prompt_dropout=)`.
    """

    ranks: ClassVar[int] = 8
    steps: Count = 1024
    sure: NonNegative = 0.75
    reveal: Share | None = 0.95
    hides_prompt: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.verifier:
            raise UserError("CheckedSearch is its own verifier. Give yours to Search.")

    def start(self, canvas: Int[Array, "canvas"], state: State) -> Any:
        frontier, nothing = super().start(canvas, state)
        check = Check(nothing, jnp.zeros((2, len(canvas)), bool))
        return Memory(frontier, check, nothing, jnp.zeros((2, len(canvas))))

    def attempt(self, restarts: Int[Array, ""], caution: Float[Array, ""]) -> Attempt:
        """It has no floor, since the answer to a hard problem is one that looked unlikely."""
        return Attempt(restarts, caution, jnp.float32(-jnp.inf))

    def is_prompt_hidden(self, memory: Memory) -> Bool[Array, ""]:
        return memory.question[0] == _WITHOUT_PROMPT

    def move(self, view: View, memory: Memory) -> Move:
        was_checking = memory.check.unchecked.any()
        latest = jnp.where(was_checking, memory.check.rated.answer, self.rate(view).answer)
        searched = memory._replace(
            frontier=memory.frontier.push(self.expand(view, memory.frontier))
        )
        memory = _choose(was_checking, _after_checking(view, memory), searched)

        # Unless a check goes on, take the next node. If its canvas is full, begin to check that.
        canvas, state, frontier = memory.frontier.pop(self.next_attempt(view, memory.frontier))
        is_full = ~(view.free & (canvas == view.noise)).any()
        questions = jnp.stack([view.free, view.free & ~view.after_stop(canvas) & self.hides_prompt])
        check = Check(Rated(jnp.float32(0), canvas), questions & is_full)
        onward = memory._replace(frontier=frontier, check=check)
        memory = _choose(memory.check.unchecked.any(), memory, onward)

        # A check starts from the root's state, because a later one may remember the masked tokens.
        asked = jnp.where(_asked(memory).any(0), view.noise, memory.check.rated.answer)
        question = asked, memory.frontier.root[1]
        canvas, state = _choose(memory.check.unchecked.any(), question, (canvas, state))
        has_answer = memory.best.score > -jnp.inf
        answer = jnp.where(has_answer, memory.best.answer, latest)
        return Move(canvas, answer, jnp.exp(memory.best.score) > self.sure, memory, state)


def _asked(memory: Memory) -> Bool[Array, "2 canvas"]:
    """The positions that the next question masks, in the row of its way."""
    way, position = memory.question
    answer, unchecked = memory.check.rated.answer, memory.check.unchecked
    copies = jnp.zeros_like(unchecked).at[_WITH_PROMPT].set(answer == answer[position])
    alone = jnp.zeros_like(unchecked).at[_WITHOUT_PROMPT, position].set(True)
    return unchecked & jnp.where(way == _WITH_PROMPT, copies, alone)


def _after_checking(view: View, memory: Memory) -> Memory:
    """Adds what a pass said of the masked tokens to their answer's score."""
    (score, answer), asked = memory.check.rated, _asked(memory)
    tokens, probs = view.belief.top_tokens, view.belief.top_probs
    # A token that is not among the likeliest gets the probability of the last of them, as a bound.
    prob = jnp.where(tokens == answer[:, None], probs, probs[:, -1:]).max(1)
    # Without the prompt several tokens may fit, so only a likelier one counts against this one.
    prob = jnp.stack([prob, prob / probs[:, 0]])
    surprise = -jnp.log(jnp.maximum(prob, jnp.finfo(prob.dtype).tiny))
    rated = Rated(score - jnp.where(asked, surprise, 0).sum(), answer)
    unchecked = memory.check.unchecked & ~asked
    return memory._replace(
        check=Check(rated, unchecked & (rated.score > memory.best.score)),
        best=_choose(unchecked.any(), memory.best, memory.best.or_better(rated)),
        surprise=jnp.where(asked, surprise, memory.surprise),
    )


def _choose[T](condition: Bool[Array, ""], then: T, otherwise: T) -> T:
    return jax.tree.map(lambda a, b: jnp.where(condition, a, b), then, otherwise)
