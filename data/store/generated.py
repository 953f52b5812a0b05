"""Generated datasets, kept in the user's cache."""

import time
from collections.abc import Callable, Iterable
from typing import Any

from ...common.storage import files, lock
from ..examples import Examples
from ..task import Task
from . import manifest
from .writer import write_dataset


def cached(
    name: str, task: Task, chunks: Callable[[], Iterable[Examples]], eval_fraction: float = 0.1
) -> str:
    """Returns a generated dataset's folder in the cache. The first job that needs it writes it."""
    return write_once(files.cache_folder() / name, task, chunks, eval_fraction)


def write_once(
    folder: Any, task: Task, chunks: Callable[[], Iterable[Examples]], eval_fraction: float
) -> str:
    """Writes a dataset unless it exists. If another job is writing it, this waits."""
    while not (folder / manifest.NAME).exists():
        try:
            write_dataset(folder, task, chunks(), eval_fraction=eval_fraction, overwrite=True)
        except lock.BusyError:
            time.sleep(1)
    return str(folder)
