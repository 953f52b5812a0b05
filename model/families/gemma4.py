"""Gemma 4's text models: dense, with experts, or with an embedding for each layer."""

import dataclasses
from typing import Any

from ...common.special_tokens import SpecialTokens
from ..networks.transformer.config import AUTOREGRESSIVE, GemmaConfig
from . import gemma3
from .family import Family, Storage
from .hub_format import LAYER_TYPES, Fields, Names, gated_mlp

EXPERT_SIZES = {
    "num_experts": "num_experts",
    "expert_dim": "moe_intermediate_size",
    "top_k_experts": "top_k_experts",
}
_DENSE = {
    **gemma3.NAMES.own,
    "skip_scale": "layer_scalar",
    "embedder/layer_embedding": "embed_tokens_per_layer.weight",
    "embedder/layer_projection": "per_layer_model_projection.weight",
    "embedder/layer_norm/scale": "per_layer_projection_norm.weight",
    "layer_input/gate": "per_layer_input_gate.weight",
    "layer_input/out": "per_layer_projection.weight",
    "post_layer_input_norm/scale": "post_per_layer_input_norm.weight",
}
# Beside experts, the dense MLP and its norms take a 2 in our names.
WITH_EXPERTS = {
    **_DENSE,
    **gated_mlp("mlp2", "mlp"),
    "pre_ffw2_norm/scale": "pre_feedforward_layernorm.weight",
    "post_ffw2_norm/scale": "post_feedforward_layernorm_1.weight",
    "pre_ffw_norm/scale": "pre_feedforward_layernorm_2.weight",
    "post_ffw1_norm/scale": "post_feedforward_layernorm_2.weight",
    "mlp/router_scale": "router.scale",
    "mlp/per_expert_scale": "router.per_expert_scale",
    "mlp/router_logits/w": Storage(("router.proj.weight",), (1, 0)),
    "mlp/gating_einsum/w": Storage(("experts.gate_up_proj",), (0, 1, 2, 3), 1),
    "mlp/linear/w": Storage(("experts.down_proj",), (0, 2, 1)),
}


def attention(fields: Fields, k_eq_v: bool) -> dict[str, Any]:
    """Returns the `GemmaConfig` fields for attention, and the sizes that every family has."""
    fields.only(attention_bias=False)
    if fields.get("use_bidirectional_attention") == "all":
        raise fields.refusal("an encoder that is not causal")
    found = fields.sizes()
    types = fields.attention_types("LLLLLG")[:-1] + "G"  # The last is global.
    sizes: dict[str, set[tuple[int, int]]] = {kind: set() for kind in types}
    overrides = {int(i): layer for i, layer in fields.get("per_layer_config", {}).items()}
    for index, kind in enumerate(types):
        layer = fields | overrides.get(index, {})
        if others := overrides.get(index, {}).keys() - {"head_dim", "num_key_value_heads"}:
            raise fields.refusal(f"a per_layer_config of {min(others)}")
        if kind == "G" and "per_layer_config" not in fields.given:
            layer["head_dim"] = fields.get("global_head_dim", 512)
            if k_eq_v and "num_global_key_value_heads" in fields:
                layer["num_key_value_heads"] = fields["num_global_key_value_heads"]
        sizes[kind].add((layer["head_dim"], layer["num_key_value_heads"]))
    if any(len(each) > 1 for each in sizes.values()):
        raise fields.refusal("layers of one type with different head sizes")

    found["global_key_size"], found["num_global_kv_heads"] = sizes["G"].pop()
    if "L" in sizes:
        found["head_dim"], found["num_kv_heads"] = sizes["L"].pop()
    for prefix, kind in (("local", "L"), ("global", "G")):
        if rope := fields.get("rope_parameters", {}).get(LAYER_TYPES[kind]):
            found |= fields.rope(prefix, rope)
    found["sliding_window_size"] = fields["sliding_window"]
    return found | {"attention_types": types, "k_eq_v_global": k_eq_v}


def parse_config(hub: dict[str, Any], source: str) -> GemmaConfig:
    fields = Fields(hub, source, sliding_window=512, hidden_size_per_layer_input=256, head_dim=256)
    fields.only(hidden_activation="gelu_pytorch_tanh")
    if fields["hidden_size_per_layer_input"]:
        fields.only(vocab_size_per_layer_input=fields["vocab_size"])
    experts = EXPERT_SIZES.items() if fields.get("enable_moe_block") else ()
    doubled = fields.get("use_double_wide_mlp")
    return GemmaConfig(
        **attention(fields, fields.get("attention_k_eq_v", False)),
        **{ours: fields[theirs] for ours, theirs in experts},
        **AUTOREGRESSIVE,
        final_logit_softcap=fields.get("final_logit_softcapping"),
        tie_embeddings=fields.get("tie_word_embeddings", True),
        layer_embed_dim=fields["hidden_size_per_layer_input"],
        num_kv_shared_layers=fields.get("num_kv_shared_layers", 0),
        kv_shared_hidden_dim=2 * fields["intermediate_size"] if doubled else None,
    )


def _adjusted(names: Any, config: GemmaConfig) -> Names:
    return dataclasses.replace(names, own=WITH_EXPERTS) if config.num_experts else names


FAMILY = Family(
    model_type="gemma4_text",
    parse_config=parse_config,
    storage=Names(_DENSE),
    adjust_storage=_adjusted,
    special_tokens=SpecialTokens(bos=2, eos=1, pad=0, mask=4, stop_tokens=(1, 106, 50)),
    multimodal={"gemma4": Names(_DENSE, "model.language_model.")},
)
