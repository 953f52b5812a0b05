"""The built-in tasks, by the names that `--task` takes."""

import dataclasses
import io
import pkgutil
import sys
from collections.abc import Mapping
from typing import Any

from ..common.errors import UserError
from ..common.plugins import look_in_current_folder
from .task import Task

# Without `--task`, the first task that recognises a file reads it, so the most general is last.
TASKS = {
    "sudoku": "diffcanvas.data.sudoku:Sudoku",
    "sudoku_4x4": "diffcanvas.data.sudoku:Sudoku4x4",
    "countdown": "diffcanvas.data.countdown:Countdown",
    "lineup": "diffcanvas.data.lineup:Lineup",
    "documents": "diffcanvas.data.documents:Documents",
    "text": "diffcanvas.data.text:Text",
}
DEFAULT = "sudoku"  # The task of `generate` when none is given.


def find(name: str) -> Task:
    """Returns a built-in task, or a user's `MODULE:CLASS`, which may be in the current folder."""
    if name not in TASKS:
        look_in_current_folder()
    try:
        return pkgutil.resolve_name(TASKS.get(name, name))()
    except (ImportError, AttributeError, ValueError, TypeError) as error:
        raise UserError(
            f"--task={name} is not {', '.join(TASKS)} or a MODULE:CLASS ({error})."
        ) from None


def with_flags(task: Task, flags: Mapping[str, Any]) -> Task:
    """Sets the fields that say how to read a file. `flags` has them by name, or None."""
    if flags.get("encoding"):
        try:
            io.TextIOWrapper(io.BytesIO(), flags["encoding"])
        except LookupError:
            raise UserError(f"--encoding={flags['encoding']} is no encoding. Try cp1252.") from None
    changes = {field: value for field, value in flags.items() if value}
    if changes and not type(task).read.__module__.startswith("diffcanvas."):
        print("Warning: this task reads files itself, and may ignore flags.", file=sys.stderr)
    return dataclasses.replace(task, **changes) if changes else task


def detect(path: str, flags: Mapping[str, Any] | None = None) -> Task:
    """Finds the task that recognises a file."""
    tasks = (with_flags(find(name), flags or {}) for name in TASKS)
    return next(task for task in tasks if task.recognizes(path))
