"""The memory of a best-first search: a priority queue of fixed size, since arrays cannot grow."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from ...common.shapes import Float, Int
from ..backbone import State


class Node(NamedTuple):
    """A point in the search tree. Its children each write one of a position's likeliest tokens."""

    canvas: Int[Array, "*width canvas"]
    revealed: Int[Array, "*width canvas"]  # The first child starts from this canvas instead.
    state: State
    position: Int[Array, "*width"]
    tokens: Int[Array, "*width ranks"]
    path_scores: Float[Array, "*width ranks"]  # Each child's sum of log p(guess) from the root.
    priorities: Float[Array, "*width ranks"]  # The score with the doubt's penalty; -inf once tried.


class Attempt(NamedTuple):
    """The settings of a search from one start at the root until the next."""

    restarts: Int[Array, ""]  # How many attempts came before it.
    caution: Float[Array, ""]  # What it adds to `logit(reveal)`.
    floor: Float[Array, ""]  # It ends when no child has a higher priority than this.


class Frontier(NamedTuple):
    """The open nodes of one attempt."""

    nodes: Node
    path_score: Float[Array, ""]  # The score of the canvas being denoised.
    attempt: Attempt
    root: tuple[Int[Array, "canvas"], State]

    @classmethod
    def at_root(
        cls, canvas: Int[Array, "canvas"], state: State, attempt: Attempt, width: int, ranks: int
    ) -> "Frontier":
        tokens, scores = jnp.zeros(ranks, jnp.int32), jnp.zeros(ranks)
        one = Node(canvas, canvas, state, jnp.int32(0), tokens, scores, scores)
        nodes = jax.tree.map(lambda x: jnp.zeros((width, *x.shape), x.dtype), one)
        nodes = nodes._replace(priorities=jnp.full_like(nodes.priorities, -jnp.inf))
        return cls(nodes, jnp.float32(0), attempt, (canvas, state))

    def push(self, node: Node) -> "Frontier":
        """Overwrites the node whose best child has the lowest priority. Empty rows have -inf."""
        best_child = self.nodes.priorities.max(1)
        nodes = jax.tree.map(lambda rows, x: rows.at[best_child.argmin()].set(x), self.nodes, node)
        # Continuing past an evicted node would leave a likelier branch unsearched for good.
        floor = jnp.maximum(self.attempt.floor, best_child.min())
        return self._replace(nodes=nodes, attempt=self.attempt._replace(floor=floor))

    def pop(self, next_attempt: Attempt) -> tuple[Int[Array, "canvas"], State, "Frontier"]:
        """Returns the canvas and state of the best untried child, or of the root on a restart."""
        nodes = self.nodes
        row, rank = jnp.divmod(nodes.priorities.argmax(), nodes.priorities.shape[1])
        parent = jax.tree.map(lambda rows: rows[row], nodes)
        restart = parent.priorities[rank] <= self.attempt.floor  # An empty frontier has -inf.

        def choose(anew: Any, onward: Any) -> Any:
            return jax.tree.map(lambda a, b: jnp.where(restart, a, b), anew, onward)

        canvas = jnp.where(rank == 0, parent.revealed, parent.canvas)
        child = (canvas.at[parent.position].set(parent.tokens[rank]), parent.state)
        canvas, state = choose(self.root, child)
        # A restart clears only the priorities. The other arrays are large, and now unreachable.
        priorities = choose(-jnp.inf, nodes.priorities.at[row, rank].set(-jnp.inf))
        frontier = self._replace(
            nodes=nodes._replace(priorities=priorities),
            path_score=choose(0.0, parent.path_scores[rank]),
            attempt=choose(next_attempt, self.attempt),
        )
        return canvas, state, frontier
