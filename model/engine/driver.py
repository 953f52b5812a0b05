"""Chooses the decoder for a model, takes a known list of requests through it, and times them."""

import collections
import dataclasses
import time
from collections.abc import Generator, Sequence
from typing import Any, Protocol

from ...common.errors import UserError
from ..backbone import Backbone, Params, abilities_of
from ..samplers import Autoregressive, MostConfident
from .causal_slots import CausalDecoder
from .engine import UNTIL_ONE_FINISHES, Engine
from .masked_slots import BlockDecoder, SequenceDecoder
from .requests import Completion, Request, Update
from .slots import Decoder
from .trace import Pass


def decoder_for(
    backbone: Backbone,
    sampler: Any,
    *,
    canvas_size: int,
    max_tokens: int,
    approximate_cache: bool = False,
    **fields: Any,
) -> Decoder:
    """Returns the kind of `Decoder` that runs this sampler on this backbone."""
    attention = abilities_of(backbone).clean_attention
    kinds = {"causal": Decoder, "block_causal": BlockDecoder, "full": SequenceDecoder}
    kind: Any = CausalDecoder if isinstance(sampler, Autoregressive) else kinds[attention]
    whole_answer = isinstance(sampler, MostConfident) and sampler.whole_answer
    if (approximate_cache or whole_answer) and attention != "full":
        raise UserError(
            f"{'approximate_cache' if approximate_cache else 'whole_answer'} is only for a "
            "Bidirectional model, such as LLaDA or Dream. This one has an exact cache of canvases."
        )
    if approximate_cache and whole_answer:
        raise UserError(
            "approximate_cache is renewed for each canvas, and with whole_answer there is only "
            "one. Set the sampler's whole_answer to False."
        )
    if approximate_cache and kind is SequenceDecoder:
        fields["approximate_cache"] = True
    size = max_tokens if whole_answer else canvas_size
    sizes = {"canvas_size": size, "num_canvases": -(-max_tokens // size), "max_tokens": max_tokens}
    return kind(backbone=backbone, sampler=sampler, **sizes, **fields)


class Clock(Protocol):
    def monotonic(self) -> float: ...

    def sleep(self, seconds: float, /) -> None: ...


@dataclasses.dataclass(frozen=True)
class Driver:
    """An engine with the weights to run it on. It must be the engine's only user."""

    engine: Engine
    params: Params

    @classmethod
    def ready(cls, decoder: Decoder, params: Params, **options: Any) -> "Driver":
        """Makes an engine with these options, and compiles its widest batch."""
        engine = Engine(decoder, params, **options)
        engine.prepare(narrower=False)
        engine.warm_up(params)
        return cls(engine, params)

    def generate(self, requests: Sequence[Request], **options: Any) -> list[Completion]:
        """Returns every answer, in the order of the requests. It takes the options of `stream`."""
        return sorted(self.stream(requests, **options), key=lambda done: done.index)

    def trace(self, request: Request) -> list[Pass]:
        """Records every pass on the way to the answer that `generate` would give."""
        updates = self.updates([dataclasses.replace(request, traced=True)])
        return [update.traced for update in updates if update.traced]

    def stream(self, requests: Sequence[Request], **options: Any) -> Generator[Completion]:
        """Yields answers as they finish. It takes the options of `updates`."""
        yield from (each.completion for each in self.updates(requests, **options) if each.is_last)

    def updates(
        self,
        requests: Sequence[Request],
        *,
        concurrency: int | None = None,
        arrivals: Sequence[float] | None = None,
        clock: Clock = time,
    ) -> Generator[Update]:
        """Yields the engine's updates, each with its request's index and times.

        The clock stops while the engine compiles. Closing the generator cancels what is left.

        Args:
          concurrency: the most requests that run at once. The default is the engine's slots.
          arrivals: the requests' arrival times in seconds, in ascending order. Without them, a
            request arrives when another one ends.
        """
        engine, waiting = self.engine, collections.deque(range(len(requests)))
        for request in requests:
            engine.check(request)
        if engine.load:  # An interrupted caller has not closed its generator.
            engine.reset()
        began = clock.monotonic() - engine.compile_seconds

        def now() -> float:
            return clock.monotonic() - engine.compile_seconds - began

        free = collections.deque([0.0] * (concurrency or engine.slots))  # Since when each one is.
        running: dict[int, dict[str, Any]] = {}  # By ticket: the fields that the engine lacks.
        try:
            while waiting or running:
                if arrivals is not None and not running:
                    clock.sleep(max(0.0, arrivals[waiting[0]] - now()))
                while waiting and free and (arrivals is None or arrivals[waiting[0]] <= now()):
                    index, freed = waiting.popleft(), free.popleft()
                    arrival = freed if arrivals is None else arrivals[index]
                    running[engine.submit(requests[index])] = {"index": index, "arrival": arrival}
                # Each return to the host stalls the device, so it runs on for as long as it can.
                # But while there is room, a new arrival must not wait for a whole canvas.
                updates = engine.step(self.params, 1 if waiting and free else UNTIL_ONE_FINISHES)
                end = now()
                for update in updates:
                    if update.error:
                        raise update.error
                    fields = running[update.completion.index]
                    if update.completion.tokens or update.completion.canvases:
                        fields.setdefault("first_canvas", end)
                    if update.is_last:
                        del running[update.completion.index]
                        free.append(end)
                    timed = dataclasses.replace(update.completion, **fields, end=end)
                    yield update._replace(completion=timed)
        finally:
            for ticket in running:
                engine.cancel(ticket)
