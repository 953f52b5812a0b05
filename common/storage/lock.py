"""One writer at a time for a folder. A lock never outlives a killed holder for long."""

import contextlib
import fcntl
import os
import sys
import threading
import time
import uuid
from collections.abc import Callable, Iterator

from etils import epath

from ..errors import UserError
from .files import is_remote, reach, write_atomically

LEASE_SECONDS = 60.0
_LEASE = ".lease"

type Check = Callable[[], None]


class BusyError(UserError):
    def __init__(self, folder: epath.PathLike) -> None:
        super().__init__(f"{folder} is in use by another run. Wait for it, or use another folder.")


def exclusive(folder: epath.PathLike) -> contextlib.AbstractContextManager[Check]:
    """Holds a folder, which must exist, or raises `BusyError`.

    It yields a function that raises if the lock has been lost. Call that before each write.
    """
    return _Lease(reach(folder)).held() if is_remote(folder) else _flock(folder, fcntl.LOCK_EX)


def is_held(folder: epath.PathLike) -> bool:
    if is_remote(folder):
        return _read_lease(epath.Path(folder))[1]
    try:
        with _flock(folder, fcntl.LOCK_SH):
            return False
    except BusyError:
        return True


@contextlib.contextmanager
def _flock(folder: epath.PathLike, mode: int) -> Iterator[Check]:
    """The kernel releases this lock when its process dies."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        for _ in range(10):  # `is_held` takes the lock for an instant.
            with contextlib.suppress(BlockingIOError):
                fcntl.flock(descriptor, mode | fcntl.LOCK_NB)
                break
            time.sleep(0.02)
        else:
            raise BusyError(folder)
        yield lambda: None
    finally:
        os.close(descriptor)


def _read_lease(folder: epath.Path) -> tuple[str | None, bool]:
    """Returns the last holder, and whether its lease still runs."""
    try:
        holder, _, expiry = (folder / _LEASE).read_text().partition(" ")
    except FileNotFoundError:
        return None, False
    return holder, float(expiry) > time.time()


class _Lease:
    """A bucket has no locks, so the holder keeps renewing a file that says when it expires."""

    def __init__(self, folder: epath.Path) -> None:
        self._folder, self._me = folder, uuid.uuid4().hex
        self._released, self._renewing = threading.Event(), threading.Lock()

    @contextlib.contextmanager
    def held(self) -> Iterator[Check]:
        # A restarted job waits out the lease of the job that it replaces.
        deadline = time.time() + LEASE_SECONDS
        if is_held(self._folder):
            print(
                f"Waiting up to {LEASE_SECONDS:g} s for an earlier job to leave.", file=sys.stderr
            )
        while is_held(self._folder):
            if time.time() > deadline:
                raise BusyError(self._folder)
            time.sleep(LEASE_SECONDS / 20)
        if not self._take():
            raise BusyError(self._folder)
        renewer = threading.Thread(target=self._keep_renewing, daemon=True)
        renewer.start()
        try:
            yield self._check
        finally:
            self._released.set()
            renewer.join()
            with contextlib.suppress(Exception):  # Then the lease lapses by itself.
                if _read_lease(self._folder)[0] == self._me:
                    (self._folder / _LEASE).unlink()

    def _write(self) -> None:
        write_atomically(self._folder / _LEASE, f"{self._me} {time.time() + LEASE_SECONDS}")

    def _take(self) -> bool:
        """If two jobs write the lease together, the later writer wins."""
        self._write()
        time.sleep(LEASE_SECONDS / 30)
        return _read_lease(self._folder)[0] == self._me

    def _check(self, *, renew: bool = False) -> None:
        """A lease that has lapsed is taken again, unless another job has held it since."""
        with self._renewing:
            holder, running = _read_lease(self._folder)
            if holder != self._me or not (running or self._take()):
                raise UserError(
                    f"This job lost its lease on {self._folder}, and another job has taken it. "
                    "It stops here, so that the two do not both write."
                )
            if renew:
                self._write()

    def _keep_renewing(self) -> None:
        while not self._released.wait(LEASE_SECONDS / 4):
            with contextlib.suppress(Exception):  # The holder learns of a loss at its next check.
                self._check(renew=True)
