"""Waits for a training job's checkpoints, for as long as that job is alive."""

import time
from collections.abc import Callable, Iterator

import numpy as np
from jax.experimental import multihost_utils

from ..common.errors import UserError
from ..common.storage import lock
from .folder import Workdir

_POLL_SECONDS = 0.5
_DELETION_SECONDS = 15


def wait_for_first_step(workdir: Workdir, patience: float) -> None:
    if not _wait(workdir.checkpoints.steps, workdir, patience):
        raise UserError(
            f"Training in {workdir} has died or never started: there is no checkpoint, and no job "
            f"has held the workdir for {patience:g} seconds."
        )


def new_steps(workdir: Workdir, last_step: int, patience: float) -> Iterator[int]:
    """Yields each step that was saved, in order, even if its checkpoint is gone by now.

    It goes on past `last_step` while a job holds the workdir, since that job may extend the run.
    """
    done, checkpoints = -1, workdir.checkpoints

    def pending() -> list[int]:
        kept = checkpoints.steps()
        deleted = (step for step in checkpoints.ever_saved() if step < max(kept, default=0))
        return sorted(step for step in {*kept, *deleted} if step > done)

    while True:
        found = _wait(pending, workdir, patience if done < last_step else 0)
        step = int(multihost_utils.broadcast_one_to_all(np.int32(found[0] if found else -1)))
        if step >= 0:
            yield (done := step)
        elif done >= last_step:
            return
        else:
            raise UserError(
                f"Training in {workdir} has died before step {last_step}: no job has held the "
                f"workdir for {patience:g} seconds."
            )


def was_deleted(workdir: Workdir, step: int) -> bool:
    """Whether a checkpoint that could not be read was being deleted, and so is not damaged.

    A job deletes a checkpoint file by file, and only after it has saved a later one.
    """
    superseded = any(later > step for later in workdir.checkpoints.steps())
    deadline = time.monotonic() + (_DELETION_SECONDS if superseded else 0)
    while workdir.checkpoints.path(step).exists():
        if time.monotonic() >= deadline:
            return False
        time.sleep(_POLL_SECONDS)
    return True


def _wait(find: Callable[[], list[int]], workdir: Workdir, patience: float) -> list[int]:
    last_alive = time.monotonic()
    while not (found := find()):
        if workdir.path.exists() and lock.is_held(workdir.path):
            last_alive = time.monotonic()
        elif time.monotonic() - last_alive >= patience:
            return find()
        time.sleep(_POLL_SECONDS)
    return found
