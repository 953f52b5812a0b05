"""From hidden states to tokens, a piece of the vocabulary at a time.

With 262,144 tokens, one `[batch, length, vocab]` array outweighs all other activations. Nothing
here but `Readout.logits` builds one, unless it is small.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from ...common.shapes import Bool, Float, Int
from ..arrays import Hidden, Tokens
from ..chips import Kind
from ..sharding import by_example, current
from .projection import product, tensordot
from .quantized import Quantized, rotated, rows_of

PIECE = 2048  # Rows of the table that a CPU scores at once. An accelerator takes up to eight.
_KEPT_LOGITS = 2**26  # Up to 256 MiB of logits, a CPU saves them instead of recomputing them.
_BLOCK = 256  # Where padding is skipped, this many positions are scored at once.
NEVER = -1e30  # The logit of a padding row. -inf would turn 0 * logit into NaN.

einsum = functools.partial(jnp.einsum, preferred_element_type=jnp.float32)


class Piece(NamedTuple):
    rows: Float[Array, "*pieces piece embed"] | Quantized
    real: Bool[Array, "*pieces piece"] | None  # None if the table needed no padding.


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Readout:
    """The output embedding: a logit is a hidden state's dot product with a row of `table`."""

    table: Float[Array, "rows embed"] | Quantized
    tokens: Int[Array, "rows"] | None  # Each row's token, ascending; None for the whole vocabulary.
    softcap: float | None = dataclasses.field(metadata={"static": True})

    def only(self, tokens: Sequence[int]) -> "Readout":
        listed = jnp.array(sorted(tokens), jnp.int32)
        return Readout(rows_of(self.table, self.row_of(listed)), listed, self.softcap)

    def covers(self, tokens: Int[Array, "*shape"]) -> Bool[Array, "*shape"]:
        """Whether each token has a row. `row_of` maps a token without one to a neighbour's row."""
        return self.token_of(self.row_of(tokens)) == tokens

    def row_of(self, tokens: Int[Array, "*shape"]) -> Int[Array, "*shape"]:
        return tokens if self.tokens is None else (self.tokens[:-1] < tokens[..., None]).sum(-1)

    def token_of(self, rows: Int[Array, "*shape"]) -> Int[Array, "*shape"]:
        return rows if self.tokens is None else self.tokens[rows]

    def logits(self, hidden: Float[Array, "*shape embed"]) -> Float[Array, "*shape rows"]:
        with jax.named_scope("readout"):
            return self._product(functools.partial(tensordot, axes=(-1,)), hidden, self.table)

    @jax.named_scope("readout")
    def score(
        self,
        equation: str,
        hidden: Float[Array, "... embed"],
        rows: Float[Array, "... embed"] | Quantized,
    ) -> Float[Array, "..."]:
        """The logits of some rows of the table, paired with hidden states as `equation` says."""

        def contract(x: Array, w: Array) -> Array:
            return product(functools.partial(jnp.einsum, equation), x, w.astype(x.dtype))

        return self._product(contract, hidden, rows)

    def _product(self, contract: Callable[..., Array], hidden: Array, rows: Any) -> Array:
        x = (
            rows.multiply(contract, hidden)
            if isinstance(rows, Quantized)
            else contract(hidden, rows)
        )
        return x if self.softcap is None else jnp.tanh(x * (1 / self.softcap)) * self.softcap

    def pieces(self) -> Piece:
        """The table, padded to whole pieces, with a leading axis to scan over."""
        rows = len(self.table)
        size = PIECE * (1 if current().kind is Kind.CPU else math.gcd(-(-rows // PIECE), 8))
        size = min(size, rows)
        extra = -rows % size

        def split(x: Array) -> Array:
            x = jnp.pad(x, [(0, extra)] + [(0, 0)] * (x.ndim - 1)) if extra else x
            return x.reshape(-1, size, *x.shape[1:])

        return Piece(
            jax.tree.map(split, self.table), split(jnp.ones(rows, bool)) if extra else None
        )

    def piece_logits(
        self, hidden: Float[Array, "n embed"], piece: Piece
    ) -> Float[Array, "n piece"]:
        logits = self.score("nd,vd->nv", hidden, piece.rows)
        return logits if piece.real is None else jnp.where(piece.real, logits, NEVER)


def mix(
    weights: Float[Array, "*shape rows"], rows: Float[Array, "rows embed"] | Quantized
) -> Float[Array, "*shape embed"]:
    """The weighted sum of some rows of a table."""
    if isinstance(rows, Quantized):
        return rotated(mix((weights * rows.scale).astype(weights.dtype), rows.values), rows.block)
    return einsum("...v,vd->...d", weights, rows.astype(weights.dtype))


@jax.named_scope("readout")
def cross_entropy(
    readout: Readout,
    hidden: Hidden,
    targets: Tokens,
    wanted: Bool[Array, "batch length"] | None = None,
) -> Float[Array, "batch length"]:
    """Returns each target's loss. Both passes hold only a few pieces of the logits at a time.

    Args:
      wanted: marks the positions that are not padding. The others may be skipped, and give 0.
    """
    losses = by_example(_cross_entropy, readout, hidden, targets, wanted)
    return losses if wanted is None else jnp.where(wanted, losses, 0)


def _cross_entropy(
    readout: Readout, hidden: Hidden, targets: Tokens, wanted: Bool[Array, "batch length"] | None
) -> Float[Array, "batch length"]:
    rows = readout.row_of(targets)
    if len(readout.table) <= PIECE:
        log_probs = jax.nn.log_softmax(readout.logits(hidden))
        return -(log_probs * jax.nn.one_hot(rows, len(readout.table))).sum(-1)

    # The loss is logsumexp(all logits) - the target's logit. The second term needs one row of the
    # table. The first is a logsumexp over the pieces' own logsumexps, one number a piece.
    flat = hidden.reshape(-1, hidden.shape[-1])

    # The gradient of a logsumexp is the softmax, for which autodiff would save every piece's
    # logits: the very array that we avoid. With `checkpoint` it saves the inputs alone, and the
    # backward pass scores each piece again, at the price of one more matmul.
    def piece_logsumexp(piece: Piece) -> Float[Array, "n"]:
        return jax.nn.logsumexp(readout.piece_logits(flat, piece), -1)

    few = current().kind is Kind.CPU and len(flat) * len(readout.table) <= _KEPT_LOGITS
    if wanted is not None and len(flat) > 2 * _BLOCK and not few:
        logsumexp = _logsumexp_where(readout, flat, wanted.ravel())
    else:
        each = piece_logsumexp if few else jax.checkpoint(piece_logsumexp)
        logsumexp = jax.nn.logsumexp(jax.lax.map(each, readout.pieces()), 0)
    target_logits = readout.score("bld,bld->bl", hidden, rows_of(readout.table, rows))
    return logsumexp.reshape(rows.shape) - target_logits


def _logsumexp_where(
    readout: Readout, hidden: Float[Array, "n embed"], wanted: Bool[Array, "n"]
) -> Float[Array, "n"]:
    """Moves the wanted positions to the front, and scores only the blocks that have any."""
    order = jnp.argsort(~wanted, stable=True)
    blocks = jnp.pad(order, (0, -len(order) % _BLOCK), mode="edge").reshape(-1, _BLOCK)

    @jax.checkpoint
    def of_block(
        block: tuple[Float[Array, "block embed"], Bool[Array, ""]],
    ) -> Float[Array, "block"]:
        def scored(x: Float[Array, "block embed"]) -> Float[Array, "block"]:
            return jax.nn.logsumexp(readout.score("nd,vd->nv", x, readout.table), -1)

        return jax.lax.cond(block[1], scored, lambda _: jnp.zeros(_BLOCK), block[0])

    found = jax.lax.map(of_block, (hidden[blocks], jnp.take(wanted, blocks[:, 0])))
    return found.ravel()[jnp.argsort(order)]


@jax.named_scope("readout")
def argmax(readout: Readout, hidden: Hidden) -> Tokens:
    """The likeliest token at each position."""
    return readout.token_of(by_example(_argmax, *jax.lax.stop_gradient((readout, hidden))))


def _argmax(readout: Readout, hidden: Hidden) -> Int[Array, "batch length"]:
    if len(readout.table) <= PIECE:
        return readout.logits(hidden).argmax(-1)
    flat = hidden.reshape(-1, hidden.shape[-1])

    def best_of(piece: Piece) -> tuple[Float[Array, "n"], Int[Array, "n"]]:
        logits = readout.piece_logits(flat, piece)
        return logits.max(-1), logits.argmax(-1)

    pieces = readout.pieces()
    maxima, offsets = jax.lax.map(best_of, pieces)
    winner, size = maxima.argmax(0), jax.tree.leaves(pieces.rows)[0].shape[1]
    return (winner * size + offsets[winner, jnp.arange(len(flat))]).reshape(hidden.shape[:-1])
