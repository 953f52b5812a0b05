"""Samplers turn a model's predictions into a canvas. `sampler.py` defines their protocol."""

from ..ops.softmax import Belief
from .causal import Autoregressive, Speculative
from .checked_search import CheckedSearch
from .confidence import Confidence
from .ddim import DDIM
from .entropy_bound import EntropyBound
from .margin import Margin
from .most_confident import MostConfident
from .sampler import Move, Sampler, View
from .search import Search

__all__ = [
    "DDIM",
    "Autoregressive",
    "Belief",
    "CheckedSearch",
    "Confidence",
    "EntropyBound",
    "Margin",
    "MostConfident",
    "Move",
    "Sampler",
    "Search",
    "Speculative",
    "View",
]
