"""The host side of sampling: hands slots to waiting requests and collects their answers.

This is continuous batching. The device denoises all slots together, and returns as soon as one has
finished its canvas. The host then commits that canvas, and refills the slot with the request's next
canvas or with a new request, so that nothing waits for the slowest member of a batch.

A search may take a thousand times longer on one request than on another. When no request is left to
fill a slot, the batch therefore shrinks, and the idle slots' time goes to those that remain.
"""

import collections
import copy
import dataclasses
import time
import zlib
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Protocol

import jax
import numpy as np
from jax.experimental import multihost_utils

from ...common.errors import UserError
from ...common.host_arrays import continues
from ...common.shapes import Int
from ..backbone import Cache, Params
from ..placement import for_sampling, place
from ..sharding import Mesh
from .prepared import Programs
from .slots import Decoder, Slots
from .trace import Pass, describe, written

_UNTIL_ONE_FINISHES = 2**31 - 1

type Unpadded = Int[np.ndarray, "length"]
type Padded = tuple[Int[np.ndarray, "1 size"], Int[np.ndarray, "1"]]  # One row, and its length.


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
    turns: int = 0  # Steps that also encoded a finished canvas; see `Decoder.turn`.
    stopped: bool = False  # Whether the model ended the answer, and not the limit on its length.

    @property
    def passes(self) -> int:
        """The passes after prefill: the steps, plus any separate ones that encode a canvas."""
        return self.steps + max(0, self.canvases - 1) - self.turns

    def add(self, canvas: list[int], decoder: Decoder) -> None:
        """Appends a finished canvas, up to its first stop token or the limit on the length."""
        canvas = canvas[: decoder.answer_limit - len(self.tokens)]
        stops = [canvas.index(stop) for stop in decoder.stop_tokens if stop in canvas]
        self.tokens += canvas[: min(stops, default=None)]
        self.canvases += 1
        self.stopped = bool(stops)


