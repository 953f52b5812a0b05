"""Mistral's dense text models: Llama, with a sliding window in every layer if it has one."""

from typing import Any

from ..networks.transformer.config import GemmaConfig
from . import llama
from .family import Family
from .hub_format import Fields


def parse_config(hub: dict[str, Any], source: str) -> GemmaConfig:
    fields = Fields(hub, source, hidden_act="silu")
    fields.if_absent(num_key_value_heads=8, sliding_window=4096)
    window = fields.get("sliding_window")  # The later releases set it to null.
    types = fields.attention_types("L" if window else "G")
    return llama.config_from(fields, attention_types=types, sliding_window_size=window)


FAMILY = Family(model_type="mistral", parse_config=parse_config, storage=llama.NAMES)
