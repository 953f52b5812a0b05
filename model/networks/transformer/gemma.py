"""The causal backbone: one set of weights is both the causal encoder and the denoiser."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from ....common.errors import UserError
from ....common.ranges import Count, check_value
from ....common.shapes import Bool, Float, Int, Key
from ....common.trees import nest
from ....layout import Layout
from ...arrays import Canvas, CanvasHidden, Hidden, Lengths, Places, RowMask, Tokens
from ...backbone import Abilities, Cache, Denoised, Params, State
from ...ops.layers import rms_norm
from ...ops.readout import Readout
from ...placement import weight_specs
from ...sharding import current
from .. import recurrence as recurrence_lib
from ..recurrence import Recurrence
from . import draft_mlp, parameters, shifted
from .block import dense_mlp, norm
from .positions import AxesByHead, LayoutPositions, LearnedPositions, Positions
from .row import Row
from .stack import KVAndTokens, Transformer, extended


@dataclasses.dataclass(frozen=True, kw_only=True)
class Gemma(Transformer):
    """A transformer with a causal encoder. Its config makes it Gemma 4 or another decoder.

    `shifted.py` explains how a `shifted` model denoises. `Transformer` has the other fields.

    Attributes:
      layout: a task's structure, which replaces rotary positions. See `positions.py`.
      self_conditioning: whether the denoiser sees its previous prediction. A model without
        `denoiser_weights` ignores this, and never does.
      recurrence: gives the denoiser a state that it carries between passes, and a doubt head.
      positions: learned positions, which replace rotary ones.
      axes_by_head: with a layout, each denoiser head attends along one axis, and only to the
        canvas. If False, each layer attends along one axis, to both the canvas and the prompt.
      draft_mlp: the width of an extra MLP in each layer of a shifted model. Only the tokens
        after a canvas's first mask use it, so it leaves the encoder as it is.
    """

    layout: Layout | None = None
    self_conditioning: bool = True
    recurrence: Recurrence | None = None
    positions: LearnedPositions | None = None
    axes_by_head: bool = False
    draft_mlp: int | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.config.shifted and (self.config.denoiser_weights or not self.config.adds_mask):
            raise UserError("A shifted Gemma needs adds_mask=True and denoiser_weights=False.")
        if self.layout and self.config.shifted:
            raise UserError("An autoregressive model takes no layout.")
        check_value("Gemma.draft_mlp", self.draft_mlp, Count | None)
        if self.draft_mlp and not self.config.shifted:
            raise UserError("Only an autoregressive model takes a draft_mlp.")
        if self.layout and self.axes_by_head:
            groups = {axis.count(axis[0]) for axis in self.layout.coordinates}
            if len(groups) > 1:
                raise UserError(f"axes_by_head needs groups of one size, not {sorted(groups)}.")
        if self.positions and (self.layout or self.config.shifted):
            raise UserError("Learned positions go with neither a layout nor an adapted decoder.")

    @property
    def mask_token(self) -> int | None:
        return self.vocab_size if self.config.adds_mask else None

    @property
    def abilities(self) -> Abilities:
        return dataclasses.replace(
            super().abilities,
            mask_token=self.mask_token,
            joint_passes=self.config.shifted and not self.recurrence,
            takes_masks=self._positions.rotary,
            recurrence=self.recurrence,
            positions=self.positions,
        )

    def init(self, key: Key[Array, ""]) -> Params:
        shapes = parameters.shapes(self.config, self_conditioning=self.self_conditioning)
        weights = self._initial(shapes | self._positions.shapes(self.config), key)
        if self.draft_mlp:
            weights |= draft_mlp.initial(draft_mlp.shapes(self.config, self.draft_mlp), key)
        params = nest(weights)
        if self.recurrence:
            params[recurrence_lib.NAME] = self.recurrence.init(self.config.embed_dim)
        return params

    @jax.named_scope("encoder")
    def encode(
        self, params: Params, tokens: Tokens, count: Lengths, cache: Cache | None = None
    ) -> tuple[Hidden, Cache]:
        start = jnp.zeros_like(count) if cache is None else cache.length
        x = self._embed(params, tokens, start)
        hidden, found = self._blocks(params, tokens, x, start, cache, encoder=True)
        layers: Any = found
        if self.config.shifted:
            layers = KVAndTokens(found, jnp.asarray(tokens, jnp.int32))
        if cache is None:
            return hidden, Cache(count, layers)
        return hidden, extended(cache, layers, count, hidden)

    @jax.named_scope("encoder")
    def encode_with_mask(
        self,
        params: Params,
        tokens: Tokens,
        positions: Places,
        sees: Bool[Array, "batch queries keys"],
    ) -> Hidden:
        """Encodes rows that hold several texts. It makes no cache."""
        row = Row(tokens, positions, sees, jnp.zeros_like(positions))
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
        """`shifted.arrange` explains `look_ahead`, which only a shifted model needs."""
        tokens, row = canvas, None
        if self.config.shifted:
            nothing = jnp.asarray(canvas)[:, :0], jnp.zeros_like(cache.length)
            row = self._shifted(*nothing, canvas, cache, look_ahead)
            tokens = row.tokens
        x = self._embed(params, tokens, None)
        if self._self_conditioned:
            expected = state["expected"] if self.recurrence else state
            x += self._condition(params["self_conditioner"], expected)
        x = rms_norm(x, self.config.norm_eps) if self.config.denoiser_weights else x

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
        layers = KVAndTokens(jax.tree.map(lambda x: x[:, :width], found), finished)
        denoised = Denoised(hidden[:, width:], (), jnp.full(len(canvas), -jnp.inf))
        return denoised, extended(cache, layers, count, hidden)

    def check_and_draft(self, params: Params, tokens: Tokens, cache: Cache) -> tuple[Hidden, Cache]:
        """Encodes `tokens` and denoises their trailing masks. The cache keeps its `length`."""
        start, mask, none = cache.length, self.vocab_size, jnp.zeros_like(cache.length)
        canvas = jnp.pad(tokens[:, None, 1:], ((0, 0), (0, 0), (0, 1)), constant_values=mask)
        row = shifted.arrange(
            tokens[:, :0], canvas, start=start + 1, count=none, last=tokens[:, :1], mask=mask
        )
        x = self._embed(params, tokens, None)
        hidden, found = self._blocks(params, tokens, x, start, cache, encoder=False, row=row)
        return hidden, extended(cache, KVAndTokens(found, tokens), none, hidden)

    def encode_and_draft(
        self, params: Params, tokens: Tokens, count: Lengths, cache: Cache, masks: int
    ) -> tuple[Hidden, Cache]:
        """Encodes `count` tokens, and denoises up to so many `masks` in the padding after them."""
        row = shifted.with_masks(tokens, cache.length, count, masks, self.vocab_size)
        x, start = self._embed(params, row.tokens, None), cache.length
        hidden, found = self._blocks(params, row.tokens, x, start, cache, encoder=False, row=row)
        return hidden, extended(cache, KVAndTokens(found, row.tokens), count, hidden)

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
        readout = super().readout(params)
        return readout.only(self.layout.answer_tokens) if self.layout else readout

    @property
    def _positions(self) -> Positions:
        if self.layout:
            return (AxesByHead if self.axes_by_head else LayoutPositions)(self.layout)
        return self.positions or Positions()

    @property
    def _draft_dim(self) -> int | None:
        return self.draft_mlp

    @property
    def _self_conditioned(self) -> bool:
        return self.self_conditioning and self.config.denoiser_weights

    def _shifted(
        self,
        finished: Tokens,
        count: Lengths,
        canvas: Canvas,
        cache: Cache,
        look_ahead: RowMask | None,
    ) -> Row:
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

    def _condition(self, params: Params, state: State) -> CanvasHidden:
        def run(params: Params, state: State) -> CanvasHidden:
            x = norm(self.config, params, "pre_norm", state)
            return dense_mlp(self.config, params["ffw"], x, self.config.hidden_dim)

        specs = weight_specs(current(), self, params), current().examples(len(state))
        return current().on_each_device(run, specs, specs[1])(params, state)
