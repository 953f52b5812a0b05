"""Qwen 2 and 2.5: Llama with biases on queries, keys and values, and a window in the top layers."""

from typing import Any

from ..networks.transformer.config import GemmaConfig
from . import llama
from .family import Family
from .hub_format import Fields


def windows(fields: Fields) -> dict[str, Any]:
    size = fields.given.get("sliding_window", 4096) if fields.get("use_sliding_window") else None
    below = "G" * fields.get("max_window_layers", 28)
    types = fields.attention_types(below + "L" * fields["num_hidden_layers"] if size else "G")
    return {"attention_types": types, "sliding_window_size": size}


def parse_config(hub: dict[str, Any], source: str) -> GemmaConfig:
    fields = Fields(hub, source, hidden_act="silu")
    fields.pop("attention_bias", None)  # `transformers` does not read it.
    return llama.config_from(fields, use_qkv_bias=True, **windows(fields))


FAMILY = Family(model_type="qwen2", parse_config=parse_config, storage=llama.NAMES)
