"""The builder that Sudoku configs call."""

from typing import TYPE_CHECKING, Any

from etils import epath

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
