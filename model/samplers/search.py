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
from .sampler import Move, Sampler, View

type Rated = tuple[Float[Array, ""], Int[Array, "canvas"]]  # A log-probability and its answer.


class Node(NamedTuple):
    """A point in the search tree. Its children each write one of a position's likeliest tokens."""

    canvas: Int[Array, "*width canvas"]
    revealed: Int[Array, "*width canvas"]  # The first child starts from this canvas instead.
    state: State
    position: Int[Array, "*width"]
    tokens: Int[Array, "*width ranks"]
    path_scores: Float[Array, "*width ranks"]  # The summed log-weights from the root to each child.
    priorities: Float[Array, "*width ranks"]  # The score with the doubt's penalty; -inf once tried.


class Frontier(NamedTuple):
    """The search's memory: a priority queue of fixed size, since XLA's arrays cannot grow."""

    nodes: Node
    path_score: Float[Array, ""]  # The score of the canvas being denoised.
    evicted: Float[Array, ""]  # The highest priority that was dropped from the full queue.
    caution: Float[Array, ""]  # What this attempt adds to `logit(reveal)`.
    root: tuple[Int[Array, "canvas"], State]
    best: Rated


@dataclasses.dataclass(frozen=True, kw_only=True)
class Search(Sampler):
    """Best-first tree search, guided by the model's own probabilities and doubt.

    Each pass expands one node: it picks a masked position, whose likeliest tokens are the children.
    The next pass starts from the untried child, of any node, with the highest priority:

        trust * sum(log p(guess) along the path) + log(1 - sigmoid(doubt))

    Doubt postpones a node but never prunes it, because the model also doubts some correct paths. On
    most puzzles this order needs fewer passes than depth-first search. Without `reveal`, only
    guesses are written to the canvas, and the model keeps its deductions in its state.

    Attributes:
      steps: the budget of forward passes.
      width: the number of nodes in the frontier. Each holds a copy of the model's state, without
        which it is of little use. When an evicted node would be next, the search restarts from the
        root, and `jitter` leads it to other positions.
      sure: the search is done when every masked position's top probability, and
        `1 - sigmoid(doubt)`, are above this. At 1 or more, it spends its whole budget.
      trust: the exponent on a guess's probability. Below 1, unlikely guesses are tried earlier.
      jitter: the scale of the uniform noise on the scores that choose the position to branch on.
      verifier: returns whether a full canvas obeys the task's rules. If given, it alone decides
        when the search is done, and the evaluator's name must say so.
      aim: the search branches where the top probability is near this. At 1 it takes the most
        confident position, which suits a model that is seldom quite sure of its deductions.
      reveal: all tokens with a probability above this are written at once, and count as one guess
        at the least confident of them. The search is then done only when the canvas is full. This
        suits a model that deduces little in one pass.
      keep_best: if the budget runs out, return the answer that the model rated highest instead of
        the last one.
      inherit: the fraction of a node's doubt penalty that all of its descendants also pay. At 0,
        the search stays below a wrong guess for as long as the model is sure of what follows.
      caution: after a restart, the threshold is `sigmoid(logit(reveal) + U(0, caution))`. Otherwise
        every attempt would write the same confident but wrong token.
    """

    ranks: ClassVar[int] = 4
    masking: ClassVar[bool | None] = True
    steps: Count = 4096
    width: Count = 128
    sure: NonNegative = 0.9
    trust: NonNegative = 0.5
    jitter: NonNegative = 0.15
    verifier: Callable[[Int[Array, "canvas"]], Bool[Array, ""]] | None = None
    aim: Share = 0.55
    reveal: Share | None = None
    keep_best: bool = False
    inherit: Share = 0.0
    caution: NonNegative = 0.0

    def start(self, canvas: Int[Array, "canvas"], state: State) -> Frontier:
        tokens, scores = jnp.zeros(self.ranks, jnp.int32), jnp.zeros(self.ranks)
        one = Node(canvas, canvas, state, jnp.int32(0), tokens, scores, scores)
        nodes = jax.tree.map(lambda x: jnp.zeros((self.width, *x.shape), x.dtype), one)
        nodes = nodes._replace(priorities=jnp.full_like(nodes.priorities, -jnp.inf))
        zero, nothing = jnp.float32(0), jnp.float32(-jnp.inf)
        return Frontier(nodes, zero, nothing, zero, (canvas, state), (nothing, canvas))

    def pick(
        self,
        top_probs: Float[Array, "canvas ranks"],
        masked: Bool[Array, "canvas"],
        key: Key[Array, ""],
    ) -> tuple[Int[Array, ""], Float[Array, "ranks"]]:
        """Returns the position to branch on, and the log-weights of its likeliest tokens."""
        # The ideal position splits all of its probability about evenly between two tokens, so one
        # of just two children is right. That gains more than a guess at a nearly certain position.
        first, second = top_probs[:, 0], top_probs[:, 1]
        score = 2 * (first + second) - abs(first - self.aim)
        score += self.jitter * jax.random.uniform(key, score.shape)
        position = jnp.where(masked, score, -jnp.inf).argmax()
        return position, self.trust * jnp.log(top_probs[position])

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

    def move(self, view: View, memory: Frontier) -> Move:
        answer = jnp.where(view.masked, view.belief.top_tokens[:, 0], view.canvas)
        if self.verifier:
            done = self.verifier(answer)
        else:
            sound = view.doubt < -logit(jnp.minimum(self.sure, 1.0))
            done = self.settled(view.belief.top_probs, view.masked) & sound
        if self.keep_best:
            memory = memory._replace(best=_better(memory.best, view, answer))
            answer = jnp.where(done, answer, memory.best[1])
        caution = self.caution * jax.random.uniform(jax.random.fold_in(view.key, 1))
        canvas, state, frontier = _pop(_push(memory, self._expand(view, memory)), caution)
        return Move(canvas, answer, done, frontier, state)

    def _expand(self, view: View, frontier: Frontier) -> Node:
        top_tokens, top_probs, masked = view.belief.top_tokens, view.belief.top_probs, view.masked
        revealed = self.revealed(top_probs, masked, frontier.caution)
        least_sure = jnp.where(revealed, top_probs[:, 0], jnp.inf).argmin()
        position = jnp.where(revealed.any(), least_sure, self.pick(top_probs, masked, view.key)[0])
        path_scores = frontier.path_score + self.trust * jnp.log(top_probs[position])
        soundness = jax.nn.log_sigmoid(-view.doubt)
        return Node(
            canvas=view.canvas,
            revealed=jnp.where(revealed, top_tokens[:, 0], view.canvas),
            state=view.state,
            position=position,
            tokens=top_tokens[position],
            path_scores=path_scores + self.inherit * soundness,
            priorities=jnp.where(masked.any(), path_scores + soundness, -jnp.inf),  # Else a leaf.
        )


