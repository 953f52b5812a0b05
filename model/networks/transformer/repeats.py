"""A deep stack as a loop over its repeating group of layers, which is then compiled only once.

The usual way is to store the layers' weights stacked, and scan over them. Ours stay apart, under
the names that checkpoints have and where a sampler can read them in place. Stacking them inside the
program would hold a second copy of all of them, so each turn of the loop picks out its own.
"""

from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from ....common.shapes import Int

_LEAST = 3  # Fewer turns would save too little compiling to pay for copying the weights.


def period(kinds: Sequence[Hashable]) -> int | None:
    """The length of the shortest group that repeats often enough. The last may be cut short."""
    sizes = range(1, len(kinds) // _LEAST + 1)
    return next((n for n in sizes if all(k == kinds[i % n] for i, k in enumerate(kinds))), None)


def stack(trees: Sequence[Any]) -> Any:
    return jax.tree.map(lambda *leaves: jnp.stack(leaves), *trees)


def unstack(tree: Any, count: int) -> list[Any]:
    return [jax.tree.map(lambda x, i=i: x[i], tree) for i in range(count)]


class Choice(NamedTuple):
    """One turn's weights, not yet copied. A rematerialised block saves this, and not the copy.

    Attributes:
      options: every turn's weights.
      scanned: this turn's slice of `stack(options)`. Only its gradient is used, so the stack itself
        is compiled away. Through `options`, each turn would add zeros to every other's gradient.
    """

    options: Sequence[Any]
    turn: Int[Array, ""]
    scanned: Any

    def pick(self) -> Any:
        branches = [lambda w=w: w for w in jax.lax.stop_gradient(self.options)]
        return jax.tree.map(_with_gradient_of, self.scanned, jax.lax.switch(self.turn, branches))


@jax.custom_jvp
def _with_gradient_of(other: jax.Array, value: jax.Array) -> jax.Array:
    return value


@_with_gradient_of.defjvp
def _with_gradient_of_jvp(primals: tuple, tangents: tuple) -> tuple:
    return primals[1], tangents[0]
