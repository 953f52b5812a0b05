"""The host side of sampling: hands slots to waiting requests, and collects their answers.

    ticket = engine.submit(Request(prompt))
    while engine.load:
        for update in engine.step(params): ...

This is continuous batching. The device denoises all slots together, and returns as soon as one has
finished its canvas. The host commits that canvas, and refills the slot with the request's next
canvas or with a new request, so that nothing waits for the slowest member of a batch.

An idle slot still costs time. So the batch has several widths, and takes the smallest that holds
the requests. Each width keeps its own slots, since allocating a large cache takes seconds.
"""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.experimental import multihost_utils

from ...common.errors import UserError
from ..backbone import Cache, Params
from ..placement import for_sampling, place
from ..planning.programs import Plan
from ..sharding import Mesh
from . import messages
from .job import Job
from .prefill import Prefill
from .prepared import Executors, Programs
from .requests import Request, Update
from .slots import Decoder
from .state import Slots, Status

UNTIL_ONE_FINISHES = 2**31 - 1
# The batch narrows after so many passes with too few requests. Narrowing copies their caches, and
# may have to compile.
_PATIENCE, _PATIENCE_TO_COMPILE = 16, 256


class _Reading(NamedTuple):
    """A request whose prompt is being encoded; see `Prefill.read`."""

    job: Job
    pieces: Iterator[Cache | None]


