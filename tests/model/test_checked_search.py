"""`CheckedSearch`, on models that are tables from a canvas to each position's probabilities."""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from diffcanvas import model
from diffcanvas.model.samplers import Belief, View

MASK, SIZE = 4, 3  # The tokens are 0 to 3.


@functools.partial(jax.jit, static_argnums=0)
def passes(search, table):
    """Each pass's canvas, incoming state, answer and verdict. The state counts passes.

    Two stacked tables are the model with its prompt and without.
    """

    def one(carry, step):
        canvas, state, memory = carry
        own = table[search.is_prompt_hidden(memory).astype(int)] if search.hides_prompt else table
        probs, tokens = jax.lax.top_k(jnp.pad(own[*canvas], ((0, 0), (0, 4))), search.ranks)
        seen = View(
            step=step,
            canvas=canvas,
            free=jnp.ones(SIZE, bool),
            belief=Belief(None, None, tokens, probs, None),
            doubt=-jnp.inf,
            state=state + 1,
            noise=jnp.full(SIZE, MASK),
            alphabet=MASK,
            key=jax.random.key(step),
        )
        move = search.move(seen, memory)
        return (move.canvas, move.state, move.memory), (canvas, state, move.answer, move.done)

    start = jnp.full(SIZE, MASK), jnp.int32(0)
    return jax.lax.scan(one, (*start, search.start(*start)), jnp.arange(search.steps))[1]


def log_pseudo_likelihood(table, answer):
    answer = np.array(answer)
    asked = [np.where(answer == token, MASK, answer) for token in answer]
    return sum(np.log(table[*asked[i], i, token]) for i, token in enumerate(answer))


@settings(max_examples=20)
@given(st.integers(0, 2**32))
def test_given_passes_enough_it_finds_the_answer_of_the_highest_pseudo_likelihood(seed):
    table = np.random.default_rng(seed).dirichlet(np.ones(MASK), (*[MASK + 1] * SIZE, SIZE))
    _, _, answers, done = passes(model.CheckedSearch(steps=220, sure=1.0, reveal=None), table)
    everything = itertools.product(range(MASK), repeat=SIZE)
    best = max(log_pseudo_likelihood(table, answer) for answer in everything)
    assert log_pseudo_likelihood(table, answers[-1]) == pytest.approx(best, abs=1e-4)
    assert not done.any()


@settings(max_examples=10)
@given(st.integers(0, 2**32))
def test_without_the_prompt_a_token_costs_what_it_falls_short_of_the_likeliest(seed):
    tables = np.random.default_rng(seed).dirichlet(np.ones(MASK), (2, *[MASK + 1] * SIZE, SIZE))

    def score(answer):
        asked = np.where(np.eye(SIZE), MASK, answer)
        probs = [tables[1, *asked[i], i] for i in range(SIZE)]
        shortfalls = [np.log(p[token] / p.max()) for p, token in zip(probs, answer, strict=True)]
        return log_pseudo_likelihood(tables[0], answer) + sum(shortfalls)

    search = model.CheckedSearch(steps=410, sure=1.0, reveal=None, hides_prompt=True)
    best = max(map(score, itertools.product(range(MASK), repeat=SIZE)))
    assert score(np.array(passes(search, tables)[2][-1])) == pytest.approx(best, abs=1e-4)


def model_with_a_false_step():
    """Writes a sign, then a result twice. It favours sign 0, though only sign 1 gives result 2."""
    table = np.full((*[MASK + 1] * SIZE, SIZE, MASK), 1e-4)
    table[..., 0, :2] = 0.55, 0.45
    table[..., 1:, 2] = 0.999
    table[0, MASK, MASK, 1:, 2:] = 0.01, 0.99
    return table


def test_it_rejects_a_false_step_that_the_model_would_copy_and_stops_at_a_sound_answer():
    search = model.CheckedSearch(steps=8, sure=0.4)
    canvases, states, answers, done = passes(search, model_with_a_false_step())
    last = done.argmax()
    assert canvases[: last + 1].tolist() == [
        [MASK, MASK, MASK],
        [MASK, 2, 2],
        [MASK, 2, 2],  # The check of [0, 2, 2].
        [0, MASK, MASK],
        [1, MASK, MASK],  # The check of [1, 2, 2] begins where the last one failed.
        [MASK, 2, 2],
    ]
    assert answers[: last + 1].tolist() == [[0, 2, 2]] * 5 + [[1, 2, 2]]
    assert states[: last + 1].tolist() == [0, 1, 0, 0, 0, 0]  # No check remembers its answer.


def test_a_check_is_dropped_once_it_cannot_beat_the_best():
    table = model_with_a_false_step()
    table[..., 0, :2] = 0.45, 0.55
    table[1, MASK, MASK, 1:, 2] = 0.5  # So the result is the first thing to check again.
    canvases, *_ = passes(model.CheckedSearch(steps=8, sure=0.4), table)
    assert canvases[3:5].tolist() == [[1, MASK, MASK], [0, MASK, MASK]]
    assert canvases[5].tolist() != [MASK, 2, 2]


def test_a_budget_that_ends_during_the_first_check_gives_the_answer_being_checked():
    tables = np.full((2, *[MASK + 1] * SIZE, SIZE, MASK), 1e-4)
    tables[0, ..., [0, 1, 2], [0, 1, 2]] = 0.9997
    tables[1, ..., 3] = 0.9997  # Without the prompt, the model would write another token.
    _, _, answers, _ = passes(model.CheckedSearch(steps=8, hides_prompt=True), tables)
    assert answers.tolist() == [[0, 1, 2]] * 8


def test_it_takes_no_verifier():
    with pytest.raises(ValueError, match="its own verifier"):
        model.CheckedSearch(verifier=jnp.all)
