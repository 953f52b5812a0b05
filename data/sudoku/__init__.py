"""The Sudoku task's data."""

from .dataset import make_sudoku_ds
from .task import Generated, Sudoku, layout

__all__ = ["Generated", "Sudoku", "layout", "make_sudoku_ds"]
