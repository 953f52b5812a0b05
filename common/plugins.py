"""Finds components by name, in one of our packages or in a user's module."""

import importlib
import pkgutil
import sys
from typing import Any


def look_in_current_folder() -> None:
    """Adds the current folder to `sys.path`, so an installed command finds a user's modules."""
    if "." not in sys.path:
        sys.path.append(".")


def find_in(package: str, name: str) -> list[Any]:
    """The object called `name` in each of a package's modules that has one."""
    folders = importlib.import_module(package).__path__
    modules = (
        importlib.import_module(f"{package}.{m.name}") for m in pkgutil.iter_modules(folders)
    )
    return [getattr(module, name) for module in modules if hasattr(module, name)]
