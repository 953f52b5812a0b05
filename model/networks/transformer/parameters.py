"""Gemma 4's weights, under the names and shapes that the `gemma` package gives them."""

import math

import jax
import jax.numpy as jnp
from jax import Array

from ....common.shapes import Float, Key
from ...sharding import LogicalAxes
from .config import GemmaConfig

type Shapes = dict[str, tuple[int, ...]]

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


def _mlp(name: str, config: GemmaConfig) -> Shapes:
    shape = (config.hidden_dim, config.embed_dim)
    return {f"{name}/gating_einsum": (2, *shape), f"{name}/linear": shape}


def _layer(config: GemmaConfig, index: int) -> Shapes:
    width, heads = config.embed_dim, config.heads(index)
    shapes: Shapes = {
        "skip_scale": (1,),
        "encoder_skip_scale": (1,),
        "attn/q_einsum/w": (config.num_heads, width, heads.size),
        "attn/attn_vec_einsum/w": (config.num_heads, heads.size, width),
        "attn/query_norm/scale": (heads.size,),
        "attn/key_norm/scale": (heads.size,),
    }
    if heads.k_eq_v:
        shapes["attn/k_einsum/w"] = (heads.kv_heads, width, heads.size)
    else:
        shapes["attn/kv_einsum/w"] = (2, heads.kv_heads, width, heads.size)
    norms = ["pre_attention", "pre_ffw"]
    norms += ["post_attention"] * config.use_post_attn_norm
    norms += ["post_ffw"] * config.use_post_ffw_norm
    if experts := config.num_experts:
        norms += ["pre_ffw2"] + ["post_ffw1", "post_ffw2"] * config.use_post_ffw_norm
        shapes |= {
            "mlp/gating_einsum/w": (experts, 2, config.expert_dim, width),
            "mlp/linear/w": (experts, config.expert_dim, width),
            "mlp/router_logits/w": (width, experts),
            "mlp/router_scale": (width,),
            "mlp/per_expert_scale": (experts,),
        }
    shapes |= _mlp("mlp2" if experts else "mlp", config)
    return shapes | {f"{norm}_norm/scale": (width,) for norm in norms}


def shapes(config: GemmaConfig, *, self_conditioning: bool = True) -> Shapes:
    width = config.embed_dim
    found: Shapes = {
        "embedder/input_embedding": (config.num_embed, width),
        "final_norm/scale": (width,),
    }
    if self_conditioning:
        found["self_conditioner/pre_norm/scale"] = (width,)
        found |= _mlp("self_conditioner/ffw", config)
    for index in range(len(config.attention_types)):
        found |= {f"layer_{index}/{name}": shape for name, shape in _layer(config, index).items()}
    return found


def initial_value(key: Key[Array, ""], path: str, shape: tuple[int, ...]) -> Float[Array, "*shape"]:
    """Unit-variance activations, and half of that where a block writes to the residual stream."""
    if path.endswith("query_norm/scale"):
        return jnp.full(shape, shape[0] ** -0.5, jnp.float32)  # Nothing else scales the scores.
    if len(shape) == 1:
        return jnp.ones(shape)
    fan_in = math.prod(shape[axis] for axis in input_axes(path) or (-1,))
    gain = 0.5 if "attn_vec_einsum" in path or "linear" in path else 1.0
    return jax.random.normal(key, shape) * (gain * fan_in**-0.5)