def _better(best: Rated, view: View, answer: Int[Array, "canvas"]) -> Rated:
    unwritten = jnp.where(view.masked, jnp.log(view.belief.top_probs[:, 0]), 0).sum()
    score = jax.nn.log_sigmoid(-view.doubt) + unwritten
    return jnp.maximum(score, best[0]), jnp.where(score > best[0], answer, best[1])


def _push(frontier: Frontier, node: Node) -> Frontier:
    """Overwrites the node whose best child has the lowest priority. Empty rows have -inf."""
    best_child = frontier.nodes.priorities.max(1)
    nodes = jax.tree.map(lambda rows, x: rows.at[best_child.argmin()].set(x), frontier.nodes, node)
    return frontier._replace(nodes=nodes, evicted=jnp.maximum(frontier.evicted, best_child.min()))


def _pop(
    frontier: Frontier, caution: Float[Array, ""]
) -> tuple[Int[Array, "canvas"], State, Frontier]:
    """Returns the canvas and state of the best untried child, or of the root on a restart."""
    nodes = frontier.nodes
    row, rank = jnp.divmod(nodes.priorities.argmax(), nodes.priorities.shape[1])
    parent = jax.tree.map(lambda rows: rows[row], nodes)
    # Continuing past an evicted node would leave a likelier branch unsearched for good. An empty
    # frontier also restarts, because both sides are then -inf.
    restart = parent.priorities[rank] <= frontier.evicted

    def choose(anew: Any, onward: Any) -> Any:
        return jax.tree.map(lambda a, b: jnp.where(restart, a, b), anew, onward)

    canvas = jnp.where(rank == 0, parent.revealed, parent.canvas)
    child = (canvas.at[parent.position].set(parent.tokens[rank]), parent.state)
    canvas, state = choose(frontier.root, child)
    # Only the priorities are cleared on a restart. The other arrays are large, and now unreachable.
    priorities = choose(-jnp.inf, nodes.priorities.at[row, rank].set(-jnp.inf))
    frontier = frontier._replace(
        nodes=nodes._replace(priorities=priorities),
        path_score=choose(0.0, parent.path_scores[rank]),
        evicted=choose(-jnp.inf, frontier.evicted),
        caution=choose(caution, frontier.caution),
    )
    return canvas, state, frontier
