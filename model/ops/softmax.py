"""The softmax statistics that a sampler needs, computed without holding all of the logits."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.sharding import PartitionSpec

from ...common.shapes import Float, Int, Key
from ..arrays import Canvas, CanvasHidden, RowMask
from ..chips import Kind
from ..sharding import MODEL, VOCAB_BLOCK, by_example, current
from .quantized import rows_of
from .readout import NEVER, PIECE, Piece, Readout, mix

_BLOCK = VOCAB_BLOCK  # Rows that share one maximum and one mass.
_FEW_LOGITS = 2**23  # 32 MiB of them.
_TOKENS = 256  # About this many tokens amortise one read of the table.


class Belief(NamedTuple):
    """The model's distribution over each position's clean token, in summary."""

    sample: Int[Array, "*batch canvas"]
    entropy: Float[Array, "*batch canvas"]
    top_tokens: Int[Array, "*batch canvas ranks"]  # Likeliest first.
    top_probs: Float[Array, "*batch canvas ranks"]
    expected: Float[Array, "*batch canvas embed"]  # The probabilities times the table.


@jax.named_scope("readout")
def summarize(
    readout: Readout,
    hidden: CanvasHidden,
    temperature: Float[Array, "batch"],
    keys: Key[Array, "batch"],
    ranks: int = 1,
    live: RowMask | None = None,
    *,
    greedy: bool = False,
) -> Belief:
    """Summarises the softmax at each example's temperature. XLA removes the unused fields.

    Args:
      live: the examples whose results are needed. With a large vocabulary, the others are skipped.
      greedy: a promise not to read `sample`. For a few tokens on a CPU, this allows a faster path
        that holds all of their logits, and that would draw a different sample.
    """
    examples = (hidden, temperature, keys)
    few = hidden[..., 0].size * len(readout.table) <= _FEW_LOGITS and not current().in_place
    if len(readout.table) <= PIECE or (greedy and few and current().kind is Kind.CPU):
        belief = by_example(functools.partial(_summarize_whole, ranks), readout, *examples)
    else:
        devices = current()
        split, rows = devices.splits("vocab", len(readout.table)), devices.examples(len(hidden))
        table: Any = PartitionSpec(MODEL if split else None)
        specs = (Readout(table, PartitionSpec(), readout.softcap), rows, rows)  # type: ignore[arg-type]
        each = functools.partial(_summarize_live, ranks, split)
        belief = devices.on_each_device(each, specs, rows)(readout, examples, live)
    return belief._replace(
        sample=readout.token_of(belief.sample), top_tokens=readout.token_of(belief.top_tokens)
    )


def likeliest(
    readout: Readout, hidden: CanvasHidden, live: RowMask | None = None
) -> tuple[Canvas, Float[Array, "batch canvas"]]:
    """Returns each position's argmax and its probability, without gathering a sharded table."""
    keys = jnp.zeros((len(hidden), 2), jnp.uint32)
    belief = summarize(readout, hidden, jnp.ones(len(hidden)), keys, 1, live, greedy=True)
    return belief.top_tokens[..., 0], belief.top_probs[..., 0]


