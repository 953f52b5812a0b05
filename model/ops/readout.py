"""From hidden states to tokens, a piece of the vocabulary at a time.

With 262,144 tokens, one `[batch, length, vocab]` array outweighs all other activations. Nothing
here but `Readout.logits` builds one.
"""

import dataclasses
import functools
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp

from ..sharding import by_example

_PIECE = 2048  # Tokens scored at once.
_BLOCK = 32  # Tokens that share one summary, when sampling.
_NEVER = -1e30


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Readout:
    table: jax.Array  # [rows, width]
    tokens: jax.Array | None  # The ascending token of each row, if not the whole vocabulary.
    softcap: float | None = dataclasses.field(metadata={"static": True})

    def only(self, tokens: Sequence[int]) -> "Readout":
        kept = jnp.array(sorted(tokens), jnp.int32)
        return Readout(self.table[self.row_of(kept)], kept, self.softcap)

    def row_of(self, tokens: jax.Array) -> jax.Array:
        return tokens if self.tokens is None else (self.tokens[:-1] < tokens[..., None]).sum(-1)

    def token_of(self, rows: jax.Array) -> jax.Array:
        return rows if self.tokens is None else self.tokens[rows]

    def logits(self, hidden: jax.Array) -> jax.Array:
        return self.score("...d,vd->...v", hidden, self.table)

    def score(self, equation: str, hidden: jax.Array, rows: jax.Array) -> jax.Array:
        x = _einsum(equation, hidden, rows.astype(hidden.dtype))
        return x if self.softcap is None else jnp.tanh(x * (1 / self.softcap)) * self.softcap


class Belief(NamedTuple):
    """All that a sampler learns of one pass. Axes are `[batch, canvas, ...]`."""

    sample: jax.Array
    entropy: jax.Array
    top_tokens: jax.Array  # [..., ranks], likeliest first.
    top_probs: jax.Array
    expected: jax.Array  # [..., width]: the probabilities times the table.


_einsum = functools.partial(jnp.einsum, preferred_element_type=jnp.float32)


def _pieces(table: jax.Array) -> tuple[jax.Array, jax.Array | None]:
    """`[pieces, _PIECE, width]`, and which rows are real if some are padding."""
    if not (extra := -len(table) % _PIECE):
        return table.reshape(-1, _PIECE, table.shape[1]), None
    real = (jnp.arange(len(table) + extra) < len(table)).reshape(-1, _PIECE)
    return jnp.pad(table, ((0, extra), (0, 0))).reshape(*real.shape, -1), real


def _piece_logits(
    readout: Readout, hidden: jax.Array, rows: jax.Array, real: jax.Array | None
) -> jax.Array:
    logits = readout.score("nd,vd->nv", hidden, rows)
    return logits if real is None else jnp.where(real, logits, _NEVER)


def cross_entropy(readout: Readout, hidden: jax.Array, targets: jax.Array) -> jax.Array:
    """`[batch, length]` losses. The backward pass computes each piece's logits again."""
    return by_example(_cross_entropy, readout, hidden, targets)


def _cross_entropy(readout: Readout, hidden: jax.Array, targets: jax.Array) -> jax.Array:
    rows = readout.row_of(targets)
    if len(readout.table) <= _PIECE:
        log_probs = jax.nn.log_softmax(readout.logits(hidden))
        return -(log_probs * jax.nn.one_hot(rows, len(readout.table))).sum(-1)
    flat = hidden.reshape(-1, hidden.shape[-1])

    @jax.checkpoint
    def log_total(piece: tuple[jax.Array, jax.Array | None]) -> jax.Array:
        return jax.nn.logsumexp(_piece_logits(readout, flat, *piece), -1)

    log_totals = jax.nn.logsumexp(jax.lax.map(log_total, _pieces(readout.table)), 0)
    return log_totals.reshape(rows.shape) - readout.score(
        "bld,bld->bl", hidden, readout.table[rows]
    )


def believe(
    readout: Readout, hidden: jax.Array, temperature: jax.Array, keys: jax.Array, ranks: int = 1
) -> Belief:
    """Summarises the softmax at each example's temperature. Unused fields are compiled away."""
    summarise = _believe_whole if len(readout.table) <= _PIECE else _believe_in_pieces
    belief = by_example(functools.partial(summarise, ranks), readout, hidden, temperature, keys)
    return belief._replace(
        sample=readout.token_of(belief.sample), top_tokens=readout.token_of(belief.top_tokens)
    )


