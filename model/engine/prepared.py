"""A decoder's functions as programs, each for the shapes that it is run on."""

import dataclasses
import functools
import time
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

from ...common.phases import Phase
from ..backbone import Cache, Params, widened
from ..planning.programs import Executor, Program, Specialization, prepare, require
from ..sharding import Arrangement
from . import messages
from .slots import Decoder, Reader
from .state import Slots, one_slot, with_slot


class Programs:
    """Most methods return the uncompiled `Decoder` or `Reader` method of the same name.

    A `size` is a number of prompt tokens, and a `width` is a number of slots. For `reach`, see
    `Decoder.reach`.

    Args:
      weights: the weights' shapes, which `placement.for_sampling` returns with the `arrangement`.
      longest: the longest prompt.
      padded: the most entries that encoding a prompt writes, padding included.
    """

    def __init__(
        self, decoder: Decoder, weights: Params, arrangement: Arrangement, longest: int, padded: int
    ) -> None:
        self._decoder, self._weights, self._arrangement = decoder, weights, arrangement
        self._longest, self._padded = longest, padded
        self._capacity = max(padded, longest + decoder.room)
        self._dtype = "+".join(sorted({str(leaf.dtype) for leaf in jax.tree.leaves(weights)}))
        self._opening = self._like(messages.blank_opening(decoder, longest))

        def first_slot(params: Params, cache: Cache, opening: Any) -> Slots:
            slot = decoder.fresh(params, cache, opening)
            return slot._replace(cache=widened(slot.cache, self._capacity))

        # Only the backbone and the sampler know the shapes of their cache, state and memory.
        with arrangement.tracing():
            prefill = functools.partial(decoder.reader.prefill, padded)
            cache = jax.eval_shape(prefill, weights, self._array(1, longest), self._array(1))
            self._cache = _cache_shapes(arrangement, cache)
            self._slot = jax.eval_shape(first_slot, weights, self._cache, self._opening)

    def slots(self, width: int) -> Slots:
        """The shapes of the slots, sharded over the mesh axes that do not shard the weights."""
        spec = self._arrangement.examples(width)
        slots = jax.tree.map(lambda x: x.update(shape=(width, *x.shape[1:])), self._slot)
        slots = jax.tree.map(lambda x: _placed(self._arrangement, x, spec), slots)
        return slots._replace(cache=_cache_shapes(self._arrangement, slots.cache))

    def prefill(self, size: int) -> Program:
        function = _method(self._decoder.reader, "prefill", self._padded)
        shapes = (self._weights, self._array(1, size), self._array(1))
        return self._build(function, shapes, self._cache, size=size)

    def extend(self, size: int) -> Program:
        shapes = (self._weights, self._array(1, size), self._array(1), self._cache)
        return self._build(
            _method(self._decoder.reader, "extend"), shapes, self._cache, 3, size=size
        )

    def empty_cache(self) -> Program:
        return self._zeros(self._cache)

    def idle(self, width: int) -> Program:
        return self._zeros(self.slots(width))

    def take(self, width: int) -> Program:
        """Copies one slot out of a batch."""
        shapes = (self.slots(width), self._array())
        return self._build(one_slot, shapes, self.slots(1), width=width)

    def put(self, width: int) -> Program:
        shapes = (self.slots(width), self._array(), self.slots(1))
        return self._build(with_slot, shapes, shapes[0], 0, width=width)

    def insert(self, width: int, reach: int | None = None) -> Program:
        inputs = self._array(), self._cache, self._opening
        return self._on_slots("insert", width, *inputs, span=reach)

    def advance(self, width: int, reach: int | None = None) -> Program:
        return self._on_slots("advance", width, self._array(), self._opening.key, span=reach)

    def turn(self, width: int) -> Program:
        return self._on_slots("turn", width, self.orders(width))

    def run(self, width: int, reach: int | None = None) -> Program:
        return self._on_slots("run", width, self.orders(width), self._array(), span=reach)

    def run_undrafted(self, width: int) -> Program:
        """`run` for a speculative decoder, with one token for each slot."""
        return self._on_slots("run", width, self.orders(width), self._array(), span=1)

    def orders(self, width: int) -> Any:
        return self._like(messages.blank_orders(self._decoder, width))

    def _on_slots(self, method: str, width: int, *others: Any, span: int | None = None) -> Program:
        decoder: Any = self._decoder.at_width(width, self._arrangement.kind)
        if span:
            decoder = dataclasses.replace(decoder, span=min(span, self._capacity))
        slots, function = self.slots(width), _method(decoder, method)
        shapes = (self._weights, slots, *others)
        return self._build(function, shapes, (slots, self._array()), 1, width=width)

    def _zeros(self, shapes: Any) -> Program:
        leaves, tree = jax.tree.flatten(shapes)
        return self._build(_zeros_of(tree, *((x.shape, x.dtype) for x in leaves)), (), shapes)

    def _build(
        self,
        function: Callable[..., Any],
        shapes: tuple,
        out: Any,
        donate: int | None = None,
        *,
        width: int = 1,
        size: int | None = None,
    ) -> Program:
        decoder = self._decoder
        leaves, tree = jax.tree.flatten(jax.tree.map(lambda x: x.sharding, out))
        specialization = Specialization(
            width, size or self._longest, decoder.canvas_size, self._dtype, repr(decoder.sampler)
        )
        jitted = _jitted(function, tuple(leaves), tree, donate)
        return Program(jitted, shapes, repr(decoder.backbone), specialization, self._arrangement)

    def _array(self, *shape: int) -> jax.ShapeDtypeStruct:
        return self._like(jax.ShapeDtypeStruct(shape, np.int32))

    def _like(self, arrays: Any) -> Any:
        """What comes from the host is whole on every device."""
        return jax.tree.map(lambda x: _placed(self._arrangement, x, PartitionSpec()), arrays)