def _summarize_live(
    ranks: int, split: bool, readout: Readout, examples: tuple, live: RowMask | None
) -> Belief:
    """Summarises the live examples, a few at a time. Groups with no live example get zeros."""
    summary = functools.partial(_summarize_in_pieces, ranks, split, readout)
    batch, length = examples[0].shape[:2]
    if live is None or batch == 1:
        return summary(*examples)
    size = max(n for n in range(1, max(1, _TOKENS // length) + 1) if batch % n == 0)
    order = jnp.argsort(~live)

    def summarize_some(some: Int[Array, "size"]) -> Belief:
        run = functools.partial(summary, *(x[some] for x in examples))
        nothing = jax.tree.map(jnp.zeros_like, jax.eval_shape(run))
        return jax.lax.cond(live[some[0]], run, lambda: nothing)

    beliefs = jax.lax.map(summarize_some, order.reshape(-1, size))
    return jax.tree.map(lambda x: x.reshape(batch, *x.shape[2:])[jnp.argsort(order)], beliefs)


def _top_k(
    x: Float[Array, "*shape n"], k: int
) -> tuple[Float[Array, "*shape k"], Int[Array, "*shape k"]]:
    """Computes `lax.top_k` by repeated maxima, because `lax.top_k` sorts every row on a CPU."""
    places = jnp.arange(x.shape[-1])
    values, indices = [], []
    for _ in range(k):
        values.append(x.max(-1, keepdims=True))
        indices.append(jnp.where(x == values[-1], places, len(places) - 1).min(-1, keepdims=True))
        x = jnp.where(places == indices[-1], -jnp.inf, x)
    return jnp.concatenate(values, -1), jnp.concatenate(indices, -1)


def _summarize_whole(
    ranks: int,
    readout: Readout,
    hidden: CanvasHidden,
    temperature: Float[Array, "batch"],
    keys: Key[Array, "batch"],
) -> Belief:
    log_probs = jax.nn.log_softmax(readout.logits(hidden) / temperature[:, None, None])
    probs = jnp.exp(log_probs)
    top_probs, top_rows = _top_k(probs, ranks)
    return Belief(
        sample=jax.vmap(jax.random.categorical)(keys, log_probs),
        entropy=-(probs * log_probs).sum(-1),
        top_tokens=top_rows,
        top_probs=jnp.maximum(top_probs, 0),  # There may be fewer tokens than ranks.
        expected=mix(probs, readout.table),
    )


class _Sums(NamedTuple):
    """An online softmax, as in flash attention. Its weights are w = exp(logit - max)."""

    max: Float[Array, "*n 1"]
    total: Float[Array, "*n 1"]  # sum(w)
    surprisal: Float[Array, "*n 1"]  # sum(-w * log(w))
    expected: Float[Array, "*n embed"]  # sum(w * table row)


class _Blocks(NamedTuple):
    max: Float[Array, "*n blocks"]
    log_mass: Float[Array, "*n blocks"]


def _raise_max(sums: _Sums, new_max: Float[Array, "*n 1"]) -> _Sums:
    """When the maximum rises, each w shrinks by `decay`, and its -log w grows by the rise."""
    decay = jnp.exp(sums.max - new_max)
    surprisal = decay * (sums.surprisal + (new_max - sums.max) * sums.total)
    return _Sums(new_max, decay * sums.total, surprisal, decay * sums.expected)


def _add_piece(
    readout: Readout,
    hidden: Float[Array, "n embed"],
    scale: Float[Array, "n 1"],
    sums: _Sums,
    piece: Piece,
) -> tuple[_Sums, _Blocks]:
    logits = readout.piece_logits(hidden, piece) * scale
    block_max = logits.reshape(len(hidden), -1, _BLOCK).max(-1)
    new_max = jnp.maximum(sums.max, block_max.max(-1, keepdims=True))
    sums, logits = _raise_max(sums, new_max), logits - new_max
    weights = jnp.exp(logits)
    masses = weights.reshape(len(hidden), -1, _BLOCK).sum(-1)
    sums = _Sums(
        max=new_max,
        total=sums.total + masses.sum(-1, keepdims=True),
        surprisal=sums.surprisal - (weights * logits).sum(-1, keepdims=True),
        expected=sums.expected + mix(weights.astype(hidden.dtype), piece.rows),
    )
    return sums, _Blocks(block_max, jnp.log(masses) + new_max)


def _join_devices(sums: _Sums, blocks: _Blocks, rows: int) -> tuple[_Sums, _Blocks]:
    """Merges the statistics of all devices, each of which holds `rows` rows of the table."""
    top = jax.lax.pmax(sums.max, MODEL)
    sums = _Sums(top, *jax.lax.psum(_raise_max(sums, top)[1:], MODEL))

    def gather(x: Float[Array, "batch canvas blocks"]) -> Float[Array, "batch canvas all"]:
        x = jax.lax.all_gather(x[..., : rows // _BLOCK], MODEL, axis=2, tiled=True)
        padding = (0, -x.shape[2] % (PIECE // _BLOCK))
        return jnp.pad(x, ((0, 0), (0, 0), padding), constant_values=NEVER)

    return sums, jax.tree.map(gather, blocks)


def _summarize_in_pieces(
    ranks: int,
    split: bool,
    readout: Readout,
    hidden: CanvasHidden,
    temperature: Float[Array, "batch"],
    keys: Key[Array, "batch"],
) -> Belief:
    """One scan keeps each block's mass and maximum; the few blocks that matter are scored again.

    If `split`, the readout has only this device's rows of the table.
    """
    batch, length, width = hidden.shape
    flat = hidden.reshape(-1, width)
    add = functools.partial(_add_piece, readout, flat, jnp.repeat(1 / temperature, length)[:, None])
    zeros = jnp.zeros((len(flat), 1))
    start = _Sums(zeros + NEVER, zeros, zeros, jnp.zeros(flat.shape))
    sums, blocks = jax.lax.scan(add, start, readout.pieces())
    sums = jax.tree.map(lambda x: x.reshape(batch, length, -1), sums)
    blocks = jax.tree.map(lambda x: x.swapaxes(0, 1).reshape(batch, length, -1), blocks)
    held = len(readout.table)
    if split:
        sums, blocks = _join_devices(sums, blocks, held)

    def rescore(
        chosen: Int[Array, "batch canvas blocks"],
    ) -> tuple[Int[Array, "batch canvas rows"], Float[Array, "batch canvas rows"]]:
        rows = (chosen[..., None] * _BLOCK + jnp.arange(_BLOCK)).reshape(batch, length, -1)
        # The last block may reach past the table. Those rows borrow another, and never win.
        own = rows - (held * jax.lax.axis_index(MODEL) if split else 0)
        vectors = rows_of(readout.table, jnp.clip(own, 0, held - 1))
        logits = readout.score("bld,blvd->blv", hidden, vectors) / temperature[:, None, None]
        logits = jnp.where((own >= 0) & (own < held), logits, NEVER)
        return rows, jax.lax.pmax(logits, MODEL) if split else logits

    def draw(
        logits: Float[Array, "batch canvas options"], stage: int
    ) -> Int[Array, "batch canvas 1"]:
        stage_keys = jax.vmap(lambda key: jax.random.fold_in(key, stage))(keys)
        return jax.vmap(jax.random.categorical)(stage_keys, logits)[..., None]

    # Sampling a piece, then a block, then a token takes a few hundred random numbers, not 262,144.
    log_masses = blocks.log_mass.reshape(batch, length, -1, PIECE // _BLOCK)
    piece = draw(jax.nn.logsumexp(log_masses, -1), 0)
    block = draw(jnp.take_along_axis(log_masses, piece[..., None], 2)[:, :, 0], 1)
    rows, logits = rescore(piece * (PIECE // _BLOCK) + block)
    sample = jnp.take_along_axis(rows, draw(logits, 2), -1)[..., 0]

    # The k likeliest tokens lie in the k blocks with the highest maxima.
    rows, logits = rescore(_top_k(blocks.max, ranks)[1])
    top_logits, places = _top_k(logits, ranks)
    return Belief(
        sample=sample,
        entropy=(jnp.log(sums.total) + sums.surprisal / sums.total)[..., 0],
        top_tokens=jnp.take_along_axis(rows, places, -1),
        top_probs=jnp.exp(top_logits - sums.max) / sums.total,
        expected=sums.expected / sums.total,
    )
