"""Rules for turning a model's predictions into a canvas: the protocol, and one file a rule."""

from ..ops.softmax import Belief
from .ddim import DDIM
from .entropy_bound import EntropyBound
from .margin import Margin
from .sampler import Move, Sampler, View
from .search import Search

__all__ = ["DDIM", "Belief", "EntropyBound", "Margin", "Move", "Sampler", "Search", "View"]
