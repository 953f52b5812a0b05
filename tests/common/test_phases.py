import io
import re
import sys
import time

import pytest

from diffcanvas.common import phases
from diffcanvas.common.phases import Phase


@pytest.fixture
def hurried(monkeypatch):
    for name in ("_UNSEEN_SECONDS", "_LOG_SECONDS", "_TICK_SECONDS"):
        monkeypatch.setattr(phases, name, 0.01)


def written(monkeypatch, *, is_terminal):
    stream = io.StringIO()
    stream.isatty = lambda: is_terminal
    monkeypatch.setattr(sys, "stderr", stream)
    return stream


def wait_for(stream, text, count=1):
    deadline = time.monotonic() + 20
    while stream.getvalue().count(text) < count:
        assert time.monotonic() < deadline, stream.getvalue()
        time.sleep(0.01)


def test_a_log_gets_whole_lines_while_the_main_thread_waits(hurried, monkeypatch):
    log = written(monkeypatch, is_terminal=False)
    with Phase("training", 4, "steps") as outer:
        outer.advance()
        outer.note = "loss 2.5"
        with Phase("compiling"):
            wait_for(log, "compiling", 3)
    line = r"training: 1/4 steps, loss 2.5, 00:\d\d so far, 00:\d\d left; compiling: 00:\d\d so far"
    assert len(re.findall(f"^{line}$", log.getvalue(), re.MULTILINE)) >= 3
    assert "\r" not in log.getvalue()


def test_a_terminal_gets_one_line_with_a_bar_which_is_erased(hurried, monkeypatch):
    screen = written(monkeypatch, is_terminal=True)
    with Phase("loading", 10, "tensors", done=5):
        wait_for(screen, "5/10 tensors")
    assert re.match(r"\rloading: \|█{5} {5}\| 5/10 tensors", screen.getvalue())
    assert "\n" not in screen.getvalue() and screen.getvalue().endswith("\r\x1b[K")


def test_a_short_phase_says_nothing_unless_it_stays(monkeypatch):
    log = written(monkeypatch, is_terminal=False)
    monkeypatch.setattr(phases, "_UNSEEN_SECONDS", 60)
    with Phase("reading"), Phase("training", 4, "steps", stays=True) as phase:
        assert list(phase.each("abcd")) == list("abcd")
    assert re.fullmatch(r"training: 4/4 steps, 00:0\d so far\n", log.getvalue())


def test_the_time_left_counts_neither_a_compilation_nor_an_earlier_job_s_steps(monkeypatch):
    now = [0.0]
    monkeypatch.setattr(Phase, "seconds", property(lambda self: now[0] - self.start))
    outer, inner = Phase("training", 100, "steps", done=40), Phase("compiling")
    outer.start = inner.start = 0.0
    with outer:
        with inner:
            now[0] = 300
        now[0] = 320
        outer.advance(10)
    assert str(outer) == "training: 50/100 steps, 05:20 so far, 01:40 left"
