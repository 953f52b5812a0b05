"""Initial embeddings for numbers, from which a small model can learn arithmetic."""

import dataclasses
from typing import Any

import jax
import numpy as np
from kauldron import kd

from ..common.errors import UserError
from ..data.tokenizing.loading import load_tokenizer

# The small primes make a sum exact. Without them, a model stays off by 2, 4 or 8 for long.
_PERIODS = (2, 3, 5, 7, 10, 25, 64, 160, 400)
_RATES_OF_THE_LOGARITHM = (0.5, 2, 6)  # Higher ones make Countdown harder to learn.
_LENGTH = 2.0  # The norm of the features. A random embedding's is 1.
_KEPT = 0.3  # The scale of the random embedding in the other dimensions.


@dataclasses.dataclass(frozen=True, kw_only=True)
class NumberFeatures(kd.ckpts.InitTransform):
    """An `init_transform` that gives each number token of a Gemma Fourier features of its value.

    Adding two numbers then rotates one's features by the other's. Multiplying does the same to the
    features of their logarithms. The model is given no arithmetic, only useful embeddings.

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
        features = np.hstack([np.cos(angles), np.sin(angles)]) * _LENGTH / angles.shape[1] ** 0.5

        def with_features(table: jax.Array) -> jax.Array:
            fitting = features[:, : table.shape[1]]
            return table.at[tokens].multiply(_KEPT).at[tokens, : fitting.shape[1]].set(fitting)

        embedder = params["embedder"]
        embedder["input_embedding"] = jax.jit(with_features)(embedder["input_embedding"])
        return state.replace(params=params)


def _is_number(piece: str) -> bool:
    return piece.isascii() and piece.isdigit() and piece == str(int(piece))
