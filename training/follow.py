"""Waiting for a training job's checkpoints, for as long as that job is alive."""

import time
from collections.abc import Callable, Iterator

import numpy as np
from etils import epath
from jax.experimental import multihost_utils

from ..common import lock
from ..common.errors import UserError
from .checkpointer import saved_steps
from .trainer import Trainer

_POLL_SECONDS = 0.5


def wait_for_first_step(workdir: epath.PathLike, patience: float) -> None:
    """Until then, the workdir's record may be that of an earlier, failed attempt."""
    if not _wait(lambda: saved_steps(workdir), workdir, patience):
        raise UserError(
            f"Training in {workdir} has died or never started: there is no checkpoint, and no job "
            f"has held the workdir for {patience:g} seconds."
        )


def new_steps(trainer: Trainer, patience: float) -> Iterator[int]:
    """Each saved step in turn, up to the config's last."""
    done = -1

    def pending() -> list[int]:
        return [step for step in saved_steps(trainer.workdir) if step > done]

    while done < trainer.num_train_steps:
        step = pending()[0] if _wait(pending, trainer.workdir, patience) else -1
        if (step := int(multihost_utils.broadcast_one_to_all(np.int32(step)))) < 0:
            raise UserError(
                f"Training in {trainer.workdir} has died before step {trainer.num_train_steps}: no "
                f"job has held the workdir for {patience:g} seconds."
            )
        yield (done := step)


def _wait(ready: Callable[[], object], workdir: epath.PathLike, patience: float) -> bool:
    last_alive = time.monotonic()
    while not ready():
        if epath.Path(workdir).exists() and lock.is_held(workdir):
            last_alive = time.monotonic()
        elif time.monotonic() - last_alive > patience:
            return bool(ready())
        time.sleep(_POLL_SECONDS)
    return True
