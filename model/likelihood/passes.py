"""The device side of a likelihood: a few programs of fixed shapes, over placed weights."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import NamedSharding, PartitionSpec

from ...common.shapes import Float, Int
from ..arrays import Canvas, Hidden, Lengths, Places, Tokens
from ..backbone import Backbone, Cache, Params
from ..chips import Kind
from ..ops.readout import NEVER, Piece
from ..placement import for_sampling, place
from ..sharding import Mesh, current
from .spans import TokenScores

_CPU_TOKENS, _CHIP_TOKENS = 256, 4096  # A pass of so many tokens keeps a device busy.

type Rows = Int[np.ndarray, "batch length"]
type EachRow = Int[np.ndarray, "batch"]


class Passes:
    """Each method compiles once for each shape of its arguments."""

    def __init__(self, backbone: Backbone, params: Params, mesh: Mesh) -> None:
        self.backbone = backbone
        self._arrangement, shapes = for_sampling(backbone, params, mesh)
        self._params = place(params, shapes)
        self._tokens = _CPU_TOKENS if self._arrangement.kind is Kind.CPU else _CHIP_TOKENS

    def rows(self, width: int, most: int) -> int:
        """Returns the batch size for rows of this width. It is a multiple of the devices'."""
        ways = self._arrangement.example_ways
        each = min(self._tokens // width, 1 << (-(-most // ways) - 1).bit_length())
        return max(1, each) * ways

    def encode(self, tokens: Rows, count: EachRow) -> tuple[Hidden, Cache]:
        return self._run(_encode, tokens, count)

    def encode_trees(self, tokens: Rows, depths: Rows, ends: Rows) -> Hidden:
        """Each token sees its ancestors. `exact.Tree` describes the arguments."""
        return self._run(_encode_trees, tokens, depths, ends)

    def denoise(self, canvas: Rows, cache: Cache, rows: EachRow, lengths: EachRow) -> Hidden:
        """Canvas `i` follows the first `lengths[i]` tokens of the cache's row `rows[i]`."""
        return self._run(_denoise, canvas, cache, rows, lengths)

    def denoise_sequences(self, tokens: Rows, lengths: EachRow) -> Hidden:
        """Has a `Bidirectional` model predict each token of some noisy sequences."""
        return self._run(_denoise_sequences, tokens, lengths)

    def score(
        self,
        hidden: Hidden,
        places: Int[np.ndarray, "targets"],
        targets: Int[np.ndarray, "targets"],
        ranks: int,
    ) -> TokenScores:
        """Reads out only at `places`, which count through all rows of `hidden`."""
        size = self._tokens // 4
        padded = np.pad(np.array([places, targets], np.int32), ((0, 0), (0, -len(places) % size)))
        blocks = np.split(padded, padded.shape[1] // size, 1)
        parts = jax.device_get([self._run(_score, hidden, *x, ranks=ranks) for x in blocks])
        return jax.tree.map(lambda *each: np.concatenate(each)[: len(places)], *parts)

    def _run(self, program: Any, *arguments: Any, **static: Any) -> Any:
        with self._arrangement.tracing():
            return program(self.backbone, self._params, *arguments, **static)


_program = functools.partial(jax.jit, static_argnums=0)


@_program
def _encode(
    backbone: Backbone, params: Params, tokens: Tokens, count: Lengths
) -> tuple[Hidden, Cache]:
    return backbone.encode(params, tokens, count)


@_program
def _encode_trees(
    backbone: Any, params: Params, tokens: Tokens, depths: Places, ends: Places
) -> Hidden:
    places = jnp.arange(tokens.shape[1])
    sees = (places <= places[:, None]) & (places[:, None] < ends[:, None])
    return backbone.encode_with_mask(params, tokens, depths, sees)


@_program
def _denoise(
    backbone: Backbone,
    params: Params,
    canvas: Canvas,
    cache: Cache,
    rows: Lengths,
    lengths: Lengths,
) -> Hidden:
    own = Cache(lengths, jax.tree.map(lambda x: x[rows], cache.layers))
    return backbone.denoise(params, canvas, own, backbone.start(*canvas.shape)).hidden


@_program
def _denoise_sequences(backbone: Any, params: Params, tokens: Tokens, lengths: Lengths) -> Hidden:
    empty = backbone.encode(params, tokens, jnp.zeros_like(lengths))[1]
    return backbone.denoise_until(params, tokens, empty, lengths, tokens.shape[1])[0].hidden


@functools.partial(_program, static_argnames="ranks")
def _score(
    backbone: Backbone,
    params: Params,
    hidden: Hidden,
    places: Int[Array, "n"],
    targets: Int[Array, "n"],
    ranks: int,
) -> TokenScores:
    """Takes the vocabulary a piece at a time, so the logits never exist whole."""
    readout, chosen = backbone.readout(params), jax.lax.collapse(hidden, 0, 2)[places]
    pieces = readout.pieces()
    count, size = jax.tree.leaves(pieces.rows)[0].shape[:2]

    def of_piece(inputs: tuple[Piece, Int[Array, ""]]) -> tuple[Float[Array, "n ..."], ...]:
        logits, first = readout.piece_logits(chosen, inputs[0]), inputs[1]
        # The target's logit comes from the same array, so it equals the best one if it is that.
        own = jnp.where(first + jnp.arange(size) == targets[:, None], logits, NEVER).max(-1)
        best, offsets = jax.lax.top_k(logits, min(ranks, size))
        return jax.nn.logsumexp(logits, -1), own, best, first + offsets

    totals, own, best, tokens = jax.lax.map(of_piece, (pieces, size * jnp.arange(count)))
    total, (best, tokens) = jax.nn.logsumexp(totals, 0), map(jnp.hstack, (best, tokens))
    best, order = jax.lax.top_k(best, min(ranks, len(readout.table)))
    top_tokens = jnp.take_along_axis(tokens, order, 1)
    scores = TokenScores(own.max(0) - total, top_tokens, best - total[:, None])
    return jax.lax.with_sharding_constraint(scores, NamedSharding(current().mesh, PartitionSpec()))
