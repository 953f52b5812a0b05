"""One transformer layer on one device, which may hold only some heads, MLP units and experts."""

import dataclasses
import functools
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from ....common.shapes import Float
from ...arrays import Hidden, Lengths, Places, RowMask
from ...backbone import IDLE, Params
from ...ops import experts
from ...ops.layers import ACTIVATIONS, gated, rms_norm
from ...ops.projection import project
from ...sharding import MODEL, current
from . import draft_mlp
from .config import GemmaConfig, Heads
from .positions import KV, Positions
from .row import Row
from .shifted import Joined


class Context(NamedTuple):
    """What a layer reads beside the residual stream."""

    past: KV | None  # This layer's KV cache.
    shared: KV | None  # An earlier layer's keys and values, if this layer shares them.
    embedding: Float[Array, "batch length width"] | None  # The tokens' per-layer embeddings.
    row: Row | Joined | None = None  # Custom positions and attention mask.


def norm(
    config: GemmaConfig, params: Params, name: str, x: Float[Array, "*shape"]
) -> Float[Array, "*shape"]:
    """Applies the RMS norm called `name`, or returns `x` if the model has no such norm."""
    if name not in params:
        return x
    scale, offset = params[name]["scale"], config.norm_offset
    return rms_norm(x, config.norm_eps, scale.astype(jnp.float32) + offset if offset else scale)


def dense_mlp(config: GemmaConfig, params: Params, x: Hidden, hidden_dim: int) -> Hidden:
    """`params` may hold only this device's part of the `hidden_dim` units."""
    hidden = gated(project(x, params["gating_einsum"], (-1,)), config.activation)
    return project(hidden, params["linear"], (-2,), split=current().splits("hidden", hidden_dim))


@dataclasses.dataclass(frozen=True)
class Block:
    """The static description of one call of a layer. It holds no weights."""

    config: GemmaConfig
    heads: Heads
    hidden_dim: int
    shares_keys: bool
    has_experts: bool
    positions: Positions
    encoder: bool
    draft_dim: int | None = None  # The width of `draft_mlp`.

    @classmethod
    def of(
        cls,
        config: GemmaConfig,
        layer: int,
        positions: Positions,
        encoder: bool,
        draft_dim: int | None = None,
    ) -> "Block":
        sizes = (config.heads(layer), config.mlp_dim(layer), config.kv_source(layer) != layer)
        sparse = config.has_experts(layer)
        return cls(config, *sizes, sparse, positions.for_layer(layer), encoder, draft_dim)

    def __call__(
        self, params: Params, x: Hidden, start: Lengths, context: Context
    ) -> tuple[Hidden, KV | None]:
        config, normed = self.config, functools.partial(norm, self.config, params)
        y, kv = self._attention(params["attn"], normed("pre_attention_norm", x), start, context)
        x = _at_outputs(x, context) + normed("post_attention_norm", y)
        if self.draft_dim and context.row and context.row.is_draft is not None:
            y = self._draft_mlp(params[draft_mlp.NAME], x, self.draft_dim)
            x += jnp.where(context.row.is_draft[..., None], y, 0)
        y = normed("pre_ffw_norm", x)
        if self.has_experts:
            y = self._experts(params, x, y, start != IDLE)
        else:
            y = dense_mlp(config, params["mlp"], y, self.hidden_dim)
        x += normed("post_ffw_norm", y)
        if context.embedding is not None:
            gate = ACTIVATIONS[config.activation](project(x, params["layer_input"]["gate"], (-1,)))
            y = project(
                gate * _at_outputs(context.embedding, context), params["layer_input"]["out"], (-1,)
            )
            x += normed("post_layer_input_norm", y)
        if config.use_skip_scale:  # In DiffusionGemma, the one weight that the roles do not share.
            own = self.encoder and config.denoiser_weights
            x *= params["encoder_skip_scale" if own else "skip_scale"].astype(x.dtype)
        return x, kv

    def _experts(self, params: Params, residual: Hidden, x: Hidden, live: RowMask) -> Hidden:
        """Returns the experts' output plus that of the dense MLP beside them."""
        config, normed = self.config, functools.partial(norm, self.config, params)
        top_k = config.top_k_experts
        if not config.router:
            sparse = experts.mixture(params["mlp"], residual, x, live, top_k, config.norm_eps)
            x = normed("pre_ffw2_norm", residual)
            dense = dense_mlp(config, params["mlp2"], x, self.hidden_dim)
            return normed("post_ffw1_norm", sparse) + normed("post_ffw2_norm", dense)
        routes = config.router(params["mlp"], jax.lax.collapse(x, 0, 2), top_k)
        y = experts.dispatch(params["mlp"], x, routes, live, config.activation)
        return y + dense_mlp(config, params["mlp2"], x, self.hidden_dim) if self.hidden_dim else y

    def _draft_mlp(self, params: Params, x: Hidden, hidden_dim: int) -> Hidden:
        """The residual stream grows from layer to layer, so this keeps to its scale."""
        squares = jnp.square(x.astype(jnp.float32)).mean(-1, keepdims=True)
        scale = jnp.sqrt(squares + 1e-12).astype(x.dtype)
        return scale * dense_mlp(self.config, params, x / scale, hidden_dim)

    @jax.named_scope("attention")
    def _attention(
        self, params: Params, x: Hidden, start: Lengths, context: Context
    ) -> tuple[Hidden, KV | None]:
        config, positions = self.config, start[:, None] + jnp.arange(x.shape[1])
        positions = context.row.positions if context.row else positions
        q = norm(config, params, "query_norm", _to_heads(params, "q", _at_outputs(x, context)))
        q = self.positions.rotate(self.heads, q, _at_outputs(positions, context))
        q *= config.query_scale
        kv = context.shared or self._keys(params, x, positions)
        own, past, split = kv, context.past, current().splits("heads", config.num_heads)
        if split and not current().splits("heads", self.heads.kv_heads):
            # The key heads are too few to shard. Each device has all, and picks those it needs.
            held, group = q.shape[2], config.num_heads // self.heads.kv_heads
            queries = held * jax.lax.axis_index(MODEL) + jnp.arange(0, held, math.gcd(held, group))
            own, past = jax.tree.map(lambda each: each[:, :, queries // group], (own, past))
        if context.row:
            y = context.row.attend(self.heads, q, own, past)
        elif self.encoder or past is None:
            y = self.positions.attend_causally(self.heads, q, own, past, positions)
        else:
            y = self.positions.attend_canvas(params, self.heads, q, own, past, positions)
        y = project(y, params["attn_vec_einsum"]["w"], (-3, -2), split=split)
        return y, None if self.shares_keys else kv

    def _keys(self, params: Params, x: Hidden, positions: Places) -> KV:
        if self.heads.k_eq_v:
            k = v = _to_heads(params, "k", x)
        else:
            k, v = jnp.unstack(_to_heads(params, "kv", x), axis=2)
        k = self.positions.rotate(self.heads, norm(self.config, params, "key_norm", k), positions)
        return k, rms_norm(v, self.config.norm_eps) if self.config.use_value_norm else v


def _at_outputs(x: Array, context: Context) -> Array:
    if not isinstance(context.row, Row) or context.row.outputs is None:
        return x
    return jax.vmap(lambda x, places: x[places])(x, context.row.outputs)


def _to_heads(params: Params, name: str, x: Hidden) -> Float[Array, "batch length *heads size"]:
    y = project(x, params[f"{name}_einsum"]["w"], (-2,))
    return y + params[f"{name}_bias"].astype(y.dtype) if f"{name}_bias" in params else y
