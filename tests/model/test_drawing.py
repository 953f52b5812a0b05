"""Temperature, top-p and masks, against distributions that are worked out in full."""

import collections
import dataclasses
import functools
import itertools

import jax
import numpy as np
import pytest
from helpers import DECODERS, tokens
from scipy import special, stats

from diffcanvas import model
from diffcanvas.model.engine.causal_slots import CausalDecoder
from diffcanvas.model.engine.driver import Driver
from diffcanvas.model.engine.requests import Request
from diffcanvas.model.engine.slots import Decoder
from diffcanvas.model.ops import attention
from diffcanvas.model.ops.draw import draw
from diffcanvas.model.ops.readout import Readout

PROMPT, FEW, DRAWS = tokens(0, 5), (7, 8, 9), 1500
ASKED = {"temperature": 1.3, "top_p": 0.9, "max_tokens": 4}


def nucleus(logits, temperature, top_p):
    """The obvious way: sort, and keep tokens until they hold `top_p` of the mass."""
    probs = special.softmax(np.float64(logits) / temperature)
    order = np.argsort(-probs)
    probs[order[np.cumsum(probs[order]) - probs[order] >= max(top_p, 1e-9)]] = 0
    return probs / probs.sum()


def assert_fits(counts, probs):
    """A chi-squared test, with the rare outcomes pooled."""
    assert not counts[probs == 0].any()
    rare = probs * counts.sum() < 5
    found, expected = (np.r_[x[~rare], x[rare].sum()] for x in (counts, probs * counts.sum()))
    if (expected > 0).sum() > 1:
        assert stats.chisquare(found[expected > 0], expected[expected > 0]).pvalue > 1e-3


@pytest.mark.parametrize(("temperature", "top_p"), [(1, 1), (0.6, 0.8), (2, 0.3), (1, 0), (0, 1)])
def test_draws_follow_the_nucleus_of_the_allowed_tokens(temperature, top_p):
    rng, count = np.random.default_rng(0), 4000
    logits, allowed = np.float32(2 * rng.normal(size=600)), rng.random(608) < 0.7
    mask = np.packbits(allowed, bitorder="little").view(np.uint32)
    settings = np.float32([[temperature], [top_p]])
    keys = rng.integers(2**32, size=(1, count, 2), dtype=np.uint32)
    readout, hidden = Readout(logits[:, None], None, None), np.ones((1, count, 1), np.float32)
    token, prob = jax.jit(draw)(readout, hidden, *settings, keys, np.tile(mask, (1, count, 1)))
    expected = nucleus(np.where(allowed[:600], logits, -np.inf), temperature or 1e-6, top_p)
    assert_fits(np.bincount(token[0], minlength=600), expected)
    np.testing.assert_allclose(prob[0], special.softmax(logits)[token[0]], rtol=1e-4)


@functools.cache
def base():
    return model.from_pretrained(DECODERS / "qwen2")


@functools.cache
def drawn(sampler, noise=None, seed=0):
    """Answers over three tokens, so that every answer's probability can be listed."""
    decoder = (CausalDecoder if isinstance(sampler, model.Autoregressive) else Decoder)(
        backbone=base().backbone,
        noise=noise or model.MaskingNoise(mask_token=base().backbone.mask_token),
        sampler=sampler,
        canvas_size=4,
        answer_tokens=FEW,
        steerable=True,
    )
    driver = Driver.ready(decoder, base().params, slots=16, widths=(), buckets=[8])
    request = Request(PROMPT, seed=seed, **ASKED)
    return driver.generate([dataclasses.replace(request, draw=i) for i in range(DRAWS)])


@pytest.mark.parametrize(
    "sampler",
    [
        model.Autoregressive(),
        model.Speculative(threshold=0, span=4),
        model.Confidence(threshold=1, trial=0),
    ],
    ids=lambda sampler: type(sampler).__name__,
)
def test_whole_answers_have_the_autoregressive_distribution(sampler):
    answers = list(itertools.product(FEW, repeat=4))
    logits = np.array(base().next_token_logits([[*PROMPT, *each] for each in answers]))[
        :, 4:-1, FEW
    ]
    expected = [
        np.prod([nucleus(row, 1.3, 0.9)[FEW.index(x)] for row, x in zip(*pair, strict=True)])
        for pair in zip(logits, answers, strict=True)
    ]
    assert max(expected) < 0.5
    counts = collections.Counter(tuple(done.tokens) for done in drawn(sampler))
    assert_fits(np.array([counts[each] for each in answers]), np.array(expected))


def test_speculation_gives_the_same_draws_in_fewer_passes():
    plain, drafted = drawn(model.Autoregressive()), drawn(model.Speculative(threshold=0, span=4))
    assert [done.tokens for done in drafted] == [done.tokens for done in plain]
    assert sum(done.passes for done in drafted) < 0.95 * sum(done.passes for done in plain)


def test_drafts_from_a_separate_pass_and_another_seed_keep_the_distribution():
    both = drawn(model.Autoregressive()), drawn(model.Speculative(span=4), model.UniformNoise(), 1)
    counts = [collections.Counter(tuple(done.tokens) for done in each) for each in both]
    common = [answer for answer, n in (counts[0] + counts[1]).items() if n >= 10]
    assert counts[0] != counts[1]
    assert stats.chi2_contingency([[each[x] for x in common] for each in counts]).pvalue > 1e-3


@pytest.mark.parametrize("queries", [1, 3])
@pytest.mark.parametrize("lengths", [(0, 0), (5, 130), (599, 520)])
def test_a_cache_that_is_read_in_blocks_gives_plain_attention(queries, lengths):
    rng = np.random.default_rng(0)
    q = np.float32(rng.normal(size=(2, queries, 4, 8)))
    own, cache = (np.float32(rng.normal(size=(2, 2, n, 2, 8))) for n in (queries, 600))
    cache = attention.Keys(*cache, np.arange(600) < np.array(lengths)[:, None, None])
    found = jax.jit(attention.attend_in_blocks)(q, cache, [attention.Keys(*own)])
    expected = jax.jit(attention.attend_plain)(q, [attention.Keys(*own), cache])
    np.testing.assert_allclose(found, expected, atol=1e-5)
