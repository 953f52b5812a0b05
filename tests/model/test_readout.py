import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.stats

from diffcanvas.model.ops import readout as readout_lib
from diffcanvas.model.ops.readout import Readout, argmax
from diffcanvas.model.ops.softmax import summarize


@pytest.mark.parametrize("vocab", [50, 4096, 5003])
def test_a_belief_summarises_the_full_softmax(vocab):
    rng = np.random.default_rng(0)
    table, hidden = rng.normal(size=(vocab, 8)), rng.normal(size=(2, 5, 8))
    temperature = np.array([0.4, 1.0])
    probs = scipy.special.softmax(
        30 * np.tanh(hidden @ table.T / 30) / temperature[:, None, None], -1
    )
    belief = jax.jit(summarize, static_argnums=4)(
        Readout(table, None, 30.0), hidden, temperature, jax.random.split(jax.random.key(0)), 3
    )
    np.testing.assert_array_equal(belief.top_tokens, np.argsort(-probs)[..., :3])
    np.testing.assert_array_equal(argmax(Readout(table, None, 30.0), hidden), probs.argmax(-1))
    np.testing.assert_allclose(belief.top_probs, -np.sort(-probs)[..., :3], atol=1e-4)
    np.testing.assert_allclose(belief.entropy, scipy.stats.entropy(probs, axis=-1), atol=1e-4)
    np.testing.assert_allclose(belief.expected, probs @ table, atol=1e-4)


def test_samples_drawn_in_pieces_follow_the_softmax():
    chances = {3: 0.1, 7: 0.2, 900: 0.3, 2100: 0.15, 4999: 0.25}
    table = np.full((5000, 1), -40.0)
    table[list(chances), 0] = np.log(list(chances.values()))
    samples = jax.jit(summarize)(
        Readout(table, None, None),
        jnp.ones((1, 4000, 1)),
        jnp.ones(1),
        jax.random.split(jax.random.key(0), 1),
    ).sample
    found, counts = np.unique(samples, return_counts=True)
    assert found.tolist() == list(chances)
    np.testing.assert_allclose(counts / 4000, list(chances.values()), atol=0.025)


def test_a_restricted_readout_answers_in_the_listed_tokens():
    readout = Readout(jnp.eye(10), None, None).only([7, 2, 5])
    hidden = jnp.array([[[9.0, 0, 1, 0, 0, 3, 0, 2, 0, 0]]])
    belief = summarize(readout, hidden, jnp.ones(1), jax.random.split(jax.random.key(0), 1), 3)
    assert belief.top_tokens.ravel().tolist() == [5, 7, 2]


def test_skipping_padding_changes_no_loss_and_no_gradient(monkeypatch):
    monkeypatch.setattr(readout_lib, "_KEPT_LOGITS", 0)
    rng = np.random.default_rng(0)
    table, hidden = rng.normal(size=(2100, 4)), rng.normal(size=(3, 300, 4))
    targets, wanted = rng.integers(0, 2100, (3, 300)), rng.random((3, 300)) < 0.4

    def ours(table, hidden):
        return readout_lib.cross_entropy(Readout(table, None, None), hidden, targets, wanted)

    def plain(table, hidden):
        return wanted * (-jax.nn.log_softmax(hidden @ table.T) * np.eye(2100)[targets]).sum(-1)

    found, expected = (
        jax.jit(jax.value_and_grad(lambda *x, f=f: (f(*x) ** 2).mean(), (0, 1)))(table, hidden)
        for f in (ours, plain)
    )
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, 1e-4, 1e-5), found, expected)


def test_ranks_beyond_the_vocabulary_have_no_probability():
    readout = Readout(np.log(np.float32([[0.25], [0.75]])), None, None)
    keys = jax.random.split(jax.random.key(0), 1)
    belief = summarize(readout, np.ones((1, 1, 1), np.float32), np.ones(1), keys, 4)
    np.testing.assert_allclose(belief.top_probs[0, 0], [0.75, 0.25, 0, 0], atol=1e-6)
