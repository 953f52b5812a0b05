"""The denoiser's lower bound on a log-likelihood, under masking noise.

A denoiser can write a canvas of `n` tokens in any order. The mean log-probability over all orders
is at most the log of the mean probability, which is the likelihood. That mean equals

    E[n / m * (the summed log-probabilities of the masked tokens)]

where `m` is uniform from 1 to `n`, and so is the choice of the `m` tokens to mask. A continuation's
bound is the sum over its canvases, each given the clean text before it. A block-causal model's
canvases follow its blocks. For a bidirectional model, the whole continuation is one canvas.
"""

import collections
import itertools
import math
import zlib
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from ...common.shapes import Bool, Float, Int
from ..arrays import Hidden
from ..backbone import abilities_of
from .passes import Passes, Rows
from .spans import BOUND, LogLikelihood, Span

_NARROWEST = 64
_CACHE_BYTES = 2**29  # Each canvas of a pass gets a copy of its span's cache, up to this in all.


class Maskings(NamedTuple):
    """The noisy canvases of one span. The bound is their weighted sum."""

    start: Int[np.ndarray, "count"]  # Where the canvas begins in the span.
    masked: Bool[np.ndarray, "count canvas"]
    weight: Float[np.ndarray, "count"]
    is_drawn: Bool[np.ndarray, "count"]  # Those that are come in pairs, from one stratum each.
    is_suffix: Bool[np.ndarray, "count"]  # These have no weight, and serve `is_greedy`.


def maskings(
    span: Span, size: int, draws: int, seed: int, *, greedy: bool, on_grid: bool = False
) -> Maskings:
    """They depend on the span and the seed alone.

    Args:
      on_grid: the canvases are counted from the context's first token, so the first may be short.
    """
    rng = np.random.default_rng([seed % 2**32, zlib.crc32(span.tokens.astype("<i4").tobytes())])
    parts = []
    second = span.given + size - (span.given % size if on_grid else 0)
    edges = [span.given, *range(second, len(span.tokens), size), len(span.tokens)]
    for start, end in itertools.pairwise(edges):
        count = end - start
        is_drawn = 2**count - 1 > draws
        kinds = [(*(_drawn(count, draws, rng) if is_drawn else _all(count)), is_drawn, False)]
        if greedy:
            kinds.append((np.triu(np.ones((count, count), bool)), np.zeros(count), False, True))
        for masked, weight, *flags in kinds:
            starts, *marks = (np.full(len(weight), x) for x in (start, *flags))
            parts.append((starts, np.pad(masked, ((0, 0), (0, size - count))), weight, *marks))
    return Maskings(*map(np.concatenate, zip(*parts, strict=True)))


def _all(count: int) -> tuple[Bool[np.ndarray, "sets count"], Float[np.ndarray, "sets"]]:
    """Lists every set of tokens to mask, which gives the bound with no error."""
    masked = np.array(list(itertools.product((False, True), repeat=count))[1:])
    return masked, np.array([1 / (m * math.comb(count, m)) for m in masked.sum(1)])


