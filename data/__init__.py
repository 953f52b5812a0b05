"""The input pipeline: stored records, tokenizers, length checks and batches."""

import importlib
import typing

from .examples import Examples
from .store.source import BagzSource
from .sudoku import make_sudoku_ds
from .task import Task
from .tokenizing.loading import load_tokenizer
from .tokenizing.tokenizer import Tokenizer

if typing.TYPE_CHECKING:
    from .batching.packed import PackedDataset
    from .batching.pipeline import CanvasDataset

__all__ = [
    "BagzSource",
    "CanvasDataset",
    "Examples",
    "PackedDataset",
    "Task",
    "Tokenizer",
    "load_tokenizer",
    "make_sudoku_ds",
]
_PIPELINES = {"CanvasDataset": "pipeline", "PackedDataset": "packed"}


def __getattr__(name: str) -> typing.Any:
    """Imports the pipelines lazily, to spare `convert` and workers Kauldron's slow import."""
    if name not in _PIPELINES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f".batching.{_PIPELINES[name]}", __name__), name)
