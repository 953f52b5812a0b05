"""Lineup: put some animals in any order that obeys a few rules. Many answers are right."""

from .task import Generated, Lineup

__all__ = ["Generated", "Lineup"]
