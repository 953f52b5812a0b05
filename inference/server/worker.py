"""Steps the engines on a thread of their own, so that the event loop is never blocked."""

import asyncio
import concurrent.futures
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
_WAIT = 0.15  # As a share of a pass; see `_Lane.step`.
_MOST_ANSWERS, _MOST_PASSES = 16, 256

type Deliver = Callable[[Update | Exception], None]


@dataclasses.dataclass
class _Lane:
    """An engine, and where the updates of each of its tickets go."""

    driver: Driver
    routes: dict[int, Deliver] = dataclasses.field(default_factory=dict)
    passes: int = 1

    def step(self) -> float:
        """Returns how long it is worth waiting for new requests to fill the slots that it freed.

        A client often sends its next request at once. If that just misses a pass, its slot is idle.
        """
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
        if not engine.last_passes:
            return 0.0
        a_pass = max(time.monotonic() - began, 1e-6) / engine.last_passes
        ended = before - len(self.routes)
        fitting = int(_SECONDS_EACH * min(before, _MOST_ANSWERS) / a_pass)
        self.passes = 1 if ended else max(1, min(fitting, _MOST_PASSES))
        return a_pass * _WAIT if ended and len(self.routes) < engine.slots else 0.0


class Worker:
    """Only its thread touches an engine. The engines that have work take turns."""

    def __init__(self) -> None:
        self._inbox = queue.SimpleQueue[Callable[[], None]]()
        self._is_closing = False
        self._lanes: dict[Engine, _Lane] = {}
        self._thread = threading.Thread(target=self._run, daemon=True)

    def __enter__(self) -> "Worker":
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        def close() -> None:
            self._is_closing = True
            self._lanes.clear()

        self._inbox.put(close)
        self._thread.join()

    @property
    def load(self) -> int:
        """How many answers the engines hold."""
        return sum(engine.load for engine in list(self._lanes))

    async def call[T](self, function: Callable[[], T]) -> T:
        """Runs a function between two steps. Programs from two threads could deadlock a mesh."""
        future = concurrent.futures.Future[T]()

        def run() -> None:
            if future.set_running_or_notify_cancel():
                try:
                    future.set_result(function())
                except Exception as error:
                    future.set_exception(error)

        self._inbox.put(run)
        return await asyncio.wrap_future(future)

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
        while not self._is_closing:
            self._obey(None)
            while busy := [lane for lane in self._lanes.values() if lane.routes]:
                for lane in busy:
                    self._step(lane)

    def _step(self, lane: _Lane) -> None:
        """Takes a step, and then runs the commands that have come."""
        before = len(lane.routes)
        deadline = lane.step() + time.monotonic()
        while self._obey(deadline - time.monotonic() if len(lane.routes) < before else 0):
            pass

    def _obey(self, timeout: float | None) -> bool:
        """Runs the next command, if one comes in time."""
        try:
            self._inbox.get(timeout=timeout and max(timeout, 0))()
        except queue.Empty:
            return False
        return True
