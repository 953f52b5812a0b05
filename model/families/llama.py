"""Llama 2 and 3, and the models in their format, such as SmolLM2."""

from typing import Any

from ..networks.transformer.config import AUTOREGRESSIVE, GemmaConfig
from .family import Family
from .hub_format import Fields, Names

NAMES = Names({"pre_ffw_norm/scale": "post_attention_layernorm.weight"})


def config_from(fields: Fields, **differences: Any) -> GemmaConfig:
    """Builds a Llama config. Other families override a few fields through `differences`."""
    fields.only(attention_bias=False, mlp_bias=False, rope_interleaved=False, is_causal=True)
    # `transformers` 4 wrote these apart, and 5 writes `rope_parameters`.
    apart = ("rope_theta", "partial_rotary_factor")
    rope = {"rope_theta": 1e4} | {name: fields[name] for name in apart if name in fields}
    rope |= fields.get("rope_scaling", fields.get("rope_parameters", {}))
    sizes = fields.sizes()
    llama = {
        "attention_types": "G" * fields["num_hidden_layers"],
        **AUTOREGRESSIVE,
        "activation": fields.activation("hidden_act"),
        "query_scale": max(1, sizes["head_dim"]) ** -0.5,
        "tie_embeddings": fields.get("tie_word_embeddings", False),
        "final_logit_softcap": None,
        "scale_embeddings": False,
        "use_post_attn_norm": False,
        "use_post_ffw_norm": False,
        "use_query_key_norm": False,
        "use_value_norm": False,
        "use_skip_scale": False,
    }
    if "L" in differences.get("attention_types", ""):
        llama |= fields.rope("local", rope)
    return GemmaConfig(**sizes | fields.rope("global", rope) | llama | differences)


def masked_config_from(fields: Fields, *, shifted: bool = False, **differences: Any) -> GemmaConfig:
    """Does the same for a masked diffusion model, whose mask is in its vocabulary."""
    fields.only(use_sliding_window=False)
    fields.pop("is_causal", None)
    return config_from(fields, shifted=shifted, adds_mask=False, **differences)


def parse_config(hub: dict[str, Any], source: str) -> GemmaConfig:
    return config_from(Fields(hub, source, hidden_act="silu"))


FAMILY = Family(model_type="llama", parse_config=parse_config, storage=NAMES)
