"""How wide a speculative pass is, and when it has no draft."""

import dataclasses

import pytest
from helpers import DECODERS, compilations, tokens
from hypothesis import given
from hypothesis import strategies as st

from diffcanvas import model
from diffcanvas.model.chips import Kind
from diffcanvas.model.engine import drafting
from diffcanvas.model.engine.causal_slots import CausalDecoder
from diffcanvas.model.engine.drafting import Drafting, pass_time, span_for
from diffcanvas.model.engine.driver import Driver
from diffcanvas.model.engine.requests import Request


def test_a_pass_narrows_as_the_batch_widens():
    assert [span_for(n, 16, Kind.CPU) for n in (1, 4, 8, 16, 17)] == [16, 16, 8, 4, 1]
    assert span_for(16, 16, Kind.TPU) == 16


def simulated(slots, gains):
    """Returns the tokens, and the time in plain passes. A draft's gain depends on the pass."""
    span = span_for(slots, 16, Kind.CPU)
    account = Drafting(slots, span, Kind.CPU)
    cost = pass_time(slots * span, Kind.CPU) / pass_time(slots, Kind.CPU)
    tokens, time, step = 0, 0, 0
    while some := gains[step : step + account.passes]:
        gained = sum(some) if account.is_on else len(some)
        time += len(some) * (cost if account.is_on else 1)
        tokens, step = tokens + gained, step + len(some)
        account.add(len(some), gained)
    return tokens, time


@given(st.sampled_from([1, 4, 16]), st.lists(st.tuples(st.integers(1, 4), st.integers(1, 300))))
def test_drafting_is_never_much_slower_than_one_token_a_pass(slots, stretches):
    tokens, time = simulated(slots, [gain for gain, passes in stretches for _ in range(passes)])
    assert time <= 1.02 * tokens + 20


def test_drafting_comes_back_when_it_pays_again():
    assert simulated(1, [1] * 1000 + [4] * 1000)[0] > 1000 + 4 * 700


def test_the_text_is_the_same_while_drafts_narrow_stop_and_come_back(monkeypatch):
    for name, value in {"_CPU_RIDGE": 4, "_RESERVE": 2, "_TRIAL": 1, "_EXPLORING": 0.4}.items():
        monkeypatch.setattr(drafting, name, value)
    base = model.from_pretrained(DECODERS / "qwen2")
    requests = [Request(tokens(seed, 2 + seed)) for seed in range(4)]
    noise = model.MaskingNoise(mask_token=base.backbone.mask_token)
    plain = CausalDecoder(
        backbone=base.backbone, noise=noise, sampler=model.Autoregressive(), canvas_size=8
    )
    plain = dataclasses.replace(plain, num_canvases=4)
    expected = Driver.ready(plain, base.params, slots=2, buckets=[8]).generate(requests)
    speculative = dataclasses.replace(plain, sampler=model.Speculative(threshold=0))
    driver = Driver.ready(speculative, base.params, slots=2, buckets=[8], widths=[])
    programs, on_slots = [], driver.engine._on_slots
    monkeypatch.setattr(
        driver.engine, "_on_slots", lambda *x, **y: programs.append(x[0]) or on_slots(*x, **y)
    )
    with compilations() as events:
        found = driver.generate(requests)
    assert [each.tokens for each in found] == [each.tokens for each in expected]
    assert "run" in programs[programs.index("run_undrafted") :] and not events
    plans = [driver.engine._executors(name, 2).plan for name in ("run", "run_undrafted")]
    assert plans[0].flops == pytest.approx(4 * plans[1].flops, rel=0.3)
