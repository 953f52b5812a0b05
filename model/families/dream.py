"""Dream: a Qwen 2 with full attention, whose outputs are still shifted by one."""

from typing import Any

from ..networks.transformer.bidirectional import Bidirectional
from ..objectives.masked import MaskedDiffusion
from ..samplers import MostConfident
from . import llama
from .family import Family
from .hub_format import Fields


def parse_config(hub: dict[str, Any], source: str) -> Bidirectional:
    fields = Fields(hub, source, hidden_act="silu")
    fields.pop("attention_bias", None)  # It always has those biases, whatever a config says.
    config = llama.masked_config_from(fields, shifted=True, use_qkv_bias=True)
    return Bidirectional(config=config, mask_token=fields.get("mask_token_id"))


FAMILY = Family(
    model_type="Dream",
    parse_config=parse_config,
    storage=llama.NAMES,
    objective=MaskedDiffusion(weighting="context"),
    sampler=MostConfident(by_entropy=True, whole_answer=True),
)
