"""Paths that may be local or in a bucket."""

import contextlib
import glob
import hashlib
import json
import os
import pathlib
import shutil
import uuid
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import fsspec
import numpy as np
from etils import epath

from . import buckets

buckets.choose_client()


def is_remote(path: epath.PathLike) -> bool:
    return "://" in str(path)


def absolute(path: epath.PathLike) -> str:
    """Makes a local path absolute, and leaves a remote path unchanged."""
    return str(path) if is_remote(path) else os.path.abspath(path)


def reach(place: epath.PathLike) -> epath.Path:
    """Converts a user's path to a `Path`, after checking that any bucket in it is readable."""
    buckets.require(place)
    return epath.Path(place)


def matching(folder: epath.PathLike, pattern: str) -> list[epath.Path]:
    """Lists a folder by a pattern. `Path.glob` would take a `[` or `*` in its name for one too."""
    return list(epath.Path(glob.escape(os.fspath(folder))).glob(pattern))


def read_range(path: epath.Path, start: int, size: int) -> bytes:
    """Reads only the given bytes. Opening a file in a bucket would read ahead by megabytes."""
    if is_remote(path):
        system, name = fsspec.url_to_fs(str(path))
        return system.cat_file(name, start, start + size)
    with open(path, "rb") as file:
        file.seek(start)
        return file.read(size)


def cache_folder() -> pathlib.Path:
    """Returns the folder for generated data and copies of remote data. It is safe to delete."""
    root = os.environ.get("XDG_CACHE_HOME") or pathlib.Path.home() / ".cache"
    return pathlib.Path(root) / "diffcanvas"


def cached_array(kind: str, key: Any, compute: Callable[[], np.ndarray]) -> np.ndarray:
    """Computes an array once for each `key`, a JSON value, and keeps it in the cache folder."""
    path = _in_cache(kind, key)
    with contextlib.suppress(OSError, ValueError, EOFError):
        return np.load(path)
    array = compute()
    with contextlib.suppress(OSError), _replacing(path) as partial, open(partial, "wb") as file:
        np.save(file, array)
    return array


def cached_file(kind: str, key: Any, blocks: Callable[[], Iterable[bytes]]) -> pathlib.Path:
    """Does the same for data that may not fit in memory, and returns its file."""
    if not (path := _in_cache(kind, key)).exists():
        with _replacing(path) as partial, open(partial, "wb") as file:
            file.writelines(blocks())
    return path


def _in_cache(kind: str, key: Any) -> pathlib.Path:
    return cache_folder() / kind / hashlib.sha256(json.dumps(key).encode()).hexdigest()


@contextlib.contextmanager
def folder_if_used(folder: epath.Path) -> Iterator[None]:
    """Creates a folder and its parents. On exit, it removes the new ones that are still empty."""
    if is_remote(folder):  # A bucket has no folders to make.
        yield
        return
    made = [path for path in (folder, *folder.parents) if not path.exists()]
    folder.mkdir(parents=True, exist_ok=True)
    try:
        yield
    finally:
        for path in made:
            with contextlib.suppress(OSError):  # Another job may be using it by now.
                if not any(path.iterdir()):
                    path.rmdir()


def write_atomically(path: epath.PathLike, content: str | bytes) -> None:
    data = content.encode() if isinstance(content, str) else content
    if is_remote(path):  # Writing an object to a bucket is already atomic.
        system, name = fsspec.url_to_fs(str(path))
        with buckets.explaining(path):
            system.pipe_file(name, data)
        return
    with _replacing(path) as partial:
        partial.write_bytes(data)


def write_lines(path: epath.PathLike, rows: Iterable[Any]) -> None:
    """Writes rows atomically as JSON Lines."""
    write_atomically(path, "".join(json.dumps(row) + "\n" for row in rows))


def copy(source: epath.PathLike, target: epath.PathLike) -> None:
    """Streams between any two file systems. The target appears whole or not at all."""
    if not is_remote(target):
        with (
            _replacing(target) as partial,
            epath.Path(source).open("rb") as reader,
            partial.open("wb") as writer,
        ):
            shutil.copyfileobj(reader, writer)  # type: ignore[misc]
    elif is_remote(source):  # Only tokenizers are copied between buckets, and they fit in memory.
        write_atomically(target, epath.Path(source).read_bytes())
    else:
        system, name = fsspec.url_to_fs(str(target))
        with buckets.explaining(target):
            system.put_file(os.fspath(source), name)


def move(source: epath.Path, target: epath.Path) -> None:
    """Moves a file or a folder within one file system. In a bucket, that takes a while."""
    if not is_remote(source):
        target.parent.mkdir(parents=True, exist_ok=True)
        source.replace(target)
        return
    system, root = fsspec.url_to_fs(str(source))
    for name in system.find(root) if system.isdir(root) else [root]:
        if not name.endswith("/"):  # An empty object that stands for a folder.
            system.cp_file(name, f"{target}{name.removeprefix(root)}")
            system.rm_file(name)


@contextlib.contextmanager
def _replacing(path: epath.PathLike) -> Iterator[epath.Path]:
    path = epath.Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.{uuid.uuid4().hex}")
    try:
        yield partial
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
