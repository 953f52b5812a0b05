"""Random access to Bagz records, checked against their manifest if they have one."""

import bisect
import functools
import hashlib
import itertools
import os
import re
import weakref
from collections.abc import Iterator, Sequence
from typing import Any, Protocol

import numpy as np
from etils import epath

from ...common.errors import UserError
from ...common.limits import MAX_RECORD_BYTES, check_length
from ...common.phases import Phase
from ...common.shapes import Int
from ...common.storage import files
from ..conversations import ROLES, Turn
from ..examples import Examples
from ..task import Task
from . import manifest, records

_SCAN_CHUNK = 256
_LISTS = (records.ROLES, records.TEXTS, records.OTHER_ANSWERS, records.THOUGHT, records.ROW)

type Rows = Sequence[int] | Int[np.ndarray, "records"]  # Indices of records.


class Source(Protocol):
    @property
    def content(self) -> object:
        """A JSON value that identifies the record at each index."""

    def __getitem__(self, index: int) -> bytes: ...

    def where(self, index: int) -> str: ...


class EmptySplitError(UserError):
    pass


class BagzSource:
    """A Grain data source. It pickles without its open files, for worker processes.

    Args:
      path: a folder from `convert` or `generate`, a Bagz file, or `name@N.bagz`.
      split: which part of a folder to read.
    """

    def __init__(self, path: epath.PathLike, split: str = "train") -> None:
        path = files.reach(path)
        folder, listed = path.parent, None
        if path.is_dir():
            folder = path
            if not manifest.locate(folder, manifest.NAME).exists():
                raise UserError(
                    f"{folder} has no {manifest.NAME}. Make it with `diffcanvas convert` or "
                    "`diffcanvas generate`, or name a .bagz file."
                )
        if (listing := manifest.locate(folder, manifest.NAME)).exists():
            listed = manifest.read(listing)
        if listed and folder == path:
            names = [shard.name for shard in listed.splits[split]]
            if not listed.count(split):
                raise EmptySplitError(
                    f"The {split} split of {folder} is empty. Convert more rows, or change "
                    "--eval_fraction."
                )
        elif sharded := re.fullmatch(r"(.+)@(\d+)(\.bagz)?", path.name):
            names = manifest.shard_names(sharded[1], int(sharded[2]))
        else:
            names = [path.name]

        known = {shard.name: shard for shard in listed.shards} if listed else {}
        self.name = f"{path} ({split})" if folder == path else str(path)
        self.is_split = folder == path  # A bare file has no splits.
        self.paths = [manifest.locate(folder, name) for name in names]
        self._interleaved = all(name in known for name in names)
        self._local = [_checked_copy(path, known.get(path.name)) for path in self.paths]
        self._checksums = [known[name].sha256 for name in names] if self._interleaved else None
        self._ends = list(itertools.accumulate(map(len, self._readers)))
        if not len(self):
            raise UserError(f"{path} is empty: it has no records.")

    def __len__(self) -> int:
        return self._ends[-1] if self._ends else 0

    def __getitem__(self, index: int) -> bytes:
        if len(record := self._read(index)) > MAX_RECORD_BYTES:
            check_length(self.where(index), "record", len(record), MAX_RECORD_BYTES, "bytes")
        return record

    def where(self, index: int) -> str:
        shard, row = self._place(index)
        return f"{self.paths[shard]}, record {row}"

    @functools.cached_property
    def fingerprint(self) -> str:
        """A hash of the records in their order. It ignores path, sharding and compression."""
        if self._checksums is None:
            return self._hash_records()
        # Hashing millions of records takes a while, so the cache keeps the result for these shards.
        hashed = files.cached_array(
            "hashes", self._checksums, lambda: np.array(self._hash_records())
        )
        return str(hashed)

    @property
    def sources(self) -> list["BagzSource"]:
        """A mixture has several."""
        return [self]

    @property
    def content(self) -> object:
        return self._checksums or self.fingerprint

    def __repr__(self) -> str:
        return f"BagzSource({self.name!r})"

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_readers"}

    def _read(self, index: int) -> bytes:
        shard, row = self._place(index)
        try:
            return self._readers[shard][row]
        except (ValueError, RuntimeError, OSError, IndexError, MemoryError) as error:
            raise UserError(f"{self.where(index)}: the file is corrupt ({error}).") from None

    def _hash_records(self) -> str:
        digest = hashlib.sha256()
        with Phase("fingerprinting the data", len(self), "records") as phase:
            for index in phase.each(range(len(self))):
                digest.update(hashlib.sha256(self._read(index)).digest())
        return digest.hexdigest()[:16]

    def _place(self, index: int) -> tuple[int, int]:
        if not 0 <= index < self._ends[-1]:
            raise IndexError(f"{self.name} has no record {index}.")
        if self._interleaved:
            return index % len(self.paths), index // len(self.paths)
        shard = bisect.bisect_right(self._ends, index)
        return shard, index - (self._ends[shard - 1] if shard else 0)

    @functools.cached_property
    def _readers(self) -> list[Any]:
        bagz, readers = records.import_bagz(), list[Any]()
        weakref.finalize(self, readers.clear)  # Bagz prints a page about readers open at exit.
        for path, local in zip(self.paths, self._local, strict=True):
            try:
                readers.append(bagz.Reader(local, bagz.Reader.Options(max_parallelism=1)))
            except (ValueError, RuntimeError, OSError, IndexError) as error:
                hint = "" if path.suffix == ".bagz" else " `diffcanvas convert` makes a dataset."
                raise UserError(
                    f"{path} is cut short or is not a Bagz file ({error}).{hint}"
                ) from None
        return readers


