"""Parts that are found by name: in a folder of ours, or in a user's module."""

import importlib
import pkgutil
import sys
from typing import Any


def look_in_current_folder() -> None:
    """An installed command, unlike a script, would not import a user's module from there."""
    if "." not in sys.path:
        sys.path.append(".")


def find_in(package: str, name: str) -> list[Any]:
    """The object called `name` in each of a package's modules that has one."""
    folders = importlib.import_module(package).__path__
    modules = (
        importlib.import_module(f"{package}.{m.name}") for m in pkgutil.iter_modules(folders)
    )
    return [getattr(module, name) for module in modules if hasattr(module, name)]
