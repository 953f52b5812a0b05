"""Saves checkpoints: at an interval, at the last step and on SIGTERM."""

import dataclasses
import signal
import threading
from collections.abc import Collection
from typing import Any, Self

import jax
import jax.numpy as jnp
import orbax.checkpoint as ocp
from jax import Array
from jax.experimental import multihost_utils
from kauldron import kd
from orbax.checkpoint import checkpoint_managers as policies

from ..common.errors import UserError, first_line
from ..common.ranges import Count, Whole, check_fields, check_value
from ..common.shapes import Bool
from ..common.storage import buckets
from ..common.storage.files import is_remote
from ..workdir import checkpoints
from ..workdir.best import Ranking, check_mode
from ..workdir.folder import Workdir
from ..workdir.record import Record
from .step.train_step import split_frozen


@dataclasses.dataclass(frozen=True, eq=True, kw_only=True)
class Checkpointer(kd.ckpts.Checkpointer):
    """Says which steps to save and to keep, with Kauldron's fields.

    Attributes:
      best_metric_path, best_mode: see `Ranking`. With a path, its evaluator scores every saved
        step, and the best step is kept beside the latest.
      last_step: is saved whatever the interval.
    """

    best_mode: str | None = None  # type: ignore[assignment]
    last_step: int = kd.utils.config_util.ROOT_CFG_REF.num_train_steps

    def __post_init__(self) -> None:
        optional = Count | None
        check_fields(self, save_interval_steps=Count, max_to_keep=optional, keep_period=optional)
        steps = self.save_on_steps or ()
        if not isinstance(steps, Collection):
            raise UserError(f"Checkpointer.save_on_steps must be a list of steps, not {steps!r}.")
        for step in steps:
            check_value("Each of Checkpointer.save_on_steps", step, Whole)
        check_mode(self.best_mode)

    def ranking(self, workdir: Workdir) -> Ranking:
        path = self.best_metric_path
        return Ranking(workdir, str(path) if path else None, self.best_mode)

    def is_due(self, step: int) -> bool:
        regular = step > 0 and step % self.save_interval_steps == 0
        return regular or step == self.last_step or step in (self.save_on_steps or ())

    def manager(self, workdir: Workdir) -> ocp.CheckpointManager:
        kept: list[Any] = [self.preservation_policy or policies.LatestN(self.max_to_keep)]
        if self.best_metric_path:
            kept.append(self.ranking(workdir))
        if self.keep_period:
            kept.append(policies.EveryNSteps(self.keep_period))
        if self.keep_time_interval:
            kept.append(policies.EveryNSeconds(int(self.keep_time_interval.total_seconds())))
        options = ocp.CheckpointManagerOptions(
            step_prefix=checkpoints.PREFIX,
            preservation_policy=policies.AnyPreservationPolicy(kept),
            lightweight_initialize=self.lightweight_initialize,
            multiprocessing_options=self.multiprocessing_options,
            async_options=ocp.AsyncOptions(timeout_secs=30 * 60),
            # As in Kauldron, other users cannot read them. A bucket's client refuses any mode.
            file_options=ocp.options.FileOptions(
                path_permission_mode=None if is_remote(workdir.path) else 0o770
            ),
        )
        return ocp.CheckpointManager(workdir.checkpoints.folder, options=options)


class Saver:
    """Saves one job's checkpoints. Inside its `with` block, SIGTERM asks for a save and a stop.

    Args:
      resumed: the step that the job starts from, which is already saved.
    """

    def __init__(self, checkpointer: Checkpointer, workdir: Workdir, resumed: int | None) -> None:
        self._checkpointer, self._workdir, self._resumed = checkpointer, workdir, resumed
        self._stopping = False
        # With several processes, JAX's runtime takes the signal.
        is_main = threading.current_thread() is threading.main_thread()
        self._handles_signal = is_main and jax.process_count() == 1

    def __enter__(self) -> Self:
        self._manager = self._checkpointer.manager(self._workdir)
        if self._handles_signal:
            self._previous = signal.signal(signal.SIGTERM, self._ask_to_stop)
        return self

    def __exit__(self, *_: object) -> None:
        if self._handles_signal:
            signal.signal(signal.SIGTERM, self._previous)

    def should_save(self, step: int) -> bool:
        if jax.process_count() > 1 and multihost_utils.reached_preemption_sync_point(step):
            self._stopping = True  # All processes get here at the same step.
        return step != self._resumed and (self._checkpointer.is_due(step) or self._stopping)

    def save(
        self, state: kd.train.TrainState, step: int, sums: checkpoints.Sums, record: Record
    ) -> None:
        """Returns when the checkpoint is whole, so that a failure stops the run at once."""
        trained, stored = split_frozen(state)[0], self._workdir.checkpoints
        if not _all_finite(trained.params):
            raise not_finite("weights are", step, self._workdir)
        try:
            with buckets.explaining(self._workdir.path):
                self._workdir.write_record(record)
                items = {checkpoints.ITEM: ocp.args.StandardSave(trained)}
                self._manager.save(step, args=ocp.args.Composite(**items), force=True)
                self._manager.wait_until_finished()
                if self._workdir.may_write():
                    stored.seal(step, sums)
        except UserError as error:
            raise UserError(f"Saving step {step} failed. {error}") from None
        except (OSError, ValueError) as error:
            raise UserError(
                f"Saving step {step} failed: {first_line(error)}\n"
                f"{stored.last_good()} Free some space, and run the same command again."
            ) from None
        if self._stopping:
            print(f"\nStopped on request, with step {step} saved. The same command resumes.")
            raise SystemExit(128 + signal.SIGTERM)

    def _ask_to_stop(self, *_: object) -> None:
        self._stopping = True


@jax.jit
def _all_finite(tree: Any) -> Bool[Array, ""]:
    return jnp.stack([jnp.isfinite(leaf).all() for leaf in jax.tree.leaves(tree)]).all()


def not_finite(what: str, step: int, workdir: Workdir) -> UserError:
    return UserError(
        f"The {what} not finite at step {step}, so training has stopped. "
        f"{workdir.checkpoints.last_good()} Try a lower learning rate."
    )