def read_examples(source: Source, task: Task, indices: Rows) -> Examples:
    rows = []
    for index in map(int, indices):
        record = source[index]
        try:
            fields = records.parse(record, task.features, _LISTS)
            text, answer, roles, texts, others, thought, row = fields
            if (roles or texts) and (len(roles) != len(texts) or not set(roles) <= set(ROLES)):
                raise UserError(f"its {records.ROLES} do not give each earlier turn a role")
        except UserError as error:
            raise UserError(f"{source.where(index)}: {error}.") from None
        earlier = roles and tuple(map(Turn, roles, texts))
        rows.append((text, answer, earlier, others, "".join(thought), "".join(row)))
    inputs, answers, *lists = map(list, zip(*rows, strict=True)) if rows else [[]] * 6
    names = ("earlier", "other_answers", "thoughts", "rows")
    optional: Any = {name: each for name, each in zip(names, lists, strict=True) if any(each)}
    examples = Examples(inputs, answers, lambda i: source.where(int(indices[i])), **optional)
    task.check(examples)
    return examples


def scan(source: Source, task: Task, rows: Rows) -> Iterator[Examples]:
    """Yields the records at `rows` in order, as chunks of examples."""
    for start in range(0, len(rows), _SCAN_CHUNK):
        yield from read_examples(source, task, rows[start : start + _SCAN_CHUNK]).in_parts()


def _checked_copy(path: epath.Path, shard: manifest.Shard | None) -> str:
    """Returns a verified local path. A remote file is downloaded, as Bagz cannot read buckets."""
    if not path.exists():
        raise UserError(f"The data file {path} is missing.")
    stat = path.stat()
    if shard is None and not stat.length:
        raise UserError(f"The data file {path} is empty.")
    local = path
    if files.is_remote(path):
        version = f"{path} {stat.length} {stat.mtime} {shard}".encode()
        local = epath.Path(files.cache_folder()) / hashlib.sha256(version).hexdigest() / path.name
        if not local.exists():
            files.copy(path, local)
    if shard:
        manifest.verify(local, shard, name=path)
    return os.path.abspath(local)
