"""Streams examples into a dataset folder. The folder is updated atomically."""

import contextlib
import hashlib
import pathlib
import re
import tempfile
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
from etils import epath

from ...common.errors import UserError
from ...common.limits import MAX_RECORD_BYTES, check_length
from ...common.shapes import Int
from ...common.storage import files, lock
from ..examples import Examples
from ..task import Task
from . import manifest, records
from .manifest import Manifest, Shard

_MAX_SHARDS = 256  # Both splits' shards are open at once.
_OURS = re.compile(r"\.?((train|eval)(-\d{5}-of-\d{5})?\.bagz|manifest\.json)(\.[0-9a-f]{32})?")


def write_dataset(
    out: epath.PathLike,
    task: Task,
    chunks: Iterable[Examples],
    *,
    eval_fraction: float = 0.1,
    shards: int = 1,
    overwrite: bool = False,
    eval_chunks: Iterable[Examples] = (),
) -> Manifest:
    """Writes a dataset. Duplicates stay.

    The eval split has `eval_chunks`, the examples that are marked as held out, and a share of the
    others that `task.split_keys` chooses.
    """
    if not 0 <= eval_fraction <= 1:
        raise UserError(f"--eval_fraction must lie between 0 and 1, not {eval_fraction}.")
    if not 1 <= shards <= _MAX_SHARDS:
        raise UserError(f"--shards must lie between 1 and {_MAX_SHARDS}, not {shards}.")
    out = files.reach(out)
    if out.exists() and not out.is_dir():
        raise UserError(f"{out} is a file; --out names a folder.")
    names = {
        split: manifest.shard_names(split, shards) if shards > 1 else [f"{split}.bagz"]
        for split in ("train", "eval")
    }
    with _staging(out) as (scratch, check_lock):
        for name in (manifest.NAME, *names["train"], *names["eval"]):
            if (out / name).exists() and not overwrite:
                raise UserError(f"{out / name} exists. Pass --overwrite to replace the dataset.")
        parts = [(chunks, eval_fraction), (eval_chunks, 1)]
        digests, lists = _write_shards(scratch, names, task, parts)
        check_lock()
        splits: dict[str, list[Shard]] = {split: [] for split in names}
        for split in names:
            count = len(digests[split])
            for index, name in enumerate(names[split]):
                path, rows = epath.Path(scratch / name), len(range(index, count, shards))
                splits[split].append(Shard(name, rows, path.stat().length, manifest.checksum(path)))
                if files.is_remote(out):
                    files.copy(path, out / manifest.STAGING / name)
        written = Manifest([*task.features, *lists], splits, *_repeats(*digests.values()))
        check_lock()
        files.write_atomically(out / manifest.STAGING / manifest.NAME, written.to_json())
    return written


