"""Recurrence for any stack of layers: a state carried between passes, and a doubt head."""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array

from ...common.ranges import Count, check_fields
from ...common.shapes import Float
from ..backbone import Denoised, Params
from ..ops.layers import rms_norm

NAME = "recurrence"  # The key of its weights in a backbone's params.

type Stream = Float[Array, "batch canvas embed"]


def owns(path: str) -> bool:
    return path.startswith(f"{NAME}/")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Recurrence:
    """Makes a denoiser recurrent. `Rollout` trains it, and `Search` uses it.

    A backbone's `denoise` calls this with its layers. Each round computes

        hidden = layers(inputs + gate * rms_norm(previous hidden))

    so a pass continues from the deductions of the last one. A canvas can keep only finished tokens.

    Attributes:
      rounds: the number of times that one pass applies the layers.
      carry: whether the state is kept between passes. If False, each pass starts from zeros.
      doubt: whether to predict the logit that the canvas holds a wrong token.
    """

    rounds: Count = 1
    carry: bool = True
    doubt: bool = True

    def __post_init__(self) -> None:
        check_fields(self)

    def init(self, width: int) -> Params:
        """On a pretrained model these are loaded as zeros instead, so the state has no effect."""
        return {"gate": jnp.ones(width), "doubt": jnp.zeros(width)}

    def __call__(
        self, params: Params, layers: Callable[[Stream], Stream], inputs: Stream, state: Stream
    ) -> Denoised:
        """`state` is zeros before a canvas's first pass."""
        carried = state
        for _ in range(self.rounds):
            hidden = layers(inputs + params["gate"].astype(inputs.dtype) * carried)
            carried = rms_norm(hidden, 1e-6)
        doubts = hidden.astype(jnp.float32) @ params["doubt"]
        doubt = jax.nn.logsumexp(doubts, 1, b=1 / doubts.shape[1])  # One position can raise it.
        return Denoised(
            hidden,
            carried if self.carry else state,
            doubt if self.doubt else jnp.full_like(doubt, -jnp.inf),
        )
