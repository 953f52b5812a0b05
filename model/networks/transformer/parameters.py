"""The transformer's weights. Those that the `gemma` package also has keep its names and shapes."""

import math

import jax
import jax.numpy as jnp
from jax import Array

from ....common.shapes import Float, Key
from ...sharding import LogicalAxes
from .config import GemmaConfig

type Shapes = dict[str, tuple[int, ...]]

INPUT_TABLE, OUTPUT_TABLE = "embedder/input_embedding", "embedder/output_embedding"
MASK = "embedder/mask_embedding"  # The one weight that an autoregressive checkpoint lacks.

_INPUT_AXES = {
    "q_einsum": (-2,),
    "k_einsum": (-2,),
    "kv_einsum": (-2,),
    "attn_vec_einsum": (-3, -2),
    "gating_einsum": (-1,),
    "linear": (-2,),
    "router_logits": (-2,),
}
_LOGICAL_AXES: dict[tuple[str, int], LogicalAxes] = {
    ("input_embedding", 2): ("vocab", "embed"),
    ("output_embedding", 2): ("vocab", "embed"),
    ("layer_embedding", 2): ("vocab", "embed"),
    ("q_bias", 2): ("heads", None),
    ("place_bias", 3): ("heads", None, None),
    ("kv_bias", 3): (None, "heads", None),
    ("q_einsum", 3): ("heads", "embed", None),
    ("k_einsum", 3): ("heads", "embed", None),
    ("kv_einsum", 4): (None, "heads", "embed", None),
    ("attn_vec_einsum", 3): ("heads", None, "embed"),
    ("gating_einsum", 3): (None, "hidden", "embed"),
    ("linear", 2): ("hidden", "embed"),
    ("gating_einsum", 4): ("experts", None, None, "embed"),
    ("linear", 3): ("experts", None, "embed"),
}


def _name(path: str) -> str:
    return path.removesuffix("/w").rpartition("/")[2]


def input_axes(path: str) -> tuple[int, ...]:
    return _INPUT_AXES.get(_name(path), ())


def logical_axes(path: str, ndim: int) -> LogicalAxes:
    return _LOGICAL_AXES.get((_name(path), ndim), (None,) * ndim)


def _mlp(name: str, hidden: int, width: int) -> Shapes:
    return {f"{name}/gating_einsum": (2, hidden, width), f"{name}/linear": (hidden, width)}


def _attention(config: GemmaConfig, index: int) -> Shapes:
    width, heads = config.embed_dim, config.heads(index)
    own_keys = config.kv_source(index) == index
    shapes: Shapes = {
        "q_einsum/w": (config.num_heads, width, heads.size),
        "attn_vec_einsum/w": (config.num_heads, heads.size, width),
    }
    if config.use_query_key_norm:
        shapes["query_norm/scale"] = (heads.size,)
        if own_keys:
            shapes["key_norm/scale"] = (heads.size,)
    if own_keys and heads.k_eq_v:
        shapes["k_einsum/w"] = (heads.kv_heads, width, heads.size)
    elif own_keys:
        shapes["kv_einsum/w"] = (2, heads.kv_heads, width, heads.size)
    if config.use_qkv_bias:
        shapes["q_bias"] = (config.num_heads, heads.size)
        shapes |= {"kv_bias": (2, heads.kv_heads, heads.size)} if "kv_einsum/w" in shapes else {}
    return {f"attn/{name}": shape for name, shape in shapes.items()}


def _experts(config: GemmaConfig) -> Shapes:
    width, experts = config.embed_dim, config.num_experts
    shapes: Shapes = {
        "mlp/gating_einsum/w": (experts, 2, config.expert_dim, width),
        "mlp/linear/w": (experts, config.expert_dim, width),
        "mlp/router_logits/w": (width, experts),
    }
    if config.router:
        return shapes | {"mlp/router_bias": (experts,)}
    return shapes | {"mlp/router_scale": (width,), "mlp/per_expert_scale": (experts,)}


def _layer(config: GemmaConfig, index: int) -> Shapes:
    width = config.embed_dim
    shapes: Shapes = {}
    if config.use_skip_scale:
        shapes["skip_scale"] = (1,)
        if config.denoiser_weights:
            shapes["encoder_skip_scale"] = (1,)
    shapes |= _attention(config, index)
    norms = ["pre_attention", "pre_ffw"]
    if config.use_post_attn_norm:
        norms.append("post_attention")
    if config.use_post_ffw_norm:
        norms.append("post_ffw")
    if has_experts := config.has_experts(index):
        shapes |= _experts(config)
    if has_experts and not config.router:
        norms.append("pre_ffw2")
        if config.use_post_ffw_norm:
            norms += ["post_ffw1", "post_ffw2"]
    if hidden := config.mlp_dim(index):
        shapes |= _mlp("mlp2" if has_experts else "mlp", hidden, width)
    if size := config.layer_embed_dim:
        norms += ["post_layer_input"]
        shapes |= {"layer_input/gate": (size, width), "layer_input/out": (width, size)}
    return shapes | {f"{norm}_norm/scale": (width,) for norm in norms}


def shapes(config: GemmaConfig, *, self_conditioning: bool = True) -> Shapes:
    width = config.embed_dim
    found: Shapes = {INPUT_TABLE: (config.num_embed, width), "final_norm/scale": (width,)}
    if not config.tie_embeddings:
        found[OUTPUT_TABLE] = found[INPUT_TABLE]
    if size := config.layer_embed_dim:
        for_all_layers = size * len(config.attention_types)
        found["embedder/layer_embedding"] = (config.num_embed, for_all_layers)
        found["embedder/layer_projection"] = (for_all_layers, width)
        found["embedder/layer_norm/scale"] = (size,)
    if config.adds_mask:
        found[MASK] = (width,)
    if config.denoiser_weights and self_conditioning:
        found["self_conditioner/pre_norm/scale"] = (width,)
        found |= _mlp("self_conditioner/ffw", config.hidden_dim, width)
    for index in range(len(config.attention_types)):
        found |= {f"layer_{index}/{name}": shape for name, shape in _layer(config, index).items()}
    return found


def initial_value(
    config: GemmaConfig, key: Key[Array, ""], path: str, shape: tuple[int, ...]
) -> Float[Array, "*shape"]:
    """Uses fan-in scaling, with a gain of 0.5 where a block writes to the residual stream."""
    if path.endswith("_bias"):
        return jnp.zeros(shape)
    if len(shape) == 1 and path != MASK:
        # The query norm's scale times `query_scale` gives the usual `1 / sqrt(head_dim)`.
        value = shape[0] ** -0.5 / config.query_scale if "query_norm" in path else 1.0
        return jnp.full(shape, value - config.norm_offset * ("norm/" in path), jnp.float32)
    fan_in = math.prod(shape[axis] for axis in input_axes(path) or (-1,))
    gain = 0.5 if "attn_vec_einsum" in path or "linear" in path else 1.0
    return jax.random.normal(key, shape) * (gain * fan_in**-0.5)
