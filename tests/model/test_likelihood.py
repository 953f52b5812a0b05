"""Likelihoods and the pretraining loss, against slow and obvious versions."""

import functools
import itertools
import pickle

import jax
import numpy as np
import pytest
from helpers import DECODERS, small_config, tokens
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import log_softmax, logsumexp

from diffcanvas import model
from diffcanvas.common.errors import UserError
from diffcanvas.data.documents.packing import blank_batch
from diffcanvas.model.backbone import Cache
from diffcanvas.model.likelihood import Likelihoods, LogLikelihood, Span
from diffcanvas.model.likelihood.exact import trees_of
from diffcanvas.model.networks.transformer.config import AUTOREGRESSIVE
from diffcanvas.model.objectives.objective import Part

SHIFTED = model.Gemma(config=small_config(**AUTOREGRESSIVE))
PLAIN = model.Gemma(config=small_config())
LEARNED = model.Gemma(
    config=small_config(attention_types="G"),
    positions=model.LearnedPositions(context=32, canvas_size=4),
)


@functools.cache
def weights(backbone):
    rng, shapes = np.random.default_rng(0), jax.eval_shape(backbone.init, jax.random.key(0))
    return jax.tree.map(lambda x: np.float32(rng.normal(0, 0.5, x.shape)), shapes)


def noise_of(backbone):
    return model.MaskingNoise(mask_token=backbone.mask_token or 4)


def likelihoods(backbone, size=4, params=None, **options):
    options = {"noise": noise_of(backbone), "canvas_size": size} | options
    return Likelihoods(backbone, lambda: params or weights(backbone), **options)


@functools.partial(jax.jit, static_argnums=0)
def _logits(backbone, params, text, length, canvas):
    hidden, cache = backbone.encode(params, text[None], length[None])
    state, readout = backbone.start(1, len(canvas)), backbone.readout(params)
    denoised = backbone.denoise(params, canvas[None], Cache(length[None], cache.layers), state)
    return readout.logits(hidden[0]), readout.logits(denoised.hidden[0])


def log_probs(backbone, context, canvas=(0,) * 4):
    """The encoder's for each token of the context, and the denoiser's for the canvas."""
    text = np.pad(np.int32(context), (0, 24 - len(context)))
    found = _logits(backbone, weights(backbone), text, np.int32(len(context)), np.int32(canvas))
    return [log_softmax(np.float64(x), -1) for x in found]


def in_each_order(backbone, context, clean):
    """The log-probability of writing `clean` one token a pass, for every order of doing so."""
    totals = []
    for order in itertools.permutations(range(len(clean))):
        canvas, total = [noise_of(backbone).mask_token] * 4, 0.0
        for place in order:
            total += log_probs(backbone, context, canvas)[1][place, clean[place]]
            canvas[place] = clean[place]
        totals.append(total)
    return np.array(totals)


@pytest.mark.parametrize("name", ["llama", "gemma4_experts"])
def test_the_exact_likelihood_follows_from_the_logits_of_transformers(name):
    loaded, expected = (
        model.from_pretrained(DECODERS / name),
        np.load(DECODERS / name / "expected.npz"),
    )
    spans = [Span(expected["tokens"][:stop], given) for given, stop in ((1, 20), (19, 20), (3, 9))]
    found = likelihoods(loaded.backbone, params=loaded.params).of(spans)
    for span, each in zip(spans, found, strict=True):
        logits = expected["logits"][span.given - 1 : len(span.tokens) - 1]
        own = np.take_along_axis(log_softmax(logits, -1), span.targets[:, None], 1)
        assert each == pytest.approx(own.sum(), abs=1e-3)
        assert (each.kind, each.standard_error, each.tokens) == ("exact", 0, len(own))


@pytest.mark.parametrize("backbone", [PLAIN, LEARNED])
def test_a_span_s_figures_do_not_depend_on_those_that_share_its_row(backbone):
    context = tokens(0, 9)
    texts = [
        np.r_[context[:n], tokens(seed, 1 + seed % 9)] for n in (1, 5, 9) for seed in range(12)
    ]
    spans = [Span(text, 1 + i % len(text)) for i, text in enumerate([*texts, texts[3]])]
    for span, found in zip(spans, likelihoods(backbone).of_tokens(spans, 3), strict=True):
        expected = log_probs(backbone, span.tokens)[0][span.given - 1 : len(span.tokens) - 1]
        own = np.take_along_axis(expected, span.targets[:, None], 1)[:, 0]
        np.testing.assert_allclose(found.log_probs, own, atol=1e-4)
        np.testing.assert_array_equal(found.top_tokens, np.argsort(-expected)[:, :3])
        np.testing.assert_array_equal(found.is_likeliest, expected.argmax(1) == span.targets)


def test_a_vocabulary_of_several_pieces_gives_the_same_figures():
    backbone = model.Gemma(config=small_config(num_embed=4500, attention_types="G"))
    text = np.r_[tokens(0, 8, high=4500), 4499, 2048]
    (found,) = likelihoods(backbone).of_tokens([Span(text, 1)], 2)
    expected = log_probs(backbone, text)[0][:9]
    np.testing.assert_allclose(found.log_probs, expected[range(9), text[1:]], atol=1e-4)
    np.testing.assert_allclose(found.top_log_probs, -np.sort(-expected)[:, :2], atol=1e-4)
    np.testing.assert_array_equal(found.top_tokens[:, 0], expected.argmax(1))


