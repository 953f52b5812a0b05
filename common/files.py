"""Paths that may be local or in a bucket."""

import contextlib
import os
import pathlib
import shutil
import uuid
from collections.abc import Iterator

from etils import epath


def is_remote(path: epath.PathLike) -> bool:
    return "://" in str(path)


def cache_folder() -> pathlib.Path:
    """For generated puzzles and local copies of remote data. It is safe to delete."""
    root = os.environ.get("XDG_CACHE_HOME") or pathlib.Path.home() / ".cache"
    return pathlib.Path(root) / "diffcanvas"


@contextlib.contextmanager
def folder_if_used(folder: epath.Path) -> Iterator[None]:
    """Makes a folder and its parents, and removes again those of them that stay empty."""
    parents = [] if is_remote(folder) else folder.parents
    made = [path for path in (folder, *parents) if not path.exists()]
    folder.mkdir(parents=True, exist_ok=True)
    try:
        yield
    finally:
        for path in made:
            with contextlib.suppress(OSError):  # Another job may be using it by now.
                if not any(path.iterdir()):
                    path.rmdir()


def write_atomically(path: epath.PathLike, text: str) -> None:
    with _replacing(path) as partial:
        partial.write_text(text)


def copy(source: epath.PathLike, target: epath.PathLike) -> None:
    """Streams between any two file systems. The target appears whole or not at all."""
    with (
        _replacing(target) as partial,
        epath.Path(source).open("rb") as reader,
        partial.open("wb") as writer,
    ):
        shutil.copyfileobj(reader, writer)  # type: ignore[misc]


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
