"""A dataset folder's `manifest.json`: what it holds, and the checksums that Bagz lacks."""

import dataclasses
import hashlib
import json
from typing import Any

from etils import epath

from ...common.errors import UserError
from ...common.storage.versions import read_versioned

FORMAT_VERSION = 2
NAME = "manifest.json"
STAGING = ".staging"
"""New files are written here. Once it has a manifest, readers use it until the files are moved."""


@dataclasses.dataclass(frozen=True)
class Shard:
    name: str
    count: int
    bytes: int
    sha256: str


@dataclasses.dataclass(frozen=True)
class Manifest:
    """Lists a dataset's shards. With `n` shards, record `i` is record `i // n` of shard `i % n`.

    Attributes:
      features: the task's two features, and then any list features that some records have.
      duplicates: the number of records that repeat an earlier record.
      in_both: the number of distinct prompts that appear in both splits.
    """

    features: list[str]
    splits: dict[str, list[Shard]]
    duplicates: int = 0
    in_both: int = 0

    def count(self, split: str) -> int:
        return sum(shard.count for shard in self.splits[split])

    @property
    def shards(self) -> list[Shard]:
        return [shard for shards in self.splits.values() for shard in shards]

    def to_json(self) -> str:
        fields = dataclasses.asdict(self)
        fields["splits"] = {
            split: {"count": self.count(split), "shards": shards}
            for split, shards in fields["splits"].items()
        }
        return json.dumps({"format_version": FORMAT_VERSION} | fields, indent=2)


def read(path: epath.Path) -> Manifest:
    def parse(version: int, fields: dict[str, Any]) -> Manifest:
        splits = fields.pop("splits")
        shards = {name: [Shard(**s) for s in splits[name]["shards"]] for name in ("train", "eval")}
        return Manifest(splits=shards, **fields)

    return read_versioned(path, FORMAT_VERSION, parse, "Convert the data again.")


def locate(folder: epath.Path, name: str) -> epath.Path:
    """Returns the path of a dataset's file, which is still staged if its writer was killed."""
    staged = folder / STAGING
    return staged / name if (staged / NAME).exists() and (staged / name).exists() else folder / name


def checksum(local: epath.Path) -> str:
    with open(local, "rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def verify(path: epath.Path, shard: Shard, *, name: epath.Path) -> None:
    remedy = "Restore it, or convert the data again."
    if (size := path.stat().length) != shard.bytes:
        state = "is empty" if size == 0 else f"has {size:,} bytes"
        raise UserError(f"{name} {state}; its manifest lists {shard.bytes:,} bytes. {remedy}")
    if checksum(path) != shard.sha256:
        raise UserError(f"{name} is corrupt: its checksum is not the manifest's. {remedy}")


def shard_names(stem: str, count: int) -> list[str]:
    """Returns the file names that Bagz's `stem@count.bagz` stands for."""
    return [f"{stem}-{i:05}-of-{count:05}.bagz" for i in range(count)]
