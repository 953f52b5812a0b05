"""The estimator of reinforcement learning, against the exact gradient and against the engine."""

import collections
import dataclasses
import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import scipy.stats
from helpers import MASKED, small_config
from hypothesis import given
from hypothesis import strategies as st
from jax.flatten_util import ravel_pytree

from diffcanvas import model, training
from diffcanvas.common.errors import UserError
from diffcanvas.model.engine.driver import Driver, decoder_for
from diffcanvas.model.engine.engine import Engine
from diffcanvas.model.engine.requests import Completion, Request
from diffcanvas.model.networks.transformer.config import AUTOREGRESSIVE
from diffcanvas.model.objectives import policy_gradient
from diffcanvas.model.objectives.objective import Part
from diffcanvas.model.ops.draw import Choice
from diffcanvas.model.samplers import Belief, View
from diffcanvas.model.samplers.recorder import Draws, Recorder, can_record
from diffcanvas.training.rl import attempts
from diffcanvas.training.rl.groups import Groups
from diffcanvas.training.rl.replays import Sizes, replay_of

# Three tokens, of which 0 stops an answer, and a canvas of three positions.
STOP, MASK, SIZE = 0, 3, 3
PROMPT = np.array([1, 2], np.int32)
TINY = model.Gemma(config=small_config(num_embed=3, attention_types="G", **AUTOREGRESSIVE))
CANVASES = list(itertools.product(range(4), repeat=SIZE))
SAMPLERS = [
    model.Margin(steps=3, sure=0.6),
    model.Margin(steps=2),
    model.Confidence(threshold=0.4),
    model.Confidence(threshold=0.25, joint=True),
    model.Confidence(threshold=0.5, from_the_left=False, joint=True),
    model.Confidence(threshold=0.5, steps=2),
    model.MostConfident(threshold=0.5),
    model.MostConfident(by_entropy=True),
]


def random_weights(backbone, scale):
    rng, shapes = np.random.default_rng(0), jax.eval_shape(backbone.init, jax.random.key(0))
    return jax.tree.map(lambda x: jnp.float32(rng.normal(0, scale, x.shape)), shapes)


PARAMS = random_weights(TINY, 0.4)


def every_log_prob(params):
    """`[2, canvas, position, token]`: the denoiser's for each canvas, and the encoder's."""
    canvases, count = jnp.array(CANVASES), jnp.full(len(CANVASES), len(PROMPT))
    text = jnp.hstack([jnp.tile(PROMPT, (len(canvases), 1)), canvases])
    encoded, cache = TINY.encode(params, text, count)
    denoised = TINY.denoise(params, canvases, cache, ()).hidden
    hidden = jnp.stack([denoised, encoded[:, len(PROMPT) - 1 : -1]])
    return jax.nn.log_softmax(TINY.readout(params).logits(hidden))


@functools.cache
def probabilities():
    return np.exp(jax.jit(every_log_prob)(PARAMS))


def finished(tokens, steps):
    stop = tokens.index(STOP) if STOP in tokens else None
    return Completion(0, tokens=list(tokens[:stop]), canvases=1, steps=steps)


def histories(sampler):
    """Yields every sequence of draws at all masks, as an attempt and the entries that it took."""
    recorder, (probs, _) = Recorder(sampler, SIZE), probabilities()

    @jax.jit
    def move(step, canvas, drawn, own, memory):
        top_probs, top_tokens = jax.lax.top_k(own, recorder.ranks)
        belief = Belief(drawn, -(own * jnp.log(own)).sum(1), top_tokens, top_probs, None)
        choice, masks = Choice(drawn, own[jnp.arange(SIZE), drawn]), jnp.full(SIZE, MASK)
        free = jnp.ones(SIZE, bool)
        view = View(step, canvas, free, belief, None, (), masks, None, None, (STOP,), choice)
        return recorder.move(view, memory)

    def grow(step, canvas, memory, taken):
        index = CANVASES.index(tuple(canvas))
        for drawn in itertools.product(*(range(3) if x == MASK else [0] for x in canvas)):
            after = jax.device_get(move(step, canvas, np.array(drawn), probs[index], memory))
            now = taken + [(0, index, i, x) for i, x in enumerate(drawn) if canvas[i] == MASK]
            if after.done or step + 1 == recorder.steps:
                done = finished(after.answer.tolist(), step + 1)
                yield attempts.of_canvases([(done, after.memory[0])]), now
            else:
                yield from grow(step + 1, after.canvas, after.memory, now)

    first = np.full(SIZE, MASK, np.int32)
    return list(grow(0, first, recorder.start(first, ()), []))


