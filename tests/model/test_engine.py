import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import compilations, small_config, tokens
from hypothesis import given
from hypothesis import strategies as st

from diffcanvas import model
from diffcanvas.evaluation.sweep import Sweep
from diffcanvas.evaluation.throughput import Limits
from diffcanvas.model.engine.driver import Driver
from diffcanvas.model.engine.engine import Engine
from diffcanvas.model.engine.prefill import Prefill
from diffcanvas.model.engine.requests import Request
from diffcanvas.model.engine.slots import Decoder
from diffcanvas.model.planning import programs

BACKBONE = model.Gemma(config=small_config(attention_types="L"))
DECODER = Decoder(
    backbone=BACKBONE,
    noise=model.UniformNoise(),
    sampler=model.EntropyBound(steps=3),
    canvas_size=4,
    num_canvases=3,
    stop_tokens=(1, 6, 7, 8, 9),
)
REQUESTS = [Request(np.r_[5, 6, 7, tokens(i, i)][i % 2 :]) for i in range(10)]


@functools.cache
def weights(seed=0):
    return jax.jit(BACKBONE.init)(jax.random.key(seed))


@functools.cache
def driver(slots, decoder=DECODER, **options):
    options = {"buckets": [12] if slots == 1 else [6, 12]} | options
    return Driver(Engine(decoder, weights(), slots=slots, **options), weights())


def in_pieces():
    return driver(4, buckets=(4,), longest=12, shared_prefix=(5, 6, 7))


def answers(done):
    return [(d.tokens, d.steps) for d in done]


def test_an_answer_does_not_depend_on_its_slot_its_neighbours_or_the_prefill():
    alone = answers(driver(1).generate(REQUESTS))
    assert len({steps for _, steps in alone}) > 1
    assert answers(driver(4).generate(REQUESTS)) == alone
    assert answers(driver(4).generate(REQUESTS[::-1]))[::-1] == alone
    assert answers(in_pieces().generate(REQUESTS)) == alone
    assert answers(driver(4).generate([dataclasses.replace(r, seed=1) for r in REQUESTS])) != alone


def test_nothing_compiles_once_it_is_prepared():
    in_pieces().engine.prepare()
    with compilations() as events:
        in_pieces().generate(REQUESTS, arrivals=np.linspace(0, 0.01, 10))
        assert events == []
        jax.jit(lambda x: x + 1)(1)
        assert events


def test_the_weights_are_an_argument_even_for_a_cached_prefix():
    other = answers(Driver(driver(1).engine, weights(1)).generate(REQUESTS))
    assert other != answers(in_pieces().generate(REQUESTS))
    assert other == answers(Driver(in_pieces().engine, weights(1)).generate(REQUESTS))


@given(
    st.lists(st.tuples(st.sampled_from(["submit", "submit", "cancel", "step"]), st.integers(0, 9)))
)
def test_requests_may_come_and_go_at_any_time_and_tokens_only_grow(actions):
    engine, expected = in_pieces().engine, [d.tokens for d in driver(1).generate(REQUESTS)]
    engine.prepare()
    asked, seen = {}, {}

    def step(passes):
        for done, is_last, *_ in engine.step(weights(), passes):
            assert done.tokens[: len(before := seen.get(done.index, []))] == before
            seen[done.index] = done.tokens
            assert done.index in asked
            if is_last:
                assert done.tokens == expected[asked.pop(done.index)]

    for action, number in actions:
        if action == "submit":
            asked[engine.submit(REQUESTS[number])] = number
        elif action == "cancel":
            engine.cancel(ticket := [*asked, -1][number % (len(asked) + 1)])
            asked.pop(ticket, None)
        else:
            for _ in range(number):
                step(1 + number % 3)
        assert engine.load == len(asked)
    while engine.load:
        step(9)
    assert not asked


