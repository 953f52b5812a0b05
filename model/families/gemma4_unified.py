"""Gemma 4 12B. Its text model is a dense Gemma 4 with no embedding for each layer."""

import dataclasses
from typing import Any

from ..networks.transformer.config import GemmaConfig
from . import gemma4

_ALWAYS = {"hidden_size_per_layer_input": 0, "enable_moe_block": False}


def parse_config(hub: dict[str, Any], source: str) -> GemmaConfig:
    text = {"sliding_window": 1024} | hub.get("text_config", hub) | _ALWAYS
    return gemma4.parse_config(
        hub | {"text_config": text} if "text_config" in hub else text, source
    )


FAMILY = dataclasses.replace(
    gemma4.FAMILY,
    model_type="gemma4_unified_text",
    parse_config=parse_config,
    multimodal={"gemma4_unified": gemma4.FAMILY.multimodal["gemma4"]},
)
