"""Checkpoints: at the last step and on SIGTERM too, and never of frozen or broken weights."""

import contextlib
import dataclasses
import functools
import re
import signal
import threading
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import orbax.checkpoint as ocp
from etils import epath
from jax.experimental import multihost_utils
from kauldron import kd
from kauldron.utils import config_util

from ..common.errors import UserError
from .step import join_frozen, split_frozen


class StoppedError(SystemExit):
    """The run saved and stopped on request. Its exit status is the usual one for SIGTERM."""


@dataclasses.dataclass(frozen=True, eq=True, kw_only=True)
class Checkpointer(kd.ckpts.Checkpointer):
    last_step: int = config_util.ROOT_CFG_REF.num_train_steps

    def should_save(self, step: int) -> bool:
        if jax.process_count() > 1 and multihost_utils.reached_preemption_sync_point(step):
            self._stop.set()  # JAX's runtime takes the signal, and all processes agree on a step.
        if step == self.latest_step:
            return False
        due = step > 0 and step % self.save_interval_steps == 0
        return (
            due
            or step == self.last_step
            or step in (self.save_on_steps or ())
            or self._stop.is_set()
        )

    def save(self, state: Any, *, step: int, force: bool = False, metrics: Any = None) -> bool:
        """Returns when the checkpoint is whole, so that a failure stops the run at once."""
        trained = split_frozen(state.train_state)[0]
        with jax.transfer_guard("allow"):
            if not _all_finite(trained.params):
                raise not_finite("weights are", step, self.workdir)
        try:
            super().save(
                state._replace(train_state=trained), step=step, force=True, metrics=metrics
            )
            self.wait_until_finished()
        except (OSError, ValueError) as error:
            raise UserError(
                f"Saving step {step} failed: {str(error).partition(' [')[0]}\n"
                f"{_last_good(self.workdir)} Free some space, and run the same command again."
            ) from None
        if self._stop.is_set():
            print(f"\nStopped on request, with step {step} saved. The same command resumes.")
            raise StoppedError(128 + signal.SIGTERM)
        return True

    def restore(self, state: Any, **options: Any) -> Any:
        if isinstance(state, kd.train.TrainState):
            raise UserError(
                "Use `eval.py`, with --follow to follow a run, to evaluate checkpoints."
            )
        trained, frozen = split_frozen(state.train_state)
        with _reading(self.workdir, self.latest_step):
            state = super().restore(state._replace(train_state=trained), **options)
        return state._replace(train_state=join_frozen(state.train_state, frozen))

    @contextlib.contextmanager
    def saving_on_sigterm(self) -> Iterator[None]:
        if jax.process_count() > 1 or threading.current_thread() is not threading.main_thread():
            yield
            return
        previous = signal.signal(signal.SIGTERM, lambda *_: self._stop.set())
        try:
            yield
        finally:
            signal.signal(signal.SIGTERM, previous)

    @functools.cached_property
    def _stop(self) -> threading.Event:
        return threading.Event()


@jax.jit
def _all_finite(tree: Any) -> jax.Array:
    return jnp.stack([jnp.isfinite(leaf).all() for leaf in jax.tree.leaves(tree)]).all()


def not_finite(what: str, step: int, workdir: epath.PathLike) -> UserError:
    return UserError(
        f"The {what} not finite at step {step}, so training has stopped. {_last_good(workdir)} "
        "Try a lower learning rate."
    )


def _last_good(workdir: epath.PathLike) -> str:
    steps = saved_steps(workdir)
    return f"The last good checkpoint is step {steps[-1]}." if steps else "Nothing was saved."


def saved_steps(workdir: epath.PathLike) -> list[int]:
    """Those whose checkpoint is whole. It creates nothing, unlike Orbax's manager."""
    folder = epath.Path(workdir) / "checkpoints"
    found = [(re.fullmatch(r"ckpt_(\d+)", p.name), p) for p in folder.glob("ckpt_*")]
    return sorted(int(m[1]) for m, path in found if m and ocp.utils.is_checkpoint_finalized(path))


def restore_params(workdir: epath.PathLike, step: int, shapes: Any) -> Any:
    """The trained weights alone, placed as `shapes` says."""
    item = {"params": shapes}
    restore_args = ocp.checkpoint_utils.construct_restore_args(item)
    args = ocp.args.PyTreeRestore(item, restore_args=restore_args, partial_restore=True)
    with _reading(workdir, step) as path:
        return ocp.PyTreeCheckpointer().restore(path / "default", args=args)["params"]


@contextlib.contextmanager
def _reading(workdir: epath.PathLike, step: int | None) -> Iterator[epath.Path]:
    path = epath.Path(workdir) / "checkpoints" / f"ckpt_{step}"
    try:
        yield path
    except Exception as error:  # Orbax wraps a failed read in a plain Exception.
        cause = str(error).partition("\n")[0][:300]
        raise UserError(
            f"Cannot read the checkpoint {path}: {cause}\nIf it is damaged, remove that folder to "
            "use the step before. If you changed the optimizer, change it back."
        ) from None