def test_a_limit_and_a_stop_condition_end_an_answer_and_ignore_eos_does_not():
    whole = driver(1).generate([dataclasses.replace(r, ignore_eos=True) for r in REQUESTS])
    assert {len(done.tokens) for done in whole} == {12}
    short = [{"max_tokens": 5}, {"ends": lambda tokens: len(tokens) > 5}]
    asked = [dataclasses.replace(REQUESTS[0], ignore_eos=True, **each) for each in short]
    found = [(done.tokens, done.stopped) for done in driver(1).generate(asked)]
    assert found == [(whole[0].tokens[:5], False), (whole[0].tokens[:6], True)]


@dataclasses.dataclass(frozen=True)
class Waiting(model.Sampler):
    """Takes a random number of passes, and its answer depends on every one."""

    ranks, masking, steps = 1, None, 3000

    def start(self, canvas, state):
        return canvas

    def move(self, view, memory):
        answer = (memory + view.belief.sample) % 40
        return model.Move(answer, answer, jax.random.uniform(view.key) < 2e-3, answer, view.state)


@dataclasses.dataclass(frozen=True)
class Blinking(model.Sampler):
    """Hides the prompt in its second pass, and answers with the last pass's entropies."""

    ranks, masking, hides_prompt = 1, None, True
    steps: int

    def start(self, canvas, state):
        return jnp.int32(0)

    def is_prompt_hidden(self, memory):
        return memory == 1

    def move(self, view, memory):
        blank = jax.tree.map(jnp.zeros_like, view.state)
        answer = (100 * view.belief.entropy).astype(jnp.int32)
        return model.Move(view.canvas, answer, False, memory + 1, blank)


def test_a_sampler_can_hide_all_but_the_bos_for_one_pass():
    requests = [Request(np.r_[2, tokens(i, 4)]) for i in range(4)] + [Request(np.r_[2])]

    def after(steps):
        fields = {"noise": model.MaskingNoise(), "num_canvases": 1, "stop_tokens": ()}
        decoder = dataclasses.replace(DECODER, sampler=Blinking(steps), **fields)
        return [done.tokens for done in driver(1, decoder).generate(requests)]

    seeing = after(1)
    assert len(set(map(tuple, seeing))) > 1
    assert after(2) == [seeing[-1]] * 5
    assert after(3) == seeing
    with pytest.raises(ValueError, match="answers of one canvas"):
        dataclasses.replace(DECODER, sampler=Blinking(1))


def test_the_batch_shrinks_around_the_last_requests_and_their_answers_stay_the_same():
    decoder = dataclasses.replace(DECODER, sampler=Waiting(), num_canvases=1)
    shrinking, fixed = (driver(4, decoder, buckets=(12,), widths=x) for x in (None, ()))
    assert answers(shrinking.generate(REQUESTS[:6])) == answers(fixed.generate(REQUESTS[:6]))
    assert (shrinking.engine._width, fixed.engine._width) == (1, 4)


@given(st.sets(st.integers(1, 40), min_size=1, max_size=3), st.integers(1, 100))
def test_the_pieces_of_a_prompt_hold_it_and_fit_the_cache(buckets, length):
    prefill = Prefill(buckets, 100, ())
    pieces = prefill._pieces(np.arange(length))
    assert np.hstack([row[0, : count[0]] for row, count in pieces]).tolist() == list(range(length))
    assert {row.shape[1] for row, _ in pieces} <= buckets
    assert sum(row.shape[1] for row, _ in pieces) <= prefill.padded


def test_answer_tokens_limit_what_is_written():
    decoder = dataclasses.replace(DECODER, num_canvases=1, answer_tokens=(20, 21))
    assert {t for d in driver(1, decoder).generate(REQUESTS) for t in d.tokens} == {20, 21}


def test_a_sampler_for_the_other_noise_is_refused():
    with pytest.raises(ValueError, match=r"Margin.*UniformNoise"):
        dataclasses.replace(DECODER, sampler=model.Margin())


