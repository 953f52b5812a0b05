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
    state: State
    position: Int[Array, "*width"]
    tokens: Int[Array, "*width ranks"]
    path_scores: Float[
        Array, "*width ranks"
    ]  # The summed log-weights of the guesses down to each child.
    priorities: Float[
        Array, "*width ranks"
    ]  # `path_scores` less the doubt; -inf once a child is tried.


class Frontier(NamedTuple):
    """The search's memory: a priority queue of fixed size, since XLA's arrays cannot grow."""

    nodes: Node
    path_score: Float[Array, ""]  # Of the canvas now being denoised.
    evicted: Float[Array, ""]  # The best priority that there was no room for.
    root: tuple[Int[Array, "canvas"], State]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Search(Sampler):
    """Best-first search in which every judgement is the model's own.

    Each pass expands one node, and the next starts from the best untried child of any node. Only
    guesses are written on the canvas; what follows from them lives in the model's state. Doubt
    postpones a node but never rules it out, because the model also doubts some right paths.
    On most puzzles this order needs fewer passes than depth-first.

    Attributes:
      steps: the budget of forward passes.
      width: the nodes in the frontier, each with a copy of the model's state, without which it
        is of little use. When an evicted one would be next, the search starts again, and chance
        picks other positions.
      sure: done when every position's best token, and the canvas being sound, are this likely.
      trust: a guess weighs its probability to this power, which gives long shots an earlier turn.
      jitter: the part that chance has in the choice of a position.
      verifier: whether a full canvas obeys the task's rules. With one, it alone decides when the
        search is done, and the evaluator's name must say so.
    """

    ranks: ClassVar[int] = 4
    masking: ClassVar[bool | None] = True
    steps: Count = 4096
    width: Count = 128
    sure: Share = 0.9
    trust: NonNegative = 0.5
    jitter: NonNegative = 0.15
    verifier: Callable[[Int[Array, "canvas"]], Bool[Array, ""]] | None = None

    def __post_init__(self) -> None:
        check_fields(self)

    def start(self, canvas: Int[Array, "canvas"], state: State) -> Frontier:
        tokens, scores = jnp.zeros(self.ranks, jnp.int32), jnp.zeros(self.ranks)
        one = Node(canvas, state, jnp.int32(0), tokens, scores, scores)
        nodes = jax.tree.map(lambda x: jnp.zeros((self.width, *x.shape), x.dtype), one)
        nodes = nodes._replace(priorities=jnp.full_like(nodes.priorities, -jnp.inf))
        return Frontier(nodes, jnp.float32(0), jnp.float32(-jnp.inf), (canvas, state))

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
        score = 2 * (first + second) - abs(first - 0.55)
        score += self.jitter * jax.random.uniform(key, score.shape)
        position = jnp.where(masked, score, -jnp.inf).argmax()
        return position, self.trust * jnp.log(top_probs[position])

    def settled(
        self, top_probs: Float[Array, "*batch canvas ranks"], masked: Bool[Array, "*batch canvas"]
    ) -> Bool[Array, "*batch"]:
        """Whether the model is sure of every position that is still masked."""
        return (~masked | (top_probs[..., 0] > self.sure)).all(-1)

    def move(self, view: View, memory: Frontier) -> Move:
        answer = jnp.where(view.masked, view.belief.top_tokens[:, 0], view.canvas)
        if self.verifier:
            done = self.verifier(answer)
        else:
            sound = view.doubt < -logit(self.sure)
            done = self.settled(view.belief.top_probs, view.masked) & sound
        canvas, state, frontier = _pop(_push(memory, self._expand(view, memory.path_score)))
        return Move(canvas, answer, done, frontier, state)

    def _expand(self, view: View, path_score: Float[Array, ""]) -> Node:
        position, log_weights = self.pick(view.belief.top_probs, view.masked, view.key)
        path_scores = path_score + log_weights
        # Doubt counts against these children only. Their own passes will judge them afresh.
        priorities = path_scores + jax.nn.log_sigmoid(-view.doubt)
        priorities = jnp.where(view.masked.any(), priorities, -jnp.inf)  # A full canvas is a leaf.
        tokens = view.belief.top_tokens[position]
        return Node(view.canvas, view.state, position, tokens, path_scores, priorities)


def _push(frontier: Frontier, node: Node) -> Frontier:
    """Puts a node in the place of the one whose best child is worst. An empty row's is -inf."""
    best_child = frontier.nodes.priorities.max(1)
    nodes = jax.tree.map(lambda rows, x: rows.at[best_child.argmin()].set(x), frontier.nodes, node)
    return frontier._replace(nodes=nodes, evicted=jnp.maximum(frontier.evicted, best_child.min()))


def _pop(frontier: Frontier) -> tuple[Int[Array, "canvas"], State, Frontier]:
    """The canvas and state of the best untried child, or else of the root."""
    nodes = frontier.nodes
    row, rank = jnp.divmod(nodes.priorities.argmax(), nodes.priorities.shape[1])
    parent = jax.tree.map(lambda rows: rows[row], nodes)
    # To go on past an evicted node would leave a likelier branch unsearched for good. An empty
    # frontier restarts too, as both sides are then -inf.
    restart = parent.priorities[rank] <= frontier.evicted

    def choose(anew: Any, onward: Any) -> Any:
        return jax.tree.map(lambda a, b: jnp.where(restart, a, b), anew, onward)

    child = (parent.canvas.at[parent.position].set(parent.tokens[rank]), parent.state)
    canvas, state = choose(frontier.root, child)
    # Only the priorities are cleared on a restart. The other arrays are large, and now unreachable.
    priorities = choose(-jnp.inf, nodes.priorities.at[row, rank].set(-jnp.inf))
    frontier = frontier._replace(
        nodes=nodes._replace(priorities=priorities),
        path_score=choose(0.0, parent.path_scores[rank]),
        evicted=choose(-jnp.inf, frontier.evicted),
    )
    return canvas, state, frontier
