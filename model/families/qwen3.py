"""Qwen 3's dense models: Qwen 2 with norms on queries and keys in place of the biases."""

from typing import Any

from ..networks.transformer.config import GemmaConfig
from . import llama, qwen2
from .family import Family
from .hub_format import Fields


def parse_config(hub: dict[str, Any], source: str) -> GemmaConfig:
    fields = Fields(hub, source, hidden_act="silu", head_dim=128)
    return llama.config_from(fields, use_query_key_norm=True, **qwen2.windows(fields))


FAMILY = Family(model_type="qwen3", parse_config=parse_config, storage=llama.NAMES)
