"""Countdown: reach a target by arithmetic that uses each of some numbers once."""

from .task import Countdown, Generated

__all__ = ["Countdown", "Generated"]
