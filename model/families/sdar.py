"""SDAR's dense models: a Qwen 3 with block-causal attention."""

from typing import Any

from ..networks.transformer.block_causal import BlockCausal
from ..objectives.masked import MaskedBlocks
from ..samplers import MostConfident
from . import llama
from .family import Family
from .hub_format import Fields


def parse_config(hub: dict[str, Any], source: str) -> BlockCausal:
    fields = Fields(hub, source, hidden_act="silu", head_dim=128)
    return BlockCausal(
        config=llama.masked_config_from(fields, use_query_key_norm=True),
        block_length=fields.block_length(default=4),
        mask_token=fields.get("mask_token_id"),
    )


FAMILY = Family(
    model_type="sdar",
    parse_config=parse_config,
    storage=llama.NAMES,
    objective=MaskedBlocks(weighting="inverse_rate"),
    sampler=MostConfident(threshold=0.85),
)
