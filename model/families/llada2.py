"""LLaDA2: a block-causal mixture of experts, with packed attention weights."""

import dataclasses
from typing import Any

from ..networks.transformer.block_causal import BlockCausal
from ..networks.transformer.config import GemmaConfig
from ..objectives.masked import MaskedBlocks
from ..ops.experts import GroupedRouter
from ..samplers import MostConfident
from . import llama
from .family import Family, Packed, Storage
from .hub_format import Fields, Names, gated_mlp

_NAMES = Names(
    {
        **llama.NAMES.own,
        **gated_mlp("mlp2", "mlp.shared_experts"),
        "embedder/input_embedding": "word_embeddings.weight",
        "attn/query_norm/scale": "attention.query_layernorm.weight",
        "attn/key_norm/scale": "attention.key_layernorm.weight",
        "attn/attn_vec_einsum/w": Storage(("attention.dense.weight",), (1, 2, 0), 1),
        "mlp/router_logits/w": Storage(("mlp.gate.weight",), (1, 0)),
        "mlp/router_bias": "mlp.gate.expert_bias",
    }
)


def parse_config(hub: dict[str, Any], source: str) -> BlockCausal:
    fields = Fields(hub, source, hidden_act="silu", rope_theta=6e5, partial_rotary_factor=0.5)
    fields.only(
        use_bias=False,
        use_rmsnorm=True,
        norm_head=False,
        norm_softmax=False,
        norm_topk_prob=True,
        score_function="sigmoid",
        moe_router_enable_expert_bias=True,
        using_split_qkv_in_self_attention=False,
    )
    rotary_dim, expert_dim = _take_rotary_dim(fields), fields["moe_intermediate_size"]
    config = llama.masked_config_from(
        fields,
        use_query_key_norm=fields.get("use_qk_norm", True),
        use_qkv_bias=fields.get("use_qkv_bias", False),
        rotary_dim=rotary_dim,
        num_experts=fields["num_experts"],
        top_k_experts=fields["num_experts_per_tok"],
        expert_dim=expert_dim,
        shared_expert_dim=expert_dim * fields.get("num_shared_experts", 0),
        dense_layers=fields["first_k_dense_replace"],
        router=GroupedRouter(
            groups=fields["n_group"],
            top_groups=fields["topk_group"],
            scale=fields["routed_scaling_factor"],
        ),
    )
    return BlockCausal(
        config=config,
        block_length=fields.block_length(default=32),
        mask_token=fields.get("mask_token_id"),
    )


def _take_rotary_dim(fields: Fields) -> int:
    """Removes the rotated share of a head from `fields`, since Llama's config has none."""
    fields["rope_parameters"] = rope = dict(fields.get("rope_parameters", {}))
    share = rope.pop("partial_rotary_factor", fields.pop("partial_rotary_factor"))
    size = int(share * fields.sizes()["head_dim"])
    if fields.get("rotary_dim", size) != size:
        raise fields.refusal(
            f"rotary_dim={fields['rotary_dim']} with partial_rotary_factor={share}"
        )
    return size


def _adjusted(names: Any, config: GemmaConfig) -> Names:
    """Queries, keys and values share one tensor, and each expert has three of its own."""
    queries, keys = config.num_heads * config.head_dim, config.heads(0).kv_heads * config.head_dim
    q, kv = (Packed(rows, queries + 2 * keys) for rows in ((0,), (queries, queries + keys)))
    weight, bias = "attention.query_key_value.weight", "attention.query_key_value.bias"
    count = config.num_experts

    def of_experts(*parts: str) -> tuple[str, ...]:
        return tuple(f"mlp.experts.{i}.{part}_proj.weight" for i in range(count) for part in parts)

    own = {
        "attn/q_einsum/w": Storage((weight,), (0, 2, 1), 0, packed=q),
        "attn/kv_einsum/w": Storage((weight, weight), (0, 2, 1), 0, packed=kv),
        "attn/q_bias": Storage((bias,), (0, 1), 0, packed=q),
        "attn/kv_bias": Storage((bias, bias), (0, 1), 0, packed=kv),
        "mlp/gating_einsum/w": Storage(of_experts("gate", "up"), (0, 1), grid=(count, 2)),
        "mlp/linear/w": Storage(of_experts("down"), (1, 0), grid=(count,)),
    }
    return dataclasses.replace(names, own={**names.own, **own})


FAMILY = Family(
    model_type="llada2_moe",
    parse_config=parse_config,
    storage=_NAMES,
    adjust_storage=_adjusted,
    objective=MaskedBlocks(weighting="uniform", min_rate=0.3, max_rate=0.8),
    sampler=MostConfident(threshold=0.95),
)
