"""Migrations of what a checkpoint holds. Unlike the others, these need JAX."""

import re
from collections.abc import Container
from typing import Any

import jax

from ...common.trees import flatten
from ...model.objectives.objective import length_before_padding

_PROMPT = "kept/objective/episode/prompt"
_LENGTH = f"{_PROMPT}_length"


def collections_as_stored(shapes: dict[str, Any], stored: Container[str]) -> dict[str, Any]:
    """In version 1, an episode of `Rollout` had no `prompt_length`."""
    if f"collections/{_PROMPT}" not in stored or f"collections/{_LENGTH}" in stored:
        return shapes
    shapes = jax.tree.map(lambda x: x, shapes)  # New containers, which keep the empty ones too.
    shapes.get("kept", {}).get("objective", {}).get("episode", {}).pop("prompt_length", None)
    return shapes


def collections_from_stored(collections: dict[str, Any]) -> dict[str, Any]:
    """Version 1 padded prompts with token 0, and refused that token in a prompt."""
    if _PROMPT not in (flat := flatten(collections)) or _LENGTH in flat:
        return collections
    collections = jax.tree.map(lambda x: x, collections)
    episode = collections["kept"]["objective"]["episode"]
    count = jax.jit(length_before_padding, out_shardings=episode["age"].sharding, static_argnums=1)
    episode["prompt_length"] = count(episode["prompt"], 0)
    return collections


def interval_sums(stored: dict[str, list[float]]) -> dict[str, list[float]]:
    """Version 2 wrote `[0]['canvas']` for `losses/canvas`, and `[1]` for metrics, with no total."""
    if not any(name.startswith("[") for name in stored):
        return stored
    sums = {
        "/".join(["losses" if name[1] == "0" else "metrics", *re.findall("'(.*?)'", name)]): pair
        for name, pair in stored.items()
    }
    losses = [pair for name, pair in sums.items() if name.startswith("losses/")]
    return sums | {"losses/total": [sum(total for total, _ in losses), losses[0][1]]}
