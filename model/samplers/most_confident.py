"""The decoding rule of LLaDA, Dream, SDAR and LLaDA2."""

import dataclasses
from typing import ClassVar

import jax.numpy as jnp
from jax import Array

from ...common.limits import MAX_ANSWER_TOKENS
from ...common.ranges import Count, Share
from ...common.shapes import Bool
from .sampler import Move, Sampler, View


@dataclasses.dataclass(frozen=True, kw_only=True)
class MostConfident(Sampler):
    """Reveals the most confident masked position, wherever it is, and all above a threshold.

    Unlike `Confidence`, it also reveals positions after a stop token, as those families' own code
    does. A canvas is done when no mask precedes a stop token, since the text is then final.

    Attributes:
      threshold: the probability to exceed. At 1, only `steps` makes a pass reveal a second token.
      by_entropy: the most confident position has the lowest entropy, not the likeliest token.
      steps: each pass reveals enough positions to finish a canvas within this many passes.
      whole_answer: the whole answer is one canvas. That needs a `Bidirectional` model.
    """

    ranks: ClassVar[int] = 1
    masking: ClassVar[bool | None] = True
    greedy: ClassVar[bool] = True
    steerable: ClassVar[bool] = True
    threshold: Share = 1.0
    by_entropy: bool = False
    steps: Count = MAX_ANSWER_TOKENS
    whole_answer: bool = False

    def move(self, view: View, memory: tuple) -> Move:
        (best, probability), masked = view.choice, view.masked
        confidence = -view.belief.entropy if self.by_entropy else probability
        if view.limited is not None:
            # A schema reads from the left. It would take back most tokens that were revealed ahead.
            confidence = jnp.where(view.limited, jnp.inf, confidence)
        rank = jnp.argsort(jnp.argsort(jnp.where(masked, -confidence, jnp.inf)))
        quota = -(-masked.sum() // jnp.maximum(self.steps - view.step, 1))
        # Rounding can put a probability just above 1.
        revealed = masked & ((rank < quota) | (jnp.minimum(probability, 1) > self.threshold))
        canvas = jnp.where(revealed, best, view.canvas)
        done = ~(masked & ~revealed & ~view.after_stop(canvas)).any()
        return Move(canvas, jnp.where(masked, best, view.canvas), done, memory, view.state)

    def decisive(self, view: View) -> Bool[Array, "canvas"]:
        return view.masked
