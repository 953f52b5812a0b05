"""Builds, in NumPy, the arrays that the host sends to the device. `state.py` explains them."""

from typing import Any

import numpy as np

from ...common.shapes import Int
from ..backbone import UNKNOWN
from ..ops.draw import EVERY, WORD
from .slots import Decoder
from .state import OWN_TEMPERATURE, Guidance, Opening, Orders, Settings

type Unpadded = Int[np.ndarray, "length"]


def padded(tokens: Unpadded, size: int) -> tuple[Int[np.ndarray, "1 size"], Int[np.ndarray, "1"]]:
    """Returns one row and its length. Nothing attends to the zeros after it."""
    row = np.zeros((1, size), np.int32)
    row[0, : len(tokens)] = tokens
    return row, np.array([len(tokens)], np.int32)


def blank_opening(decoder: Decoder, longest: int) -> Any:
    settings: Any = (
        np.full(1, OWN_TEMPERATURE, np.float32),
        np.ones(1, np.float32),
        np.full(1, decoder.answer_limit, np.int32),
        np.ones(1, bool),
        np.full(1, decoder.answer_limit, np.int32),
    )
    prompt, key = np.zeros((1, longest), np.int32), np.zeros((1, 2), np.uint32)
    allowed = _every_token(decoder, 1, 1) if decoder.guidable and decoder.token_by_token else None
    fields: Any = (prompt, key, Settings(*settings), allowed)
    return Opening(*fields)


def blank_orders(decoder: Decoder, width: int, guidance: Guidance | None = None) -> Any:
    fields: Any = (np.zeros(width, bool), np.zeros(width, bool), np.zeros((width, 2), np.uint32))
    if decoder.guidable and not guidance:
        guidance = blank_guidance(decoder, width)
    return Orders(fields[0], fields[1], fields[2], guidance)


def blank_guidance(decoder: Decoder, width: int) -> Any:
    fields: Any = (
        *np.zeros((2, width), bool),
        np.zeros(width, np.int32),
        *np.full((2, width, decoder.positions), UNKNOWN, np.int32),
        _every_token(decoder, width, decoder.positions),
    )
    return Guidance(*fields)


def _every_token(decoder: Decoder, width: int, positions: int) -> Int[np.ndarray, "_ _ words"]:
    return np.full((width, positions, -(-decoder.backbone.vocab_size // WORD)), EVERY, np.uint32)
