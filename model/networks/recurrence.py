"""What lets any stack of layers think on: a state carried from pass to pass, and a doubt."""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array

from ...common.ranges import Count, check_fields
from ...common.shapes import Float
from ..backbone import Denoised, Params
from ..ops.layers import rms_norm

NAME = "recurrence"  # Of its weights, among a backbone's.

type Stream = Float[Array, "batch canvas embed"]


def owns(path: str) -> bool:
    return path.startswith(f"{NAME}/")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Recurrence:
    """A backbone's `denoise` calls this with its layers. `Rollout` trains it, and `Search` uses it.

    The layers' last output is added to their next input, so a pass goes on with what the one before
    had worked out. A canvas alone could keep only finished tokens.

    Attributes:
      rounds: how often one pass goes through the layers.
      carry: if False, each pass starts afresh.
      doubt: whether to say how likely the canvas is to hold a wrong token.
    """

    rounds: Count = 1
    carry: bool = True
    doubt: bool = True

    def __post_init__(self) -> None:
        check_fields(self)

    def init(self, width: int) -> Params:
        """Beside pretrained weights all start at zero, which leaves the model as it was."""
        return {"gate": jnp.ones(width), "doubt": jnp.zeros(width)}

    def __call__(
        self, params: Params, layers: Callable[[Stream], Stream], inputs: Stream, state: Stream
    ) -> Denoised:
        """`state` is zeros before a canvas's first pass."""
        carried = state
        for _ in range(self.rounds):
            hidden = layers(inputs + params["gate"].astype(inputs.dtype) * carried)
            carried = rms_norm(hidden, 1e-6)
        alarms = hidden.astype(jnp.float32) @ params["doubt"]
        doubt = jax.nn.logsumexp(alarms, 1, b=1 / alarms.shape[1])  # One position can raise it.
        return Denoised(
            hidden,
            carried if self.carry else state,
            doubt if self.doubt else jnp.full_like(doubt, -jnp.inf),
        )