def token_histories():
    for tokens in itertools.product(range(3), repeat=SIZE):
        taken = [(1, CANVASES.index(tokens), i, x) for i, x in enumerate(tokens)]
        done = finished(tokens, 1)
        done.stop_token = STOP if STOP in tokens else None
        yield attempts.of_tokens(done, np.array([[probabilities()[x]] for x in taken])), taken


@jax.jit
def exact_gradient(counts, rewards):
    def expected(params):
        return jnp.exp(counts @ every_log_prob(params).ravel()) @ rewards

    return ravel_pytree(jax.grad(expected)(PARAMS))[0]


@functools.partial(jax.jit, static_argnums=1)
def estimated_gradient(replay, parts=1):
    def loss(params):
        each = (Part({"replay": replay}, i, parts) for i in range(parts))
        return sum(policy_gradient.losses(TINY, params, x)["policy"] for x in each) / parts

    return -ravel_pytree(jax.grad(loss)(PARAMS))[0]


@pytest.mark.parametrize("sampler", [*SAMPLERS, None], ids=str)
def test_the_estimator_s_expectation_is_the_gradient_of_the_expected_reward(sampler):
    """`None` stands for `Autoregressive`, and for `Speculative`, which draws the same text."""
    found, most = histories(sampler) if sampler else list(token_histories()), 3**6
    counts, rewards = np.zeros((most, *probabilities().shape), np.float32), np.zeros(most)
    for i, (attempt, taken) in enumerate(found):
        np.add.at(counts[i], tuple(np.transpose(taken)), 1)
        answer = np.random.default_rng([7, *attempt.completion.tokens]).random()
        rewards[i] = answer - 0.3 * attempt.completion.passes
    counts = counts.reshape(most, -1)
    chances = np.exp(counts @ np.log(probabilities()).ravel()) * (np.arange(most) < len(found))
    assert chances.sum() == pytest.approx(1, abs=1e-5)

    # On average over the others in its group, an attempt's advantage is this.
    advantages = rewards - chances @ rewards
    padded = [attempt for attempt, _ in found] + [found[0][0]] * (most - len(found))
    sizes = Sizes(1, most, len(PROMPT), SIZE, SIZE, SIZE if sampler else None)
    weights, rng = (chances * advantages)[None], np.random.default_rng(0)
    estimate = estimated_gradient(replay_of([PROMPT], padded, weights, sizes, rng))
    exact = exact_gradient(counts, rewards)
    assert np.linalg.norm(exact) > 0.01
    assert np.linalg.norm(estimate - exact) < 1e-4 * np.linalg.norm(exact)


def test_the_enumeration_covers_every_sampler_that_is_accepted():
    kinds = (getattr(model.samplers, name) for name in model.samplers.__all__)
    every = [kind() for kind in kinds if dataclasses.is_dataclass(kind)]
    accepted = {type(each) for each in every if can_record(each)}
    assert accepted == set(map(type, SAMPLERS))


def drawn(backbone, params, sampler, prompts, count, max_tokens, slots=4, **options):
    noise = model.MaskingNoise(mask_token=backbone.mask_token or 4)
    sizes = {"canvas_size": SIZE, "max_tokens": max_tokens, "stop_tokens": (STOP,)}
    if not isinstance(sampler, model.Autoregressive):
        sampler = Recorder(sampler, SIZE)
    decoder = decoder_for(backbone, sampler, noise=noise, steerable=True, **sizes)
    options |= {"slots": slots, "buckets": (4,), "widths": (), "reuses_prompt": True}
    requests = [
        Request(np.array(prompt, np.int32), temperature=1.0, draw=i, recorded=True)
        for prompt in prompts
        for i in range(count)
    ]
    return attempts.draw(Driver(Engine(decoder, params, **options), params), requests)