def _drawn(
    count: int, draws: int, rng: np.random.Generator
) -> tuple[Bool[np.ndarray, "draws count"], Float[np.ndarray, "draws"]]:
    """Stratifies the number of masks. Two draws in each stratum give an unbiased variance."""
    strata = draws // 2
    shares = (np.arange(draws) // 2 + rng.random(draws)) / strata
    sizes = np.minimum(1 + (shares * count).astype(int), count)
    return rng.random((draws, count)).argsort(1) < sizes[:, None], count / sizes / draws


def bounds(
    passes: Passes, spans: Sequence[Span], size: int, mask: int, **options: Any
) -> Iterator[tuple[int, LogLikelihood]]:
    """Yields each span's index and bound, in any order. `options` are those of `maskings`."""
    attention = abilities_of(passes.backbone).clean_attention
    if attention == "full":
        for index, span in enumerate(spans):
            each = maskings(span, len(span.targets), **options)
            yield index, _summed(span, each, *_denoised_whole(passes, span, mask, each))
        return
    options["on_grid"] = attention == "block_causal"
    by_width = collections.defaultdict(list)
    for index, span in enumerate(spans):
        by_width[max(_NARROWEST, 1 << (len(span.tokens) - 2).bit_length())].append(index)
    for width, indices in by_width.items():
        for some in itertools.batched(indices, rows := passes.rows(width, len(indices))):
            # A last canvas that reaches past its span is filled with masks, which are not scored.
            text = np.full((rows, width + 1 + size), mask, np.int32)
            for row, index in enumerate(some):
                text[row, : len(spans[index].tokens)] = spans[index].tokens
            own = [maskings(spans[index], size, **options) for index in some]
            sums, misses = _denoised(passes, text, width, mask, own)
            edges = np.cumsum([len(each.weight) for each in own[:-1]], dtype=int)
            found = zip(some, own, np.split(sums, edges), np.split(misses, edges), strict=True)
            for index, each, values, missed in found:
                yield index, _summed(spans[index], each, values, missed)


def _summed(
    span: Span, own: Maskings, sums: Float[np.ndarray, "count"], misses: Bool[np.ndarray, "count"]
) -> LogLikelihood:
    terms = own.weight * sums
    error = float(np.linalg.norm(np.diff(terms[own.is_drawn].reshape(-1, 2))))
    is_greedy = not misses[own.is_suffix].any()
    return LogLikelihood(terms.sum(), BOUND, error, len(span.targets), is_greedy)


def _denoised(
    passes: Passes, text: Int[np.ndarray, "rows length"], width: int, mask: int, own: list[Maskings]
) -> tuple[Float[np.ndarray, "count"], Bool[np.ndarray, "count"]]:
    """Returns each masking's summed log-probability, and whether its first mask is mispredicted."""
    joined = Maskings(*map(np.concatenate, zip(*own, strict=True)))
    rows = np.repeat(np.arange(len(own), dtype=np.int32), [len(each.weight) for each in own])
    starts, (total, size) = joined.start.astype(np.int32), joined.masked.shape
    cache = passes.encode(text[:, :width], np.full(len(text), width, np.int32))[1]
    row_bytes = sum(leaf.nbytes for leaf in jax.tree.leaves(cache)) // len(text)
    batch = passes.rows(size, max(1, _CACHE_BYTES // row_bytes))
    found = []
    for first in range(0, total, batch):
        jobs = np.minimum(first + np.arange(batch), total - 1)  # The last one repeats.
        clean = text[rows[jobs, None], starts[jobs, None] + np.arange(size)]
        masked = joined.masked[jobs]
        hidden = passes.denoise(np.where(masked, mask, clean), cache, rows[jobs], starts[jobs])
        found.append(_scored(passes, hidden, clean, masked[: total - first]))
    sums, misses = map(np.concatenate, zip(*found, strict=True))
    return sums, misses


def _denoised_whole(
    passes: Passes, span: Span, mask: int, own: Maskings
) -> tuple[Float[np.ndarray, "count"], Bool[np.ndarray, "count"]]:
    """Does the same for a bidirectional model, which reads the context again for each masking."""
    length, total = len(span.tokens), len(own.weight)
    width = max(_NARROWEST, 1 << (length - 1).bit_length())
    batch, found = passes.rows(width, total), []
    clean = np.tile(np.pad(span.tokens, (0, width - length)).astype(np.int32), (batch, 1))
    for first in range(0, total, batch):
        some = own.masked[first : first + batch]
        masked = np.pad(some, ((0, batch - len(some)), (span.given, width - length)))
        noisy, lengths = np.where(masked, mask, clean), np.full(batch, length, np.int32)
        hidden = passes.denoise_sequences(noisy, lengths)
        found.append(_scored(passes, hidden, clean, masked[: len(some)]))
    sums, misses = map(np.concatenate, zip(*found, strict=True))
    return sums, misses


def _scored(
    passes: Passes, hidden: Hidden, clean: Rows, masked: Bool[np.ndarray, "rows length"]
) -> tuple[Float[np.ndarray, "rows"], Bool[np.ndarray, "rows"]]:
    """Scores the masked tokens of a batch's first rows, each of which has at least one."""
    scores = passes.score(hidden, np.flatnonzero(masked), clean[: len(masked)][masked], 1)
    leading = np.cumsum(masked.sum(1)) - masked.sum(1)
    return np.add.reduceat(scores.log_probs, leading, dtype=float), ~scores.is_likeliest[leading]
