"""The host side of sampling: hands slots to waiting requests and collects their answers."""

import collections
import dataclasses
import functools
import time
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, Protocol

import jax
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

from ...common.errors import UserError
from ..backbone import Cache, Params
from ..sharding import AXIS, device_mesh
from .programs import Executor, Program, Specialization, prepare, require, shapes_of
from .slots import Decoder

_UNLIMITED = np.int32(2**31 - 1)


class Clock(Protocol):
    def monotonic(self) -> float: ...

    def sleep(self, seconds: float, /) -> None: ...


@dataclasses.dataclass
class Completion:
    """One request's outcome. Times are seconds since the start of the call."""

    index: int
    arrival: float
    tokens: list[int] = dataclasses.field(default_factory=list)  # Without the stop token or fill.
    canvases: int = 0
    steps: int = 0
    first_canvas: float = 0.0
    end: float = 0.0


class Engine:
    """Samples answers with programs that are all compiled when it is made.

    An answer depends on its prompt and the seed, and not on its slot or its neighbours. With
    several processes, each must make the same calls, and each gets every answer.

    Args:
      buckets: the lengths that prompts are padded to.
      prefill_chunk: encode prompts this many tokens at a time, and denoise in between.
    """

    def __init__(
        self,
        decoder: Decoder,
        params: Params,
        *,
        slots: int,
        buckets: Iterable[int],
        prefill_chunk: int | None = None,
    ) -> None:
        began = time.perf_counter()
        self.decoder, self.slots = decoder, slots
        self._mesh = device_mesh()
        self._replicated = NamedSharding(self._mesh, PartitionSpec())
        self._params = jax.tree.map(self._place, params)
        self._buckets, self._chunk = sorted(buckets), prefill_chunk
        self._compile()
        # A program's first run pays for loading it.
        jax.block_until_ready(self._run(self._params, self._empty(), np.int32(1)))
        self.compile_seconds = time.perf_counter() - began

    def generate(self, prompts: Sequence[np.ndarray], **options: Any) -> list[Completion]:
        """Every answer, in the order of the prompts. Takes the options of `stream`."""
        return sorted(self.stream(prompts, **options), key=lambda done: done.index)

    def stream(
        self,
        prompts: Sequence[np.ndarray],
        *,
        seed: int = 0,
        arrivals: Sequence[float] | None = None,
        reuse_slots: bool = True,
        clock: Clock = time,
        watch: Callable[[np.ndarray], None] | None = None,
    ) -> Iterator[Completion]:
        """Yields answers as they finish.

        Args:
          prompts: unpadded tokens.
          arrivals: ascending seconds at which the requests arrive. Without them, each arrives
            when a slot falls free.
          reuse_slots: if False, a batch waits for its slowest member.
          watch: called with every slot's best answer after each pass.
        """
        if (longest := max(map(len, prompts), default=0)) > self._buckets[-1]:
            raise UserError(f"A prompt has {longest} tokens; the limit is {self._buckets[-1]}.")
        state = self._empty()
        start = clock.monotonic()
        waiting = collections.deque(range(len(prompts)))
        free = collections.deque((slot, 0.0) for slot in range(self.slots))
        running: dict[int, Completion] = {}

        def now() -> float:
            return clock.monotonic() - start

        def begin_canvas(slot: int, request: Completion, cache: Cache) -> None:
            nonlocal state
            prompt = prompts[request.index]
            salt = zlib.crc32(np.asarray(prompt, np.int32).tobytes(), request.canvases)
            seeds = np.array([[seed % 2**32, salt]], np.uint32)
            padded = _padded(prompt, self._buckets[-1])[0]
            state = self._insert(state, np.int32(slot), cache, padded, seeds)
            running[slot] = request

        def denoise(limit: np.int32) -> Iterator[Completion]:
            nonlocal state
            state, status = self._run(self._params, state, limit)
            status = np.asarray(status)  # Waits for the device.
            if watch:
                watch(status[:, 2:])
            for slot in [slot for slot in running if not status[slot, 0]]:
                request, canvas = running.pop(slot), status[slot, 2:]
                if self._commit(request, canvas, int(status[slot, 1]), now()):
                    free.append((slot, request.end))
                    yield request
                else:
                    cache = self._extract(state, np.int32(slot))
                    tokens = _padded(canvas, len(canvas))
                    begin_canvas(
                        slot, request, self._extend[len(canvas)](self._params, *tokens, cache)
                    )

        while waiting or running:
            if arrivals is not None and not running:
                clock.sleep(max(0.0, arrivals[waiting[0]] - now()))
            for _ in range(len(free) if reuse_slots or not running else 0):
                if not waiting or (arrivals is not None and arrivals[waiting[0]] > now()):
                    break
                index, (slot, freed) = waiting.popleft(), free.popleft()
                request = Completion(index, freed if arrivals is None else arrivals[index])
                first, *others = self._chunks(prompts[index])
                cache = self._prefill[first[0].shape[1]](self._params, *first)
                for chunk in others:
                    if running:
                        yield from denoise(np.int32(1))
                    cache = self._extend[chunk[0].shape[1]](self._params, *chunk, cache)
                begin_canvas(slot, request, cache)
            if running:
                # While a slot is free, a new arrival must not wait for a whole canvas.
                brief = watch or (reuse_slots and waiting and free)
                yield from denoise(np.int32(1) if brief else _UNLIMITED)

    def _commit(self, request: Completion, canvas: np.ndarray, steps: int, now: float) -> bool:
        """Adds a finished canvas to a request, and says whether the request is complete."""
        tokens = canvas.tolist()
        stops = [tokens.index(stop) for stop in self.decoder.stop_tokens if stop in tokens]
        request.tokens += tokens[: min(stops, default=None)]
        request.canvases += 1
        request.steps += steps
        request.end = now
        if request.canvases == 1:
            request.first_canvas = now
        return bool(stops) or request.canvases == self.decoder.num_canvases

    def _chunks(self, prompt: np.ndarray) -> list[tuple[np.ndarray, np.ndarray]]:
        size = self._chunk or next(size for size in self._buckets if size >= len(prompt))
        return [_padded(prompt[i : i + size], size) for i in range(0, len(prompt) or 1, size)]

    def _place(self, x: Any) -> jax.Array:
        placed = isinstance(getattr(x, "sharding", None), NamedSharding)
        return x if placed else jax.device_put(x, self._replicated)

    def _compile(self) -> None:
        decoder, longest, canvas = self.decoder, self._buckets[-1], self.decoder.canvas_size
        capacity = -(-longest // self._chunk) * self._chunk if self._chunk else longest
        capacity += (decoder.num_canvases - 1) * canvas
        whole = self._replicated
        split = NamedSharding(self._mesh, PartitionSpec(AXIS))
        by_slot = whole if self.slots % self._mesh.size else split
        params = shapes_of(self._params)
        dtype = "+".join(sorted({str(leaf.dtype) for leaf in jax.tree.leaves(params)}))

        def array(*shape: int, dtype: Any = np.int32) -> jax.ShapeDtypeStruct:
            return jax.ShapeDtypeStruct(shape, dtype, sharding=whole)

        def build(
            method: str, fixed: tuple, shapes: tuple, out: Any, donate: int | None = None
        ) -> tuple[Executor, Any]:
            function = _jitted(decoder, method, fixed, out, donate)
            batch, bucket = self.slots, longest
            if method in ("prefill", "extend"):
                batch, bucket = shapes[1].shape
            specialization = Specialization(batch, bucket, canvas, dtype, repr(decoder.sampler))
            program = Program(function, shapes, repr(decoder.backbone), specialization)
            return Executor(require(prepare(program)), program), program.compiled.out_info

        with jax.set_mesh(self._mesh):
            self._prefill, self._extend = {}, {}
            for size in [self._chunk] if self._chunk else self._buckets:
                tokens = (params, array(1, size), array(1))
                self._prefill[size], cache = build("prefill", (capacity,), tokens, whole)
            for size in filter(None, {self._chunk, canvas * (decoder.num_canvases > 1)}):
                shapes = (params, array(1, size), array(1), cache)
                self._extend[size] = build("extend", (), shapes, whole, donate=3)[0]
            request = (cache, array(1, longest), array(1, 2, dtype=np.uint32))
            leaves, tree = jax.tree.flatten(jax.eval_shape(decoder.fresh, *request))
            rows = tuple((leaf.shape[1:], leaf.dtype) for leaf in leaves)
            self._empty, slots = build("idle", (self.slots, tree, rows), (), by_slot)
            self._insert = build("insert", (), (slots, array(), *request), by_slot, donate=0)[0]
            if decoder.num_canvases > 1:
                self._extract = build("extract", (), (slots, array()), whole)[0]
            self._run = build("run", (), (params, slots, array()), (by_slot, whole), donate=1)[0]
        self.plan = self._run.plan


@functools.lru_cache(maxsize=256)
def _jitted(decoder: Decoder, method: str, fixed: tuple, out: Any, donate: int | None) -> Any:
    """Engines share jitted functions, so JAX compiles what they have in common only once."""
    function = functools.partial(getattr(decoder, method), *fixed)
    return jax.jit(function, out_shardings=out, donate_argnums=donate)


def _padded(tokens: np.ndarray, size: int) -> tuple[np.ndarray, np.ndarray]:
    row = np.zeros((1, size), np.int32)
    row[0, : len(tokens)] = tokens
    return row, np.array([len(tokens)], np.int32)
