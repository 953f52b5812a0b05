"""LLaDA and LLaDA 1.5: a Llama with full attention, in OLMo's config and tensor names."""

from typing import Any

from ..networks.transformer.bidirectional import Bidirectional
from ..objectives.masked import MaskedDiffusion
from ..samplers import MostConfident
from . import llama
from .family import Family, Release, Storage
from .hub_format import Fields, Names

_NAMES = Names(
    {
        "embedder/input_embedding": "wte.weight",
        "final_norm/scale": "ln_f.weight",
        "pre_attention_norm/scale": "attn_norm.weight",
        "pre_ffw_norm/scale": "ff_norm.weight",
        "attn/q_einsum/w": Storage(("q_proj.weight",), (0, 2, 1), 0),
        "attn/kv_einsum/w": Storage(("k_proj.weight", "v_proj.weight"), (0, 2, 1), 0),
        "attn/attn_vec_einsum/w": Storage(("attn_out.weight",), (1, 2, 0), 1),
        "attn/q_bias": Storage(("q_proj.bias",), (0, 1), 0),
        "attn/kv_bias": Storage(("k_proj.bias", "v_proj.bias"), (0, 1), 0),
        "mlp/gating_einsum": Storage(("ff_proj.weight", "up_proj.weight"), (0, 1)),
        "mlp/linear": Storage(("ff_out.weight",), (1, 0)),
    },
    prefix="model.transformer.",
    head="model.transformer.ff_out.weight",
    layers="blocks",
)
_FIELDS_8B = {
    "d_model": 4096,
    "n_heads": 32,
    "n_layers": 32,
    "mlp_hidden_size": 12_288,
    "vocab_size": 126_464,
    "rope_theta": 5e5,
    "weight_tying": False,
    "mask_token_id": 126_336,
}


def parse_config(hub: dict[str, Any], source: str) -> Bidirectional:
    fields = Fields(hub, source, rms_norm_eps=1e-5, rope_theta=1e4, mlp_ratio=4, weight_tying=True)
    fields.only(
        num_experts=None,  # LLaDA-MoE has the same model type, and another network.
        block_type="llama",
        block_group_size=1,
        activation_type="silu",
        layer_norm_type="rms",
        layer_norm_with_affine=True,
        bias_for_layer_norm=False,
        attention_layer_norm=False,
        include_bias=False,
        rope=True,
        alibi=False,
        clip_qkv=None,
        scale_logits=False,
    )
    heads, width = fields["n_heads"], fields["d_model"]
    as_llama = {
        "vocab_size": fields.get("embedding_size") or fields["vocab_size"],
        "hidden_size": width,
        "intermediate_size": fields.get("mlp_hidden_size", fields["mlp_ratio"] * width),
        "num_hidden_layers": fields["n_layers"],
        "num_attention_heads": heads,
        "num_key_value_heads": fields.get(
            "n_kv_heads", 1 if fields.get("multi_query_attention") else heads
        ),
        "tie_word_embeddings": fields["weight_tying"],
        "hidden_act": "silu",
        **{name: fields[name] for name in ("rms_norm_eps", "rope_theta")},
    }
    config = llama.masked_config_from(
        Fields(as_llama, source),
        use_qkv_bias=fields.get("include_qkv_bias", False),
        scale_embeddings=fields.get("input_emb_norm", False),
    )
    return Bidirectional(config=config, mask_token=fields.get("mask_token_id"))


FAMILY = Family(
    model_type="llada",
    parse_config=parse_config,
    storage=_NAMES,
    releases={
        name: Release(parse_config(_FIELDS_8B, name), "bfloat16", _NAMES)
        for name in ("GSAI-ML/LLaDA-8B-Base", "GSAI-ML/LLaDA-8B-Instruct")
    },
    objective=MaskedDiffusion(weighting="inverse_rate"),
    sampler=MostConfident(),
)
