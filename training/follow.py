"""Waiting for a training job's checkpoints, for as long as that job is alive."""

import time
from collections.abc import Callable, Iterator

import numpy as np
from etils import epath
from jax.experimental import multihost_utils

from ..common import buckets, lock
from ..common.errors import UserError
from .saved import saved_steps

_POLL_SECONDS = 0.5


def wait_for_first_step(workdir: epath.PathLike, patience: float) -> None:
    """Until then, the workdir's record may be that of an earlier, failed attempt."""
    buckets.require(workdir)
    if not _wait(lambda: saved_steps(workdir), workdir, patience):
        raise UserError(
            f"Training in {workdir} has died or never started: there is no checkpoint, and no job "
            f"has held the workdir for {patience:g} seconds."
        )


def new_steps(
    workdir: epath.PathLike, last_step: int, patience: float, *, open_ended: bool = False
) -> Iterator[int]:
    """Each saved step in turn, up to `last_step`.

    Args:
      open_ended: go on for as long as a job holds the workdir. One that extends a run records its
        new last step only when it first saves.
    """
    done = -1

    def pending() -> list[int]:
        return [step for step in saved_steps(workdir) if step > done]

    while done < last_step or open_ended:
        found = _wait(pending, workdir, patience if done < last_step else 0)
        step = int(multihost_utils.broadcast_one_to_all(np.int32(pending()[0] if found else -1)))
        if step >= 0:
            yield (done := step)
        elif done >= last_step:
            return
        else:
            raise UserError(
                f"Training in {workdir} has died before step {last_step}: no job has held the "
                f"workdir for {patience:g} seconds."
            )


def _wait(ready: Callable[[], object], workdir: epath.PathLike, patience: float) -> bool:
    last_alive = time.monotonic()
    while not ready():
        if epath.Path(workdir).exists() and lock.is_held(workdir):
            last_alive = time.monotonic()
        elif time.monotonic() - last_alive > patience:
            return bool(ready())
        time.sleep(_POLL_SECONDS)
    return True
