"""Unmasking whatever the model is sure of."""

import dataclasses
from typing import ClassVar

import jax.numpy as jnp
from jax import Array

from ...common.ranges import Count, Share, check_fields
from ...common.shapes import Int
from .sampler import Move, Sampler, View


@dataclasses.dataclass(frozen=True, kw_only=True)
class Confidence(Sampler):
    """Reveals each masked position whose best token passes a threshold, and at least one.

    A canvas is finished once all that stands before a stop token is revealed.

    Attributes:
      threshold: a probability. A lower one takes fewer passes, and makes more mistakes.
      from_the_left: the one position is the first that is masked. If False, it is the surest.
      trial: only for an adapted decoder, whose every pass predicts the tokens before the first mask
        afresh. The next tokens are also revealed on trial, while the chance that all are right is
        above this. If a pass no longer chooses a token, it replaces it and masks all that follow.
      steps: the most passes over one canvas.
    """

    ranks: ClassVar[int] = 1
    masking: ClassVar[bool | None] = True
    greedy: ClassVar[bool] = True
    threshold: Share = 0.9
    from_the_left: bool = True
    trial: Share | None = None
    steps: Count = 256

    def __post_init__(self) -> None:
        check_fields(self)

    def move(self, view: View, memory: tuple) -> Move:
        best, probability = view.belief.top_tokens[:, 0], view.belief.top_probs[:, 0]
        wanted = view.masked & ~view.after_stop(view.canvas)
        one = wanted if self.from_the_left else jnp.where(wanted, probability, -1)
        chosen = jnp.arange(len(best)) == one.argmax()
        revealed = wanted & (chosen | (probability > self.threshold))
        canvas = jnp.where(revealed, best, view.canvas)
        if self.trial is not None:
            canvas = _revised(view, _with_trials(view, canvas, self.trial))
        hidden = view._replace(canvas=canvas).masked
        done = ~(hidden & ~view.after_stop(canvas)).any()
        return Move(canvas, jnp.where(hidden, best, canvas), done, memory, view.state)


def _with_trials(view: View, canvas: Int[Array, "canvas"], least: float) -> Int[Array, "canvas"]:
    """A mask must stay after them, so that another pass comes and checks them."""
    best, probability = view.belief.top_tokens[:, 0], view.belief.top_probs[:, 0]
    unsure = view._replace(canvas=canvas).masked & ~view.after_stop(canvas)
    stays = (jnp.cumsum(unsure) == unsure.sum()) | jnp.isin(best, jnp.asarray(view.stop_tokens))
    chance = jnp.where(unsure, probability * ~stays, 1).cumprod()
    return jnp.where(unsure & (chance > least), best, canvas)


def _revised(view: View, canvas: Int[Array, "canvas"]) -> Int[Array, "canvas"]:
    """`canvas`, unless this pass disagrees with a token that stood before the first mask."""
    best = view.belief.top_tokens[:, 0]
    wrong = (jnp.cumsum(view.masked) == 0) & view.free & (best != view.canvas)
    revised = jnp.where(jnp.cumsum(wrong) > wrong, view.noise, jnp.where(wrong, best, view.canvas))
    return jnp.where(wrong.any(), revised, canvas)