def _write_shards(
    folder: pathlib.Path,
    names: dict[str, list[str]],
    task: Task,
    parts: Iterable[tuple[Iterable[Examples], float]],
) -> tuple[dict[str, Int[np.ndarray, "records 2"]], list[str]]:
    """Writes each (chunks, eval fraction).

    Returns each split's hashes of the prompts and of the whole records, and the list features used.
    """
    digests, lists = {split: bytearray() for split in names}, set[str]()
    bagz = records.import_bagz()
    with contextlib.ExitStack() as stack:
        writers = {
            split: [stack.enter_context(bagz.Writer(folder / name)) for name in names[split]]
            for split in names
        }
        for chunk, fraction in ((chunk, share) for chunks, share in parts for chunk in chunks):
            held_out = (split_keys(task, chunk) >> np.uint64(11)) < fraction * 2**53
            held_out |= np.array(chunk.held_out or False)
            for i, split in enumerate(np.where(held_out, "eval", "train").tolist()):
                features = dict(
                    zip(task.features, (chunk.inputs[i], chunk.answers[i]), strict=True)
                )
                lists.update(extras := _lists(chunk, i))
                if len(record := records.serialize(features | extras)) > MAX_RECORD_BYTES:
                    check_length(chunk.where(i), "record", len(record), MAX_RECORD_BYTES, "bytes")
                writers[split][len(digests[split]) // 16 % len(writers[split])].write(record)
                prompt = repr(chunk.turns(i)) if records.ROLES in extras else chunk.inputs[i]
                for hashed in (prompt.encode(), record):
                    digests[split] += hashlib.blake2b(hashed, digest_size=8).digest()
    if not any(digests.values()):
        raise UserError("There is no good row to write.")
    return {
        split: np.frombuffer(digests[split], np.uint64).reshape(-1, 2) for split in names
    }, sorted(lists)


def split_keys(task: Task, chunk: Examples) -> Int[np.ndarray, "examples"]:
    """Hashes the first user turn, which keeps a conversation within one split."""
    inputs = chunk.inputs
    if chunk.earlier:
        turns = map(chunk.turns, range(len(chunk)))
        inputs = [next(turn.content for turn in each if turn.role == "user") for each in turns]
    return task.split_keys(inputs)


def _lists(chunk: Examples, index: int) -> dict[str, Any]:
    found: dict[str, Any] = {}
    if chunk.earlier and chunk.earlier[index]:
        found[records.ROLES], found[records.TEXTS] = zip(*chunk.earlier[index], strict=True)
    if chunk.other_answers and chunk.other_answers[index]:
        found[records.OTHER_ANSWERS] = chunk.other_answers[index]
    if chunk.thoughts and chunk.thoughts[index]:
        found[records.THOUGHT] = chunk.thoughts[index]
    if chunk.rows:
        found[records.ROW] = chunk.rows[index]
    return found


def _repeats(*splits: Int[np.ndarray, "records 2"]) -> tuple[int, int]:
    """Computes the manifest's `duplicates` and `in_both`."""
    whole = np.sort(np.concatenate([split[:, 1] for split in splits]))
    train, held_out = (np.unique(split[:, 0]) for split in splits)
    return int((whole[1:] == whole[:-1]).sum()), int(np.isin(held_out, train).sum())


@contextlib.contextmanager
def _staging(out: epath.Path) -> Iterator[tuple[pathlib.Path, lock.Check]]:
    """Yields a local folder for new shards, and the lock's check.

    On exit, the shards are committed if a manifest is staged.
    """
    with contextlib.ExitStack() as stack:
        stack.enter_context(files.folder_if_used(out))
        check_lock = stack.enter_context(lock.exclusive(out))
        _check_is_ours(out / manifest.STAGING)
        _commit_or_discard(out)

        @stack.callback
        def finish() -> None:
            check_lock()
            _commit_or_discard(out)

        remote = files.is_remote(out) and stack.enter_context(tempfile.TemporaryDirectory())
        scratch = pathlib.Path(remote or out / manifest.STAGING)
        scratch.mkdir(exist_ok=True)
        yield scratch, check_lock


def _check_is_ours(staged: epath.Path) -> None:
    """Refuses a staging folder that holds foreign files, since the folder will be deleted."""
    linked = not files.is_remote(staged) and pathlib.Path(staged).is_symlink()
    if linked or (
        staged.exists()
        and not (staged.is_dir() and all(_OURS.fullmatch(p.name) for p in staged.iterdir()))
    ):
        raise UserError(f"{staged} is not one that diffcanvas made. Move it, or use another --out.")


def _commit_or_discard(out: epath.Path) -> None:
    """Moves a complete staged dataset into place, and drops an incomplete one."""
    staged = out / manifest.STAGING
    if (staged / manifest.NAME).exists():
        new = {shard.name for shard in manifest.read(staged / manifest.NAME).shards}
        for name in new:
            if (staged / name).exists():
                files.move(staged / name, out / name)
        with contextlib.suppress(FileNotFoundError, UserError):
            old = {shard.name for shard in manifest.read(out / manifest.NAME).shards}
            for path in out.iterdir():
                if path.name in old - new:
                    path.unlink()
        files.move(staged / manifest.NAME, out / manifest.NAME)
    if staged.exists():
        staged.rmtree()