def _largest(x: jax.Array, count: int) -> tuple[jax.Array, jax.Array]:
    """As `lax.top_k`, which sorts every row on a CPU."""
    places = jnp.arange(x.shape[-1])
    values, indices = [], []
    for _ in range(count):
        values.append(x.max(-1, keepdims=True))
        indices.append(jnp.where(x == values[-1], places, len(places) - 1).min(-1, keepdims=True))
        x = jnp.where(places == indices[-1], -jnp.inf, x)
    return jnp.concatenate(values, -1), jnp.concatenate(indices, -1)


def _believe_whole(
    ranks: int, readout: Readout, hidden: jax.Array, temperature: jax.Array, keys: jax.Array
) -> Belief:
    log_probs = jax.nn.log_softmax(readout.logits(hidden) / temperature[:, None, None])
    probs = jnp.exp(log_probs)
    top_probs, top_rows = _largest(probs, ranks)
    return Belief(
        sample=jax.vmap(jax.random.categorical)(keys, log_probs),
        entropy=-(probs * log_probs).sum(-1),
        top_tokens=top_rows,
        top_probs=top_probs,
        expected=_einsum("blv,vd->bld", probs, readout.table),
    )


def _believe_in_pieces(
    ranks: int, readout: Readout, hidden: jax.Array, temperature: jax.Array, keys: jax.Array
) -> Belief:
    """One sweep keeps each block's mass and peak; the few blocks that matter are scored again."""
    batch, length, width = hidden.shape
    flat = hidden.reshape(-1, width)
    sharpness = jnp.repeat(1 / temperature, length)[:, None]

    def sweep(carry: tuple, piece: tuple[jax.Array, jax.Array | None]) -> tuple[tuple, tuple]:
        top, total, surprise, expected = carry
        logits = _piece_logits(readout, flat, *piece) * sharpness
        peaks = logits.reshape(len(flat), -1, _BLOCK).max(-1)
        new_top = jnp.maximum(top, peaks.max(-1, keepdims=True))
        fade, logits = jnp.exp(top - new_top), logits - new_top
        weights = jnp.exp(logits)
        masses = weights.reshape(len(flat), -1, _BLOCK).sum(-1)
        surprise = fade * (surprise + (new_top - top) * total)
        surprise -= (weights * logits).sum(-1, keepdims=True)
        total = fade * total + masses.sum(-1, keepdims=True)
        mixed = _einsum("nv,vd->nd", weights.astype(flat.dtype), piece[0].astype(flat.dtype))
        return (new_top, total, surprise, fade * expected + mixed), (
            peaks,
            jnp.log(masses) + new_top,
        )

    zeros = jnp.zeros((len(flat), 1))
    start = (zeros + _NEVER, zeros, zeros, jnp.zeros(flat.shape))
    sums, blocks = jax.lax.scan(sweep, start, _pieces(readout.table))
    top, total, surprise, expected = (x.reshape(batch, length, -1) for x in sums)
    peaks, log_masses = (x.swapaxes(0, 1).reshape(batch, length, -1) for x in blocks)

    def rescore(chosen: jax.Array) -> tuple[jax.Array, jax.Array]:
        rows = (chosen[..., None] * _BLOCK + jnp.arange(_BLOCK)).reshape(batch, length, -1)
        logits = readout.score("bld,blvd->blv", hidden, readout.table[rows])
        logits /= temperature[:, None, None]
        return rows, jnp.where(rows < len(readout.table), logits, _NEVER)

    def draw(logits: jax.Array, stage: int) -> jax.Array:
        one = lambda key, x: jax.random.categorical(jax.random.fold_in(key, stage), x)  # noqa: E731
        return jax.vmap(one)(keys, logits)[..., None]

    # A piece, a block in it, then a token in that: a few hundred random numbers, not 262,144.
    log_masses = log_masses.reshape(batch, length, -1, _PIECE // _BLOCK)
    piece = draw(jax.nn.logsumexp(log_masses, -1), 0)
    block = draw(jnp.take_along_axis(log_masses, piece[..., None], 2)[:, :, 0], 1)
    rows, logits = rescore(piece * (_PIECE // _BLOCK) + block)
    sample = jnp.take_along_axis(rows, draw(logits, 2), -1)[..., 0]
    rows, logits = rescore(_largest(peaks, ranks)[1])
    top_logits, places = _largest(logits, ranks)
    return Belief(
        sample=sample,
        entropy=(jnp.log(total) + surprise / total)[..., 0],
        top_tokens=jnp.take_along_axis(rows, places, -1),
        top_probs=jnp.exp(top_logits - top) / total,
        expected=expected / total,
    )
