"""Tells the user what a long wait is for.

    with Phase("loading", total=len(names), unit="tensors") as phase:
        for name in phase.each(names): ...

A thread shows the open phases, so the line keeps coming while the main thread is inside a compiler.
A terminal gets one line that is redrawn, with a bar. A log gets a whole line every few seconds.
"""

import contextlib
import shutil
import sys
import threading
import time
from collections.abc import Iterable, Iterator
from typing import Self

import tqdm

_UNSEEN_SECONDS = 2.0  # A phase that ends sooner is never shown.
_LOG_SECONDS, _TICK_SECONDS = 9.0, 0.25


class Phase:
    """A part of a command's work. Phases may nest.

    Args:
      done: how much of `total` an earlier job did.
      stays: print its last state when it ends, however short it was.

    Attributes:
      note: is shown after the count, as in "loss 2.31".
    """

    def __init__(
        self,
        name: str,
        total: int | None = None,
        unit: str = "",
        *,
        done: int = 0,
        stays: bool = False,
    ) -> None:
        self.name, self.total, self.unit, self.done, self.note = name, total, unit, done, ""
        self._first, self._stays = done, stays
        self._began = time.monotonic()
        self._nested = 0.0  # The seconds that inner phases have taken.
        self._own = 0.0  # The other seconds, up to the last `advance`.

    def __enter__(self) -> Self:
        _display.open(self)
        return self

    def __exit__(self, error: type | None, *_: object) -> None:
        if outer := _display.close(self):
            outer._nested += self.seconds
        if self._stays and not error:
            say(str(self))

    def __str__(self) -> str:
        return self.text()

    @property
    def seconds(self) -> float:
        return time.monotonic() - self._began

    def advance(self, count: int = 1) -> None:
        self.done += count
        self._own = self.seconds - self._nested

    def each[T](self, items: Iterable[T]) -> Iterator[T]:
        """Counts an item when the caller comes back for the next."""
        for item in items:
            yield item
            self.advance()

    def text(self, bar: str = "") -> str:
        """As in "training: 40/520 steps, loss 2.31, 02:10 so far, 21:30 left"."""
        amount = tqdm.tqdm.format_sizeof if self.unit == "bytes" else "{:,}".format
        parts = []
        if self.total:
            drawn = tqdm.tqdm.format_meter(self.done, self.total, 0, bar_format=bar) if bar else ""
            parts.append(f"{drawn}{amount(self.done)}/{amount(self.total)} {self.unit}")
        elif self.done:
            parts.append(f"{amount(self.done)} {self.unit}")
        parts += [self.note, f"{tqdm.tqdm.format_interval(self.seconds)} so far"]
        if self.total and self._first < self.done < self.total:
            # Inner phases, such as a compilation, will not recur at the same rate.
            left = self._own * (self.total - self.done) / (self.done - self._first)
            parts.append(f"{tqdm.tqdm.format_interval(left)} left")
        return f"{self.name}: {', '.join(filter(None, parts))}"


class _Display:
    """The open phases, and the thread that shows them. It runs only while there are any."""

    def __init__(self) -> None:
        self._phases: list[Phase] = []
        self._lock, self._is_running, self._is_drawn = threading.RLock(), False, False
        self._logged_at = 0.0

    def open(self, phase: Phase) -> None:
        with self._lock:
            self._phases.append(phase)
            if not self._is_running:
                self._is_running = True
                threading.Thread(target=self._run, daemon=True).start()

    def close(self, phase: Phase) -> Phase | None:
        """Returns the phase around it."""
        with self._lock:
            self._phases.remove(phase)
            self._erase()
            return self._phases[-1] if self._phases else None

    def print(self, message: str) -> None:
        with self._lock:
            self._erase()
            print(message, file=sys.stderr, flush=True)

    def _run(self) -> None:
        while True:
            threading.Event().wait(_TICK_SECONDS)
            # A closed pipe is for the main thread to report.
            with self._lock, contextlib.suppress(OSError, ValueError):
                if not self._phases:
                    self._is_running = False
                    return
                if shown := [each for each in self._phases if each.seconds > _UNSEEN_SECONDS]:
                    (self._draw if sys.stderr.isatty() else self._log)(shown)

    def _draw(self, shown: list[Phase]) -> None:
        line = "; ".join(each.text("|{bar:10}| ") for each in shown)
        # The end is kept, since it names the innermost phase.
        sys.stderr.write(f"\r{line[1 - shutil.get_terminal_size().columns :]}\x1b[K\r")
        sys.stderr.flush()
        self._is_drawn = True

    def _log(self, shown: list[Phase]) -> None:
        silence = time.monotonic() - self._logged_at
        is_new = shown[0].seconds < silence
        if is_new or silence >= _LOG_SECONDS:
            self._logged_at = time.monotonic()
            self.print("; ".join(map(str, shown)))

    def _erase(self) -> None:
        if self._is_drawn:
            sys.stderr.write("\x1b[K")
            sys.stderr.flush()
        self._is_drawn = False


_display = _Display()


def say(message: str) -> None:
    """Prints a line to standard error, above any bar."""
    _display.print(message)
