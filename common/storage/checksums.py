"""Writes and verifies checksums of a folder's files, which Orbax and safetensors do not keep.

The checksum is CRC-32C, which detects any single flipped bit. Cloud Storage already keeps it for
each object, so neither writing nor verifying the list downloads the files.
"""

import base64
import json
import os
from collections.abc import Iterable

import fsspec
import google_crc32c
from etils import epath

from ..errors import UserError
from .files import is_remote, write_atomically
from .versions import read_versioned

FORMAT_VERSION = 1
NAME = "diffcanvas_checksums.json"


class DamagedError(UserError):
    pass


def write(folder: epath.Path, suffixes: tuple[str, ...] = ("",)) -> None:
    """Saves the checksums of the files, at any depth, whose names end in one of `suffixes`."""
    stored = _listing(folder)
    names = [name for name in stored if name.endswith(suffixes) and name != NAME]
    fields = {"format_version": FORMAT_VERSION, "crc32c": _checksums(folder, stored, names)}
    write_atomically(folder / NAME, json.dumps(fields, indent=1))


def verify(folder: epath.Path) -> None:
    """Raises if a listed file is missing or has changed. A folder without a list passes."""
    if not (folder / NAME).exists():
        return
    listed = read_versioned(
        folder / NAME, FORMAT_VERSION, lambda _, fields: dict(fields["crc32c"]), kind=DamagedError
    )
    stored = _listing(folder)
    if missing := listed.keys() - stored.keys():
        raise DamagedError(f"{folder} is damaged: {min(missing)} is missing.")
    for name, checksum in _checksums(folder, stored, listed).items():
        if checksum != listed[name]:
            raise DamagedError(f"{folder} is damaged: {name} has changed since it was saved.")


def _listing(folder: epath.Path) -> dict[str, str | None]:
    """Maps each file's relative path to its stored checksum, or to None if there is none."""
    if not is_remote(folder):
        paths = (os.path.join(root, name) for root, _, names in os.walk(folder) for name in names)
        return {os.path.relpath(path, folder): None for path in paths}
    system, root = fsspec.url_to_fs(str(folder))
    return {
        path.removeprefix(f"{root}/"): info.get("crc32c")
        for path, info in system.find(root, detail=True).items()
        if not path.endswith("/")  # An empty object that stands for a folder.
    }


def _checksums(
    folder: epath.Path, stored: dict[str, str | None], names: Iterable[str]
) -> dict[str, str]:
    return {name: stored[name] or _crc32c(folder / name) for name in sorted(names)}


def _crc32c(path: epath.Path) -> str:
    checksum = google_crc32c.Checksum()
    with path.open("rb") as file:
        while block := file.read(2**22):
            checksum.update(block)
    return base64.b64encode(checksum.digest()).decode()
