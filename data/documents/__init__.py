"""Raw text, for pretraining."""

from .stories import Stories
from .task import Documents

__all__ = ["Documents", "Stories"]
