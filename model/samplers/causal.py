"""Samplers whose output is the causal encoder's own text. `engine/causal_slots.py` runs them."""

import dataclasses
from typing import ClassVar

from ...common.ranges import Count, Share, check_fields


@dataclasses.dataclass(frozen=True)
class Autoregressive:
    """Each pass appends the encoder's likeliest token, or a draw at the request's temperature."""

    steerable: ClassVar[bool] = True


@dataclasses.dataclass(frozen=True)
class Speculative(Autoregressive):
    """Self-speculative decoding, which gives the same text as `Autoregressive`.

    The denoiser drafts a canvas, and the encoder keeps the longest prefix that it agrees with. An
    adapted decoder verifies one draft and makes the next in a single pass: the masks after the
    draft predict the next one. Other models need one pass to draft and one to verify.

    At a temperature this is rejection sampling. The encoder draws each token as `Autoregressive`
    would, with random numbers that belong to its position, and a draft stands only where it equals
    that draw. Drafts are drawn with the same numbers, so that the two often agree.

    Attributes:
      threshold: an adapted decoder extends its draft while the product of the tokens' probabilities
        is above this. Longer is not always better: a wrong token also invalidates the next draft,
        and a long draft leaves few masks to make the next one from.
      span: the most positions that a pass has for an answer's last token, its draft and the masks.
        By default the engine narrows the pass as the batch widens, and stops drafting while that
        does not pay; see `engine/drafting.py`. A number turns both off.
    """

    threshold: Share = 0.3
    span: Count | None = None

    def __post_init__(self) -> None:
        check_fields(self)