def test_the_engine_draws_each_answer_as_often_as_the_enumeration_says():
    def outcome(attempt):
        return *attempt.completion.tokens, attempt.completion.passes

    sampler, expected = model.Confidence(threshold=0.5), collections.Counter()
    for attempt, taken in histories(sampler):
        expected[outcome(attempt)] += np.prod([probabilities()[x] for x in taken], dtype=float)
    found = drawn(TINY, PARAMS, sampler, [PROMPT], 2000, SIZE, slots=64)
    counts = collections.Counter(map(outcome, found))
    assert counts.keys() <= expected.keys()
    chances = np.array(list(expected.values()))
    seen = [counts[key] for key in expected]
    assert scipy.stats.chisquare(seen, 2000 * chances / chances.sum()).pvalue > 0.001


ADAPTED = model.Gemma(config=small_config(num_embed=12, **AUTOREGRESSIVE))
FROM_SCRATCH = model.Gemma(config=small_config(num_embed=12), self_conditioning=False)


@pytest.mark.parametrize(
    ("backbone", "sampler"),
    [
        (ADAPTED, model.Confidence(threshold=0.1, joint=True)),
        (ADAPTED, model.Speculative(threshold=0, span=3)),
        (FROM_SCRATCH, model.Margin(steps=2)),
        pytest.param(FROM_SCRATCH, model.Autoregressive(), marks=pytest.mark.slow),
    ],
    ids=["adapted", "speculative", "from scratch", "encoder"],
)
def test_replayed_log_probabilities_equal_the_sampler_s(backbone, sampler):
    params, prompts = random_weights(backbone, 0.3), [[5, 6, 7], [5, 6, 8, 9, 9]]
    found = drawn(backbone, params, sampler, prompts, 12, 8, shared_prefix=(5, 6))
    assert {x.completion.stopped for x in found} == {True, False}
    passes = None if isinstance(sampler, model.Autoregressive) else 9
    sizes, rng = Sizes(2, 12, 7, 9, SIZE, passes), np.random.default_rng(0)
    replay = replay_of(list(map(np.array, prompts)), found, np.ones((2, 12)), sizes, rng)
    replayed = jax.jit(policy_gradient.log_probs, static_argnums=0)(backbone, params, replay)
    np.testing.assert_allclose(replayed, replay.log_prob, atol=1e-4)
    scored = replay.scored.sum((2, 3)).ravel()
    assert all(scored >= [len(x.completion.tokens) + x.completion.stopped for x in found])


def of_passes(count):
    """Pass `i` has drawn the token `i`."""
    tokens = np.arange(count)[:, None].repeat(SIZE, 1) % 3
    draws = Draws(tokens * 0 + MASK, tokens, np.ones(tokens.shape), np.ones(tokens.shape, bool))
    return attempts.of_canvases([(Completion(0, steps=count, canvases=1), draws)])


def test_a_sample_of_the_passes_gives_each_one_its_weight_on_average():
    sizes, rng = Sizes(1, 3000, 2, SIZE, SIZE, passes=2), np.random.default_rng(0)
    replay = replay_of([PROMPT], [of_passes(3)] * 3000, np.ones((1, 3000)), sizes, rng)
    totals = np.bincount(replay.token[..., 0].ravel(), replay.weight.ravel())
    np.testing.assert_allclose(totals / 3000, 1, atol=0.04)


def test_microbatches_give_the_whole_batch_s_gradient():
    found, weights = [of_passes(n) for n in (1, 2, 3, 2)], np.array([[1, -1], [0.5, 2]])
    sizes, rng = Sizes(2, 2, 2, SIZE, SIZE, passes=3), np.random.default_rng(0)
    replay = replay_of([PROMPT, PROMPT[:1]], found, weights, sizes, rng)
    np.testing.assert_allclose(estimated_gradient(replay, 2), estimated_gradient(replay), atol=1e-4)


