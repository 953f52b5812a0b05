"""The input pipeline: stored records, tokenizers, length checks and batches."""

import typing

from .examples import Examples
from .store.source import BagzSource
from .sudoku import make_sudoku_ds
from .task import Task
from .tokenizing.loading import load_tokenizer
from .tokenizing.tokenizer import Tokenizer

if typing.TYPE_CHECKING:
    from .batching.pipeline import CanvasDataset

__all__ = [
    "BagzSource",
    "CanvasDataset",
    "Examples",
    "Task",
    "Tokenizer",
    "load_tokenizer",
    "make_sudoku_ds",
]


def __getattr__(name: str) -> typing.Any:
    """Imports `CanvasDataset` lazily, to spare `convert` and workers Kauldron's slow import."""
    if name != "CanvasDataset":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from .batching.pipeline import CanvasDataset

    return CanvasDataset
