"""Gemma 3's text model, alone or beside a vision tower."""

import dataclasses
from typing import Any

from ...common.special_tokens import SpecialTokens
from ..networks.transformer.config import AUTOREGRESSIVE, GemmaConfig
from .family import Family
from .hub_format import LAYER_TYPES, Fields, Names

NAMES = Names(
    {
        "post_attention_norm/scale": "post_attention_layernorm.weight",
        "pre_ffw_norm/scale": "pre_feedforward_layernorm.weight",
        "post_ffw_norm/scale": "post_feedforward_layernorm.weight",
    }
)
# The published configs of the larger models leave out whatever equals these.
_DEFAULTS = {
    "vocab_size": 262_208,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "hidden_activation": "gelu_pytorch_tanh",
    "query_pre_attn_scalar": 256,
    "sliding_window": 4096,
    "sliding_window_pattern": 6,
    "rope_theta": 1e6,
    "rope_local_base_freq": 1e4,
    "tie_word_embeddings": True,
}


def parse_config(hub: dict[str, Any], source: str) -> GemmaConfig:
    fields = Fields(hub, source, **_DEFAULTS)
    fields.only(
        attention_bias=False, attn_logit_softcapping=None, use_bidirectional_attention=False
    )
    by_type = fields.get("rope_parameters", {})
    local, full = (by_type.get(LAYER_TYPES[kind]) or {} for kind in "LG")
    full = {"rope_theta": fields["rope_theta"]} | full | fields.get("rope_scaling", {})
    return GemmaConfig(
        **fields.sizes(),
        **fields.rope("local", {"rope_theta": fields["rope_local_base_freq"]} | local),
        **fields.rope("global", full),
        attention_types=fields.attention_types("L" * (fields["sliding_window_pattern"] - 1) + "G"),
        sliding_window_size=fields["sliding_window"],
        final_logit_softcap=fields.get("final_logit_softcapping"),
        **AUTOREGRESSIVE,
        activation=fields.activation("hidden_activation"),
        query_scale=fields["query_pre_attn_scalar"] ** -0.5,
        tie_embeddings=fields["tie_word_embeddings"],
        norm_offset=1.0,
        use_value_norm=False,
        use_skip_scale=False,
    )


def _module_of(name: str) -> str:
    inner = name.replace("language_model.model.", "model.language_model.")
    return inner.replace("language_model.lm_head", "lm_head")


FAMILY = Family(
    model_type="gemma3_text",
    parse_config=parse_config,
    storage=NAMES,
    special_tokens=SpecialTokens(bos=2, eos=1, pad=0, mask=None, stop_tokens=(1, 106)),
    module_of=_module_of,
    multimodal={
        "gemma3": dataclasses.replace(
            NAMES, prefix="language_model.model.", head="language_model.lm_head.weight"
        )
    },
)
