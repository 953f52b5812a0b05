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
    # This imports Kauldron, which is slow, and which reading puzzles does not need.
    from ..batching.pipeline import CanvasDataset

    return CanvasDataset(
        bagz_path=bagz_path,
        training=training,
        batch_size=batch_size,
        prompt_len=prompt_len,
        num_canvases=num_canvases,
        canvas_size=canvas_size,
        slice_start=slice_start,
        slice_stop=slice_stop,
        prompt_template=prompt_template,
        num_workers=num_workers,
        tokenizer=tokenizer,
        task=options.pop("task", Sudoku()),
        **options,
    )
