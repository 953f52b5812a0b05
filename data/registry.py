"""The built-in tasks, by the names that `--task` takes."""

import pkgutil
import sys

from ..common.errors import UserError
from .task import Task

# A file without a `--task` goes to the first that recognises it, so the most general comes last.
TASKS = {
    "sudoku": "diffcanvas.data.sudoku:Sudoku",
    "text": "diffcanvas.data.text:Text",
}
DEFAULT = "sudoku"  # For `generate`, standard input, and a file that no task recognises.


def find(name: str) -> Task:
    """A built-in task, or a user's `MODULE:CLASS`, which may lie in the current folder."""
    if name not in TASKS and "." not in sys.path:
        sys.path.append(".")
    try:
        return pkgutil.resolve_name(TASKS.get(name, name))()
    except (ImportError, AttributeError, ValueError, TypeError) as error:
        raise UserError(
            f"--task={name} is not {', '.join(TASKS)} or a MODULE:CLASS ({error})."
        ) from None


def detect(path: str) -> Task:
    tasks = [] if path == "-" else map(find, TASKS)  # Standard input can be read only once.
    return next((task for task in tasks if task.recognizes(path)), None) or find(DEFAULT)