class Engine:
    """Samples answers to requests that come and go at any time. One thread must make all calls.

    With several processes, each must make the same calls, and each receives every answer.

    Args:
      params: weights of the shapes, types and placement that `step` will be given.
      slots: the most canvases that are denoised at once.
      widths: the batch's smaller sizes. By default, each is a quarter of the last.
      buckets, longest, shared_prefix, reuses_prompt: see `Prefill`.
      mesh: the placement of weights that are sharded over several devices.

    Attributes:
      weights: their shapes, types and placement in sampling.
      last_passes: how many passes the last step took.
    """

    def __init__(
        self,
        decoder: Decoder,
        params: Params,
        *,
        slots: int,
        buckets: Iterable[int],
        widths: Iterable[int] | None = None,
        longest: int | None = None,
        shared_prefix: Sequence[int] = (),
        reuses_prompt: bool = False,
        mesh: Mesh | None = None,
    ) -> None:
        arrangement, self.weights = for_sampling(decoder.backbone, params, mesh or Mesh())
        if widths is None:  # On several devices the slots run in parallel, and idle ones are cheap.
            quarters = (slots >> shift for shift in range(0, slots.bit_length(), 2))
            widths = [*quarters, 1] if arrangement.mesh.size == 1 else []
        self.decoder, self.slots, self._widths = decoder, slots, sorted({*widths, slots})
        self._kind = arrangement.kind
        self._prefill = prefill = Prefill(buckets, longest, shared_prefix, reuses_prompt)
        self._programs = Programs(
            decoder, self.weights, arrangement, prefill.longest, prefill.padded
        )
        self._executors = Executors(self._programs)
        self._no_guidance: dict[int, Any] = {}  # For each width, already on the device.
        self._reading: _Reading | None = None
        self._tickets, self.last_passes = itertools.count(), 0
        self.reset()

    @property
    def load(self) -> int:
        """How many requests have been submitted and have not ended."""
        return len(self._waiting) + len(self._running) + (self._reading is not None)

    @property
    def compile_seconds(self) -> float:
        return self._executors.seconds

    @property
    def plan(self) -> Plan:
        """The cost of a pass over all slots."""
        return self._executors("run", self.slots).plan

    def prepare(self, requests: int | None = None, *, narrower: bool = True) -> None:
        """Compiles all that so many requests at once can need. Otherwise `step` compiles.

        A program that depends on the requests' lengths is always left to `step`.
        """
        top = self._width_for(self.slots if requests is None else requests)
        widths = [n for n in self._widths if n == top or (n < top and narrower)]
        for name, *sizes in self._prefill.programs():
            self._executors(name, *sizes)
        if self.decoder.guidable:
            self.decoder.mask_token  # noqa: B018  A guide needs it, and finding it compiles.
        needed = {"turn": self.decoder.turns, "advance": self.decoder.advances}
        needed["take"] = needed["put"] = len(widths) > 1
        for name in ("idle", "insert", "run", *filter(needed.get, needed)):
            for width in () if self.decoder.reach(name, 1) else widths:
                self._executors(name, width)
        for width in filter(self._drafting.get, widths):
            self._executors("run_undrafted", width)

    def warm_up(self, params: Params) -> None:
        """Runs an idle pass at each width that is compiled, since a first pass is slow."""
        if not self.load:
            self._use(params)
            for width in (n for n in self._widths if self._executors.has("run", n)):
                self._resize(width)
                self._denoise(1)

    def check(self, request: Request) -> None:
        """Refuses a request that this engine cannot answer as it is asked to."""
        if (length := len(request.prompt)) > self._prefill.longest:
            raise UserError(f"A prompt has {length} tokens; the limit is {self._prefill.longest}.")
        request.check(self.decoder)

    def submit(self, request: Request) -> int:
        """Queues a request. Returns its ticket, which is the `index` in its updates."""
        self.check(request)
        ticket = next(self._tickets)
        self._waiting[ticket] = Job(ticket, request, self.decoder)
        return ticket

    def cancel(self, ticket: int) -> None:
        """Forgets a request, and frees its slot. One that has ended is ignored."""
        self._waiting.pop(ticket, None)
        if self._reading and self._reading.job.completion.index == ticket:
            self._reading = None
        for slot in [n for n, job in self._running.items() if job.completion.index == ticket]:
            self._free(slot)

    def reset(self) -> None:
        """Forgets every request, the weights and all that is on the device."""
        self._waiting, self._running = dict[int, Job](), dict[int, Job]()
        self._reading = None
        self._states: dict[int, Slots] = {}  # By width. A program that changes one consumes it.
        self._drafting = {n: self.decoder.drafting(n, self._kind) for n in self._widths}
        self._prefill.forget()
        self._given: Params | None = None
        self._params: Any = None  # The same, placed.
        self._dropped, self._width, self._underused, self._owes_a_pass = set[int](), 0, 0, False

    def step(self, params: Params, passes: int = 1) -> list[Update]:
        """Encodes a piece of a prompt, or else denoises until a canvas ends, for at most `passes`.

        The weights may differ from call to call. Running requests keep what they have cached.
        """
        self.last_passes = 0
        if not self.load:
            return []
        try:
            self._use(params)
            patience = self._fit()
            can_admit = self._reading or (self._waiting and len(self._running) < self._width)
            if can_admit and not (self._owes_a_pass and self._running):
                return self._read()
            watched = self._reading or any(job.needs_every_pass for job in self._running.values())
            return self._denoise(1 if watched else min(passes, patience))
        except BaseException:  # The slots may have been donated to a program that never returned.
            self.reset()
            raise

    def _use(self, params: Params) -> None:
        if params is not self._given:
            self._given, self._params = params, place(params, self.weights)
            self._prefill.encode_prefix(self._executors, self._params)
            if not self._running:  # What other weights left there may not be finite.
                self._states, self._width = {}, 0

    def _width_for(self, requests: int) -> int:
        return next((n for n in self._widths if n >= requests), self.slots)

    def _fit(self) -> int:
        """Resizes the batch if it is time to. Returns how many passes may run before a new look."""
        best = self._width_for(self.load)
        # Where a pass reads whole sequences, idle slots soon cost more than compiling does.
        compiled = (
            n for n in self._widths if self.decoder.rereads or self._executors.has("run", n)
        )
        ready = [n for n in compiled if n >= best]
        if best > self._width or (ready and not self._running):
            self._resize(ready[0] if ready else best)
        if best == self._width:
            self._underused = 0
            return UNTIL_ONE_FINISHES
        is_ready = bool(ready) and ready[0] < self._width
        if (left := (_PATIENCE if is_ready else _PATIENCE_TO_COMPILE) - self._underused) > 0:
            return left
        self._resize(ready[0] if is_ready else best)
        return _PATIENCE

    def _resize(self, width: int) -> None:
        """Moves the running requests into the first slots of another width."""
        if width == self._width:
            return
        state = self._states.get(width) or self._executors("idle", width)()
        for new, slot in enumerate(self._running):
            one = self._executors("take", self._width)(self._states[self._width], np.int32(slot))
            state = self._executors("put", width)(state, np.int32(new), one)
        self._states[width], self._width, self._underused = state, width, 0
        self._running = dict(enumerate(self._running.values()))
        self._dropped = set(range(len(self._running), width))

    def _read(self) -> list[Update]:
        """Encodes one piece of a prompt. After the last, the request takes a slot."""
        if not (reading := self._reading):
            job = self._waiting.pop(next(iter(self._waiting)))
            pieces = self._prefill.read(self._executors, self._params, job.request.prompt)
            reading = _Reading(job, pieces)
        cache = next(reading.pieces)
        # The running requests get a pass between two pieces, so that a long prompt stalls no one.
        self._reading, self._owes_a_pass = None if cache else reading, not cache
        if not cache:
            return []
        try:
            opening = reading.job.open(self._prefill.longest)
        except UserError as error:
            return [Update(reading.job.completion, True, error=error)]
        slot = next(n for n in range(self._width) if n not in self._running)
        self._running[slot] = reading.job
        self._dropped.discard(slot)
        status = self._on_slots("insert", np.int32(slot), cache, opening, job=reading.job)
        return self._collect(_unpacked(status, [slot])) if self.decoder.token_by_token else []

    def _denoise(self, passes: int) -> list[Update]:
        orders, self._owes_a_pass = self._orders(), False
        program = "run"
        if drafting := self._drafting[self._width] if self._running else None:
            passes = min(passes, drafting.passes)
            program = "run" if drafting.is_on else "run_undrafted"
        if orders.turning.any():
            packed = self._on_slots("turn", orders)
        else:
            packed = self._on_slots(program, orders, np.int32(passes))
        statuses, jobs = _unpacked(packed, self._running), self._running
        self.last_passes = max((statuses[n].step - jobs[n].step for n in jobs), default=0)
        if drafting:
            gained = sum(len(statuses[n].answer) - len(jobs[n].completion.tokens) for n in jobs)
            drafting.add(self.last_passes, gained / len(jobs))
        self._underused += self.last_passes
        return self._collect(statuses, self._traced(), self._records(statuses))

    def _orders(self) -> Any:
        """Begins the canvases that are due, or has the next pass do so."""
        decoder, width = self.decoder, self._width
        guided = {slot: job.steering for slot, job in self._running.items() if job.steering}
        guidance = messages.blank_guidance(decoder, width) if guided else self._unguided()
        for slot, steering in guided.items():
            steering.write(guidance, slot)
        orders = messages.blank_orders(decoder, width, guidance)
        orders.drop[list(self._dropped)], self._dropped = True, set()
        for slot, job in self._running.items():
            if job.between and decoder.turns:
                orders.turning[slot], orders.key[slot] = True, job.key()
                job.completion.turns += 1
            elif job.between:
                self._on_slots("advance", np.int32(slot), job.key()[None], job=job)
                job.completion.turns += decoder.rereads
            job.between = False
        return orders

    def _unguided(self) -> Any:
        """The masks are large, so those that allow everything are sent only once."""
        if self.decoder.guidable and self._width not in self._no_guidance:
            blank = messages.blank_guidance(self.decoder, self._width)
            self._no_guidance[self._width] = place(
                blank, self._programs.orders(self._width).guidance
            )
        return self._no_guidance.get(self._width)

    def _on_slots(self, program: str, *arguments: Any, job: Job | None = None) -> Any:
        """Runs a program for one job, or else for all that are running."""
        end = max((each.end for each in ([job] if job else self._running.values())), default=1)
        reach = self.decoder.reach(program, end)
        run = self._executors(program, self._width, *filter(None, [reach]))
        self._states[self._width], status = run(self._params, self._states[self._width], *arguments)
        return status

    def _collect(
        self, statuses: dict[int, Status], arrays: Slots | None = None, records: Any = None
    ) -> list[Update]:
        updates = []
        for slot, status in statuses.items():
            job, own = self._running[slot], None
            canvases = job.completion.canvases
            if arrays and job.request.traced:
                own = _of_slot(arrays, slot)
            try:
                update = job.read(status, own)
            except UserError as error:
                update = Update(job.completion, True, error=error)
            if update:
                if job.request.recorded and update.completion.canvases > canvases:
                    update = update._replace(record=_of_slot(records, slot))
                updates.append(update)
                if update.is_last:
                    self._free(slot)
        return updates

    def _free(self, slot: int) -> None:
        del self._running[slot]
        self._dropped.add(slot)

    def _traced(self) -> Slots | None:
        """Copies the slots, without their cache, their state or the sampler's memory."""
        if not any(job.request.traced for job in self._running.values()):
            return None
        return _on_host(self._states[self._width]._replace(cache=(), state=(), memory=()))  # type: ignore[arg-type]

    def _records(self, statuses: dict[int, Status]) -> Any:
        if not any(x.request.recorded and not statuses[n].active for n, x in self._running.items()):
            return None
        return _on_host(self.decoder.record(self._states[self._width]))


def _on_host(arrays: Any) -> Any:
    if jax.process_count() == 1:
        return jax.device_get(arrays)
    return multihost_utils.process_allgather(arrays, tiled=True)


def _of_slot(arrays: Any, slot: int) -> Any:
    """Returns copies. On a CPU, a view would keep the next program from reusing the slots."""
    return jax.tree.map(lambda x: x[slot].copy(), arrays)


def _unpacked(packed: Any, slots: Iterable[int]) -> dict[int, Status]:
    rows = np.asarray(packed)  # This waits for the device.
    return {slot: Status.unpacked(rows[slot]) for slot in slots}
