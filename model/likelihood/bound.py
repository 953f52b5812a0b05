"""The denoiser's lower bound on a log-likelihood, under masking noise.

A denoiser can write a canvas of `n` tokens in any order. The mean log-probability over all orders
is at most the log of the mean probability, which is the likelihood. That mean equals

    E[n / m * (the summed log-probabilities of the masked tokens)]

where `m` is uniform from 1 to `n`, and so is the choice of the `m` tokens to mask. A continuation's
bound is the sum over its canvases, each given the clean text before it.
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
from .passes import Passes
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


def maskings(span: Span, size: int, draws: int, seed: int, *, greedy: bool) -> Maskings:
    """They depend on the span and the seed alone."""
    rng = np.random.default_rng([seed % 2**32, zlib.crc32(span.tokens.astype("<i4").tobytes())])
    parts = []
    for start in range(span.given, len(span.tokens), size):
        count = min(size, len(span.tokens) - start)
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
                terms = each.weight * values
                error = float(np.linalg.norm(np.diff(terms[each.is_drawn].reshape(-1, 2))))
                is_greedy, count = not missed[each.is_suffix].any(), len(spans[index].targets)
                yield index, LogLikelihood(terms.sum(), BOUND, error, count, is_greedy)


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
    sums, misses = np.zeros(total), np.zeros(total, bool)
    for first in range(0, total, batch):
        jobs = np.minimum(first + np.arange(batch), total - 1)  # The last one repeats.
        clean = text[rows[jobs, None], starts[jobs, None] + np.arange(size)]
        masked = joined.masked[jobs]
        hidden = passes.denoise(np.where(masked, mask, clean), cache, rows[jobs], starts[jobs])
        masked[total - first :] = False
        scores = passes.score(hidden, np.flatnonzero(masked), clean[masked], 1)
        owners = jobs[np.nonzero(masked)[0]]
        np.add.at(sums, owners, scores.log_probs)
        owners, leading = np.unique(owners, return_index=True)
        misses[owners] = ~scores.is_likeliest[leading]
    return sums, misses
