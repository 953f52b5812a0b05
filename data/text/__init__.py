"""The text task's data."""

from .task import Text

__all__ = ["Text"]
