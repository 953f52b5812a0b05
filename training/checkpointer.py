"""Checkpoints: at the last step and on SIGTERM too, and never of frozen or broken weights."""

import contextlib
import dataclasses
import functools
import re
import signal
import threading
from collections.abc import Callable, Collection, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import orbax.checkpoint as ocp
from etils import epath
from jax import Array
from jax.experimental import multihost_utils
from kauldron import kd
from kauldron.utils import config_util

from ..common.errors import UserError
from ..common.ranges import Count, Whole, check_fields, check_value
from ..common.shapes import Bool
from . import migrations
from .step import join_frozen, split_frozen

type Shapes = dict[str, tuple[int, ...] | None]


class StoppedError(SystemExit):
    """The run saved and stopped on request. Its exit status is the usual one for SIGTERM."""


@dataclasses.dataclass(frozen=True, eq=True, kw_only=True)
class Checkpointer(kd.ckpts.Checkpointer):
    """Kauldron's, with its fields. `last_step` is saved whatever the interval."""

    last_step: int = config_util.ROOT_CFG_REF.num_train_steps

    def __post_init__(self) -> None:
        optional = Count | None
        check_fields(self, save_interval_steps=Count, max_to_keep=optional, keep_period=optional)
        steps = self.save_on_steps or ()
        if not isinstance(steps, Collection):
            raise UserError(f"Checkpointer.save_on_steps must be a list of steps, not {steps!r}.")
        for step in steps:
            check_value("Each of Checkpointer.save_on_steps", step, Whole)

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
        old = step is not None and migrations.lacks_prompt_lengths(
            stored_shapes(self.workdir, step)
        )
        trained = migrations.without_prompt_lengths(trained) if old else trained
        with _reading(self.workdir, step):
            state = super().restore(state._replace(train_state=trained), **options)
        trained = migrations.with_prompt_lengths(state.train_state) if old else state.train_state
        return state._replace(train_state=join_frozen(trained, frozen))

    def after_next_save(self, action: Callable[[], None]) -> None:
        self._after_save[:] = [action]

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


def saved_steps(workdir: epath.PathLike) -> list[int]:
    """Those whose checkpoint is whole. It creates nothing, unlike Orbax's manager."""
    folder = epath.Path(workdir) / "checkpoints"
    found = [(re.fullmatch(r"ckpt_(\d+)", p.name), p) for p in folder.glob("ckpt_*")]
    return sorted(int(m[1]) for m, path in found if m and ocp.utils.is_checkpoint_finalized(path))


def array_shapes(tree: Any) -> Shapes:
    """By the paths that Orbax stores them under.

    An empty node is listed with None: it is all that tells the state of AdamW from Adam's.
    """

    def childless(node: Any) -> bool:
        structure: Any = jax.tree.structure(node)
        return structure.num_nodes == 1

    return {
        jax.tree_util.keystr(path, simple=True, separator="/"): getattr(leaf, "shape", None)
        for path, leaf in jax.tree.leaves_with_path(tree, is_leaf=childless)
    }


def stored_shapes(workdir: epath.PathLike, step: int) -> Shapes:
    with _reading(workdir, step) as path:
        return array_shapes(ocp.PyTreeCheckpointer().metadata(path / "default").item_metadata.tree)


def restore_part(workdir: epath.PathLike, step: int, name: str, shapes: Any) -> Any:
    """One field of the saved `TrainState`, placed as `shapes` says."""
    item = {name: shapes}
    restore_args = ocp.checkpoint_utils.construct_restore_args(item)
    args = ocp.args.PyTreeRestore(item, restore_args=restore_args, partial_restore=True)
    with _reading(workdir, step) as path:
        return ocp.PyTreeCheckpointer().restore(path / "default", args=args)[name]


@contextlib.contextmanager
def _reading(workdir: epath.PathLike, step: int | None) -> Iterator[epath.Path]:
    path = epath.Path(workdir) / "checkpoints" / f"ckpt_{step}"
    try:
        yield path
    except Exception as error:  # Orbax wraps a failed read in a plain Exception.
        cause = str(error).partition("\n")[0][:300]
        raise UserError(
            f"Cannot read the checkpoint {path}: {cause}\nIf it is damaged, remove that folder to "
            "use the step before."
        ) from None
