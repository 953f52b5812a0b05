"""The two rules in which the causal encoder has the last word. `engine/causal.py` runs them."""

import dataclasses

from ...common.ranges import Share, check_fields


@dataclasses.dataclass(frozen=True)
class Autoregressive:
    """The encoder's likeliest token, one a pass."""


@dataclasses.dataclass(frozen=True)
class Speculative(Autoregressive):
    """The same text: the denoiser drafts a canvas, and the encoder keeps what it agrees with.

    An adapted decoder checks one draft and makes the next in the same pass, from the masks that
    are left in the canvas. Other models take two passes.

    Attributes:
      threshold: an adapted decoder's draft ends where the chance that all of it is right falls to
        this. A wrong token also spoils the next draft, and a long draft leaves it no room.
    """

    threshold: Share = 0.3

    def __post_init__(self) -> None:
        check_fields(self)
