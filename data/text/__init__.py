"""The text task's data."""

from .orders import Orders
from .task import Text

__all__ = ["Orders", "Text"]