class Engine:
    """Samples answers by continuous batching. The constructor compiles every program.

    An answer depends only on its prompt, its draw and the seed, not on its slot or its neighbours.
    With several processes, each must make the same calls, and each receives every answer.

    Args:
      slots: the number of canvases that are denoised at once.
      buckets: the lengths that prompts are padded to.
      prefill_chunk: if given, prompts are encoded this many tokens at a time, and the running
        requests take a denoising pass between chunks.
      mesh: the placement of weights that are sharded over several devices.
      shared_prefix: tokens that begin every prompt, such as a system turn. They are encoded only
        once. This is ignored with `prefill_chunk`.
    """

    def __init__(
        self,
        decoder: Decoder,
        params: Params,
        *,
        slots: int,
        buckets: Iterable[int],
        prefill_chunk: int | None = None,
        mesh: Mesh | None = None,
        shared_prefix: Sequence[int] = (),
    ) -> None:
        began = time.perf_counter()
        self.decoder, self.slots = decoder, slots
        self.buckets, self.prefill_chunk = sorted(buckets), prefill_chunk
        self.shared_prefix = np.array(() if prefill_chunk else shared_prefix, np.int32)
        if (shared := len(self.shared_prefix)) > self.buckets[0]:
            raise UserError(
                f"A bucket of {self.buckets[0]} tokens is shorter than the shared prefix, which "
                f"has {shared}. Use buckets that hold whole prompts, the prefix included."
            )
        arrangement, weights = for_sampling(decoder.backbone, params, mesh or Mesh())
        self.params = place(params, weights)
        sizes = (self.buckets, prefill_chunk, shared)
        self.programs = Programs(decoder, weights, arrangement, slots, *sizes).executors()
        if shared:
            prefix = _padded(self.shared_prefix, shared)
            self.prefix_cache = self.programs.prefill[shared](self.params, *prefix)
        self.plan = self.programs.run.plan
        # Warm up, because a program's first run also has to load it.
        jax.block_until_ready(self.programs.run(self.params, self.programs.idle(), np.int32(1)))
        self.compile_seconds = time.perf_counter() - began

    def generate(self, prompts: Sequence[Unpadded], **options: Any) -> list[Completion]:
        """Returns every answer, in the order of the prompts. It takes the options of `stream`."""
        return sorted(self.stream(prompts, **options), key=lambda done: done.index)

    def stream(
        self,
        prompts: Sequence[Unpadded],
        *,
        seed: int = 0,
        draws: Sequence[int] | None = None,
        arrivals: Sequence[float] | None = None,
        reuse_slots: bool = True,
        clock: Clock = time,
    ) -> Iterator[Completion]:
        """Yields answers as they finish.

        Args:
          prompts: unpadded tokens.
          draws: a sample number for each prompt, by default 0. Another number gives another sample.
          arrivals: the requests' arrival times in seconds, in ascending order. Without them, a
            request arrives when a slot becomes free.
          reuse_slots: if False, batching is static: a batch waits for its slowest member.
        """
        self._check(prompts)
        batch = _Batch(self, prompts, seed, draws or [0] * len(prompts), clock)
        waiting = collections.deque(range(len(prompts)))

        def next_has_arrived() -> bool:
            return bool(waiting) and (arrivals is None or arrivals[waiting[0]] <= batch.now())

        while waiting or batch.running:
            if arrivals is not None and not batch.running:
                clock.sleep(max(0.0, arrivals[waiting[0]] - batch.now()))

            # Slots that become free during a chunked prefill wait for the next iteration.
            free_slots = len(batch.free) if reuse_slots or not batch.running else 0
            for _ in range(free_slots):
                if not next_has_arrived():
                    break
                index = waiting.popleft()
                yield from batch.admit(index, None if arrivals is None else arrivals[index])

            if batch.running and reuse_slots and not waiting:
                batch.narrow()
            if batch.running:
                # Each return to the host stalls the device, so it runs on for as long as it can.
                # But while a slot is free, a new arrival must not wait for a whole canvas.
                one_pass = reuse_slots and waiting and batch.free
                yield from batch.collect(batch.denoise(1 if one_pass else _UNTIL_ONE_FINISHES))

    def trace(self, prompt: Unpadded, *, seed: int = 0) -> list[Pass]:
        """Records every pass on the way to the answer that `generate` would give."""
        self._check([prompt])
        batch = _Batch(self, [prompt], seed, [0], time)
        list(batch.admit(0, None))
        batch.narrow()
        passes, before = [], np.zeros(0, int)
        while batch.running:
            status = batch.denoise(1)
            slot, so_far = batch.first_slot(), copy.deepcopy(batch.running[0])
            after, step, canvas = written(self.decoder, slot), so_far.steps, so_far.canvases
            so_far.add(slot.answer.tolist(), self.decoder)
            doubt = None if np.isneginf(slot.seen.doubt) else float(jax.nn.sigmoid(slot.seen.doubt))
            positions = describe(before, after, slot)
            passes.append(Pass(step + int(slot.step), canvas, *positions, doubt, so_far.tokens))
            before = after if slot.active else after[:0]
            list(batch.collect(status))
        return passes

    def _check(self, prompts: Sequence[Unpadded]) -> None:
        if (longest := max(map(len, prompts), default=0)) > self.buckets[-1]:
            raise UserError(f"A prompt has {longest} tokens; the limit is {self.buckets[-1]}.")
        if len(self.shared_prefix) and not all(continues(p, self.shared_prefix) for p in prompts):
            raise UserError("A prompt does not continue the prefix that this engine has cached.")


