"""Paths that may be local or in a bucket."""

import os
import pathlib
import shutil

from etils import epath


def is_remote(path: epath.PathLike) -> bool:
    return "://" in str(path)


def cache_folder() -> pathlib.Path:
    """For generated puzzles and local copies of remote data. It is safe to delete."""
    root = os.environ.get("XDG_CACHE_HOME") or pathlib.Path.home() / ".cache"
    return pathlib.Path(root) / "diffcanvas"


def write_atomically(path: epath.PathLike, text: str) -> None:
    path = epath.Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.{os.getpid()}")
    partial.write_text(text)
    partial.replace(path)


def copy(source: epath.PathLike, target: epath.PathLike) -> None:
    """Streams between any two file systems."""
    with epath.Path(source).open("rb") as reader, epath.Path(target).open("wb") as writer:
        shutil.copyfileobj(reader, writer)  # type: ignore[misc]
