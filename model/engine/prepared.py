"""A decoder's functions, compiled for every shape that a request can need before any arrives."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

from ..backbone import Params
from ..sharding import AXIS, device_mesh, replicated
from .programs import Executor, Program, Specialization, prepare, require, shapes_of
from .slots import Decoder


class Prepared:
    """Each attribute runs the `Decoder` method of its name.

    `prefill` and `extend` have one program for each length of token array.

    Args:
      buckets: the ascending lengths that prompts are padded to.
      chunk: if given, prompts are encoded in chunks of this length instead.
    """

    def __init__(
        self,
        decoder: Decoder,
        params: Params,
        slots: int,
        buckets: Sequence[int],
        chunk: int | None,
    ) -> None:
        longest, canvas, mesh = buckets[-1], decoder.canvas_size, device_mesh()
        # A last chunk is written whole, padding included. The last canvas is never encoded.
        capacity = -(-longest // chunk) * chunk if chunk else longest
        capacity += (decoder.num_canvases - 1) * canvas
        # Devices share out the slots. A single request cannot be split, so each has all of it.
        whole = replicated()
        by_slot = whole if slots % mesh.size else NamedSharding(mesh, PartitionSpec(AXIS))
        weights = shapes_of(params)
        dtype = "+".join(sorted({str(leaf.dtype) for leaf in jax.tree.leaves(weights)}))

        def array(*shape: int, dtype: Any = np.int32) -> jax.ShapeDtypeStruct:
            return jax.ShapeDtypeStruct(shape, dtype, sharding=whole)

        def build(
            method: str, fixed: tuple, shapes: tuple, out: Any, donate: int | None = None
        ) -> tuple[Executor, Any]:
            """The executor, and the shapes of its output, which later programs take as input."""
            function = _jitted(decoder, method, fixed, out, donate)
            batch, bucket = shapes[1].shape if method in ("prefill", "extend") else (slots, longest)
            specialization = Specialization(batch, bucket, canvas, dtype, repr(decoder.sampler))
            program = Program(function, shapes, repr(decoder.backbone), specialization)
            return Executor(require(prepare(program)), program), program.compiled.out_info

        self.prefill: dict[int, Executor] = {}
        self.extend: dict[int, Executor] = {}
        with jax.set_mesh(mesh):
            for size in [chunk] if chunk else buckets:
                tokens = (weights, array(1, size), array(1))
                self.prefill[size], cache = build("prefill", (capacity,), tokens, whole)
            # A cache is extended by a prompt's later chunks, and by finished canvases.
            for size in filter(None, {chunk, canvas * (decoder.num_canvases > 1)}):
                shapes = (weights, array(1, size), array(1), cache)
                self.extend[size] = build("extend", (), shapes, whole, donate=3)[0]

            # Only the backbone and the sampler know the shapes of their state and memory.
            request = (cache, array(1, longest), array(1, 2, dtype=np.uint32))
            leaves, tree = jax.tree.flatten(jax.eval_shape(decoder.fresh, *request))
            rows = tuple((leaf.shape[1:], leaf.dtype) for leaf in leaves)
            self.idle, state = build("idle", (slots, tree, rows), (), by_slot)
            self.insert = build("insert", (), (state, array(), *request), by_slot, donate=0)[0]
            if decoder.num_canvases > 1:
                self.extract = build("extract", (), (state, array()), whole)[0]
            self.run = build("run", (), (weights, state, array()), (by_slot, whole), donate=1)[0]


@functools.lru_cache(maxsize=256)
def _jitted(decoder: Decoder, method: str, fixed: tuple, out: Any, donate: int | None) -> Any:
    """Engines share jitted functions, so JAX compiles what they have in common only once."""
    function = functools.partial(getattr(decoder, method), *fixed)
    return jax.jit(function, out_shardings=out, donate_argnums=donate)
