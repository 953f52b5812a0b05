"""Evaluators, metrics, throughput and the report."""

import importlib
import typing

from .scorers.countdown import CountdownScorer
from .scorers.final_answers import same_final_answer
from .scorers.reward import RewardScorer
from .scorers.scores import Scorer, Scores
from .scorers.sudoku import SudokuRules, SudokuScorer
from .scorers.task import TaskScorer
from .scorers.text import TextScorer

if typing.TYPE_CHECKING:
    from .evaluator import Evaluator
    from .likelihood import Likelihood

__all__ = [
    "CountdownScorer",
    "Evaluator",
    "Likelihood",
    "RewardScorer",
    "Scorer",
    "Scores",
    "SudokuRules",
    "SudokuScorer",
    "TaskScorer",
    "TextScorer",
    "same_final_answer",
]


def __getattr__(name: str) -> typing.Any:
    """Kauldron takes seconds to import, which `report` should not pay."""
    if name not in ("Evaluator", "Likelihood"):
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f".{name.lower()}", __name__), name)
