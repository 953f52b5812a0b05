"""Folders in which adding a file is all that it takes to add a part."""

import importlib
import pkgutil
from typing import Any


def find_in(package: str, name: str) -> list[Any]:
    """The object called `name` in each of a package's modules that has one."""
    folders = importlib.import_module(package).__path__
    modules = (
        importlib.import_module(f"{package}.{m.name}") for m in pkgutil.iter_modules(folders)
    )
    return [getattr(module, name) for module in modules if hasattr(module, name)]
