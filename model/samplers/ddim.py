"""The sampler of Google's Sudoku evaluation."""

import dataclasses
from typing import ClassVar

import jax
import jax.numpy as jnp
from jax import Array

from ...common.ranges import Count, NonNegative, Positive
from ...common.shapes import Float, Int
from .sampler import Move, Sampler, View, is_confident


@dataclasses.dataclass(frozen=True, kw_only=True)
class DDIM(Sampler):
    """The discrete DDIM step of `hackable_diffusion`, without holding all logits at once.

    Attributes:
      steps: the number of passes from pure noise to a clean canvas.
      temperature: the temperature at which the clean canvas is sampled.
      stop_entropy: the sampler commits the argmax early once the mean entropy is at most this.
    """

    ranks: ClassVar[int] = 1
    masking: ClassVar[bool | None] = False
    steerable: ClassVar[bool] = True
    steps: Count = 32
    temperature: Positive = 0.7
    stop_entropy: NonNegative | None = None

    def temperature_at(self, step: Int[Array, ""]) -> Float[Array, ""]:
        return jnp.float32(self.temperature)

    def move(self, view: View, memory: tuple) -> Move:
        # The posterior of the next, cleaner canvas, given this one and a sampled clean one. Each
        # token stays, is noised again or becomes the sample, in proportion to three weights.
        clean_next = jnp.minimum((view.step + 1) / self.steps, 1)
        survives = view.step / (view.step + 1)
        sample = view.belief.sample
        stay = survives * (1 - clean_next + (sample == view.canvas) * clean_next * view.alphabet)
        renoise = (1 - survives) * (1 - clean_next)
        draw = jax.random.uniform(view.key, sample.shape) * (stay + 1 - survives)
        canvas = jnp.select([draw < stay, draw < stay + renoise], [view.canvas, view.noise], sample)
        done = is_confident(view.belief.entropy, self.stop_entropy)
        answer = jnp.where(done, view.belief.top_tokens[:, 0], canvas)
        return Move(canvas, answer, done, memory, view.state)