class PassClock:
    """Time stands still but for sleeping, and 0.1 s for each denoising pass."""

    now = 0.0

    def monotonic(self):
        return self.now

    def sleep(self, seconds):
        self.now += seconds


@pytest.fixture
def on_a_fake_clock(monkeypatch):
    clock, denoise = PassClock(), Engine._denoise

    def one_timed_pass(engine, passes):
        clock.sleep(0.1)
        return denoise(engine, 1)

    ticking = driver(1, dataclasses.replace(DECODER, num_canvases=2, stop_tokens=()))
    ticking.engine.prepare()
    monkeypatch.setattr(Engine, "_denoise", one_timed_pass)
    return ticking, clock


def test_time_in_the_queue_counts(on_a_fake_clock):
    ticking, clock = on_a_fake_clock
    done = ticking.generate(REQUESTS[:3], arrivals=[0.0, 0.1, 2.0], clock=clock)
    times = [(d.arrival, d.first_canvas, d.end) for d in done]
    np.testing.assert_allclose(times, [(0, 0.3, 0.6), (0.1, 0.9, 1.2), (2.0, 2.3, 2.6)])


def test_a_sweep_point_equals_a_hand_calculation(on_a_fake_clock):
    ticking, clock = on_a_fake_clock
    sweep = Sweep(concurrency=[1], requests=4, limits=Limits(ttft_ms=301, time_per_token_ms=76))
    point = sweep.measure(
        ticking, REQUESTS, lambda picks, done: [True, False, False, False], 1, clock=clock
    )
    # Each of the four requests makes 8 tokens in 6 passes, with its first canvas after 3.
    expected = {
        "output_tokens_per_second": 32 / 2.4,
        "tokens_per_forward": 8 / 7,  # The encoder reads the first canvas.
        "ttft_p99_ms": 300,
        "latency_p50_ms": 600,
        "time_per_token_p50_ms": 75,
        "tpot_p50_ms": (600 - 300) / (8 - 1),
        "goodput": 4 / 2.4,
        "correct_goodput": 1 / 2.4,
        "accuracy": 0.25,
    }
    assert {name: point[name]["median"] for name in expected} == pytest.approx(expected)


def test_a_plan_is_plain_data_and_its_executor_refuses_anything_else():
    def repeated(x):
        return jax.lax.scan(lambda y, _: (y @ x, None), x, length=5)[0]

    shape = programs.Specialization(1, 4, 4, "float32")
    program = programs.Program(
        jax.jit(repeated), (jax.ShapeDtypeStruct((4, 4), "float32"),), "a", shape
    )
    plan = programs.prepare(program)
    assert (plan.flops, plan.argument_bytes) == (5 * 2 * 4**3, 64)
    assert {type(leaf) for leaf in jax.tree.leaves(dataclasses.asdict(plan))} == {int, str}
    np.testing.assert_array_equal(programs.Executor(plan, program)(jnp.eye(4)), np.eye(4))
    with pytest.raises(
        programs.PlanMismatchError, match=r"expected float32\[4, 4\], got float32\[5, 5\]"
    ):
        programs.Executor(plan, program)(jnp.eye(5))
    with pytest.raises(programs.PlanMismatchError, match=r"expected.*model='a'.*got.*model='b'"):
        programs.Executor(plan, dataclasses.replace(program, model="b"))


def test_a_program_that_the_backend_cannot_compile_gives_a_reason():
    shapes = (jax.ShapeDtypeStruct((4,), "float32"),)
    kernel = jax.jit(jax.ffi.ffi_call("a_gpu_kernel", shapes[0]))
    program = programs.Program(kernel, shapes, "a", programs.Specialization(1, 4, 4, "float32"))
    outcome = programs.prepare(program)
    assert isinstance(outcome, programs.Unsupported)
    assert "a_gpu_kernel" in outcome.reason
