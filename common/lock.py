"""One writer at a time for a folder. A lock never outlives a killed holder for long."""

import contextlib
import fcntl
import os
import sys
import threading
import time
import uuid
from collections.abc import Iterator

from etils import epath

from .errors import UserError
from .files import is_remote, reach, write_atomically

LEASE_SECONDS = 60.0
_LEASE = ".lease"


class BusyError(UserError):
    def __init__(self, folder: epath.PathLike) -> None:
        super().__init__(f"{folder} is in use by another run. Wait for it, or use another folder.")


def exclusive(folder: epath.PathLike) -> contextlib.AbstractContextManager[None]:
    """Holds the folder, which must exist, or raises `BusyError`."""
    return _lease(reach(folder)) if is_remote(folder) else _flock(folder, fcntl.LOCK_EX)


def is_held(folder: epath.PathLike) -> bool:
    if is_remote(folder):
        return _leaseholder(epath.Path(folder)) is not None
    try:
        with _flock(folder, fcntl.LOCK_SH):
            return False
    except BusyError:
        return True


@contextlib.contextmanager
def _flock(folder: epath.PathLike, mode: int) -> Iterator[None]:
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
        yield
    finally:
        os.close(descriptor)


def _leaseholder(folder: epath.Path) -> str | None:
    try:
        holder, _, expiry = (folder / _LEASE).read_text().partition(" ")
    except FileNotFoundError:
        return None
    return holder if float(expiry) > time.time() else None


@contextlib.contextmanager
def _lease(folder: epath.Path) -> Iterator[None]:
    """Buckets have no locks, so the holder keeps renewing a file that says when it expires."""
    me, released = uuid.uuid4().hex, threading.Event()

    def renew() -> None:
        write_atomically(folder / _LEASE, f"{me} {time.time() + LEASE_SECONDS}")

    def keep_renewing() -> None:
        while not released.wait(LEASE_SECONDS / 4):
            with contextlib.suppress(Exception):  # Each bucket client has errors of its own.
                renew()

    # A restarted job waits out the lease of the run that it replaces.
    deadline = time.time() + LEASE_SECONDS
    if _leaseholder(folder):
        print(f"Waiting up to {LEASE_SECONDS:g} s for an earlier job to leave.", file=sys.stderr)
    while _leaseholder(folder):
        if time.time() > deadline:
            raise BusyError(folder)
        time.sleep(LEASE_SECONDS / 20)
    renew()
    time.sleep(LEASE_SECONDS / 30)  # Of two that start together, the later writer wins.
    if _leaseholder(folder) != me:
        raise BusyError(folder)
    renewer = threading.Thread(target=keep_renewing, daemon=True)
    renewer.start()
    try:
        yield
    finally:
        released.set()
        renewer.join()
        with contextlib.suppress(Exception):  # Then it lapses.
            (folder / _LEASE).unlink()
