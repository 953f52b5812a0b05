"""DiffusionGemma's own sampler."""

import dataclasses
from typing import ClassVar

import jax.numpy as jnp
from jax import Array

from ...common.ranges import Count, NonNegative, Positive
from ...common.shapes import Float, Int
from ..backbone import State
from .sampler import Move, Sampler, View, is_confident


@dataclasses.dataclass(frozen=True, kw_only=True)
class EntropyBound(Sampler):
    """Accepts the sampled tokens with the lowest entropy, and noises the other positions again.

    Attributes:
      steps: the maximum number of passes over one canvas.
      bound: in order of rising entropy, sample `i` is accepted if `sum(entropy[:i]) <= bound`.
      first_temperature, last_temperature: the ends of a linear temperature schedule over `steps`.
      stop_entropy: a canvas is done when its argmax is stable and its mean entropy is at most this.
    """

    ranks: ClassVar[int] = 1
    masking: ClassVar[bool | None] = None
    steerable: ClassVar[bool] = True
    steps: Count = 48
    bound: NonNegative = 0.1
    first_temperature: Positive = 0.8
    last_temperature: NonNegative = 0.4
    stop_entropy: NonNegative | None = 0.005

    def start(self, canvas: Int[Array, "canvas"], state: State) -> Int[Array, "canvas"]:
        return jnp.full_like(canvas, -1)  # The previous argmax.

    def temperature_at(self, step: Int[Array, ""]) -> Float[Array, ""]:
        fall = (self.first_temperature - self.last_temperature) / self.steps
        return self.first_temperature - fall * step

    def move(self, view: View, memory: Int[Array, "canvas"]) -> Move:
        entropy, best = view.belief.entropy, view.belief.top_tokens[:, 0]
        order = jnp.argsort(entropy)
        earlier = jnp.cumsum(entropy[order]) - entropy[order]
        accepted = jnp.zeros_like(view.free).at[order].set(earlier <= self.bound)
        return Move(
            canvas=jnp.where(accepted, view.belief.sample, view.noise),
            answer=best,
            done=(best == memory).all() & is_confident(entropy, self.stop_entropy),
            memory=best,
            state=view.state,
        )
