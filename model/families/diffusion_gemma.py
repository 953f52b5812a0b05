"""DiffusionGemma: its config, its tensors' names and shapes, and its special tokens."""

import re
from typing import Any

from ...common.errors import CheckpointError
from ...common.special_tokens import SpecialTokens
from ..networks.transformer.config import GemmaConfig
from .family import Family, Release, Storage

CONFIG_26B = GemmaConfig(
    num_embed=262_144,
    embed_dim=2816,
    hidden_dim=2112,
    num_heads=16,
    head_dim=256,
    num_kv_heads=8,
    attention_types="LLLLLG" * 5,
    num_global_kv_heads=2,
    global_key_size=512,
    k_eq_v_global=True,
    num_experts=128,
    expert_dim=704,
    top_k_experts=8,
)

_RENAMED = {
    "embedder/input_embedding": "embed_tokens.weight",
    "final_norm/scale": "norm.weight",
    "self_conditioner/pre_norm/scale": "self_conditioning.pre_norm.weight",
    "skip_scale": "layer_scalar",
    "pre_attention_norm/scale": "input_layernorm.weight",
    "post_attention_norm/scale": "post_attention_layernorm.weight",
    "attn/query_norm/scale": "self_attn.q_norm.weight",
    "attn/key_norm/scale": "self_attn.k_norm.weight",
    "pre_ffw2_norm/scale": "pre_feedforward_layernorm.weight",
    "post_ffw2_norm/scale": "post_feedforward_layernorm_1.weight",
    "pre_ffw_norm/scale": "pre_feedforward_layernorm_2.weight",
    "post_ffw1_norm/scale": "post_feedforward_layernorm_2.weight",
    "post_ffw_norm/scale": "post_feedforward_layernorm.weight",
    "mlp/router_scale": "router.scale",
    "mlp/per_expert_scale": "router.per_expert_scale",
}
# The fields of `Storage`.
_RESHAPED: dict[str, tuple[tuple[str, ...], tuple[int, ...], int | None]] = {
    "attn/q_einsum/w": (("self_attn.q_proj.weight",), (0, 2, 1), 0),
    "attn/k_einsum/w": (("self_attn.k_proj.weight",), (0, 2, 1), 0),
    "attn/kv_einsum/w": (("self_attn.k_proj.weight", "self_attn.v_proj.weight"), (0, 2, 1), 0),
    "attn/attn_vec_einsum/w": (("self_attn.o_proj.weight",), (1, 2, 0), 1),
    "mlp2/gating_einsum": (("mlp.gate_proj.weight", "mlp.up_proj.weight"), (0, 1), None),
    "mlp2/linear": (("mlp.down_proj.weight",), (1, 0), None),
    "mlp/router_logits/w": (("router.proj.weight",), (1, 0), None),
    "mlp/gating_einsum/w": (("experts.gate_up_proj",), (0, 1, 2, 3), 1),
    "mlp/linear/w": (("experts.down_proj",), (0, 2, 1), None),
    "self_conditioner/ffw/gating_einsum": (
        ("self_conditioning.gate_proj.weight", "self_conditioning.up_proj.weight"),
        (0, 1),
        None,
    ),
    "self_conditioner/ffw/linear": (("self_conditioning.down_proj.weight",), (1, 0), None),
}


def storage(path: str, ndim: int) -> Storage:
    prefix, as_is = "model.decoder.", tuple(range(ndim))
    if layer := re.fullmatch(r"layer_(\d+)/(.*)", path):
        prefix, path = f"{prefix}layers.{layer[1]}.", layer[2]
        if path == "encoder_skip_scale":
            return Storage((f"model.encoder.language_model.layers.{layer[1]}.layer_scalar",), as_is)
    names, axes, joined = _RESHAPED.get(path) or ((_RENAMED[path],), as_is, None)
    return Storage(tuple(prefix + name for name in names), axes, joined)


def orbax_storage(path: str, ndim: int) -> Storage:
    """The `gemma` package has our names and shapes, but one scale for both roles."""
    name = path.removesuffix("/w").replace("encoder_skip_scale", "skip_scale")
    return Storage((name,), tuple(range(ndim)))


_SIZES = {
    "num_embed": "vocab_size",
    "embed_dim": "hidden_size",
    "hidden_dim": "intermediate_size",
    "num_heads": "num_attention_heads",
    "head_dim": "head_dim",
    "num_kv_heads": "num_key_value_heads",
    "sliding_window_size": "sliding_window",
    "num_experts": "num_experts",
    "expert_dim": "moe_intermediate_size",
    "top_k_experts": "top_k_experts",
    "norm_eps": "rms_norm_eps",
}
_LAYER_TYPES = {"L": "sliding_attention", "G": "full_attention"}
_FIXED = {
    "hidden_activation": "gelu_pytorch_tanh",
    "attention_bias": False,
    "tie_word_embeddings": True,
}


