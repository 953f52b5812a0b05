"""A start for the embeddings of numbers from which a small model learns arithmetic."""

import dataclasses
from typing import Any

import jax
import numpy as np
from kauldron import kd

from ..common.errors import UserError
from ..data.tokenizing.loading import load_tokenizer

_PERIODS = (4, 10, 25, 64, 160, 400)
_RATES_OF_THE_LOGARITHM = (0.5, 2, 6)  # With five, up to 30, Countdown was learnt worse.
_LENGTH = 2.0  # Of the features. A random embedding's is 1.
_KEPT = 0.3  # Of the random embedding, in the other dimensions.


@dataclasses.dataclass(frozen=True, kw_only=True)
class NumberFeatures(kd.ckpts.InitTransform):
    """An `init_transform` for a Gemma: tokens that are numbers start as waves of their values.

    A sum then turns one wave by another, and a product does so with the waves of the logarithms. It
    gives the model no arithmetic, only embeddings in which it has a short form.

    Attributes:
      tokenizer: the dataset's.
    """

    tokenizer: Any

    def transform(self, state: kd.train.TrainState) -> kd.train.TrainState:
        params: Any = jax.tree.map(lambda x: x, state.params)  # New containers.
        if "input_embedding" not in params.get("embedder", {}):
            raise UserError("NumberFeatures needs a Gemma whose embeddings are trained.")
        pieces = load_tokenizer(self.tokenizer).pieces
        tokens = np.array([i for i, piece in enumerate(pieces) if _is_number(piece)], int)
        values = np.array([float(pieces[token]) for token in tokens])[:, None]
        logarithms = np.log(np.maximum(values, 0.5))
        angles = np.hstack([2 * np.pi * values / _PERIODS, logarithms * _RATES_OF_THE_LOGARITHM])
        waves = np.hstack([np.cos(angles), np.sin(angles)]) * _LENGTH / angles.shape[1] ** 0.5

        def with_waves(table: jax.Array) -> jax.Array:
            fitting = waves[:, : table.shape[1]]
            return table.at[tokens].multiply(_KEPT).at[tokens, : fitting.shape[1]].set(fitting)

        embedder = params["embedder"]
        embedder["input_embedding"] = jax.jit(with_waves)(embedder["input_embedding"])
        return state.replace(params=params)


def _is_number(piece: str) -> bool:
    return piece.isascii() and piece.isdigit() and piece == str(int(piece))
