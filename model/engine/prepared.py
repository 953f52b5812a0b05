"""Compiles a decoder's functions ahead of time, for every shape that a request can need."""

import functools
import types
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

from ..backbone import Cache, Params
from ..sharding import Arrangement
from .programs import Executor, Program, Specialization, prepare, require
from .slots import Decoder, Reader, Slots

_LONG_TAILED = 256  # With a budget of fewer passes, shrinking saves less than it takes to compile.


class Programs:
    """The uncompiled programs. Each attribute is the `Decoder` or `Reader` method of that name.

    `prefill` and `extend` map each input length to a program. `narrower` maps each smaller batch
    size to a pair: the `narrow` that shrinks the batch to that size, and the `run` for that size.

    Args:
      weights: the weights' shapes, which `placement.for_sampling` returns with the `arrangement`.
      buckets: the lengths that prompts are padded to, in ascending order.
      chunk: if given, prompts are encoded in chunks of this length instead.
      shared_prefix: the length of a prefix that is encoded once. Prompts extend a copy of it.
    """

    def __init__(
        self,
        decoder: Decoder,
        weights: Params,
        arrangement: Arrangement,
        slots: int,
        buckets: Sequence[int],
        chunk: int | None = None,
        shared_prefix: int = 0,
    ) -> None:
        longest, canvas = buckets[-1], decoder.canvas_size
        # A last chunk is written whole, padding included.
        capacity = -(-longest // chunk) * chunk if chunk else longest
        capacity += decoder.room
        dtype = "+".join(sorted({str(leaf.dtype) for leaf in jax.tree.leaves(weights)}))

        def array(*shape: int, dtype: Any = np.int32) -> jax.ShapeDtypeStruct:
            return _placed(arrangement, jax.ShapeDtypeStruct(shape, dtype), PartitionSpec())

        def build(
            method: str,
            fixed: tuple,
            shapes: tuple,
            out: Any,
            donate: int | None = None,
            slots: int = slots,
        ) -> Program:
            leaves, tree = jax.tree.flatten(jax.tree.map(lambda x: x.sharding, out))
            reading = method in ("prefill", "extend")
            function = _jitted(
                decoder.reader if reading else decoder, method, fixed, tuple(leaves), tree, donate
            )
            batch, bucket = shapes[1].shape if reading else (slots, longest)
            specialization = Specialization(batch, bucket, canvas, dtype, repr(decoder.sampler))
            return Program(function, shapes, repr(decoder.backbone), specialization, arrangement)

        # Only the backbone and the sampler know the shapes of their cache, state and memory.
        first = [shared_prefix] if shared_prefix else [chunk] if chunk else buckets
        prompts = {size: (weights, array(1, size), array(1)) for size in first}
        with arrangement.tracing():
            one = jax.eval_shape(
                functools.partial(decoder.reader.prefill, capacity), *prompts[max(prompts)]
            )
            cache = _cache_shapes(arrangement, one)
            request = (cache, array(1, longest), array(1, 2, dtype=np.uint32))
            state = _slot_shapes(arrangement, jax.eval_shape(decoder.fresh, *request), slots)
        leaves, tree = jax.tree.flatten(state)
        rows = tuple((leaf.shape[1:], leaf.dtype) for leaf in leaves)

        self.prefill = {
            size: build("prefill", (capacity,), shapes, cache) for size, shapes in prompts.items()
        }
        # A cache is extended by the rest of a prompt, and by finished canvases.
        rests = [size - shared_prefix for size in buckets] if shared_prefix else [chunk]
        between = decoder.commits > 1 and not decoder.turns
        self.extend = {
            size: build("extend", (), (weights, array(1, size), array(1), cache), cache, donate=3)
            for size in filter(None, {*rests, canvas if between else None})
        }
        self.idle = build("idle", (slots, tree, rows), (), state)
        self.insert = build("insert", (), (state, array(), *request), state, donate=0)
        self.extract = build("extract", (), (state, array()), cache) if between else None
        turning = (weights, state, array(slots, dtype=bool), array(slots, 2, dtype=np.uint32))
        status = (state, array())
        self.turn = build("turn", (), turning, status, donate=1) if decoder.turns else None
        self.run = build("run", (), (weights, state, array()), status, donate=1)

        self.narrower: dict[int, tuple[Program, Program]] = {}
        tailed = getattr(decoder.sampler, "steps", 0) > _LONG_TAILED and decoder.commits == 1
        # On several devices the slots run in parallel, so idle ones cost little time.
        while tailed and arrangement.mesh.size == 1 and (slots := slots // 4):
            wide, state = state, _slot_shapes(arrangement, state, slots)
            self.narrower[slots] = (
                build("narrow", (), (wide, array(slots)), state, slots=slots),
                build("run", (), (weights, state, array()), (state, array()), 1, slots),
            )

    def executors(self) -> types.SimpleNamespace:
        """Compiles them all. The result has the same attributes, with an `Executor` for each."""
        ready = jax.tree.map(lambda each: Executor(require(prepare(each)), each), vars(self))
        return types.SimpleNamespace(**ready)


def _placed(arrangement: Arrangement, x: Any, spec: PartitionSpec) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=NamedSharding(arrangement.mesh, spec))


def _cache_shapes(arrangement: Arrangement, cache: Cache) -> Cache:
    """Shards keys and values by head if the weights are, and everything else by example."""

    def placed(x: Any) -> jax.ShapeDtypeStruct:
        by_head = arrangement.in_place and x.ndim == 4
        spec = arrangement.keys(*x.shape[0:3:2]) if by_head else arrangement.examples(len(x))
        return _placed(arrangement, x, spec)

    return jax.tree.map(placed, cache)


def _slot_shapes(arrangement: Arrangement, one: Slots, count: int) -> Slots:
    """Shards `count` slots over the mesh axes that do not shard the weights."""
    slots = jax.tree.map(lambda x: jax.ShapeDtypeStruct((count, *x.shape[1:]), x.dtype), one)
    slots = jax.tree.map(lambda x: _placed(arrangement, x, arrangement.examples(count)), slots)
    return slots._replace(cache=_cache_shapes(arrangement, slots.cache))


@functools.lru_cache(maxsize=256)
def _jitted(
    owner: Decoder | Reader, method: str, fixed: tuple, out: tuple, tree: Any, donate: int | None
) -> Any:
    """Engines share jitted functions, so JAX compiles what they have in common only once."""
    function = functools.partial(getattr(owner, method), *fixed)
    return jax.jit(function, out_shardings=tree.unflatten(out), donate_argnums=donate)
