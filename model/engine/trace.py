"""What each pass did to one canvas, worked out on the host from a slot's arrays."""

import math
from typing import NamedTuple

import numpy as np

from ...common.shapes import Float, Int
from ..backbone import UNKNOWN
from .slots import Decoder
from .state import Slots

_HIDDEN = -1


class Pass(NamedTuple):
    """The canvas after one pass.

    A position's state is `given` by the prompt, still `masked`, or else `revealed`, `changed`,
    `remasked` or `kept` by this pass. A masked position's token is the model's best guess.
    """

    step: int  # From 1, over all of the answer's canvases.
    canvas: int  # From 0.
    tokens: Int[np.ndarray, "positions"]
    states: list[str]
    confidence: Float[np.ndarray, "positions"]  # NaN if the sampler did not rank the token.
    doubt: float | None  # The probability of a wrong token, if the model has a doubt.
    answer: list[int]  # What would be returned now, with the canvases before this one.


def written(decoder: Decoder, slot: Slots) -> Int[np.ndarray, "positions"]:
    """Returns the tokens on the canvas after a pass, with `_HIDDEN` where there is noise."""
    if decoder.token_by_token or not slot.active:
        return np.asarray(slot.answer[: slot.written])
    if decoder.noise.visible:
        noise = slot.canvas == decoder.mask_token
    else:  # Noise looks like text, so whatever the model would replace counts as noise.
        noise = slot.canvas != slot.seen.tokens[:, 0]
    return np.where(noise, _HIDDEN, slot.canvas)[: slot.written]


def describe(
    before: Int[np.ndarray, "earlier"], after: Int[np.ndarray, "positions"], slot: Slots
) -> tuple[Int[np.ndarray, "positions"], list[str], Float[np.ndarray, "positions"]]:
    """Returns tokens, states and confidences, given what was `written` before and after a pass."""
    size, hidden = len(after), after == _HIDDEN
    before = np.r_[before, np.full(size, _HIDDEN)][:size]
    ranked, probs = slot.seen.tokens[:size], slot.seen.probs[:size]
    tokens = np.where(hidden, ranked[:, 0], after)
    cases = {
        "given": slot.known[:size] != UNKNOWN if len(slot.known) else np.zeros(size, bool),
        "masked": hidden & (before == _HIDDEN),
        "remasked": hidden,
        "revealed": before == _HIDDEN,
        "changed": before != after,
    }
    states = np.select(list(cases.values()), list(cases), "kept").tolist()
    matches = ranked == tokens[:, None]
    confidence = probs[np.arange(size), matches.argmax(1)]
    return tokens, states, np.where(matches.any(1), confidence, np.nan)


def doubt_of(slot: Slots) -> float | None:
    """Returns the sigmoid of the slot's doubt, in a form that cannot overflow."""
    logit = float(slot.seen.doubt)
    return None if logit == -math.inf else (1 + math.tanh(logit / 2)) / 2
