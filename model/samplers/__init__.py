"""Samplers."""

from .sampler import DDIM, Belief, EntropyBound, Margin, Move, Sampler, View

__all__ = ["DDIM", "Belief", "EntropyBound", "Margin", "Move", "Sampler", "View"]
