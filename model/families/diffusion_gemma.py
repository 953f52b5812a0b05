"""DiffusionGemma: its config, its tensors' names and shapes, and its special tokens."""

import re
from typing import Any

from ..networks.transformer.config import GemmaConfig
from ..networks.transformer.gemma import Gemma
from . import gemma4
from .family import Family, Release, Storage
from .hub_format import LAYER_TYPES, SIZES, Fields, Names, gated_mlp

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
BACKBONE_26B = Gemma(config=CONFIG_26B)

_NAMES = Names(
    {
        **gemma4.WITH_EXPERTS,
        **gated_mlp("self_conditioner/ffw", "self_conditioning"),
        "self_conditioner/pre_norm/scale": "self_conditioning.pre_norm.weight",
    },
    "model.decoder.",
)


def storage(path: str, ndim: int) -> Storage:
    if layer := re.fullmatch(r"layer_(\d+)/encoder_skip_scale", path):
        return Storage((f"model.encoder.language_model.layers.{layer[1]}.layer_scalar",), (0,))
    return _NAMES(path, ndim)


def orbax_storage(path: str, ndim: int) -> Storage:
    """The `gemma` package uses our names and shapes, but has one skip scale for both roles."""
    name = path.removesuffix("/w").replace("encoder_skip_scale", "skip_scale")
    return Storage((name,), tuple(range(ndim)))


def parse_config(hub: dict[str, Any], source: str) -> GemmaConfig:
    fields = Fields({"text_config": {}} | hub, source)
    fields.only(hidden_activation="gelu_pytorch_tanh", tie_word_embeddings=True)
    return GemmaConfig(
        **gemma4.attention(fields, k_eq_v=True),
        **{ours: fields[theirs] for ours, theirs in gemma4.EXPERT_SIZES.items()},
        final_logit_softcap=fields.given.get("final_logit_softcapping", 30.0),
    )


def format_config(config: GemmaConfig) -> dict[str, Any]:
    """Builds a `config.json` for a model that came without one."""
    sizes = SIZES | gemma4.EXPERT_SIZES | {"sliding_window_size": "sliding_window"}
    kv_heads = config.num_kv_heads or config.num_heads
    text = {theirs: getattr(config, ours) for ours, theirs in sizes.items()} | {
        "model_type": "diffusion_gemma_text",
        "num_key_value_heads": kv_heads,
        "num_hidden_layers": len(config.attention_types),
        "layer_types": [LAYER_TYPES[kind] for kind in config.attention_types],
        "global_head_dim": config.global_key_size or config.head_dim,
        "num_global_key_value_heads": config.num_global_kv_heads or kv_heads,
        "rope_parameters": {
            LAYER_TYPES[kind]: {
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
    special_tokens=gemma4.FAMILY.special_tokens,
    orbax_storage=orbax_storage,
    releases={
        "google/diffusiongemma-26B-A4B-it": Release(BACKBONE_26B, "bfloat16", storage),
        "gs://gemma-data/checkpoints/diffusiongemma-26B-A4B-it": Release(
            BACKBONE_26B, "bfloat16", orbax_storage
        ),
    },
)
