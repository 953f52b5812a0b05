"""The Sudoku task's data."""

from .dataset import make_sudoku_ds
from .task import Generated, Generated4x4, Sudoku, Sudoku4x4, layout

__all__ = ["Generated", "Generated4x4", "Sudoku", "Sudoku4x4", "layout", "make_sudoku_ds"]