def groups_of(rewards, passes=None, **settings):
    own = training.Reinforcement(sampler=model.Margin(), group=len(rewards), **settings)
    return Groups.of([of_passes(n) for n in passes or [1] * len(rewards)], rewards, own)


def test_an_advantage_is_the_charged_reward_less_the_mean_of_the_others():
    groups = groups_of([1.0, 1.0, 0.0], passes=[1, 3, 2], pass_cost=0.1)
    np.testing.assert_allclose(groups.advantages, [[0.65, 0.35, -1]])
    assert groups.best == [0]
    assert groups.figures["metrics/reward"] == pytest.approx(2 / 3)


def test_equal_rewards_teach_nothing_and_a_wrong_answer_is_not_imitated():
    assert not groups_of([0.1] * 7).advantages.any()
    assert groups_of([0.1] * 7).figures["metrics/groups_without_signal"] == 1
    assert groups_of([0.0, 0.0, None]).best == [None]


@given(st.lists(st.floats(-9, 9), min_size=1, max_size=5))
def test_an_unfinished_answer_earns_nothing_and_beats_no_other(rewards):
    groups = groups_of([None, *rewards])
    assert groups.rewards[0, 0] == min(0, *rewards)
    assert groups.advantages[0, 0] <= 0
    assert groups.best != [0]


@pytest.mark.parametrize(("floor", "bonus"), [(0.4, 0), (0.6, 0.3)])
def test_surprisal_earns_a_bonus_only_under_the_entropy_floor(floor, bonus):
    sure, unsure = of_passes(1), of_passes(1)
    unsure.draws.prob[:] = np.exp(-1)
    own = training.Reinforcement(sampler=model.Margin(), group=2, entropy_floor=floor)
    groups = Groups.of([sure, unsure], [1.0, 1.0], own)
    assert groups.entropy == pytest.approx(0.5)
    np.testing.assert_allclose(groups.advantages, [[-bonus, bonus]])


def test_an_unfinished_attempt_earns_no_bonus():
    sure, unsure = of_passes(1), of_passes(1)
    unsure.draws.prob[:] = 0.1
    own = training.Reinforcement(sampler=model.Margin(), group=2, entropy_floor=9.0)
    assert not Groups.of([sure, unsure], [0.0, None], own).advantages.any()


def test_muon_stands_still_in_a_step_without_signal():
    muon = training.skip_zero_gradients(optax.contrib.muon(0.1))
    weights = gradient = {"w": jnp.eye(2)}
    moved, state = muon.update(gradient, muon.init(weights), weights)
    assert moved["w"][0, 0] < -0.05
    assert not muon.update({"w": jnp.zeros((2, 2))}, state, weights)[0]["w"].any()


class Impatient(model.Margin):
    def move(self, view, memory):
        return super().move(view, memory)._replace(done=True)


@pytest.mark.parametrize(
    ("backbone", "sampler", "message"),
    [
        (ADAPTED, model.Confidence(trial=0.3), "replay Confidence with a trial"),
        (ADAPTED, model.EntropyBound(), "replay EntropyBound"),
        (FROM_SCRATCH, model.DDIM(), "replay DDIM"),
        (FROM_SCRATCH, Impatient(), "replay Impatient"),
        (FROM_SCRATCH, model.Search(), "replay Search"),
        (model.Gemma(config=small_config()), model.Margin(), "Gemma, whose self-conditioning"),
        (
            dataclasses.replace(FROM_SCRATCH, recurrence=model.Recurrence()),
            model.Margin(),
            "Recurr",
        ),
        ("llada", model.MostConfident(), "replay a Bidirectional model"),
        ("sdar", model.MostConfident(), "replay a BlockCausal model"),
    ],
    ids=lambda x: x if isinstance(x, str) else "",
)
def test_what_cannot_be_replayed_is_refused_by_name(backbone, sampler, message):
    if isinstance(backbone, str):
        backbone = model.pretrained_backbone(str(MASKED / backbone))
    with pytest.raises(UserError, match=message):
        policy_gradient.check_replayable(backbone, sampler)
