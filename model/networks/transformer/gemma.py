"""Gemma 4 as a backbone: one set of weights is both the causal encoder and the denoiser."""

import dataclasses
import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from ....common.errors import UserError
from ....common.shapes import Float, Int, Key
from ....common.trees import flatten, nest
from ....layout import Layout
from ...backbone import IDLE, Cache, Denoised, Params, State
from ...ops import experts
from ...ops.layers import feed_forward, rms_norm
from ...ops.projection import project
from ...ops.readout import Readout
from ...placement import is_wide_expert, weight_specs
from ...sharding import MODEL, LogicalAxes, current
from . import parameters, repeats
from .config import GemmaConfig, Heads
from .positions import KV, Positions, positions_for


@dataclasses.dataclass(frozen=True)
class _Role:
    """All that distinguishes one use of a block from another, apart from its weights."""

    heads: Heads
    positions: Positions
    encoder: bool


@dataclasses.dataclass(frozen=True, kw_only=True)
class Gemma:
    """See `Backbone`.

    Attributes:
      config: the sizes.
      layout: a task's structure, in place of rotary positions. See `positions.py`.
      self_conditioning: whether the denoiser sees its previous prediction.
      dtype: of activations and matmuls, whatever the weights are stored in.
      remat: recompute each block in the backward pass, and keep only its input. A deep model
        then also trains as a loop over its layers; see `repeats.py`.
    """

    config: GemmaConfig
    layout: Layout | None = None
    self_conditioning: bool = True
    dtype: str = "float32"
    remat: bool = False

    def __post_init__(self) -> None:
        try:
            floating = jnp.issubdtype(jnp.dtype(self.dtype), jnp.floating)
        except TypeError:
            floating = False
        if not floating:
            raise UserError(f"Gemma.dtype must be such as float32 or bfloat16, not {self.dtype!r}.")
        sizes = {self.config.heads(i).size for i in range(len(self.config.attention_types))}
        if self.layout is None and any(size % 2 for size in sizes):
            raise UserError(f"Rotary positions need an even head_dim, not {sorted(sizes)}.")

    @property
    def vocab_size(self) -> int:
        return self.config.num_embed

    def init(self, key: Key[Array, ""]) -> Params:
        shapes = parameters.shapes(self.config, self_conditioning=self.self_conditioning)
        shapes |= self._positions.shapes(self.config.embed_dim)
        return nest(
            {
                path: parameters.initial_value(jax.random.fold_in(key, i), path, shape)
                for i, (path, shape) in enumerate(shapes.items())
            }
        )

    def input_axes(self, path: str) -> tuple[int, ...]:
        return parameters.input_axes(path)

    def logical_axes(self, path: str, ndim: int) -> LogicalAxes:
        return parameters.logical_axes(path, ndim)

    @jax.named_scope("encoder")
    def encode(
        self,
        params: Params,
        tokens: Int[Array, "batch length"],
        count: Int[Array, "batch"],
        cache: Cache | None = None,
    ) -> tuple[Float[Array, "batch length embed"], Cache]:
        start = jnp.zeros_like(count) if cache is None else cache.length
        x = self._embed(params, tokens, start)
        hidden, layers = self._blocks(params, x, start, cache, encoder=True)
        if cache is not None:
            write = jax.vmap(functools.partial(jax.lax.dynamic_update_slice_in_dim, axis=0))
            layers = jax.tree.map(lambda old, new: write(old, new, start), cache.layers, layers)
        return hidden, Cache(start + count, layers)

    def start(self, batch: int, canvas_size: int) -> State:
        if not self.self_conditioning:
            return ()
        return jnp.zeros((batch, canvas_size, self.config.embed_dim), self.dtype)

    @jax.named_scope("denoiser")
    def denoise(
        self, params: Params, canvas: Int[Array, "batch canvas"], cache: Cache, state: State
    ) -> Denoised:
        x = self._embed(params, canvas, None)
        if self.self_conditioning:
            x += self._condition(params["self_conditioner"], state)
        x = rms_norm(x, self.config.norm_eps)
        hidden, _ = self._blocks(params, x, cache.length, cache, encoder=False)
        return Denoised(hidden, state, jnp.full(len(canvas), -jnp.inf))

    def feed_back(self, state: State, expected: Float[Array, "batch canvas embed"]) -> State:
        if not self.self_conditioning:
            return state
        return (expected * self.config.embed_dim**0.5).astype(self.dtype)

    def readout(self, params: Params) -> Readout:
        table = params["embedder"]["input_embedding"]
        readout = Readout(table, None, self.config.final_logit_softcap)
        return readout.only(self.layout.answer_tokens) if self.layout else readout

    @property
    def _positions(self) -> Positions:
        return positions_for(self.layout)

    def _embed(
        self, params: Params, tokens: Int[Array, "batch length"], start: Int[Array, "batch"] | None
    ) -> Float[Array, "batch length embed"]:
        x = params["embedder"]["input_embedding"][tokens].astype(self.dtype)
        return self._positions.embed(params, x, start) * self.config.embed_dim**0.5

    def _norm(self, params: Params, name: str, x: Float[Array, "*shape"]) -> Float[Array, "*shape"]:
        """A config without post-norms has no weights for them."""
        return rms_norm(x, self.config.norm_eps, params[name]["scale"]) if name in params else x

    def _feed_forward(
        self, params: Params, x: Float[Array, "batch length embed"]
    ) -> Float[Array, "batch length embed"]:
        return feed_forward(params, x, split=current().splits("hidden", self.config.hidden_dim))

    def _condition(self, params: Params, state: State) -> Float[Array, "batch canvas embed"]:
        def run(params: Params, state: State) -> Float[Array, "batch canvas embed"]:
            return self._feed_forward(params["ffw"], self._norm(params, "pre_norm", state))

        specs = weight_specs(current(), self, params), current().examples(len(state))
        return current().on_each_device(run, specs, specs[1])(params, state)

    def _blocks(
        self,
        params: Params,
        x: Float[Array, "batch length embed"],
        start: Int[Array, "batch"],
        cache: Cache | None,
        encoder: bool,
    ) -> tuple[Float[Array, "batch length embed"], list[KV]]:
        layers = range(len(self.config.attention_types))
        roles = [_Role(self.config.heads(i), self._positions.for_layer(i), encoder) for i in layers]
        weights = [params[f"layer_{i}"] for i in layers]
        pasts = [None if cache is None else cache.layers[i] for i in layers]
        found: list[KV] = []

        def run(role: _Role, params: Any, x: Any, past: KV | None) -> tuple[Any, KV]:
            return self._run_block(role, params, x, start, past)

        if self.remat and not current().sampling and (size := repeats.period(roles)):
            x, found = repeats.loop(run, roles[:size], weights, x, pasts)
        for i in layers[len(found) :]:
            x, kv = run(roles[i], weights[i], x, pasts[i])
            found.append(kv)
        return self._norm(params, "final_norm", x), found

    @functools.partial(jax.jit, static_argnums=(0, 1))  # Traced once for all layers of a kind.
    def _run_block(self, role: _Role, *args: Any) -> tuple[Float[Array, "batch length embed"], KV]:
        def block(params: Any, x: Float[Array, "batch length embed"], *others: object) -> Any:
            params = params.pick() if isinstance(params, repeats.Choice) else params
            if self.remat:  # Or XLA gathers a block's weights early, and keeps them for all passes.
                params, x = jax.lax.optimization_barrier((params, x))
            devices, run = current(), functools.partial(self._block, role)
            params = self._narrow_experts(params) if devices.mesh.size > 1 else params
            rows, keys = devices.examples(len(x)), devices.keys(len(x), role.heads.kv_heads)
            in_specs = (weight_specs(devices, self, params), rows, rows, keys)
            return devices.on_each_device(run, in_specs, (rows, keys))(params, x, *others)

        return (jax.checkpoint(block) if self.remat else block)(*args)

    def _narrow_experts(self, params: Params) -> Params:
        """Trained weights are float32. Cast before they are gathered, half as many bytes travel."""
        weights = flatten(params)
        narrow = {p: w.astype(self.dtype) for p, w in weights.items() if is_wide_expert(self, p, w)}
        # Without the barrier, XLA moves a cast back behind the gather.
        return nest(weights | jax.lax.optimization_barrier(narrow))

    def _block(
        self,
        role: _Role,
        params: Params,
        x: Float[Array, "batch length embed"],
        start: Int[Array, "batch"],
        past: KV | None,
    ) -> tuple[Float[Array, "batch length embed"], KV]:
        """One device's part: `params` may hold only some of the heads, hidden units and experts."""
        norm = functools.partial(self._norm, params)
        y, kv = self._attention(role, params["attn"], norm("pre_attention_norm", x), start, past)
        x += norm("post_attention_norm", y)
        if self.config.num_experts:
            top_k, eps = self.config.top_k_experts, self.config.norm_eps
            normed, live = norm("pre_ffw_norm", x), start != IDLE
            sparse = experts.mixture(params["mlp"], x, normed, live, top_k, eps)
            dense = self._feed_forward(params["mlp2"], norm("pre_ffw2_norm", x))
            y = norm("post_ffw1_norm", sparse) + norm("post_ffw2_norm", dense)
        else:
            y = self._feed_forward(params["mlp"], norm("pre_ffw_norm", x))
        # The one weight that the two roles do not share.
        scale = params["encoder_skip_scale" if role.encoder else "skip_scale"]
        return (x + norm("post_ffw_norm", y)) * scale.astype(x.dtype), kv

    @jax.named_scope("attention")
    def _attention(
        self,
        role: _Role,
        params: Params,
        x: Float[Array, "batch length embed"],
        start: Int[Array, "batch"],
        past: KV | None,
    ) -> tuple[Float[Array, "batch length embed"], KV]:
        if role.heads.k_eq_v:
            k = v = project(x, params["k_einsum"]["w"], (-2,))
        else:
            k, v = jnp.unstack(project(x, params["kv_einsum"]["w"], (-2,)), axis=2)
        q = self._norm(params, "query_norm", project(x, params["q_einsum"]["w"], (-2,)))
        k, v = self._norm(params, "key_norm", k), rms_norm(v, self.config.norm_eps)
        positions = start[:, None] + jnp.arange(x.shape[1])
        q, k = (role.positions.rotate(role.heads, each, positions) for each in (q, k))
        own, split = (k, v), current().splits("heads", self.config.num_heads)
        if split and not current().splits("heads", role.heads.kv_heads):
            # Too few key heads to share out: every device has them all, and picks its queries' own.
            held, group = q.shape[2], self.config.num_heads // role.heads.kv_heads
            queries = held * jax.lax.axis_index(MODEL) + jnp.arange(0, held, math.gcd(held, group))
            own, past = jax.tree.map(lambda each: each[:, :, queries // group], (own, past))
        if role.encoder or past is None:
            y = role.positions.attend_causally(role.heads, q, own, past, positions)
        else:
            y = role.positions.attend_canvas(role.heads, q, own, past, positions)
        return project(y, params["attn_vec_einsum"]["w"], (-3, -2), split=split), (k, v)
