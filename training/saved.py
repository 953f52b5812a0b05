"""The checkpoints in a workdir: which there are, whether they are sound, and what they hold."""

import contextlib
import functools
import re
import uuid
from collections.abc import Iterator
from typing import Any

import jax
import orbax.checkpoint as ocp
from etils import epath

from ..common import buckets, checksums
from ..common.errors import UserError, first_line

type Shapes = dict[str, tuple[int, ...] | None]


def folder_of(workdir: epath.PathLike, step: int | None) -> epath.Path:
    return epath.Path(workdir) / "checkpoints" / f"ckpt_{step}"


def saved_steps(workdir: epath.PathLike) -> list[int]:
    """Those whose save ended. It creates nothing, unlike Orbax's manager."""
    try:
        paths = list(folder_of(workdir, 0).parent.iterdir())
    except (FileNotFoundError, NotADirectoryError):
        return []
    found = [(re.fullmatch(r"ckpt_(\d+)", path.name), path) for path in paths]
    return sorted(int(m[1]) for m, path in found if m and _is_finished(path))


def choose_saved(workdir: epath.PathLike, step: int | None, alternative: str = "") -> int:
    """`step`, or the latest, if it has a checkpoint."""
    if not (steps := saved_steps(workdir)):
        raise UserError(f"{workdir} has no checkpoint. Train there first{alternative}.")
    if step not in (None, *steps):
        raise UserError(f"{workdir} has no checkpoint for step {step!r}; it has {steps}.")
    return steps[-1] if step is None else step


def _is_finished(path: epath.Path) -> bool:
    try:
        return ocp.utils.is_checkpoint_finalized(path)
    except ValueError:  # A running job has just removed it.
        return False


def verify(workdir: epath.PathLike, step: int) -> None:
    try:
        checksums.verify(folder_of(workdir, step))
    except checksums.DamagedError as error:
        earlier = [each for each in saved_steps(workdir) if each < step]
        remedy = (
            earlier and f", pass --step={earlier[-1]}, or train again, which goes back by itself"
        )
        raise UserError(f"{error}\nRestore a copy{remedy or ''}.") from None


def set_aside(workdir: epath.PathLike, step: int) -> epath.Path:
    """Under a name that Orbax passes over, so that the step can be saved again."""
    folder = folder_of(workdir, step)
    return folder.rename(folder.with_name(f"damaged_{step}.{uuid.uuid4().hex[:6]}"))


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
    with reading(workdir, step) as path:
        return array_shapes(ocp.PyTreeCheckpointer().metadata(path / "default").item_metadata.tree)


def restore_part(workdir: epath.PathLike, step: int, name: str, shapes: Any) -> Any:
    """What lies at one of `stored_shapes`' paths in the `TrainState`, placed as `shapes` says."""
    field, *keys = name.split("/")
    with reading(workdir, step) as path:
        checkpointer, item = ocp.PyTreeCheckpointer(), {field: shapes}
        if keys:  # A partial restore can leave out a dict's entries, but not a list's.
            stored = checkpointer.metadata(path / "default").item_metadata.tree[field]
            item = {field: jax.tree.map(lambda _: ocp.PLACEHOLDER, stored)}
            parent = functools.reduce(_child, keys[:-1], item[field])
            parent[keys[-1]] = shapes
        restore_args = ocp.checkpoint_utils.construct_restore_args(item)
        args = ocp.args.PyTreeRestore(item, restore_args=restore_args, partial_restore=True)
        return functools.reduce(
            _child, keys, checkpointer.restore(path / "default", args=args)[field]
        )


def _child(node: Any, key: str) -> Any:
    return node[int(key) if isinstance(node, list | tuple) else key]


@contextlib.contextmanager
def reading(workdir: epath.PathLike, step: int | None) -> Iterator[epath.Path]:
    path = folder_of(workdir, step)
    try:
        with buckets.explaining(path):
            yield path
    except buckets.BucketError:
        raise
    except Exception as error:  # Orbax wraps a failed read in a plain Exception.
        raise UserError(
            f"Cannot read the checkpoint {path}: {first_line(error)}\nIf it is damaged, remove "
            "that folder to use the step before."
        ) from None
