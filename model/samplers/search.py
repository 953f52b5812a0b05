"""A sampler that can think longer: it guesses, and backs up when the model doubts the canvas."""

import dataclasses
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.scipy.special import logit

from ...common.ranges import Count, NonNegative, Share, check_fields
from ...common.shapes import Bool, Float, Int, Key
from ..backbone import State
from .sampler import Move, Sampler, View


class Node(NamedTuple):
    """A point in the search tree. Its children each write one of a position's likeliest tokens."""

    canvas: Int[Array, "*width canvas"]
    revealed: Int[Array, "*width canvas"]  # The first child starts from this canvas instead.
    state: State
    position: Int[Array, "*width"]
    tokens: Int[Array, "*width ranks"]
    path_scores: Float[Array, "*width ranks"]  # The summed log-weights down to each child.
    priorities: Float[Array, "*width ranks"]  # Those less the doubt; -inf once a child is tried.


class Frontier(NamedTuple):
    """The search's memory: a priority queue of fixed size, since XLA's arrays cannot grow."""

    nodes: Node
    path_score: Float[Array, ""]  # Of the canvas now being denoised.
    evicted: Float[Array, ""]  # The best priority that there was no room for.
    caution: Float[Array, ""]  # What this try adds to the log-odds of `reveal`.
    root: tuple[Int[Array, "canvas"], State]
    best: tuple[Float[Array, ""], Int[Array, "canvas"]]  # An answer, after its log-probability.


@dataclasses.dataclass(frozen=True, kw_only=True)
class Search(Sampler):
    """Best-first search in which every judgement is the model's own.

    Each pass expands one node, and the next starts from the best untried child of any node. Without
    `reveal`, only guesses are written, and what follows from them lives in the state. Doubt
    postpones a node but never rules it out, because the model also doubts some right paths.
    On most puzzles this order needs fewer passes than depth-first.

    Attributes:
      steps: the budget of forward passes.
      width: the nodes in the frontier, each with a copy of the model's state, without which it
        is of little use. When an evicted one would be next, the search starts again, and chance
        picks other positions.
      sure: done when every position's best token, and the canvas being sound, are this likely.
        From 1 on, it spends its whole budget.
      trust: a guess weighs its probability to this power, which gives long shots an earlier turn.
      jitter: the part that chance has in the choice of a position.
      verifier: whether a full canvas obeys the task's rules. With one, it alone decides when the
        search is done, and the evaluator's name must say so.
      aim: it branches where the best token is about this likely. At 1 it takes the surest position,
        which suits a model that is seldom quite sure of what it has deduced.
      reveal: tokens that are likelier than this are written together, as one guess at the least
        sure of them, and it is done only with a full canvas. That suits a model which deduces
        little in one pass.
      keep_best: when the budget is spent, give the answer that the model trusted most, and not the
        last.
      inherit: the share of a node's doubt that counts against all of its descendants. Without it, a
        search stays below a wrong guess for as long as the model is sure of what follows from it.
      caution: each restart adds a random amount, up to this, to the log-odds that `reveal` asks
        for. Otherwise every try would write the same sure and wrong token.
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

    def __post_init__(self) -> None:
        check_fields(self)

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
        """The position to branch on, and the log-weights of its tokens."""
        # Best is a position whose top two tokens hold all of the probability, about evenly: one of
        # just two children is then right. That beats a guess in a nearly sure position.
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
        """The positions whose best tokens are written without a guess."""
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


def _better(
    best: tuple[Float[Array, ""], Int[Array, "canvas"]], view: View, answer: Int[Array, "canvas"]
) -> tuple[Float[Array, ""], Int[Array, "canvas"]]:
    unwritten = jnp.where(view.masked, jnp.log(view.belief.top_probs[:, 0]), 0).sum()
    score = jax.nn.log_sigmoid(-view.doubt) + unwritten
    return jnp.maximum(score, best[0]), jnp.where(score > best[0], answer, best[1])


def _push(frontier: Frontier, node: Node) -> Frontier:
    """Puts a node in the place of the one whose best child is worst. An empty row's is -inf."""
    best_child = frontier.nodes.priorities.max(1)
    nodes = jax.tree.map(lambda rows, x: rows.at[best_child.argmin()].set(x), frontier.nodes, node)
    return frontier._replace(nodes=nodes, evicted=jnp.maximum(frontier.evicted, best_child.min()))


def _pop(
    frontier: Frontier, caution: Float[Array, ""]
) -> tuple[Int[Array, "canvas"], State, Frontier]:
    """The canvas and state of the best untried child, or else of the root."""
    nodes = frontier.nodes
    row, rank = jnp.divmod(nodes.priorities.argmax(), nodes.priorities.shape[1])
    parent = jax.tree.map(lambda rows: rows[row], nodes)
    # To go on past an evicted node would leave a likelier branch unsearched for good. An empty
    # frontier restarts too, as both sides are then -inf.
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
