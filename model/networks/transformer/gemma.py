"""The transformer as a backbone: one set of weights is both the causal encoder and the denoiser."""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from ....common.errors import UserError
from ....common.ranges import Count, check_value
from ....common.shapes import Bool, Float, Int, Key
from ....common.trees import flatten, nest
from ....layout import Layout
from ...arrays import Canvas, CanvasHidden, Hidden, Lengths, Places, RowMask, Tokens
from ...backbone import Cache, Denoised, Params, State
from ...chips import fastest_dtype
from ...ops.layers import rms_norm
from ...ops.projection import PROJECTED, project
from ...ops.quantized import Quantized, rows_of, widen
from ...ops.readout import Readout
from ...placement import is_wide_expert, weight_specs
from ...sharding import LogicalAxes, current
from .. import recurrence as recurrence_lib
from ..recurrence import Recurrence
from . import draft_mlp, parameters, repeats, shifted
from .block import Block, Context, dense_mlp, norm
from .config import GemmaConfig
from .positions import KV, AxesByHead, LayoutPositions, LearnedPositions, Positions


class _KVAndTokens(NamedTuple):
    """An autoregressive model's `Cache.layers`. The shifted denoiser re-reads the last token."""

    kv: list[KV | None]
    tokens: Int[Array, "batch capacity"]


