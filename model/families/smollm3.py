"""SmolLM3: Llama with no rotary positions in every fourth layer, which may have a window."""

from typing import Any

from ..networks.transformer.config import GemmaConfig
from . import llama
from .family import Family
from .hub_format import Fields

_DEFAULTS = {
    "hidden_act": "silu",
    "tie_word_embeddings": True,
    "rope_theta": 2e6,
    "no_rope_layer_interval": 4,
}


def parse_config(hub: dict[str, Any], source: str) -> GemmaConfig:
    fields = Fields(hub, source, **_DEFAULTS)
    fields.if_absent(num_key_value_heads=4)
    layers = range(fields["num_hidden_layers"])
    # Despite its name, this list has a 1 for each layer that does have rotary positions.
    rotates = fields.get("no_rope_layers") or [
        (i + 1) % fields["no_rope_layer_interval"] for i in layers
    ]
    if len(rotates) < len(layers):
        raise fields.refusal(f"{len(layers)} layers with no_rope_layers={rotates!r}")
    slides = fields.get("use_sliding_window") and fields.get("sliding_window")
    usual = "".join("L" if slides and not rotates[i] else "G" for i in layers)
    return llama.config_from(
        fields,
        attention_types=fields.attention_types(usual),
        sliding_window_size=fields.get("sliding_window"),
        layers_without_rope=tuple(i for i in layers if not rotates[i]),
    )


FAMILY = Family(model_type="smollm3", parse_config=parse_config, storage=llama.NAMES)
