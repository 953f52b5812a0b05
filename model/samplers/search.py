"""A sampler that scales test-time compute: it guesses, and backtracks when the model has doubts."""

import dataclasses
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.scipy.special import logit

from ...common.ranges import Count, NonNegative, Share
from ...common.shapes import Bool, Float, Int, Key
from ..backbone import State
from .frontier import Attempt, Frontier, Node
from .sampler import Move, Sampler, View

# No child undoes a wrong token that was revealed among others, but a restart can. So the first
# attempt ends when its best child is less likely than this share of `1 - reveal`.
_SHARE_OF_THE_RISK = 0.1


class Rated(NamedTuple):
    """An answer, with the log-probability that the model gives to its being right."""

    score: Float[Array, ""]
    answer: Int[Array, "canvas"]

    def or_better(self, other: "Rated") -> "Rated":
        answer = jnp.where(other.score > self.score, other.answer, self.answer)
        return Rated(jnp.maximum(other.score, self.score), answer)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Search(Sampler):
    """Best-first tree search, guided by the model's own probabilities and doubt.

    Each pass expands one node: it picks a masked position, whose likeliest tokens are the children.
    The next pass starts from the untried child, of any node, with the highest priority:

        sum(log p(guess) along the path) + log(1 - sigmoid(doubt))

    Doubt postpones a node but never prunes it, because the model also doubts some correct paths. On
    most puzzles this order needs fewer passes than depth-first search. Without `reveal`, only
    guesses are written to the canvas, and the model keeps its deductions in its state.

    Attributes:
      steps: the budget of forward passes. If it runs out, the search gives the answer that the
        model rated highest.
      width: the number of nodes in the frontier. Each holds a copy of the model's state, without
        which it is of little use. When an evicted node would be next, the search restarts from the
        root, and `jitter` leads it to other positions.
      sure: the search is done when every masked position's top probability, and
        `1 - sigmoid(doubt)`, are above this. At 1 or more, it spends its whole budget.
      jitter: the scale of the uniform noise on the scores that choose the position to branch on.
      verifier: returns whether a full canvas obeys the task's rules. If given, it alone decides
        when the search is done, and the evaluator's name must say so.
      aim: the search branches where the top probability is near this. At 1 it takes the most
        confident position.
      reveal: all tokens with a probability above this are written at once, and count as one guess
        at the least confident of them. The search is then done only when the canvas is full. This
        suits a model that deduces little in one pass. The search also restarts once every untried
        child is far less likely than a mistake among those tokens.
      caution: after a restart, the threshold is `sigmoid(logit(reveal) + U(0, caution))`. Otherwise
        every attempt would write the same confident but wrong token.
    """

    ranks: ClassVar[int] = 4
    masking: ClassVar[bool | None] = True
    steps: Count = 4096
    width: Count = 128
    sure: NonNegative = 0.9
    jitter: NonNegative = 0.15
    verifier: Callable[[Int[Array, "canvas"]], Bool[Array, ""]] | None = None
    aim: Share = 0.55
    reveal: Share | None = None
    caution: NonNegative = 0.0

    def start(self, canvas: Int[Array, "canvas"], state: State) -> Any:
        first = self.attempt(jnp.int32(0), jnp.float32(0))
        frontier = Frontier.at_root(canvas, state, first, self.width, self.ranks)
        return frontier, Rated(jnp.float32(-jnp.inf), canvas)

    def move(self, view: View, memory: Any) -> Move:
        frontier, best = memory
        seen = self.rate(view)
        if self.verifier:
            done = self.verifier(seen.answer)
        else:
            sound = view.doubt < -logit(jnp.minimum(self.sure, 1.0))
            done = self.settled(view.belief.top_probs, view.masked) & sound
        best = best.or_better(seen)
        frontier = frontier.push(self.expand(view, frontier))
        canvas, state, frontier = frontier.pop(self.next_attempt(view, frontier))
        answer = jnp.where(done, seen.answer, best.answer)
        return Move(canvas, answer, done, (frontier, best), state)

    def rate(self, view: View) -> Rated:
        """Completes the canvas with the likeliest tokens."""
        unwritten = jnp.where(view.masked, jnp.log(view.belief.top_probs[:, 0]), 0).sum()
        answer = jnp.where(view.masked, view.belief.top_tokens[:, 0], view.canvas)
        return Rated(jax.nn.log_sigmoid(-view.doubt) + unwritten, answer)

    def expand(self, view: View, frontier: Frontier) -> Node:
        top_tokens, top_probs, masked = view.belief.top_tokens, view.belief.top_probs, view.masked
        revealed = self.revealed(top_probs, masked, frontier.attempt.caution)
        least_sure = jnp.where(revealed, top_probs[:, 0], jnp.inf).argmin()
        position = jnp.where(revealed.any(), least_sure, self.pick(top_probs, masked, view.key))
        path_scores = frontier.path_score + jnp.log(top_probs[position])
        is_root = (view.canvas == frontier.root[0]).all()  # It holds no guess to doubt.
        soundness = jnp.where(is_root, 0, jax.nn.log_sigmoid(-view.doubt))
        return Node(
            canvas=view.canvas,
            revealed=jnp.where(revealed, top_tokens[:, 0], view.canvas),
            state=view.state,
            position=position,
            tokens=top_tokens[position],
            path_scores=path_scores,
            priorities=jnp.where(masked.any(), path_scores + soundness, -jnp.inf),  # Else a leaf.
        )

    def attempt(self, restarts: Int[Array, ""], caution: Float[Array, ""]) -> Attempt:
        """Each attempt has a lower floor than the last, so that no answer is out of reach."""
        risk = 0.0 if self.reveal is None else 1 - self.reveal
        return Attempt(restarts, caution, jnp.log(_SHARE_OF_THE_RISK * risk) - restarts)

    def next_attempt(self, view: View, frontier: Frontier) -> Attempt:
        caution = self.caution * jax.random.uniform(jax.random.fold_in(view.key, 1))
        return self.attempt(frontier.attempt.restarts + 1, caution)

    def pick(
        self,
        top_probs: Float[Array, "canvas ranks"],
        masked: Bool[Array, "canvas"],
        key: Key[Array, ""],
    ) -> Int[Array, ""]:
        """Returns the position to branch on."""
        # The ideal position splits all of its probability about evenly between two tokens, so one
        # of just two children is right. That gains more than a guess at a nearly certain position.
        first, second = top_probs[:, 0], top_probs[:, 1]
        score = 2 * (first + second) - abs(first - self.aim)
        score += self.jitter * jax.random.uniform(key, score.shape)
        return jnp.where(masked, score, -jnp.inf).argmax()

    def settled(
        self, top_probs: Float[Array, "*batch canvas ranks"], masked: Bool[Array, "*batch canvas"]
    ) -> Bool[Array, "*batch"]:
        """Whether the model is sure of every position that is still masked."""
        if self.reveal is not None:
            return ~masked.any(-1)
        return (~masked | (top_probs[..., 0] > self.sure)).all(-1)

    def revealed(
        self,
        top_probs: Float[Array, "*batch canvas ranks"],
        masked: Bool[Array, "*batch canvas"],
        caution: Float[Array, ""] | float = 0.0,
    ) -> Bool[Array, "*batch canvas"]:
        """Returns the positions whose likeliest tokens pass the `reveal` threshold."""
        if self.reveal is None:
            return jnp.zeros_like(masked)
        return masked & (top_probs[..., 0] > jax.nn.sigmoid(logit(self.reveal) + caution))
