"""Rules for turning a model's predictions into a canvas, each written for a single example."""

import dataclasses
from typing import Any, ClassVar, NamedTuple, Protocol

import jax
import jax.numpy as jnp

from ..backbone import State
from ..ops.readout import Belief


class View(NamedTuple):
    """What a sampler sees after one pass. The reference answer is not part of it."""

    step: jax.Array  # Passes over this canvas before this one.
    canvas: jax.Array  # The input to this pass.
    free: jax.Array  # Positions that the prompt does not give away.
    belief: Belief
    doubt: jax.Array
    state: State
    noise: jax.Array  # A fresh canvas of noise.
    alphabet: jax.Array  # How many tokens uniform noise draws from.
    key: jax.Array


class Move(NamedTuple):
    canvas: jax.Array  # The input to the next pass.
    answer: jax.Array  # The canvas to commit, if done.
    done: jax.Array
    memory: Any
    state: State


class Sampler(Protocol):
    ranks: ClassVar[int]
    """How many of each position's likeliest tokens it looks at."""
    masking: ClassVar[bool | None]
    """Whether it needs masking noise (True), uniform noise (False), or takes either."""

    @property
    def steps(self) -> int:
        """The most passes over one canvas. The engine commits the answer after the last."""

    def start(self, canvas: jax.Array, state: State) -> Any:
        """Its memory before the first pass."""

    def temperature_at(self, step: jax.Array) -> jax.Array: ...

    def move(self, view: View, memory: Any) -> Move: ...


@dataclasses.dataclass(frozen=True, kw_only=True)
class EntropyBound:
    """DiffusionGemma's own sampler: keep the surest samples, and noise the rest again."""

    ranks: ClassVar[int] = 1
    masking: ClassVar[bool | None] = None
    steps: int = 48
    bound: float = 0.1
    first_temperature: float = 0.8
    last_temperature: float = 0.4
    stop_entropy: float | None = 0.005

    def start(self, canvas: jax.Array, state: State) -> jax.Array:
        return jnp.full_like(canvas, -1)  # The previous argmax.

    def temperature_at(self, step: jax.Array) -> jax.Array:
        fall = (self.first_temperature - self.last_temperature) / self.steps
        return self.first_temperature - fall * step

    def move(self, view: View, memory: jax.Array) -> Move:
        entropy, best = view.belief.entropy, view.belief.top_tokens[:, 0]
        order = jnp.argsort(entropy)
        earlier = jnp.cumsum(entropy[order]) - entropy[order]
        accepted = jnp.zeros_like(view.free).at[order].set(earlier <= self.bound)
        done = (best == memory).all() & _is_calm(entropy, self.stop_entropy)
        return Move(
            jnp.where(accepted, view.belief.sample, view.noise), best, done, best, view.state
        )


@dataclasses.dataclass(frozen=True, kw_only=True)
class DDIM:
    """`hackable_diffusion`'s discrete DDIM step, which there needs all the logits at once."""

    ranks: ClassVar[int] = 1
    masking: ClassVar[bool | None] = False
    steps: int = 32
    temperature: float = 0.7
    stop_entropy: float | None = None

    def start(self, canvas: jax.Array, state: State) -> tuple:
        return ()

    def temperature_at(self, step: jax.Array) -> jax.Array:
        return jnp.float32(self.temperature)

    def move(self, view: View, memory: tuple) -> Move:
        # The posterior of the next, cleaner canvas, given this one and a sampled clean one.
        clean_next = jnp.minimum((view.step + 1) / self.steps, 1)
        survives = view.step / (view.step + 1)
        sample = view.belief.sample
        stay = survives * (1 - clean_next + (sample == view.canvas) * clean_next * view.alphabet)
        renoise = (1 - survives) * (1 - clean_next)
        draw = jax.random.uniform(view.key, sample.shape) * (stay + 1 - survives)
        canvas = jnp.select([draw < stay, draw < stay + renoise], [view.canvas, view.noise], sample)
        done = _is_calm(view.belief.entropy, self.stop_entropy)
        answer = jnp.where(done, view.belief.top_tokens[:, 0], canvas)
        return Move(canvas, answer, done, memory, view.state)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Margin:
    """Reveals the masked positions with the widest gap between their top two probabilities.

    Each pass reveals enough to end within `steps`, and every position above `sure`.
    """

    ranks: ClassVar[int] = 2
    masking: ClassVar[bool | None] = True
    steps: int = 64
    sure: float = 0.995

    def start(self, canvas: jax.Array, state: State) -> tuple:
        return ()

    def temperature_at(self, step: jax.Array) -> jax.Array:
        return jnp.float32(1)

    def move(self, view: View, memory: tuple) -> Move:
        masked = view.free & (view.canvas == view.noise)
        first, second = view.belief.top_probs.T
        gap = jnp.where(masked, first - second, -1)
        places = jnp.arange(len(gap))
        ahead = (gap > gap[:, None]) | ((gap == gap[:, None]) & (places < places[:, None]))
        quota = -(-masked.sum() // jnp.maximum(self.steps - view.step, 1))
        revealed = masked & ((ahead.sum(1) < quota) | (first > self.sure))
        best = view.belief.top_tokens[:, 0]
        canvas = jnp.where(revealed, best, view.canvas)
        answer = jnp.where(masked, best, view.canvas)
        return Move(canvas, answer, (revealed == masked).all(), memory, view.state)


def _is_calm(entropy: jax.Array, limit: float | None) -> jax.Array:
    return jnp.bool(False) if limit is None else entropy.mean() <= limit