def parse_config(hub: dict[str, Any], source: str) -> GemmaConfig:
    def refuse(what: str) -> CheckpointError:
        return CheckpointError(f"{source} has {what}, which diffcanvas does not support.")

    text = {"rms_norm_eps": 1e-6} | hub.get("text_config", {})
    for name in (*_SIZES.values(), "num_hidden_layers"):
        if text.get(name) is None:
            raise CheckpointError(f"{source} lacks text_config.{name}.")
    for name, value in _FIXED.items():
        if text.get(name, value) != value:
            raise refuse(f"{name}={text[name]!r}")
    if text.get("use_bidirectional_attention") == "all":
        raise refuse("an encoder that is not causal")

    count = text["num_hidden_layers"]
    types = "".join("LG"[kind == "full_attention"] for kind in text.get("layer_types") or ())
    types = (types or "LLLLLG" * count)[: count - 1] + "G"  # The last layer is always global.
    sizes: dict[str, set[tuple[int, int]]] = {kind: set() for kind in types}
    overrides = {int(i): layer for i, layer in (text.get("per_layer_config") or {}).items()}
    for index, kind in enumerate(types):
        layer = text | overrides.get(index, {})
        if kind == "G" and "per_layer_config" not in text:
            layer["head_dim"] = text.get("global_head_dim", 512)
            layer["num_key_value_heads"] = (
                text.get("num_global_key_value_heads") or text["num_key_value_heads"]
            )
        sizes[kind].add((layer["head_dim"], layer["num_key_value_heads"]))
    if any(len(found) > 1 for found in sizes.values()):
        raise refuse("layers of one type with different head sizes")

    fields = {ours: text[theirs] for ours, theirs in _SIZES.items()}
    fields["global_key_size"], fields["num_global_kv_heads"] = sizes["G"].pop()
    if "L" in sizes:
        fields["head_dim"], fields["num_kv_heads"] = sizes["L"].pop()
    for prefix, kind in (("local", "L"), ("global", "G")):
        if rope := (text.get("rope_parameters") or {}).get(_LAYER_TYPES[kind]):
            proportion = rope.get("partial_rotary_factor", 1.0)
            plain = rope["rope_type"] == "default" and proportion == 1
            if not (plain or rope["rope_type"] == "proportional") or rope.get("factor", 1) != 1:
                raise refuse(f"the rotary settings {rope}")
            fields[f"{prefix}_base_frequency"] = rope["rope_theta"]
            fields[f"{prefix}_rope_proportion"] = proportion
    softcap = text.get("final_logit_softcapping", 30.0)
    return GemmaConfig(
        **fields, attention_types=types, k_eq_v_global=True, final_logit_softcap=softcap
    )


def format_config(config: GemmaConfig) -> dict[str, Any]:
    """A `config.json` for a model that came without one."""
    text = {theirs: getattr(config, ours) for ours, theirs in _SIZES.items()} | {
        "model_type": "diffusion_gemma_text",
        "num_hidden_layers": len(config.attention_types),
        "layer_types": [_LAYER_TYPES[kind] for kind in config.attention_types],
        "global_head_dim": config.global_key_size or config.head_dim,
        "num_global_key_value_heads": config.num_global_kv_heads or config.num_kv_heads,
        "rope_parameters": {
            _LAYER_TYPES[kind]: {
                "rope_type": "proportional",
                "rope_theta": getattr(config, f"{prefix}_base_frequency"),
                "partial_rotary_factor": getattr(config, f"{prefix}_rope_proportion"),
            }
            for prefix, kind in (("local", "L"), ("global", "G"))
        },
    }
    return {
        "architectures": ["DiffusionGemmaForBlockDiffusion"],
        "model_type": "diffusion_gemma",
        "text_config": text,
    }


FAMILY = Family(
    model_type="diffusion_gemma",
    parse_config=parse_config,
    storage=storage,
    special_tokens=SpecialTokens(bos=2, eos=1, pad=0, mask=4, stop_tokens=(1, 106, 50)),
    orbax_storage=orbax_storage,
    releases={
        "google/diffusiongemma-26B-A4B-it": Release(CONFIG_26B, "bfloat16", storage),
        "gs://gemma-data/checkpoints/diffusiongemma-26B-A4B-it": Release(
            CONFIG_26B, "bfloat16", orbax_storage
        ),
    },
)
