"""Confidence-based unmasking."""

import dataclasses
from typing import ClassVar

import jax.numpy as jnp
from jax import Array

from ...common.ranges import Count, Share
from ...common.shapes import Bool, Int
from .sampler import Move, Sampler, View


@dataclasses.dataclass(frozen=True, kw_only=True)
class Confidence(Sampler):
    """Reveals every masked position whose likeliest token has a probability above a threshold.

    Each pass reveals at least one position. A canvas is done when no mask precedes a stop token.
    At a request's temperature, each position's token is a draw, and not the likeliest.

    Attributes:
      threshold: the probability to exceed. A lower one takes fewer passes, and makes more mistakes.
      from_the_left: whether the position that is always revealed is the first masked one. If False,
        it is the most confident one.
      joint: the probability that must exceed the threshold is that of all tokens that the pass
        reveals, from the left. That is the chance that a whole draft is right.
      trial: if another pass is needed in any case, the sampler also reveals the next masked tokens
        while the product of their probabilities is above this. The next pass checks them. It
        replaces the first one that it would not have chosen, and masks all that follow. This needs
        an adapted decoder, which predicts the tokens before the first mask afresh in every pass.
      steps: the maximum number of passes over one canvas.
    """

    ranks: ClassVar[int] = 1
    masking: ClassVar[bool | None] = True
    greedy: ClassVar[bool] = True
    steerable: ClassVar[bool] = True
    threshold: Share = 0.9
    from_the_left: bool = True
    joint: bool = False
    trial: Share | None = None
    steps: Count = 256

    def move(self, view: View, memory: tuple) -> Move:
        best = view.choice.token
        canvas = jnp.where(self._revealed(view), best, view.canvas)
        if self.trial is not None:
            canvas = _revised(view, _with_trials(view, canvas, self.trial))
        hidden = view._replace(canvas=canvas).masked
        done = ~(hidden & ~view.after_stop(canvas)).any()
        return Move(canvas, jnp.where(hidden, best, canvas), done, memory, view.state)

    def decisive(self, view: View) -> Bool[Array, "canvas"]:
        wanted, revealed = _wanted(view), self._revealed(view)
        if self.joint and self.from_the_left:  # No draw matters after the first that is not kept.
            return wanted & (jnp.cumsum(wanted & ~revealed) <= ~revealed)
        return wanted

    def _revealed(self, view: View) -> Bool[Array, "canvas"]:
        wanted, probability = _wanted(view), view.choice.prob
        one = wanted if self.from_the_left else jnp.where(wanted, probability, -1)
        chosen = jnp.arange(len(wanted)) == one.argmax()
        if self.joint:
            probability = jnp.where(wanted & ~chosen, probability, 1).cumprod()
        return wanted & (chosen | (probability > self.threshold))


def _wanted(view: View) -> Bool[Array, "canvas"]:
    return view.masked & ~view.after_stop(view.canvas)


def _with_trials(view: View, canvas: Int[Array, "canvas"], least: float) -> Int[Array, "canvas"]:
    """Reveals tokens on trial. It leaves a mask after them, so that another pass checks them."""
    best, probability = view.choice
    unsure = view._replace(canvas=canvas).masked & ~view.after_stop(canvas)
    stays = (jnp.cumsum(unsure) == unsure.sum()) | jnp.isin(best, jnp.asarray(view.stop_tokens))
    chance = jnp.where(unsure, probability * (~stays & _is_checked(view)), 1).cumprod()
    return jnp.where(unsure & (chance > least), best, canvas)


def _revised(view: View, canvas: Int[Array, "canvas"]) -> Int[Array, "canvas"]:
    """Returns `canvas`, or rolls back to the first rejected token before the first mask."""
    best = view.choice.token
    wrong = (jnp.cumsum(view.masked) == 0) & _is_checked(view) & (best != view.canvas)
    revised = jnp.where(jnp.cumsum(wrong) > wrong, view.noise, jnp.where(wrong, best, view.canvas))
    return jnp.where(wrong.any(), revised, canvas)


def _is_checked(view: View) -> Bool[Array, "canvas"]:
    """A check is causal. It would undo what a token has learnt from fixed text after it."""
    return jnp.cumsum(~view.free[::-1])[::-1] == 0