class Executors:
    """`executors("run", 4)` is `programs.run(4)`, compiled at its first use.

    Attributes:
      seconds: how long all of that has taken.
    """

    def __init__(self, programs: Programs) -> None:
        self._programs, self._ready, self.seconds = programs, dict[tuple, Executor](), 0.0

    def __call__(self, name: str, *sizes: int) -> Executor:
        if not self.has(name, *sizes):
            began = time.perf_counter()
            with Phase("compiling the sampler"):
                program = getattr(self._programs, name)(*sizes)
                self._ready[name, *sizes] = Executor(require(prepare(program)), program)
            self.seconds += time.perf_counter() - began
        return self._ready[name, *sizes]

    def has(self, name: str, *sizes: int) -> bool:
        return (name, *sizes) in self._ready


def _placed(arrangement: Arrangement, x: Any, spec: PartitionSpec) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=NamedSharding(arrangement.mesh, spec))


def _cache_shapes(arrangement: Arrangement, cache: Cache) -> Cache:
    """Shards keys and values by head if the weights are, and everything else by example."""

    def placed(x: Any) -> jax.ShapeDtypeStruct:
        by_head = arrangement.in_place and x.ndim == 4
        spec = arrangement.keys(*x.shape[0:3:2]) if by_head else arrangement.examples(len(x))
        return _placed(arrangement, x, spec)

    return jax.tree.map(placed, cache)


@functools.lru_cache(maxsize=256)
def _method(owner: Decoder | Reader, name: str, *fixed: Any) -> Callable[..., Any]:
    """Equal owners give the same function, which `_jitted` then knows."""
    return functools.partial(getattr(owner, name), *fixed)


@functools.lru_cache(maxsize=256)
def _zeros_of(tree: Any, *leaves: tuple[tuple[int, ...], Any]) -> Callable[[], Any]:
    return lambda: tree.unflatten([jnp.zeros(shape, dtype) for shape, dtype in leaves])


@functools.lru_cache(maxsize=256)
def _jitted(function: Callable[..., Any], out: tuple, tree: Any, donate: int | None) -> Any:
    """Engines share jitted functions, so JAX compiles what they have in common only once."""
    return jax.jit(function, out_shardings=tree.unflatten(out), donate_argnums=donate)