def _extended(cache: Cache, layers: Any, count: Lengths, hidden: Hidden) -> Cache:
    # XLA copies the whole cache twice, unless it can tell that the write comes after every read. So
    # the write offset depends on the pass's output. The extra term is 0 unless that is NaN.
    start = cache.length - jnp.isnan(hidden[:, 0, 0])
    write = jax.vmap(functools.partial(jax.lax.dynamic_update_slice_in_dim, axis=0))
    layers = jax.tree.map(lambda old, new: write(old, new, start), cache.layers, layers)
    return Cache(cache.length + count, layers)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Gemma:
    """A transformer backbone. Its config makes it Gemma 4 or any other supported decoder.

    An `autoregressive` model denoises with its inputs shifted by one; see `shifted.py`.

    Attributes:
      config: the architecture and its sizes.
      layout: a task's structure, which replaces rotary positions. See `positions.py`.
      self_conditioning: whether the denoiser sees its previous prediction. An autoregressive model
        ignores this, and never does.
      dtype: the dtype of activations and matmuls. The weights may be stored in another. "auto" is
        bfloat16 on a chip that has instructions for it, and float32 on any other.
      remat: whether to save only each block's input, and recompute the block in the backward pass.
        A deep model then also trains as a scan over its layers; see `repeats.py`.
      remat_matmuls: if False, `remat` also saves the projections' outputs. That needs more memory,
        but the recomputation then takes hardly any time.
      recurrence: gives the denoiser a state that it carries between passes, and a doubt head.
      positions: learned positions, which replace rotary ones.
      axes_by_head: with a layout, each denoiser head attends along one axis, and only to the
        canvas. If False, each layer attends along one axis, to both the canvas and the prompt.
      draft_mlp: the width of an extra MLP in each layer of an autoregressive model. Only the tokens
        after a canvas's first mask use it, so it leaves the encoder as it is.
    """

    config: GemmaConfig
    layout: Layout | None = None
    self_conditioning: bool = True
    dtype: str = "float32"
    remat: bool = False
    remat_matmuls: bool = True
    recurrence: Recurrence | None = None
    positions: LearnedPositions | None = None
    axes_by_head: bool = False
    draft_mlp: int | None = None

    def __post_init__(self) -> None:
        if self.dtype == "auto":
            object.__setattr__(self, "dtype", fastest_dtype(jax.devices()[0].device_kind))
        try:
            floating = jnp.issubdtype(jnp.dtype(self.dtype), jnp.floating)
        except TypeError:
            floating = False
        if not floating:
            raise UserError(f"Gemma.dtype must be auto, float32 or bfloat16, not {self.dtype!r}.")
        sizes = {self.config.heads(i).size for i in range(len(self.config.attention_types))}
        if self._positions.rotary and any(size % 2 for size in sizes):
            raise UserError(f"Rotary positions need an even head_dim, not {sorted(sizes)}.")
        if self.layout and self.config.autoregressive:
            raise UserError("An autoregressive model takes no layout.")
        check_value("Gemma.draft_mlp", self.draft_mlp, Count | None)
        if self.draft_mlp and not self.config.autoregressive:
            raise UserError("Only an autoregressive model takes a draft_mlp.")
        if self.layout and self.axes_by_head:
            groups = {axis.count(axis[0]) for axis in self.layout.coordinates}
            if len(groups) > 1:
                raise UserError(f"axes_by_head needs groups of one size, not {sorted(groups)}.")
        if self.positions and (self.layout or self.config.autoregressive):
            raise UserError("Learned positions go with neither a layout nor an adapted decoder.")

    @property
    def vocab_size(self) -> int:
        return self.config.num_embed

    @property
    def mask_token(self) -> int | None:
        """An autoregressive model's mask id, which is the first id past its vocabulary."""
        return self.vocab_size if self.config.autoregressive else None

    @property
    def joint_passes(self) -> bool:
        """Whether one pass can both encode and denoise, as `denoise_next` and those after it do."""
        return self.config.autoregressive and not self.recurrence

    @property
    def takes_masks(self) -> bool:
        """Whether `encode_with_mask` can be used."""
        return self._positions.rotary

    def init(self, key: Key[Array, ""]) -> Params:
        shapes = parameters.shapes(self.config, self_conditioning=self.self_conditioning)
        shapes |= self._positions.shapes(self.config)
        weights = {
            path: parameters.initial_value(self.config, jax.random.fold_in(key, i), path, shape)
            for i, (path, shape) in enumerate(shapes.items())
        }
        if self.draft_mlp:
            weights |= draft_mlp.initial(draft_mlp.shapes(self.config, self.draft_mlp), key)
        params = nest(weights)
        if self.recurrence:
            params[recurrence_lib.NAME] = self.recurrence.init(self.config.embed_dim)
        return params

    def input_axes(self, path: str) -> tuple[int, ...]:
        return parameters.input_axes(path)

    def logical_axes(self, path: str, ndim: int) -> LogicalAxes:
        return parameters.logical_axes(path, ndim)

    @jax.named_scope("encoder")
    def encode(
        self, params: Params, tokens: Tokens, count: Lengths, cache: Cache | None = None
    ) -> tuple[Hidden, Cache]:
        start = jnp.zeros_like(count) if cache is None else cache.length
        x = self._embed(params, tokens, start)
        hidden, found = self._blocks(params, tokens, x, start, cache, encoder=True)
        layers: Any = found
        if self.config.autoregressive:
            layers = _KVAndTokens(found, jnp.asarray(tokens, jnp.int32))
        if cache is None:
            return hidden, Cache(count, layers)
        return hidden, _extended(cache, layers, count, hidden)

    @jax.named_scope("encoder")
    def encode_with_mask(
        self,
        params: Params,
        tokens: Tokens,
        positions: Places,
        sees: Bool[Array, "batch queries keys"],
    ) -> Hidden:
        """Encodes rows that hold several texts. It makes no cache."""
        row = shifted.Shifted(tokens, positions, sees, jnp.zeros_like(positions))
        x, start = self._embed(params, tokens, None), jnp.zeros(len(tokens), jnp.int32)
        return self._blocks(params, tokens, x, start, None, encoder=True, row=row)[0]

    def start(self, batch: int, canvas_size: int) -> State:
        zeros = jnp.zeros((batch, canvas_size, self.config.embed_dim), self.dtype)
        expected = zeros if self._self_conditioned else ()
        return {"expected": expected, "carried": zeros} if self.recurrence else expected

    @jax.named_scope("denoiser")
    def denoise(
        self,
        params: Params,
        canvas: Canvas,
        cache: Cache,
        state: State,
        look_ahead: RowMask | None = None,
    ) -> Denoised:
        """`shifted.arrange` explains `look_ahead`, which only an autoregressive model needs."""
        tokens, row = canvas, None
        if self.config.autoregressive:
            nothing = jnp.asarray(canvas)[:, :0], jnp.zeros_like(cache.length)
            row = self._shifted(*nothing, canvas, cache, look_ahead)
            tokens = row.tokens
        x = self._embed(params, tokens, None)
        if self._self_conditioned:
            expected = state["expected"] if self.recurrence else state
            x += self._condition(params["self_conditioner"], expected)
        x = x if row else rms_norm(x, self.config.norm_eps)

        def layers(x: CanvasHidden) -> CanvasHidden:
            return self._blocks(params, tokens, x, cache.length, cache, encoder=False, row=row)[0]

        if not self.recurrence:
            return Denoised(layers(x), state, jnp.full(len(canvas), -jnp.inf))
        denoised = self.recurrence(params[recurrence_lib.NAME], layers, x, state["carried"])
        return denoised._replace(state=state | {"carried": denoised.state})

    def denoise_next(
        self,
        params: Params,
        finished: Tokens,
        count: Lengths,
        canvas: Canvas,
        cache: Cache,
        look_ahead: RowMask | None = None,
    ) -> tuple[Denoised, Cache]:
        """Encodes `count` tokens of a `finished` canvas and denoises the next one, in one pass."""
        width, start = finished.shape[1], cache.length
        row = self._shifted(finished, count, canvas, cache, look_ahead)
        x = self._embed(params, row.tokens, None)
        hidden, found = self._blocks(params, row.tokens, x, start, cache, encoder=False, row=row)
        layers = _KVAndTokens(jax.tree.map(lambda x: x[:, :width], found), finished)
        denoised = Denoised(hidden[:, width:], (), jnp.full(len(canvas), -jnp.inf))
        return denoised, _extended(cache, layers, count, hidden)

    def check_and_draft(self, params: Params, tokens: Tokens, cache: Cache) -> tuple[Hidden, Cache]:
        """Encodes `tokens` and denoises their trailing masks. The cache keeps its `length`."""
        start, mask, none = cache.length, self.vocab_size, jnp.zeros_like(cache.length)
        canvas = jnp.pad(tokens[:, None, 1:], ((0, 0), (0, 0), (0, 1)), constant_values=mask)
        row = shifted.arrange(
            tokens[:, :0], canvas, start=start + 1, count=none, last=tokens[:, :1], mask=mask
        )
        x = self._embed(params, tokens, None)
        hidden, found = self._blocks(params, tokens, x, start, cache, encoder=False, row=row)
        return hidden, _extended(cache, _KVAndTokens(found, tokens), none, hidden)

    def encode_and_draft(
        self, params: Params, tokens: Tokens, count: Lengths, cache: Cache, masks: int
    ) -> tuple[Hidden, Cache]:
        """Encodes `count` tokens, and denoises up to so many `masks` in the padding after them."""
        row = shifted.with_masks(tokens, cache.length, count, masks, self.vocab_size)
        x, start = self._embed(params, row.tokens, None), cache.length
        hidden, found = self._blocks(params, row.tokens, x, start, cache, encoder=False, row=row)
        return hidden, _extended(cache, _KVAndTokens(found, row.tokens), count, hidden)

    def denoise_all(
        self,
        params: Params,
        shared_prefix: Int[Array, "shared"],
        tokens: Tokens,
        count: Lengths,
        canvases: Int[Array, "batch canvases canvas"],
        kept: Int[Array, "batch packed"] | None = None,
        pieces: shifted.Pieces | None = None,
        documents: Int[Array, "batch places"] | None = None,
    ) -> list[Float[Array, "batch _ embed"]]:
        """Encodes `tokens` and denoises every canvas, each given the clean text before it.

        Args:
          shared_prefix: the tokens that begin every prompt. It may be empty.
          tokens: the remaining `count` tokens of each prompt, followed by the clean answer.
          kept: the places to compute, among `tokens` followed by the canvases. Others give zeros.
          pieces: by default, the canvases are whole and follow each other.
          documents: the document of each place that is computed. None attends to another's.

        Returns:
          The encoder's hidden states, and the denoiser's.
        """
        start, mask = jnp.full(len(tokens), len(shared_prefix)), self.vocab_size
        last = jnp.full((len(tokens), 1), shared_prefix[-1] if len(shared_prefix) else mask)
        row: Any = shifted.arrange(
            tokens,
            canvases,
            start=start,
            count=count,
            last=last,
            mask=mask,
            kept=kept,
            pieces=pieces,
        )
        if documents is not None:
            row = row._replace(sees=row.sees & (documents[..., None] == documents[:, None]))
        if len(shared_prefix):
            ways = current().example_ways
            row = shifted.Joined.of(shared_prefix, row, 1 if len(tokens) % ways else ways)
        x = self._embed(params, row.tokens, None)
        hidden = self._blocks(params, row.tokens, x, start[: len(x)], None, False, row)[0]
        hidden = row.split(hidden)[1] if len(shared_prefix) else hidden
        if kept is not None:
            shape = (tokens.shape[1] + canvases[0].size, hidden.shape[-1])
            hidden = jax.vmap(
                lambda at, x: jnp.zeros(shape, x.dtype).at[at].set(x, unique_indices=True)
            )(kept, hidden)
        return jnp.split(hidden, [tokens.shape[1]], 1)

    def feed_back(self, state: State, expected: CanvasHidden) -> State:
        if not self._self_conditioned:
            return state
        expected = (expected * self.config.embed_dim**0.5).astype(self.dtype)
        return state | {"expected": expected} if self.recurrence else expected

    def readout(self, params: Params) -> Readout:
        side = "input" if self.config.tie_embeddings else "output"
        table = params["embedder"][f"{side}_embedding"]
        readout = Readout(table, None, self.config.final_logit_softcap)
        return readout.only(self.layout.answer_tokens) if self.layout else readout

    @property
    def _positions(self) -> Positions:
        if self.layout:
            return (AxesByHead if self.axes_by_head else LayoutPositions)(self.layout)
        return self.positions or Positions()

    @property
    def _self_conditioned(self) -> bool:
        return self.self_conditioning and not self.config.autoregressive

    def _shifted(
        self,
        finished: Tokens,
        count: Lengths,
        canvas: Canvas,
        cache: Cache,
        look_ahead: RowMask | None,
    ) -> shifted.Shifted:
        start, mask = cache.length, self.vocab_size
        end = start[:, None] - 1
        last = jnp.where(end < 0, mask, jnp.take_along_axis(cache.layers.tokens, end, 1))
        canvases = jnp.asarray(canvas)[:, None]
        return shifted.arrange(
            finished,
            canvases,
            start=start,
            count=count,
            last=last,
            mask=mask,
            look_ahead=look_ahead,
        )

    def _embed(self, params: Params, tokens: Tokens, start: Lengths | None) -> Hidden:
        x = self._look_up(params["embedder"]["input_embedding"], tokens)
        if self.config.autoregressive:
            mask = params["embedder"]["mask_embedding"].astype(self.dtype)
            x = jnp.where(tokens[..., None] == self.mask_token, mask, x)
        x = self._positions.embed(params, x, start)
        return x * self.config.embed_dim**0.5 if self.config.scale_embeddings else x

    def _look_up(
        self, table: Float[Array, "vocab width"] | Quantized, tokens: Tokens
    ) -> Float[Array, "batch length width"]:
        """Looks up embeddings. The mask token lies beyond the table, and gets zeros."""
        if not self.config.autoregressive:
            return widen(rows_of(table, tokens), (-1,)).astype(self.dtype)
        rows = jax.tree.map(lambda x: jnp.take(x, tokens, 0, fill_value=0), table)
        return widen(rows, (-1,)).astype(self.dtype)

    def _layer_embeddings(self, params: Params, tokens: Tokens, x: Hidden) -> list[Any]:
        """Mixes each layer's own token embedding with a projection of the input embedding."""
        config, layers = self.config, len(self.config.attention_types)
        if not config.layer_embed_dim:
            return [None] * layers
        weights, shape = params["embedder"], (*tokens.shape, layers, -1)
        own = self._look_up(weights["layer_embedding"], tokens) * config.layer_embed_dim**0.5
        usual = project(x, weights["layer_projection"], (-1,)) * config.embed_dim**-0.5
        usual = norm(config, weights, "layer_norm", usual.reshape(shape))
        return list(jnp.unstack((own.reshape(shape) + usual) * 0.5**0.5, axis=2))

    def _condition(self, params: Params, state: State) -> CanvasHidden:
        def run(params: Params, state: State) -> CanvasHidden:
            x = norm(self.config, params, "pre_norm", state)
            return dense_mlp(self.config, params["ffw"], x, self.config.hidden_dim)

        specs = weight_specs(current(), self, params), current().examples(len(state))
        return current().on_each_device(run, specs, specs[1])(params, state)

    def _blocks(
        self,
        params: Params,
        tokens: Tokens,
        x: Hidden,
        start: Lengths,
        cache: Cache | None,
        encoder: bool,
        row: shifted.Shifted | shifted.Joined | None = None,
    ) -> tuple[Hidden, list[KV | None]]:
        config, layers = self.config, range(len(self.config.attention_types))
        blocks = [Block.of(config, i, self._positions, encoder, self.draft_mlp) for i in layers]
        weights = [params[f"layer_{i}"] for i in layers]
        pasts: Any = [None] * len(layers) if cache is None else cache.layers
        pasts = pasts.kv if isinstance(pasts, _KVAndTokens) else pasts
        embedded = self._layer_embeddings(params, tokens, x)
        contexts = [Context(pasts[config.kv_source(i)], None, embedded[i]) for i in layers]
        found: list[KV | None] = []

        def run(block: Block, params: Any, x: Any, context: Context) -> tuple[Any, KV | None]:
            return self._run_block(block, params, x, start, context._replace(shifted=row))

        if self.remat and not current().sampling and (size := repeats.period(blocks)):
            x, found = repeats.loop(run, blocks[:size], weights, x, contexts)
        for i in layers[len(found) :]:
            shared = found[config.kv_source(i)] if blocks[i].shares_keys else None
            x, kv = run(blocks[i], weights[i], x, contexts[i]._replace(shared=shared))
            found.append(kv)
        return norm(config, params, "final_norm", x), found

    @functools.partial(jax.jit, static_argnums=(0, 1))  # Traced once for all layers of a kind.
    def _run_block(self, block: Block, *args: Any) -> tuple[Hidden, KV | None]:
        def run(params: Any, x: Hidden, *others: object) -> Any:
            params = params.pick() if isinstance(params, repeats.Choice) else params
            if self.remat:  # The barrier stops XLA from gathering weights early and keeping them.
                params, x = jax.lax.optimization_barrier((params, x))
            devices = current()
            params = self._narrow_experts(params) if devices.mesh.size > 1 else params
            rows, keys = devices.examples(len(x)), devices.keys(len(x), block.heads.kv_heads)
            context: Any = Context(keys, keys, rows, rows)  # type: ignore[arg-type]
            in_specs = (weight_specs(devices, self, params), rows, rows, context)
            return devices.on_each_device(block, in_specs, (rows, keys))(params, x, *others)

        kept = jax.checkpoint_policies.save_only_these_names(PROJECTED)
        recomputed = jax.checkpoint(run, policy=None if self.remat_matmuls else kept)
        return (recomputed if self.remat else run)(*args)

    def _narrow_experts(self, params: Params) -> Params:
        """Casts float32 experts to the compute dtype before the all-gather, to halve its bytes."""
        weights = flatten(params)
        narrow = {p: w.astype(self.dtype) for p, w in weights.items() if is_wide_expert(self, p, w)}
        # Without the barrier, XLA moves a cast back behind the gather.
        return nest(weights | jax.lax.optimization_barrier(narrow))
