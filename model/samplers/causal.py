"""The two rules in which the causal encoder has the last word. `engine/causal.py` runs them."""

import dataclasses


@dataclasses.dataclass(frozen=True)
class Autoregressive:
    """The encoder's likeliest token, one a pass."""


@dataclasses.dataclass(frozen=True)
class Speculative(Autoregressive):
    """The same text: the denoiser drafts a canvas, and the encoder checks it in one pass."""
