"""Draws tokens at a temperature, from the top-p nucleus, among those that a mask allows."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from ...common.shapes import Bool, Float, Int
from ..arrays import CanvasHidden
from .readout import Readout

WORD = 32  # A mask has bit `token % WORD` of word `token // WORD` set for each allowed token.
EVERY = 2**WORD - 1  # A word that allows all of its tokens.
_LOGITS = 2**24  # At most about so many are held at once.
_BLOCK = 256


class Choice(NamedTuple):
    token: Int[Array, "*batch canvas"]
    prob: Float[Array, "*batch canvas"]  # The model's own, with no temperature, top-p or mask.


@jax.named_scope("readout")
def draw(
    readout: Readout,
    hidden: CanvasHidden,
    temperature: Float[Array, "batch"],
    top_p: Float[Array, "batch"],
    keys: Int[Array, "batch canvas 2"],
    allowed: Int[Array, "batch canvas words"] | None,
) -> Choice:
    """Chooses each position's token. A temperature of 0 or less takes the likeliest allowed one."""
    batch, length = hidden.shape[:2]
    count = batch * length
    most = max(1, _LOGITS // len(readout.table))
    size = max(n for n in range(1, min(count, most) + 1) if count % n == 0)
    settings = (x[:, None].repeat(length, 1) for x in (temperature, top_p))
    groups = jax.tree.map(
        lambda x: x.reshape(-1, size, *x.shape[2:]), (hidden, *settings, keys, allowed)
    )
    chosen = jax.lax.map(lambda group: _choose(readout, *group), groups)
    return jax.tree.map(lambda x: x.reshape(batch, length), chosen)


def _choose(
    readout: Readout,
    hidden: Float[Array, "n embed"],
    temperature: Float[Array, "n"],
    top_p: Float[Array, "n"],
    keys: Int[Array, "n 2"],
    allowed: Int[Array, "n words"] | None,
) -> Choice:
    logits = masked = readout.logits(hidden)
    if allowed is not None:
        bits = (allowed[..., None] >> jnp.arange(WORD, dtype=jnp.uint32)) & 1
        masked = jnp.where(bits.reshape(len(bits), -1)[:, : logits.shape[1]], logits, -jnp.inf)
    best, samples = masked.argmax(-1), temperature > 0

    def sampled() -> Int[Array, "n"]:
        scale = jnp.where(samples, temperature, 1)[:, None]
        weights = jnp.exp((masked - masked.max(-1, keepdims=True)) / scale)
        return jnp.where(samples, jax.vmap(_from_nucleus)(weights, top_p, keys), best)

    rows = jax.lax.cond(samples.any(), sampled, lambda: best)
    chosen = jnp.take_along_axis(logits, rows[:, None], 1)[:, 0]
    return Choice(readout.token_of(rows), jnp.exp(chosen - jax.nn.logsumexp(logits, -1)))


class _Attempt(NamedTuple):
    number: Int[Array, ""]
    row: Int[Array, ""]
    weight: Float[Array, ""]
    rejected: Bool[Array, ""]


def _from_nucleus(
    weights: Float[Array, "rows"], top_p: Float[Array, ""], key: Int[Array, "2"]
) -> Int[Array, ""]:
    """Samples exactly from the nucleus by rejection, since sorting a vocabulary is slow.

    A token is in the nucleus if all likelier tokens together have less than `top_p` of the mass. If
    a draw is outside, so is every token that is no likelier, and the next draw leaves those out.
    """
    blocks = jnp.pad(weights, (0, -len(weights) % _BLOCK)).reshape(-1, _BLOCK)
    enough = jnp.where(top_p < 1, top_p * blocks.sum(), jnp.inf)

    def attempt(last: _Attempt) -> _Attempt:
        # Drawing a block and then a token in it takes a few hundred random numbers.
        first, second = jax.random.split(jax.random.fold_in(key, last.number))
        left = functools.partial(_above, last.weight)
        block = jax.random.categorical(first, jnp.log(left(blocks).sum(-1)))
        offset = jax.random.categorical(second, jnp.log(left(blocks[block])))
        weight = blocks[block, offset]
        likelier = _above(weight, blocks).sum()
        rejected = (likelier > 0) & (likelier >= enough)
        return _Attempt(last.number + 1, block * _BLOCK + offset, weight, rejected)

    start = _Attempt(jnp.int32(0), jnp.int32(0), jnp.float32(0), jnp.bool(True))
    return jax.lax.while_loop(lambda last: last.rejected, attempt, start).row


def _above(floor: Float[Array, ""], weights: Float[Array, "*shape"]) -> Float[Array, "*shape"]:
    return jnp.where(weights > floor, weights, 0)
