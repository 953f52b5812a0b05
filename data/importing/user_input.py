"""Reads the examples that a user gives to a trained model, from files or a dataset folder."""

import sys
from collections.abc import Iterator

from ...common.storage.files import reach
from ..examples import Examples
from ..store import manifest
from ..store.source import BagzSource, scan
from ..task import Task
from .formats.sources import expand


def is_dataset(name: str) -> bool:
    if name.startswith("hf://"):
        return False
    return name.endswith(".bagz") or manifest.locate(reach(name), manifest.NAME).exists()


def read(name: str, task: Task, need_answers: bool) -> Iterator[Examples]:
    """Yields the examples in the named files. For a dataset folder, it reads the `eval` split."""
    if is_dataset(name):
        if (source := BagzSource(name, "eval")).is_split:
            print(f"Taking the eval split of {name}: {len(source):,} records.", file=sys.stderr)
        yield from scan(source, task, range(len(source)))
        return
    for file in expand(name, any_suffix=task.is_raw_text and need_answers):
        usage = None
        for chunk in task.read(file, need_answers=need_answers):
            usage = chunk.usage
            yield chunk
        if usage and (usage.left_out or usage.notes):
            print(f"{file}: {usage}", file=sys.stderr)
