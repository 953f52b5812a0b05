"""A workdir's checkpoints: which there are, whether they are sound, and what they hold."""

import contextlib
import functools
import json
import re
import uuid
from collections.abc import Iterator
from typing import Any

import jax
import orbax.checkpoint as ocp
from etils import epath

from ..common.errors import UserError, first_line
from ..common.storage import buckets, checksums
from ..common.storage.files import write_atomically
from ..common.storage.versions import read_plain
from ..common.trees import differing, flatten, nest
from .migrations import checkpoints as migrations

type Shapes = dict[str, tuple[int, ...] | None]
type Sums = dict[str, list[float]]  # For each training figure, a sum and its number of terms.

PREFIX, ITEM = "ckpt", "default"  # The state of step 8 is in `checkpoints/ckpt_8/default`.
_SUMS = "interval.json"
_HISTORY = "saved_steps.json"
_AVERAGE = "/ema_params/"


class Checkpoints:
    """Reads checkpoints. Unlike Orbax's manager, it creates nothing and caches no listing."""

    def __init__(self, workdir: epath.Path) -> None:
        self.workdir, self.folder = workdir, workdir / "checkpoints"

    def path(self, step: int) -> epath.Path:
        return self.folder / f"{PREFIX}_{step}"

    def steps(self) -> list[int]:
        """Returns the steps whose save has ended, in order."""
        try:
            paths = list(self.folder.iterdir())
        except (FileNotFoundError, NotADirectoryError):
            return []
        found = [(re.fullmatch(rf"{PREFIX}_(\d+)", path.name), path) for path in paths]
        return sorted(int(match[1]) for match, path in found if match and _is_finished(path))

    def ever_saved(self) -> list[int]:
        """Returns the steps that were saved, including those that have been deleted since."""
        return read_plain(path) if (path := self.folder / _HISTORY).exists() else []

    def choose(self, step: int | None, alternative: str = "") -> int:
        """Returns `step` if it has a checkpoint. None stands for the latest."""
        if not (steps := self.steps()):
            raise UserError(f"{self.workdir} has no checkpoint. Train there first{alternative}.")
        if step not in (None, *steps):
            raise UserError(f"{self.workdir} has no checkpoint for step {step!r}; it has {steps}.")
        return steps[-1] if step is None else step

    def last_good(self) -> str:
        """Returns a sentence for an error message."""
        steps = self.steps()
        return f"The last good checkpoint is step {steps[-1]}." if steps else "Nothing was saved."

    def seal(self, step: int, sums: Sums) -> None:
        """Adds the logging interval's sums and the checksums to a step that Orbax has written."""
        write_atomically(self.path(step) / _SUMS, json.dumps(sums))
        checksums.write(self.path(step))
        earlier = [each for each in self.ever_saved() if each < step]
        write_atomically(self.folder / _HISTORY, json.dumps([*earlier, step]))

    def sums(self, step: int) -> Sums:
        path = self.path(step) / _SUMS
        return migrations.interval_sums(read_plain(path)) if path.exists() else {}

    def fault(self, step: int) -> str | None:
        """Says what is wrong with a step's files, if they do not match their checksums."""
        try:
            checksums.verify(self.path(step))
        except checksums.DamagedError as error:
            return str(error)
        return None

    def verify(self, step: int) -> None:
        if fault := self.fault(step):
            remedy = "Restore a copy"
            if earlier := [each for each in self.steps() if each < step]:
                remedy += f", pass --step={earlier[-1]}, or train again, which goes back by itself"
            raise UserError(f"{fault}\n{remedy}.")

    def set_aside(self, step: int) -> epath.Path:
        """Renames a checkpoint so that Orbax passes over it, and the step can be saved again."""
        return self.path(step).rename(self.folder / f"damaged_{step}.{uuid.uuid4().hex[:6]}")

    def mismatched(self, step: int, state: Any) -> set[str]:
        """Returns the fields of a `TrainState` of shapes whose arrays are not the stored ones."""
        stored = self._shapes(step)
        state = state.replace(
            collections=migrations.collections_as_stored(state.collections, stored)
        )
        return {name.partition("/")[0] for name in differing(stored, _array_shapes(state))}

    def restore_state(self, step: int, state: Any) -> Any:
        """Reads a whole `TrainState`. `state` gives the shapes and their placement."""
        stored = migrations.collections_as_stored(state.collections, self._shapes(step))
        with self._reading(step) as path:
            state = ocp.StandardCheckpointer().restore(path, state.replace(collections=stored))
        return state.replace(collections=migrations.collections_from_stored(state.collections))

    def restore(self, step: int, name: str, shapes: Any) -> Any:
        """Reads one part of the `TrainState`, such as `params`, placed as `shapes` says."""
        field, *keys = name.split("/")
        with self._reading(step) as path:
            checkpointer, item = ocp.PyTreeCheckpointer(), {field: shapes}
            if keys:  # A partial restore can leave out a dict's entries, but not a list's.
                stored = checkpointer.metadata(path).item_metadata.tree[field]
                item = {field: jax.tree.map(lambda _: ocp.PLACEHOLDER, stored)}
                functools.reduce(_child, keys[:-1], item[field])[keys[-1]] = shapes
            restore_args = ocp.checkpoint_utils.construct_restore_args(item)
            args = ocp.args.PyTreeRestore(item, restore_args=restore_args, partial_restore=True)
            return functools.reduce(_child, keys, checkpointer.restore(path, args=args)[field])

    def restore_weights(self, step: int, shapes: Any, *, ema: bool = False) -> Any:
        """Verifies a step, and reads its trained weights or their average.

        `kd.optim.ema_params` keeps the average somewhere in the optimizer's state. It is found by
        its name, so the caller need not have the run's optimizer.
        """
        self.verify(step)
        if not ema:
            return self.restore(step, "params", shapes)
        wanted = flatten(shapes)
        arrays = (name for name, shape in self._shapes(step).items() if shape is not None)
        split = (name.rpartition(_AVERAGE) for name in arrays)
        found = [(place, path) for place, _, path in split if place and path in wanted]
        if not (places := sorted({place for place, _ in found})):
            raise UserError(
                f"Step {step} of {self.workdir} has no average of its weights. To keep one, train "
                "with --cfg.ema_decay=0.999, or end the optimizer with kd.optim.ema_params."
            )
        if len(places) > 1:
            raise UserError(f"Step {step} of {self.workdir} has several averages: {places}.")
        averaged = {path: wanted.pop(path) for _, path in found}
        weights = flatten(self.restore(step, f"{places[0]}/ema_params", nest(averaged)))
        if wanted:  # `kd.optim.partial_updates` has neither trained these nor averaged them.
            weights |= flatten(self.restore(step, "params", nest(wanted)))
        return nest(weights)

    def _shapes(self, step: int) -> Shapes:
        with self._reading(step) as path:
            return _array_shapes(ocp.PyTreeCheckpointer().metadata(path).item_metadata.tree)

    @contextlib.contextmanager
    def _reading(self, step: int) -> Iterator[epath.Path]:
        path = self.path(step)
        try:
            with buckets.explaining(path):
                yield path / ITEM
        except buckets.BucketError:
            raise
        except Exception as error:  # Orbax wraps a failed read in a plain Exception.
            raise UserError(
                f"Cannot read the checkpoint {path}: {first_line(error)}\nIf it is damaged, remove "
                "that folder to use the step before."
            ) from None


def _is_finished(path: epath.Path) -> bool:
    try:
        return ocp.utils.is_checkpoint_finalized(path)
    except ValueError:  # A running job has just removed it.
        return False


def _array_shapes(tree: Any) -> Shapes:
    """Lists a tree's arrays by the paths that Orbax stores them under.

    An empty node is listed with None, since only that tells the state of AdamW from Adam's.
    """

    def childless(node: Any) -> bool:
        structure: Any = jax.tree.structure(node)
        return structure.num_nodes == 1

    return {
        jax.tree_util.keystr(path, simple=True, separator="/"): getattr(leaf, "shape", None)
        for path, leaf in jax.tree.leaves_with_path(tree, is_leaf=childless)
    }


def _child(node: Any, key: str) -> Any:
    return node[int(key) if isinstance(node, list | tuple) else key]
