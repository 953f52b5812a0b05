"""The built-in tasks, by the names that `--task` takes."""

import dataclasses
import pathlib
import pkgutil
import sys
import tempfile

from ..common.errors import UserError
from ..common.plugins import look_in_current_folder
from .importing import formats
from .importing.formats.streams import peek_at_input
from .task import Task

# Without `--task`, the first task that recognises a file reads it, so the most general is last.
TASKS = {
    "sudoku": "diffcanvas.data.sudoku:Sudoku",
    "sudoku_4x4": "diffcanvas.data.sudoku:Sudoku4x4",
    "countdown": "diffcanvas.data.countdown:Countdown",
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


def with_columns(task: Task, prompt: str | None, response: str | None) -> Task:
    named = {"prompt_column": prompt, "response_column": response}
    changes: dict = {field: name for field, name in named.items() if name}
    if changes and not type(task).read.__module__.startswith("diffcanvas."):
        print(
            "Warning: this task reads files itself, and may ignore their columns' flags.",
            file=sys.stderr,
        )
    return dataclasses.replace(task, **changes) if changes else task


def detect(path: str, prompt: str | None = None, response: str | None = None) -> Task:
    """Finds the task that recognises a file. `prompt` and `response` may name its columns."""
    if path == "-":  # Standard input can be read only once, so the tasks see a copy of its start.
        with tempfile.TemporaryDirectory() as folder:
            (sample := pathlib.Path(folder, "sample")).write_bytes(peek_at_input(2**16))
            return detect(str(sample), prompt, response)
    if pathlib.Path(path).is_fifo():
        raise UserError(f"{path} is a pipe, which can be read only once. Pass --task, or use -.")
    formats.read(path)  # If the file cannot be opened, fail here rather than in each task.
    tasks = (with_columns(find(name), prompt, response) for name in TASKS)
    return next(task for task in tasks if task.recognizes(path))
