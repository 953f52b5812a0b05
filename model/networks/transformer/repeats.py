"""Runs a deep stack as a scan over its layers, so that each kind of layer is compiled only once.

The usual way is to store the layers' weights stacked. Ours are stored separately, under their
checkpoint names, so that a sampler can read them in place. Stacking them inside the program would
hold a second copy of them all, so in a large model each iteration selects its own weights instead.
"""

import functools
import itertools
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ....common.shapes import Int
from ...ops.projection import size_in_bytes

_MIN_REPEATS = 3  # Fewer would save too little compile time to pay for copying the weights.
_STACKED_BYTES = 2**29  # Up to this size, a stacked copy is harmless and compiles much faster.


def period(kinds: Sequence[Hashable]) -> int | None:
    """Returns the shortest period that repeats often enough. The last repeat may be partial."""
    sizes = range(1, len(kinds) // _MIN_REPEATS + 1)
    return next((n for n in sizes if all(k == kinds[i % n] for i, k in enumerate(kinds))), None)


def loop(
    block: Callable[[Any, Any, Any, Any], tuple[Any, Any]],
    group: Sequence[Hashable],
    weights: Sequence[Any],
    x: Any,
    inputs: Sequence[Any],
) -> tuple[Any, list[Any]]:
    """Runs `x, outputs[i] = block(kind, weights[i], x, inputs[i])` over all complete groups.

    An outer scan goes over the groups, and an inner one over each run of equal kinds in a group.
    """
    layers = np.arange(len(weights) // len(group) * len(group)).reshape(-1, len(group))
    columns = itertools.groupby(range(len(group)), group.__getitem__)
    runs = [(kind, layers[:, list(places)]) for kind, places in columns]

    small = size_in_bytes(weights) < _STACKED_BYTES

    def stacked(run: np.ndarray) -> Any:
        each = [(np.int32(turn), weights[i], inputs[i]) for turn, i in enumerate(run.flat)]
        return jax.tree.map(lambda *xs: jnp.stack(xs).reshape(*run.shape, *xs[0].shape), *each)

    def run_layer(kind: Hashable, run: np.ndarray, x: Any, sliced: tuple) -> tuple[Any, Any]:
        turn, scanned, own = sliced
        choice = scanned if small else Choice([weights[i] for i in run.flat], turn, scanned)
        return block(kind, choice, x, own)

    def run_group(x: Any, sliced: list[Any]) -> tuple[Any, list[Any]]:
        outputs = []
        for (kind, run), each in zip(runs, sliced, strict=True):
            x, output = jax.lax.scan(functools.partial(run_layer, kind, run), x, each)
            outputs.append(output)
        return x, outputs

    x, outputs = jax.lax.scan(run_group, x, [stacked(run) for _, run in runs])
    by_layer: dict[Any, Any] = {}
    for (_, run), output in zip(runs, outputs, strict=True):
        # Indexed one by one, each layer's gradient would be padded to the size of all of them.
        leaves, tree = jax.tree.flatten(output)
        parts = [jnp.unstack(leaf.reshape(-1, *leaf.shape[2:])) for leaf in leaves]
        by_layer |= {
            layer: jax.tree.unflatten(tree, [p[i] for p in parts])
            for i, layer in enumerate(run.flat)
        }
    return x, [by_layer[layer] for layer in layers.flat]


class Choice(NamedTuple):
    """A lazy selection of one iteration's weights, which `remat` saves in place of a copy.

    Attributes:
      options: the weights of every iteration.
      scanned: this iteration's slice of the stacked options. It only receives the gradient of the
        selected weights. Its value is never read, so XLA removes the stack. If the gradient went
        through `options`, each iteration would add zeros to the gradients of all the others.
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
