"""Streams examples into a dataset folder, which changes all at once or not at all."""

import contextlib
import hashlib
import pathlib
import tempfile
from collections.abc import Iterable, Iterator

import numpy as np
from etils import epath

from ..common import files, lock
from ..common.errors import UserError
from ..common.limits import MAX_RECORD_BYTES, check_length
from . import manifest, records
from .manifest import Manifest, Shard
from .task import Examples, Task

_MAX_SHARDS = 256  # Both splits' shards are open at once.


def write_dataset(
    out: epath.PathLike,
    task: Task,
    chunks: Iterable[Examples],
    *,
    eval_fraction: float = 0.1,
    shards: int = 1,
    overwrite: bool = False,
) -> Manifest:
    """Splits by `task.split_keys`. Duplicates are counted and kept, all on one side."""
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
    with _staging(out) as scratch:
        for name in (manifest.NAME, *names["train"], *names["eval"]):
            if (out / name).exists() and not overwrite:
                raise UserError(f"{out / name} exists. Pass --overwrite to replace the dataset.")
        counts, duplicates = _write_shards(scratch, names, task, chunks, eval_fraction)
        splits: dict[str, list[Shard]] = {split: [] for split in names}
        for split, count in counts.items():
            for index, name in enumerate(names[split]):
                path, rows = epath.Path(scratch / name), len(range(index, count, shards))
                splits[split].append(Shard(name, rows, path.stat().length, manifest.checksum(path)))
                if files.is_remote(out):
                    files.copy(path, out / manifest.STAGING / name)
        written = Manifest(list(task.features), splits, duplicates)
        files.write_atomically(out / manifest.STAGING / manifest.NAME, written.to_json())
    return written


def _write_shards(
    folder: pathlib.Path,
    names: dict[str, list[str]],
    task: Task,
    chunks: Iterable[Examples],
    eval_fraction: float,
) -> tuple[dict[str, int], int]:
    counts, digests = dict.fromkeys(names, 0), bytearray()
    bagz, (input_name, answer_name) = records.import_bagz(), task.features
    with contextlib.ExitStack() as stack:
        writers = {
            split: [stack.enter_context(bagz.Writer(folder / name)) for name in names[split]]
            for split in names
        }
        for chunk in chunks:
            held_out = (task.split_keys(chunk.inputs) >> np.uint64(11)) < eval_fraction * 2**53
            for i, split in enumerate(np.where(held_out, "eval", "train").tolist()):
                text = chunk.inputs[i]
                record = records.serialize({input_name: text, answer_name: chunk.answers[i]})
                if len(record) > MAX_RECORD_BYTES:
                    check_length(chunk.where(i), "record", len(record), MAX_RECORD_BYTES, "bytes")
                writers[split][counts[split] % len(writers[split])].write(record)
                counts[split] += 1
                digests += hashlib.blake2b(text.encode(), digest_size=8).digest()
    if not digests:
        raise UserError("There is no good row to write.")
    ordered = np.sort(np.frombuffer(digests, np.uint64))
    return counts, int((ordered[1:] == ordered[:-1]).sum())


@contextlib.contextmanager
def _staging(out: epath.Path) -> Iterator[pathlib.Path]:
    """A local folder for new shards. On the way out, a staged manifest takes effect."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(files.folder_if_used(out))
        stack.enter_context(lock.exclusive(out))
        _settle(out)
        stack.callback(_settle, out)
        remote = files.is_remote(out) and stack.enter_context(tempfile.TemporaryDirectory())
        scratch = pathlib.Path(remote or out / manifest.STAGING)
        scratch.mkdir(exist_ok=True)
        yield scratch


def _settle(out: epath.Path) -> None:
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
