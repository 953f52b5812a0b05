"""Saving and resuming: at the last step and on SIGTERM too, and never frozen or broken weights."""

import contextlib
import dataclasses
import functools
import signal
import threading
from collections.abc import Callable, Collection, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
from etils import epath
from jax import Array
from jax.experimental import multihost_utils
from kauldron import kd
from kauldron.utils import config_util
from orbax.checkpoint import checkpoint_managers as policies

from ..common import buckets, checksums
from ..common.errors import UserError, first_line
from ..common.files import is_remote, write_atomically
from ..common.ranges import Count, Whole, check_fields, check_value
from ..common.shapes import Bool
from . import migrations
from .best import Ranking
from .saved import folder_of, reading, saved_steps, stored_shapes, verify
from .step import join_frozen, split_frozen


class StoppedError(SystemExit):
    """The run saved and stopped on request. Its exit status is the usual one for SIGTERM."""


@dataclasses.dataclass(frozen=True, eq=True, kw_only=True)
class Checkpointer(kd.ckpts.Checkpointer):
    """Kauldron's, with its fields. `last_step` is saved whatever the interval.

    Attributes:
      best_metric_path, best_mode: see `Ranking`. With a path, its evaluator scores every saved
        step, and the best is kept beside the latest.
    """

    best_mode: str | None = None  # type: ignore[assignment]
    last_step: int = config_util.ROOT_CFG_REF.num_train_steps

    def __post_init__(self) -> None:
        optional = Count | None
        check_fields(self, save_interval_steps=Count, max_to_keep=optional, keep_period=optional)
        steps = self.save_on_steps or ()
        if not isinstance(steps, Collection):
            raise UserError(f"Checkpointer.save_on_steps must be a list of steps, not {steps!r}.")
        for step in steps:
            check_value("Each of Checkpointer.save_on_steps", step, Whole)
        if self.best_mode not in (None, "min", "max"):
            raise UserError(f"Checkpointer.best_mode must be min or max, not {self.best_mode!r}.")

    @property
    def ranking(self) -> Ranking:
        path = self.best_metric_path
        return Ranking(self.workdir, str(path) if path else None, self.best_mode)

    def is_due(self, step: int) -> bool:
        regular = step > 0 and step % self.save_interval_steps == 0
        return regular or step == self.last_step or step in (self.save_on_steps or ())

    def should_save(self, step: int) -> bool:
        if jax.process_count() > 1 and multihost_utils.reached_preemption_sync_point(step):
            self._stop.set()  # JAX's runtime takes the signal, and all processes agree on a step.
        return step != self.latest_step and (self.is_due(step) or self._stop.is_set())

    def save(self, state: Any, *, step: int, force: bool = False, metrics: Any = None) -> bool:
        """Returns when the checkpoint is whole, so that a failure stops the run at once."""
        trained = split_frozen(state.train_state)[0]
        with jax.transfer_guard("allow"):
            if not _all_finite(trained.params):
                raise not_finite("weights are", step, self.workdir)
        try:
            with buckets.explaining(self.workdir):
                super().save(
                    state._replace(train_state=trained), step=step, force=True, metrics=metrics
                )
                self.wait_until_finished()
                if jax.process_index() == 0:
                    for name, text in self._beside.items():
                        write_atomically(folder_of(self.workdir, step) / name, text())
                    checksums.write(folder_of(self.workdir, step))
        except buckets.BucketError as error:
            raise UserError(f"Saving step {step} failed. {error}") from None
        except (OSError, ValueError) as error:
            raise UserError(
                f"Saving step {step} failed: {first_line(error)}\n"
                f"{_last_good(self.workdir)} Free some space, and run the same command again."
            ) from None
        while self._after_save:
            self._after_save.pop()()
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
        step = options.get("step", -1)
        step = self.latest_step if step == -1 else step
        if step is not None and step not in self._verified:
            verify(self.workdir, step)
        old = step is not None and migrations.lacks_prompt_lengths(
            stored_shapes(self.workdir, step)
        )
        trained = migrations.without_prompt_lengths(trained) if old else trained
        with reading(self.workdir, step):
            state = super().restore(state._replace(train_state=trained), **options)
        trained = migrations.with_prompt_lengths(state.train_state) if old else state.train_state
        return state._replace(train_state=join_frozen(trained, frozen))

    def last_good_step(self) -> tuple[int | None, dict[int, str]]:
        """The step to resume from, and what is wrong with each later one. Process 0 decides."""
        good, faults = -1, {}
        for step in reversed(saved_steps(self.workdir)) if jax.process_index() == 0 else ():
            try:
                checksums.verify(folder_of(self.workdir, step))
            except checksums.DamagedError as error:
                faults[step] = str(error)
            else:
                good = step
                break
        if faults and good < 0:
            raise UserError(
                f"{faults[max(faults)]}\nThere is no good checkpoint before it. Restore a copy, or "
                "start again in a new --cfg.workdir."
            )
        self._verified.add(good := int(multihost_utils.broadcast_one_to_all(np.int32(good))))
        return None if good < 0 else good, faults

    def after_next_save(self, action: Callable[[], None]) -> None:
        self._after_save[:] = [action]

    def save_beside(self, name: str, text: Callable[[], str]) -> None:
        """Every later checkpoint gets a file of this name."""
        self._beside[name] = text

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
    def _ckpt_mgr(self) -> Any:
        unranked: dict[str, Any] = {"best_metric_path": None, "best_mode": "max"}
        manager = kd.ckpts.Checkpointer._ckpt_mgr.func(dataclasses.replace(self, **unranked))
        changes: dict[str, Any] = {}
        if is_remote(self.workdir):  # Kauldron sets a permission mode, which their clients refuse.
            changes["file_options"] = ocp.options.FileOptions()
        if self.best_metric_path:
            changes |= dict.fromkeys(("max_to_keep", "keep_period", "keep_time_interval"))
            changes["preservation_policy"] = policies.AnyPreservationPolicy(self._policies())
        return dataclasses.replace(manager, options=dataclasses.replace(manager.options, **changes))

    def _policies(self) -> list[Any]:
        if self.preservation_policy:
            return [self.ranking, self.preservation_policy]
        kept = [self.ranking, policies.LatestN(self.max_to_keep)]
        if self.keep_period:
            kept.append(policies.EveryNSteps(self.keep_period))
        if self.keep_time_interval:
            kept.append(policies.EveryNSeconds(int(self.keep_time_interval.total_seconds())))
        return kept

    @functools.cached_property
    def _beside(self) -> dict[str, Callable[[], str]]:
        return {}

    @functools.cached_property
    def _verified(self) -> set[int]:
        return set()

    @functools.cached_property
    def _stop(self) -> threading.Event:
        return threading.Event()

    @functools.cached_property
    def _after_save(self) -> list[Callable[[], None]]:
        return []


@jax.jit
def _all_finite(tree: Any) -> Bool[Array, ""]:
    return jnp.stack([jnp.isfinite(leaf).all() for leaf in jax.tree.leaves(tree)]).all()


def not_finite(what: str, step: int, workdir: epath.PathLike) -> UserError:
    return UserError(
        f"The {what} not finite at step {step}, so training has stopped. {_last_good(workdir)} "
        "Try a lower learning rate."
    )


def _last_good(workdir: epath.PathLike) -> str:
    steps = saved_steps(workdir)
    return f"The last good checkpoint is step {steps[-1]}." if steps else "Nothing was saved."
