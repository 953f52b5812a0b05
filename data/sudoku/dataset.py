"""The builder that Sudoku configs call."""

import functools
import inspect
from typing import TYPE_CHECKING, Any

from etils import epath

from ..batching.tokenized import TokenizedDataset
from .task import Sudoku

if TYPE_CHECKING:
    from ..batching.pipeline import CanvasDataset


def make_sudoku_ds(
    bagz_path: epath.PathLike | None,
    training: bool,
    batch_size: int,
    prompt_len: int = 82,
    num_canvases: int = 1,
    canvas_size: int = 81,
    slice_start: int | None = None,
    slice_stop: int | None = None,
    prompt_template: str = "{text}",
    num_workers: int = 0,
    tokenizer: Any = "cells",
    **options: Any,
) -> "CanvasDataset":
    """Returns a `CanvasDataset` with Sudoku's defaults. `options` sets its other fields."""
    named = {name: value for name, value in locals().items() if name != "options"}
    # This imports Kauldron, which is slow, and which reading puzzles does not need.
    from ..batching.pipeline import CanvasDataset

    return CanvasDataset(**named, task=options.pop("task", Sudoku()), **options)


@functools.wraps(make_sudoku_ds, assigned=())  # It has the same signature.
def without_batches(*args: Any, **options: Any) -> TokenizedDataset:
    """Returns as much of `make_sudoku_ds`'s result as needs no Kauldron."""
    (given := inspect.signature(make_sudoku_ds).bind(*args, **options)).apply_defaults()
    fields = {"task": Sudoku()} | given.arguments.pop("options") | given.arguments
    del fields["num_workers"]
    return TokenizedDataset(**fields)
