"""Steps the engines on a thread of their own, so that the event loop is never blocked."""

import asyncio
import contextlib
import dataclasses
import queue
import threading
import time
import traceback
from collections.abc import AsyncGenerator, Callable, Sequence

from ...common.phases import say
from ...model.engine.driver import Driver
from ...model.engine.engine import Engine
from ...model.engine.requests import Request, Update

# A step runs for about this long for each answer in the batch. New requests and new text wait for
# it, but reporting an answer after every pass would take a tenth of a small machine.
_SECONDS_EACH = 0.015
_MOST_ANSWERS, _MOST_PASSES = 16, 256

type Deliver = Callable[[Update | Exception], None]


@dataclasses.dataclass
class _Lane:
    """An engine, and where the updates of each of its tickets go."""

    driver: Driver
    routes: dict[int, Deliver] = dataclasses.field(default_factory=dict)
    passes: int = 1

    def step(self) -> None:
        engine, began, before = self.driver.engine, time.monotonic(), len(self.routes)
        try:
            for update in engine.step(self.driver.params, self.passes):
                ticket = update.completion.index
                (self.routes.pop(ticket) if update.is_last else self.routes[ticket])(update)
        except Exception as error:  # Its requests fail, and the engine can take new ones.
            say(traceback.format_exc())
            engine.reset()
            while self.routes:
                self.routes.popitem()[1](error)
        if len(self.routes) < before:  # A client often sends its next request at once.
            self.passes = 1
        elif engine.last_passes:
            a_pass = max(time.monotonic() - began, 1e-6) / engine.last_passes
            fitting = _SECONDS_EACH * min(before, _MOST_ANSWERS) / a_pass
            self.passes = max(1, min(int(fitting), _MOST_PASSES))


class Worker:
    """Only its thread touches an engine. The engines that have work take turns."""

    def __init__(self) -> None:
        self._inbox = queue.SimpleQueue[Callable[[], None] | None]()
        self._lanes: dict[Engine, _Lane] = {}
        self._thread = threading.Thread(target=self._run, daemon=True)

    def __enter__(self) -> "Worker":
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._inbox.put(None)
        self._thread.join()

    @property
    def load(self) -> int:
        """How many answers the engines hold."""
        return sum(engine.load for engine in list(self._lanes))

    async def updates(
        self, driver: Driver, requests: Sequence[Request], *, only_last: bool
    ) -> AsyncGenerator[tuple[int, Update]]:
        """Yields each request's index with its latest update. Closing it cancels what is left."""
        loop, news = asyncio.get_running_loop(), asyncio.Event()
        latest: dict[int, Update | Exception] = {}  # A slow reader skips to the newest.
        tickets: list[int] = []

        def receive(index: int, update: Update | Exception) -> None:
            latest[index] = update
            news.set()

        def route(index: int) -> Deliver:
            def deliver(update: Update | Exception) -> None:
                if not only_last or isinstance(update, Exception) or update.is_last:
                    with contextlib.suppress(RuntimeError):  # The loop has closed.
                        loop.call_soon_threadsafe(receive, index, update)

            return deliver

        def submit() -> None:
            lane = self._lanes.setdefault(driver.engine, _Lane(driver))
            for index, request in enumerate(requests):
                tickets.append(driver.engine.submit(request))
                lane.routes[tickets[-1]] = route(index)

        def cancel() -> None:
            for ticket in tickets:
                driver.engine.cancel(ticket)
                self._lanes[driver.engine].routes.pop(ticket, None)

        for request in requests:
            driver.engine.check(request)
        self._inbox.put(submit)
        try:
            left = len(requests)
            while left:
                await news.wait()
                news.clear()
                while latest:
                    update = latest.pop(index := next(iter(latest)))
                    if isinstance(update, Exception):
                        raise update
                    if update.error:
                        raise update.error
                    left -= update.is_last
                    yield index, update
        finally:
            self._inbox.put(cancel)

    def _run(self) -> None:
        while True:
            busy = [lane for lane in self._lanes.values() if lane.routes]
            if busy and self._inbox.empty():
                for lane in busy:
                    lane.step()
            elif command := self._inbox.get():
                command()
            else:
                return
