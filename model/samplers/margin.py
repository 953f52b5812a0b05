"""Unmasking in the order of the top-two margin."""

import dataclasses
from typing import ClassVar

import jax.numpy as jnp
from jax import Array

from ...common.ranges import Count, NonNegative
from ...common.shapes import Bool, Float, Int
from .sampler import Move, Sampler, View


@dataclasses.dataclass(frozen=True, kw_only=True)
class Margin(Sampler):
    """Reveals the masked positions with the widest gap between their top two probabilities.

    Attributes:
      steps: each pass reveals enough positions to finish within this many passes.
      sure: a position whose top probability is above this is revealed at once.
      temperature: 0 writes the likeliest tokens. Above 0, tokens are sampled at this temperature.
    """

    ranks: ClassVar[int] = 2
    masking: ClassVar[bool | None] = True
    steerable: ClassVar[bool] = True
    steps: Count = 64
    sure: NonNegative = 0.995
    temperature: NonNegative = 0.0

    def temperature_at(self, step: Int[Array, ""]) -> Float[Array, ""]:
        return jnp.float32(self.temperature or 1)

    def move(self, view: View, memory: tuple) -> Move:
        masked, revealed = view.masked, self.decisive(view)
        best = view.belief.sample if self.temperature else view.choice.token
        canvas = jnp.where(revealed, best, view.canvas)
        answer = jnp.where(masked, best, view.canvas)
        return Move(canvas, answer, (revealed == masked).all(), memory, view.state)

    def decisive(self, view: View) -> Bool[Array, "canvas"]:
        """The positions to reveal. No draw affects which they are."""
        masked = view.masked
        first, second = view.belief.top_probs.T
        gap = jnp.where(masked, first - second, -1)
        # A position's rank is the number of others ahead of it.
        places = jnp.arange(len(gap))
        ahead = (gap > gap[:, None]) | ((gap == gap[:, None]) & (places < places[:, None]))
        quota = -(-masked.sum() // jnp.maximum(self.steps - view.step, 1))
        return masked & ((ahead.sum(1) < quota) | (first > self.sure))