class _Batch:
    """The slots during one call of `Engine.stream`: which are free, and what the others hold."""

    def __init__(
        self,
        engine: Engine,
        prompts: Sequence[Unpadded],
        seed: int,
        draws: Sequence[int],
        clock: Clock,
    ) -> None:
        self._engine, self._programs, self._params = engine, engine.programs, engine.params
        self._prompts, self._seed, self._draws, self._clock = prompts, seed, draws, clock
        self._runner, self._narrower = self._programs.run, dict(self._programs.narrower)
        self._slots = self._programs.idle()  # Donated to each program that changes it.
        self._start = clock.monotonic()
        # Each free slot, with the time at which it became free.
        self.free = collections.deque((slot, 0.0) for slot in range(engine.slots))
        self._turning: dict[int, np.ndarray] = {}  # Slots between two canvases, with the next key.
        self.running: dict[int, Completion] = {}

    def now(self) -> float:
        return self._clock.monotonic() - self._start

    def admit(self, index: int, arrival: float | None) -> Iterator[Completion]:
        """Encodes a prompt into a free slot. Yields the other answers that finish meanwhile."""
        slot, freed = self.free.popleft()
        (tokens, count), *later = self._chunks(self._prompts[index])
        if len(self._engine.shared_prefix):
            cache = _copy(self._engine.prefix_cache)  # `extend` overwrites its argument.
            cache = self._programs.extend[tokens.shape[1]](self._params, tokens, count, cache)
        else:
            cache = self._programs.prefill[tokens.shape[1]](self._params, tokens, count)
        for tokens, count in later:
            if self.running:  # Denoise between chunks, so that a long prompt stalls no one.
                yield from self.collect(self.denoise(1))
            cache = self._programs.extend[tokens.shape[1]](self._params, tokens, count, cache)
        request = Completion(index, freed if arrival is None else arrival)
        if self._engine.decoder.token_by_token:
            jax.block_until_ready(cache)
            request.first_canvas = self.now()
        self._begin_canvas(slot, request, cache)

    def denoise(self, passes: int) -> Int[np.ndarray, "slots 2+canvas"]:
        """Runs until a canvas finishes, for at most `passes`, and returns the slots' status."""
        if self._turning:
            count = self._engine.slots
            turning, keys = np.zeros(count, bool), np.zeros((count, 2), np.uint32)
            while self._turning:
                slot, key = self._turning.popitem()
                turning[slot], keys[slot] = True, key
            self._slots, status = self._programs.turn(self._params, self._slots, turning, keys)
        else:
            self._slots, status = self._runner(self._params, self._slots, np.int32(passes))
        return np.asarray(status)  # Blocks.

    def collect(self, status: Int[np.ndarray, "slots 2+canvas"]) -> Iterator[Completion]:
        """Commits the canvases that have finished, and yields the complete answers."""
        active, steps, canvases = status[:, 0], status[:, 1], status[:, 2:]
        for slot in [slot for slot in self.running if not active[slot]]:
            request, canvas = self.running[slot], canvases[slot]
            if self._commit(request, canvas, int(steps[slot])):
                self.free.append((slot, request.end))
                yield self.running.pop(slot)
            elif self._engine.decoder.turns:
                self._turning[slot] = self._key(request)
                request.turns += 1
            else:
                # The encoder reads the finished canvas, and the next one attends to it.
                cache = self._programs.extract(self._slots, np.int32(slot))
                extend = self._programs.extend[len(canvas)]
                cache = extend(self._params, *_padded(canvas, len(canvas)), cache)
                self._begin_canvas(slot, request, cache)

    def narrow(self) -> None:
        """Shrinks to the smallest batch that holds the running requests. No more can then join."""
        for size in sorted((n for n in self._narrower if n >= len(self.running)), reverse=True):
            narrow, self._runner = self._narrower.pop(size)
            kept = [*self.running, *(slot for slot, _ in self.free)][:size]
            self._slots = narrow(self._slots, np.array(kept, np.int32))
            self.free = collections.deque((slot, 0.0) for slot in range(len(self.running), size))
            self.running = dict(enumerate(self.running.values()))

    def first_slot(self) -> Slots:
        """Copies slot 0 to the host, without its cache, its state or a sampler's memory."""
        memory = self._slots.memory if self._engine.decoder.token_by_token else ()
        small = self._slots._replace(cache=(), state=(), memory=memory)  # type: ignore[arg-type]
        return jax.tree.map(lambda x: x[0], multihost_utils.process_allgather(small, tiled=True))

    def _begin_canvas(self, slot: int, request: Completion, cache: Cache) -> None:
        padded, _ = _padded(self._prompts[request.index], self._engine.buckets[-1])
        key = self._key(request)[None]
        self._slots = self._programs.insert(self._slots, np.int32(slot), cache, padded, key)
        self.running[slot] = request

    def _key(self, request: Completion) -> Int[np.ndarray, "2"]:
        """Derives a key from the seed, prompt, draw and canvas index, but never from the slot."""
        prompt = np.asarray(self._prompts[request.index], np.int32)
        draw = str(self._draws[request.index] or "").encode()
        salt = zlib.crc32(prompt.tobytes() + draw, request.canvases)
        return np.array([self._seed % 2**32, salt], np.uint32)

    def _commit(self, request: Completion, canvas: Int[np.ndarray, "canvas"], steps: int) -> bool:
        """Adds a finished canvas to a request, and says whether the request is complete."""
        decoder = self._engine.decoder
        request.add(canvas.tolist(), decoder)
        request.steps += steps
        request.end = self.now()
        if request.canvases == 1 and not decoder.token_by_token:
            request.first_canvas = request.end
        return request.stopped or request.canvases == decoder.commits

    def _chunks(self, prompt: Unpadded) -> list[Padded]:
        """Splits a prompt for prefill. Without chunking, it is padded to the smallest bucket."""
        fitting = next(size for size in self._engine.buckets if size >= len(prompt))
        shared = len(self._engine.shared_prefix)
        size, prompt = self._engine.prefill_chunk or fitting - shared, prompt[shared:]
        return [_padded(prompt[i : i + size], size) for i in range(0, len(prompt) or 1, size)]


@jax.jit
def _copy(cache: Cache) -> Cache:
    return jax.tree.map(jax.numpy.copy, cache)


def _padded(tokens: Unpadded, size: int) -> Padded:
    """Pads with zeros, which nothing attends to."""
    row = np.zeros((1, size), np.int32)
    row[0, : len(tokens)] = tokens
    return row, np.array([len(tokens)], np.int32)
