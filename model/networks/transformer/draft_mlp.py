"""The weights of a small extra MLP in each layer, which only a shifted denoiser's drafts use.

It acts at the positions that attend to the whole canvas, which follow the first mask. So training
it cannot change the encoder's predictions, or the denoiser's prediction of the first masked token.
"""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from ....common.shapes import Key
from .config import GemmaConfig
from .parameters import MASK, Shapes

NAME = "draft_mlp"


def owns(path: str) -> bool:
    return f"/{NAME}/" in path


def serves_only_drafts(path: str) -> bool:
    return owns(path) or path == MASK


def shapes(config: GemmaConfig, hidden: int) -> Shapes:
    own = {"gating_einsum": (2, hidden, config.embed_dim), "linear": (hidden, config.embed_dim)}
    layers = range(len(config.attention_types))
    return {f"layer_{i}/{NAME}/{name}": shape for i in layers for name, shape in own.items()}


def initial(weights: Mapping[str, Any], key: Key[Array, ""]) -> dict[str, Array]:
    """Returns first values for its own among some weights or shapes. Its output begins at 0."""
    own = {path: getattr(x, "shape", x) for path, x in weights.items() if owns(path)}
    return {
        path: jnp.zeros(shape)
        if path.endswith("linear")
        else jax.random.normal(jax.random.fold_in(key, 2**20 + i), shape) * shape[-1] ** -0.5
        for i, (path, shape) in enumerate(sorted(own.items()))
    }
