"""Brings what earlier releases wrote into a workdir up to date, in memory."""

import json
from collections.abc import Container
from typing import Any

import jax
from etils import epath
from kauldron import kd

from ..model.objectives.objective import length_before_padding
from .module import CARRY

_PROMPT = f"collections/{CARRY}/objective/episode/prompt"


def record_from_1(fields: dict[str, Any], workdir: epath.Path) -> dict[str, Any]:
    """Version 1 recorded no special tokens. It always added a BOS, and masked with token 4."""
    special: dict[str, Any] = {}
    if fields["tokenizer"] == "tokenizer.model":
        special = {"pad": 0, "eos": 1, "bos": 2, "mask": 4}
    elif fields["tokenizer"] == "tokenizer.json":
        names = json.loads((workdir / "tokenizer_config.json").read_bytes())
        special = {"pad": 0, "eos": names["eos_token"], "bos": names["bos_token"], "mask": 4}
    # The shapes in the checkpoint itself now say whether the batch size may change.
    fields["identity"].pop("train_ds.batch_size", None)
    return fields | {"special_tokens": special}


def prompt_from(config: dict[str, Any]) -> dict[str, Any] | None:
    """For a record that has none. Its config spelled the prompt out, if it set one at all."""
    template = config.get("train_ds", {}).get("prompt_template")
    return {"template": template} if template and isinstance(template, str) else None


def lacks_prompt_lengths(stored: Container[str]) -> bool:
    """Whether a checkpoint with these arrays holds `Rollout`'s episodes of version 1."""
    return _PROMPT in stored and f"{_PROMPT}_length" not in stored


def without_prompt_lengths(state: kd.train.TrainState) -> kd.train.TrainState:
    state, episode = _copy_with_episode(state)
    episode.pop("prompt_length", None)
    return state


def with_prompt_lengths(state: kd.train.TrainState) -> kd.train.TrainState:
    """Version 1 padded with token 0, and refused it in a prompt."""
    state, episode = _copy_with_episode(state)
    count = jax.jit(length_before_padding, out_shardings=episode["age"].sharding, static_argnums=1)
    episode["prompt_length"] = count(episode["prompt"], 0)
    return state


def _copy_with_episode(state: kd.train.TrainState) -> tuple[kd.train.TrainState, dict[str, Any]]:
    state = jax.tree.map(lambda x: x, state)  # New containers, and the same arrays.
    return state, state.collections.get(CARRY, {}).get("objective", {}).get("episode", {})
