"""Generated datasets, kept in the user's cache."""

import time
from collections.abc import Callable, Iterable

from ...common.storage import files, lock
from ..examples import Examples
from ..task import Task
from . import manifest
from .writer import write_dataset


def cached(
    name: str, task: Task, chunks: Callable[[], Iterable[Examples]], eval_fraction: float = 0.1
) -> str:
    """Returns a generated dataset's folder in the cache. The first job that needs it writes it."""
    folder = files.cache_folder() / name
    while not (folder / manifest.NAME).exists():
        try:
            write_dataset(folder, task, chunks(), eval_fraction=eval_fraction, overwrite=True)
        except lock.BusyError:
            time.sleep(1)
    return str(folder)
