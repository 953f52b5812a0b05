import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import small_config, tokens

from diffcanvas import model
from diffcanvas.common.errors import UserError
from diffcanvas.evaluation.sweep import Sweep
from diffcanvas.evaluation.throughput import Limits
from diffcanvas.model.engine import programs
from diffcanvas.model.engine.engine import Engine, _Batch
from diffcanvas.model.engine.slots import Decoder

BACKBONE = model.Gemma(config=small_config(attention_types="L"))
DECODER = Decoder(
    backbone=BACKBONE,
    noise=model.UniformNoise(),
    sampler=model.EntropyBound(steps=3),
    canvas_size=4,
    num_canvases=3,
    stop_tokens=(1, 6, 7, 8, 9),
)
PROMPTS = [tokens(i, 2 + i) for i in range(11)]


@functools.cache
def engine(slots, decoder=DECODER, **options):
    params = jax.jit(BACKBONE.init)(jax.random.key(0))
    return Engine(decoder, params, slots=slots, buckets=[12] if slots == 1 else [6, 12], **options)


def answers(done):
    return [(d.tokens, d.steps) for d in done]


def test_an_answer_does_not_depend_on_its_slot_its_neighbours_or_the_prefill():
    alone = answers(engine(1).generate(PROMPTS))
    assert len({steps for _, steps in alone}) > 1
    assert answers(engine(4).generate(PROMPTS)) == alone
    assert answers(engine(4).generate(PROMPTS[::-1]))[::-1] == alone
    assert answers(engine(4).generate(PROMPTS, reuse_slots=False)) == alone
    assert answers(engine(4, prefill_chunk=5).generate(PROMPTS)) == alone
    assert answers(engine(4).generate(PROMPTS, seed=1)) != alone


def test_nothing_compiles_while_requests_run():
    ready, events = engine(4, prefill_chunk=5), []

    def listen(event, seconds, **_):
        events.append(event)

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        ready.generate(PROMPTS, arrivals=np.linspace(0, 0.01, 11))
        assert events == []
        jax.jit(lambda x: x + 1)(1)
        assert events
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)


def test_answer_tokens_limit_what_is_written():
    decoder = dataclasses.replace(DECODER, num_canvases=1, answer_tokens=(20, 21))
    assert {t for d in engine(1, decoder).generate(PROMPTS) for t in d.tokens} == {20, 21}


def test_a_sampler_for_the_other_noise_is_refused():
    with pytest.raises(ValueError, match=r"Margin.*UniformNoise"):
        dataclasses.replace(DECODER, sampler=model.Margin())


def test_a_bucket_shorter_than_the_shared_prefix_is_refused():
    with pytest.raises(UserError, match=r"bucket of 6 tokens.*shared prefix, which has 7"):
        engine(4, shared_prefix=(2,) * 7)


class PassClock:
    """Time stands still but for sleeping, and 0.1 s for each denoising pass."""

    now = 0.0

    def monotonic(self):
        return self.now

    def sleep(self, seconds):
        self.now += seconds


@pytest.fixture
def on_a_fake_clock(monkeypatch):
    clock, denoise = PassClock(), _Batch.denoise

    def one_timed_pass(batch, passes):
        clock.sleep(0.1)
        return denoise(batch, 1)

    monkeypatch.setattr(_Batch, "denoise", one_timed_pass)
    return engine(1, dataclasses.replace(DECODER, num_canvases=2, stop_tokens=())), clock


def test_time_in_the_queue_counts(on_a_fake_clock):
    ticking, clock = on_a_fake_clock
    done = ticking.generate(PROMPTS[:3], arrivals=[0.0, 0.1, 2.0], clock=clock)
    times = [(d.arrival, d.first_canvas, d.end) for d in done]
    np.testing.assert_allclose(times, [(0, 0.3, 0.6), (0.1, 0.9, 1.2), (2.0, 2.3, 2.6)])


def test_a_sweep_point_equals_a_hand_calculation(on_a_fake_clock):
    ticking, clock = on_a_fake_clock
    sweep = Sweep(concurrency=[1], requests=4, limits=Limits(ttft_ms=301, time_per_token_ms=76))
    point = sweep.measure(
        ticking, PROMPTS, lambda picks, done: [True, False, False, False], clock=clock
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
