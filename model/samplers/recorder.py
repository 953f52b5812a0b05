"""Keeps what a sampler saw and drew in each pass, so that reinforcement learning can replay it."""

import dataclasses
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from ...common.shapes import Bool, Float, Int
from ..backbone import State
from .confidence import Confidence
from .sampler import Move, Sampler, View


class Draws(NamedTuple):
    """The passes over one canvas."""

    canvas: Int[Any, "passes canvas"]  # Each pass's input.
    token: Int[Any, "passes canvas"]
    prob: Float[Any, "passes canvas"]  # The model's, of that token.
    decisive: Bool[Any, "passes canvas"]  # Whether the draw had any effect.


def can_record(sampler: Any) -> bool:
    """Whether its `decisive` describes its `move`, which a subclass may have replaced."""
    if isinstance(sampler, Confidence) and sampler.trial is not None:
        return False  # A trial is checked against the same random numbers.
    own = (vars(kind).keys() & {"move", "decisive"} for kind in type(sampler).__mro__)
    return "decisive" in next(filter(None, own), ())


@dataclasses.dataclass(frozen=True)
class Recorder(Sampler):
    """Moves as `inner` does, which must pass `can_record`. Its memory has the `Draws`.

    The engine gives it new random numbers in every pass. A masked position usually keeps its own,
    but then the draws of two passes are not independent, and their probabilities do not multiply.
    """

    masking: ClassVar[bool | None] = True
    greedy: ClassVar[bool] = True
    steerable: ClassVar[bool] = True
    inner: Any
    canvas_size: int

    @property
    def ranks(self) -> int:  # type: ignore[override]
        return self.inner.ranks

    @property
    def steps(self) -> int:
        """A pass reveals at least one position, unless the model has drawn the mask itself."""
        return min(self.inner.steps, self.canvas_size)

    def start(self, canvas: Int[Array, "canvas"], state: State) -> tuple[Draws, Any]:
        types = (jnp.int32, jnp.int32, jnp.float32, bool)
        draws = Draws(*(jnp.zeros((self.steps, self.canvas_size), each) for each in types))
        return draws, self.inner.start(canvas, state)

    def temperature_at(self, step: Int[Array, ""]) -> Float[Array, ""]:
        return self.inner.temperature_at(step)

    def move(self, view: View, memory: tuple[Draws, Any]) -> Move:
        draws, own = memory
        move = self.inner.move(view, own)
        # After its last pass, a canvas is committed with the draws at all of its masks.
        is_last = view.step + 1 >= self.steps
        decisive = jnp.where(is_last, view.masked, self.inner.decisive(view))
        new = Draws(view.canvas, *view.choice, decisive)
        draws = jax.tree.map(lambda x, row: x.at[view.step].set(row.astype(x.dtype)), draws, new)
        return move._replace(memory=(draws, move.memory))