@given(st.lists(st.lists(st.integers(0, 2), min_size=1, max_size=6), min_size=1, max_size=12))
def test_in_a_tree_each_token_sees_its_own_sequence_and_no_prefix_is_stored_twice(sequences):
    given = dict(enumerate(map(np.array, sequences)))
    for tree in (trees := trees_of(given, 8)):
        for key, path in tree.paths.items():
            assert tree.tokens[path].tolist() == sequences[key]
            for depth, node in enumerate(path):
                seen = [i for i in range(node + 1) if node < tree.ends[i]]
                assert (seen, tree.depths[node]) == (path[: depth + 1].tolist(), depth)
    assert sorted(key for tree in trees for key in tree.paths) == list(given)
    prefixes = {tuple(each[: n + 1]) for each in sequences for n in range(len(each))}
    assert [tree.size for tree in trees_of(given, 99)] == [len(prefixes)]


@pytest.mark.parametrize("backbone", [SHIFTED, PLAIN])
def test_the_bound_is_the_mean_over_all_orders_and_lies_under_the_likelihood(backbone):
    text = tokens(1, 10)  # A context of 3, a whole canvas, and a canvas of 3.
    orders = [in_each_order(backbone, text[:at], text[at : at + 4]) for at in (3, 7)]
    (found,) = likelihoods(backbone).of([Span(text, 3)], "bound")
    assert found == pytest.approx(sum(each.mean() for each in orders), abs=1e-3)
    assert (found.kind, found.standard_error) == ("bound", 0)
    assert found < sum(logsumexp(each, b=1 / len(each)) for each in orders) - 0.01

    scorer, others = likelihoods(backbone), [Span(tokens(2, 5), 2), Span(text, 10)]
    drawn = [scorer.of([Span(text, 3)], "bound", draws=4, seed=seed)[0] for seed in range(300)]
    assert np.mean(drawn) == pytest.approx(found, abs=3 * np.std(drawn) / 300**0.5)
    claimed = np.mean([each.standard_error**2 for each in drawn]) ** 0.5
    assert claimed == pytest.approx(np.std(drawn), rel=0.15)
    *_, empty, among_others = scorer.of([*others, Span(text, 3)], "bound", draws=4)
    assert (empty, among_others) == (0, pytest.approx(drawn[0], abs=1e-4))


def test_a_bound_knows_what_greedy_denoising_would_write():
    context, canvas = tokens(0, 3), [4] * 4
    for place in range(3):
        canvas[place] = log_probs(PLAIN, context, canvas)[1][place].argmax()
    spans = [Span(np.r_[context, canvas[:2], last], 3) for last in (canvas[2], canvas[2] ^ 1)]
    assert [each.is_greedy for each in likelihoods(PLAIN).of(spans, "bound")] == [True, False]


def test_a_likelihood_that_the_model_lacks_is_refused():
    with pytest.raises(UserError, match="masking noise, and this model has UniformNoise"):
        likelihoods(PLAIN, noise=model.UniformNoise()).kind("bound")
    with pytest.raises(UserError, match="encoder was not trained"):
        likelihoods(PLAIN, trained_encoder=False).kind("exact")
    with pytest.raises(UserError, match="must be even"):
        likelihoods(PLAIN).kind("bound", 3)
    assert likelihoods(PLAIN, trained_encoder=False).kind() == "bound"


def test_a_result_is_a_float_that_keeps_its_kind():
    found = pickle.loads(pickle.dumps(LogLikelihood(-1.5, "bound", 0.25)))
    assert (str(found), found + 1) == ("-1.5", -0.5)
    assert repr(found) == "LogLikelihood(-1.5, kind='bound', standard_error=0.25)"


@pytest.mark.parametrize("size", [1, 4])
def test_the_pretraining_loss_is_the_bound_of_each_document_by_itself(size):
    documents = [np.r_[tokens(0, 6), 1, 1], np.r_[tokens(1, 3), 1]]  # The first has a fill token.
    batch = blank_batch(512, 12, size)
    batch["prompt"][:], batch["canvas"][..., 0] = 2, np.concatenate(documents)
    batch["document"][:, 8:], batch["text_mask"][:, 7] = 1, False
    objective = model.Elbo(noise=noise_of(SHIFTED), canvas_size=size)

    @functools.partial(jax.jit, static_argnums=1)
    def losses(index, count):
        part = Part(jax.tree.map(jax.numpy.asarray, batch), index, count, jax.random.key(0))
        return objective(SHIFTED, jax.device_put(weights(SHIFTED)), part, jax.random.key(1), ())[0]

    found, scorer = losses(0, 1), likelihoods(SHIFTED, size)
    spans = [Span(np.r_[2, each], 1) for each in documents]
    bound = -sum(scorer.of(spans, "bound")) / 11
    assert found["canvas"] == pytest.approx(bound, rel=1e-5 if size == 1 else 0.01)
    exact = -sum(scorer.of([spans[0]._replace(tokens=spans[0].tokens[:-1]), spans[1]])) / 11
    assert found["encoder"] == pytest.approx(exact, rel=1e-5)
    halves = [float(losses(index, 2)["canvas"]) for index in range(2)]
    assert np.mean(halves) == pytest.approx(float(found["canvas"]), rel=1e-5)
