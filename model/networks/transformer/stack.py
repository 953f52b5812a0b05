"""What every transformer backbone shares: its weights, embeddings, layers and readout."""

import abc
import dataclasses
import functools
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from ....common.errors import UserError
from ....common.shapes import Float, Int, Key
from ....common.trees import flatten, nest
from ....layout import Layout
from ...arrays import Canvas, CanvasHidden, Hidden, Lengths, Tokens
from ...backbone import Abilities, Cache, Capable, Denoised, Params, State
from ...chips import fastest_dtype
from ...ops.projection import PROJECTED, project
from ...ops.quantized import Quantized, rows_of, widen
from ...ops.readout import Readout
from ...placement import is_wide_expert, weight_specs
from ...sharding import LogicalAxes, current
from . import parameters, repeats
from .block import Block, Context, norm
from .config import GemmaConfig
from .positions import KV, Positions
from .row import Row
from .shifted import Joined


class KVAndTokens(NamedTuple):
    """The `Cache.layers` of a model that reads some cached tokens again."""

    kv: list[KV | None]
    tokens: Int[Array, "batch capacity"]


def extended(cache: Cache, layers: Any, count: Lengths, hidden: Hidden) -> Cache:
    # XLA copies the whole cache twice, unless it can tell that the write comes after every read. So
    # the write offset depends on the pass's output. The extra term is 0 unless that is NaN.
    start = cache.length - jnp.isnan(hidden[:, 0, 0])
    write = jax.vmap(functools.partial(jax.lax.dynamic_update_slice_in_dim, axis=0))
    layers = jax.tree.map(lambda old, new: write(old, new, start), cache.layers, layers)
    return Cache(cache.length + count, layers)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Transformer(Capable):
    """The base of `Gemma`, `BlockCausal` and `Bidirectional`, which differ in what attends to what.

    Attributes:
      config: the architecture and its sizes.
      dtype: the dtype of activations and matmuls. The weights may be stored in another. "auto" is
        bfloat16 on a chip that has instructions for it, and float32 on any other.
      remat: whether to save only each block's input, and recompute the block in the backward pass.
        A deep model then also trains as a scan over its layers; see `repeats.py`.
      remat_matmuls: if False, `remat` also saves the projections' outputs. That needs more memory,
        but the recomputation then takes hardly any time.
    """

    config: GemmaConfig
    dtype: str = "float32"
    remat: bool = False
    remat_matmuls: bool = True

    if TYPE_CHECKING:  # A real property would keep a dataclass from setting its field.

        @property
        def layout(self) -> Layout | None: ...

    def __post_init__(self) -> None:
        if self.dtype == "auto":
            object.__setattr__(self, "dtype", fastest_dtype(jax.devices()[0].device_kind))
        try:
            floating = jnp.issubdtype(jnp.dtype(self.dtype), jnp.floating)
        except TypeError:
            floating = False
        if not floating:
            raise UserError(
                f"{type(self).__name__}.dtype must be auto, float32 or bfloat16, not "
                f"{self.dtype!r}."
            )
        heads = map(self.config.heads, range(len(self.config.attention_types)))
        sizes = {each.rotary_dim or each.size for each in heads}
        if self._positions.rotary and any(size % 2 for size in sizes):
            raise UserError(f"Rotary positions need an even head_dim, not {sorted(sizes)}.")

    @property
    def vocab_size(self) -> int:
        return self.config.num_embed

    @property
    def abilities(self) -> Abilities:
        return Abilities(logical_axes=self.logical_axes, layers=len(self.config.attention_types))

    def init(self, key: Key[Array, ""]) -> Params:
        return nest(self._initial(parameters.shapes(self.config), key))

    def input_axes(self, path: str) -> tuple[int, ...]:
        return parameters.input_axes(path)

    def logical_axes(self, path: str, ndim: int) -> LogicalAxes:
        return parameters.logical_axes(path, ndim)

    @abc.abstractmethod
    def encode(
        self, params: Params, tokens: Tokens, count: Lengths, cache: Cache | None = None
    ) -> tuple[Hidden, Cache]: ...

    def start(self, batch: int, canvas_size: int) -> State:
        return ()

    @abc.abstractmethod
    def denoise(self, params: Params, canvas: Canvas, cache: Cache, state: State) -> Denoised: ...

    def feed_back(self, state: State, expected: CanvasHidden) -> State:
        return state

    def readout(self, params: Params) -> Readout:
        side = "input" if self.config.tie_embeddings else "output"
        table = params["embedder"][f"{side}_embedding"]
        return Readout(table, None, self.config.final_logit_softcap)

    @property
    def _positions(self) -> Positions:
        return Positions()

    @property
    def _draft_dim(self) -> int | None:
        return None

    def _initial(self, shapes: parameters.Shapes, key: Key[Array, ""]) -> dict[str, Array]:
        return {
            path: parameters.initial_value(self.config, jax.random.fold_in(key, i), path, shape)
            for i, (path, shape) in enumerate(shapes.items())
        }

    def _embed(self, params: Params, tokens: Tokens, start: Lengths | None) -> Hidden:
        x = self._look_up(params["embedder"]["input_embedding"], tokens)
        if self.config.adds_mask:
            mask = params["embedder"]["mask_embedding"].astype(self.dtype)
            x = jnp.where(tokens[..., None] == self.vocab_size, mask, x)
        x = self._positions.embed(params, x, start)
        return x * self.config.embed_dim**0.5 if self.config.scale_embeddings else x

    def _look_up(
        self, table: Float[Array, "vocab width"] | Quantized, tokens: Tokens
    ) -> Float[Array, "batch length width"]:
        """Looks up embeddings. An added mask lies beyond the table, and gets zeros."""
        if not self.config.adds_mask:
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

    def _blocks(
        self,
        params: Params,
        tokens: Tokens,
        x: Hidden,
        start: Lengths,
        cache: Cache | None,
        encoder: bool,
        row: Row | Joined | None = None,
    ) -> tuple[Hidden, list[KV | None]]:
        config, layers = self.config, range(len(self.config.attention_types))
        blocks = [Block.of(config, i, self._positions, encoder, self._draft_dim) for i in layers]
        weights = [params[f"layer_{i}"] for i in layers]
        pasts: Any = [None] * len(layers) if cache is None else cache.layers
        pasts = pasts.kv if isinstance(pasts, KVAndTokens) else pasts
        embedded = self._layer_embeddings(params, tokens, x)
        # Only the last layer can leave out the places whose output is not needed.
        whole = row._replace(outputs=None) if isinstance(row, Row) else row
        contexts = [Context(pasts[config.kv_source(i)], None, embedded[i]) for i in layers]
        found: list[KV | None] = []

        def run(block: Block, params: Any, x: Any, context: Context) -> tuple[Any, KV | None]:
            return self._run_block(
                block, params, x, start, context._replace(row=context.row or whole)
            )

        if self.remat and not current().sampling and (size := repeats.period(blocks)):
            x, found = repeats.loop(run, blocks[:size], weights, x, contexts)
        for i in layers[len(found) :]:
            shared = found[config.kv_source(i)] if blocks[i].shares_keys else None
            own = contexts[i]._replace(shared=shared, row=row if i == layers[-1] else None)
            x, kv = run(blocks[i], weights[i], x, own)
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
