"""Gemma 4 as a backbone: one set of weights is both the causal encoder and the denoiser."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ....layout import Layout
from ...backbone import Cache, Denoised, Params, State
from ...ops import experts
from ...ops.attention import Keys, attend
from ...ops.layers import feed_forward, rms_norm, rotate
from ...ops.projection import nest, project
from ...ops.readout import Readout
from ...sharding import by_example
from . import parameters
from .config import GemmaConfig, Heads

type KV = tuple[jax.Array, jax.Array]


@dataclasses.dataclass(frozen=True)
class _Role:
    """All that distinguishes one use of a block from another, apart from its weights."""

    heads: Heads
    encoder: bool
    axis: int  # The axis of the layout, if there is one, along which this layer attends.


@dataclasses.dataclass(frozen=True, kw_only=True)
class Gemma:
    """See `Backbone`.

    Attributes:
      layout: replaces rotary positions with an embedding of each coordinate, and has the layers
        attend along one axis after another.
      self_conditioning: whether the denoiser sees its previous prediction.
      dtype: of activations and matmuls, whatever the weights are stored in.
      remat: recompute each block in the backward pass, and keep only its input.
    """

    config: GemmaConfig
    layout: Layout | None = None
    self_conditioning: bool = True
    dtype: str = "float32"
    remat: bool = False

    @property
    def vocab_size(self) -> int:
        return self.config.num_embed

    def init(self, key: jax.Array) -> Params:
        shapes = parameters.shapes(self.config, self_conditioning=self.self_conditioning)
        for axis, values in enumerate(self.layout.coordinates if self.layout else ()):
            shapes[f"embedder/axis_{axis}"] = (max(values) + 1, self.config.embed_dim)
        return nest(
            {
                path: parameters.initial_value(jax.random.fold_in(key, i), path, shape)
                for i, (path, shape) in enumerate(shapes.items())
            }
        )

    def input_axes(self, path: str) -> tuple[int, ...]:
        return parameters.input_axes(path)

    def encode(
        self, params: Params, tokens: jax.Array, count: jax.Array, cache: Cache | None = None
    ) -> tuple[jax.Array, Cache]:
        start = jnp.zeros_like(count) if cache is None else cache.length
        x = self._embed(params, tokens, start - (self.layout.prompt_start if self.layout else 0))
        hidden, layers = self._blocks(params, x, start, cache, encoder=True)
        if cache is not None:
            write = jax.vmap(functools.partial(jax.lax.dynamic_update_slice_in_dim, axis=0))
            layers = jax.tree.map(lambda old, new: write(old, new, start), cache.layers, layers)
        return hidden, Cache(start + count, layers)

    def start(self, batch: int, canvas_size: int) -> State:
        if not self.self_conditioning:
            return ()
        return jnp.zeros((batch, canvas_size, self.config.embed_dim), self.dtype)

    def denoise(self, params: Params, canvas: jax.Array, cache: Cache, state: State) -> Denoised:
        x = self._embed(params, canvas, jnp.zeros(1, jnp.int32))
        if self.self_conditioning:
            conditioner = params["self_conditioner"]
            x += feed_forward(conditioner["ffw"], self._norm(conditioner, "pre_norm", state))
        x = rms_norm(x, self.config.norm_eps)
        hidden, _ = self._blocks(params, x, cache.length, cache, encoder=False)
        return Denoised(hidden, state, jnp.full(len(canvas), -jnp.inf))

    def feed_back(self, state: State, expected: jax.Array) -> State:
        if not self.self_conditioning:
            return state
        return (expected * self.config.embed_dim**0.5).astype(self.dtype)

    def readout(self, params: Params) -> Readout:
        table = params["embedder"]["input_embedding"]
        readout = Readout(table, None, self.config.final_logit_softcap)
        return readout.only(self.layout.answer_tokens) if self.layout else readout

    def _embed(self, params: Params, tokens: jax.Array, first_cell: jax.Array) -> jax.Array:
        x = params["embedder"]["input_embedding"][tokens].astype(self.dtype)
        for axis, values in enumerate(self.layout.coordinates if self.layout else ()):
            table = params["embedder"][f"axis_{axis}"].astype(self.dtype)
            cells = first_cell[:, None] + jnp.arange(tokens.shape[1])
            x += jax.nn.one_hot(_coordinate(values, cells), len(table), dtype=self.dtype) @ table
        return x * self.config.embed_dim**0.5

    def _norm(self, params: Params, name: str, x: jax.Array) -> jax.Array:
        """A config without post-norms has no weights for them."""
        return rms_norm(x, self.config.norm_eps, params[name]["scale"]) if name in params else x

    def _blocks(
        self, params: Params, x: jax.Array, start: jax.Array, cache: Cache | None, encoder: bool
    ) -> tuple[jax.Array, list[KV]]:
        layers = []
        for index in range(len(self.config.attention_types)):
            axis = index % len(self.layout.coordinates) if self.layout else 0
            role = _Role(self.config.heads(index), encoder, axis)
            past = None if cache is None else cache.layers[index]
            x, kv = self._run_block(role, params[f"layer_{index}"], x, start, past)
            layers.append(kv)
        return self._norm(params, "final_norm", x), layers

    @functools.partial(jax.jit, static_argnums=(0, 1))  # Traced once for all layers of a kind.
    def _run_block(self, role: _Role, *args: Any) -> tuple[jax.Array, KV]:
        def block(params: Params, x: jax.Array, *others: object) -> tuple[jax.Array, KV]:
            if self.remat:  # Or XLA gathers a block's weights early, and keeps them for all passes.
                params, x = jax.lax.optimization_barrier((params, x))
            return by_example(functools.partial(self._block, role), params, x, *others)

        return (jax.checkpoint(block) if self.remat else block)(*args)

    def _block(
        self, role: _Role, params: Params, x: jax.Array, start: jax.Array, past: KV | None
    ) -> tuple[jax.Array, KV]:
        norm = functools.partial(self._norm, params)
        y, kv = self._attention(role, params["attn"], norm("pre_attention_norm", x), start, past)
        x += norm("post_attention_norm", y)
        if self.config.num_experts:
            top_k, eps = self.config.top_k_experts, self.config.norm_eps
            sparse = experts.mixture(params["mlp"], x, norm("pre_ffw_norm", x), top_k, eps)
            dense = feed_forward(params["mlp2"], norm("pre_ffw2_norm", x))
            y = norm("post_ffw1_norm", sparse) + norm("post_ffw2_norm", dense)
        else:
            y = feed_forward(params["mlp"], norm("pre_ffw_norm", x))
        scale = params["encoder_skip_scale" if role.encoder else "skip_scale"]
        return (x + norm("post_ffw_norm", y)) * scale.astype(x.dtype), kv

    def _attention(
        self, role: _Role, params: Params, x: jax.Array, start: jax.Array, past: KV | None
    ) -> tuple[jax.Array, KV]:
        if role.heads.k_eq_v:
            k = v = project(x, params["k_einsum"]["w"], (-2,))
        else:
            k, v = jnp.unstack(project(x, params["kv_einsum"]["w"], (-2,)), axis=2)
        q = self._norm(params, "query_norm", project(x, params["q_einsum"]["w"], (-2,)))
        k, v = self._norm(params, "key_norm", k), rms_norm(v, self.config.norm_eps)
        positions = start[:, None] + jnp.arange(x.shape[1])
        if self.layout is None:
            rope = (positions, role.heads.base_frequency, role.heads.rope_proportion)
            q, k = rotate(q, *rope), rotate(k, *rope)
        if self.layout and past and not role.encoder:
            y = _attend_in_groups(self.layout, role.axis, q, (k, v), past)
        else:
            runs = [Keys(k, v, self._mask(role, positions, positions) if role.encoder else None)]
            if past:
                slots = jnp.arange(past[0].shape[1])[None]
                # The whole canvas shares the window of its first position.
                seen = self._mask(role, positions if role.encoder else positions[:, :1], slots)
                runs.append(Keys(*past, seen & (slots < start[:, None])[:, None]))
            y = attend(q, runs)
        return project(y, params["attn_vec_einsum"]["w"], (-3, -2)), (k, v)

    def _mask(self, role: _Role, queries: jax.Array, keys: jax.Array) -> jax.Array:
        """`[batch, queries, keys]`, from their positions."""
        queries, keys = queries[:, :, None], keys[:, None, :]
        mask = keys <= queries
        if role.heads.window:
            mask &= keys > queries - role.heads.window
        if self.layout:
            values, first = self.layout.coordinates[role.axis], self.layout.prompt_start
            mask &= _coordinate(values, queries - first) == _coordinate(values, keys - first)
        return mask


def _coordinate(values: tuple[int, ...], cells: jax.Array) -> jax.Array:
    """Each cell's coordinate, and -1 off the layout."""
    return jnp.array(values).at[cells].get(mode="fill", fill_value=-1, wrap_negative_indices=False)


def _attend_in_groups(layout: Layout, axis: int, q: jax.Array, own: KV, past: KV) -> jax.Array:
    """Each position sees its group, on the canvas and in the prompt. Groups become batch rows."""
    order = np.argsort(layout.coordinates[axis], kind="stable")
    group_size = layout.coordinates[axis].count(layout.coordinates[axis][0])

    def grouped(x: jax.Array, first: int = 0) -> jax.Array:
        return x[:, first + order].reshape(-1, group_size, *x.shape[2:])

    runs = [
        Keys(grouped(k, first), grouped(v, first))
        for (k, v), first in ((own, 0), (past, layout.prompt_start))
    ]
    return attend(grouped(q), runs).reshape(q.shape)[:, np.argsort(order)]
