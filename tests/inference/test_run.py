"""`diffcanvas.load`, and the traces that it and `predict` give."""

import json
import subprocess
import sys

import numpy as np
import pytest
from helpers import DECODERS, TINY_TEXT, result_file, run, snapshot, tokens
from hypothesis import given
from hypothesis import strategies as st

import diffcanvas
from diffcanvas import model
from diffcanvas.data import Task, countdown, sudoku
from diffcanvas.evaluation import tracing
from diffcanvas.model.engine.causal_slots import CausalDecoder
from diffcanvas.model.engine.driver import Driver
from diffcanvas.model.engine.requests import Request
from diffcanvas.model.engine.slots import Decoder
from diffcanvas.training.cfg import shorthand

PUZZLE, SOLUTION = "1..4.41.2..3.32.", "1234341221434321"


@pytest.fixture(scope="module")
def workdir(tmp_path_factory, sums_data):
    folder = tmp_path_factory.mktemp("run")
    flags = [f"--cfg.workdir={folder}", f"--cfg.aux.data={sums_data}", "--cfg.num_train_steps=3"]
    run("train", *TINY_TEXT, *flags, "--cfg.aux.num_canvases=2")
    return folder


def test_answers_and_figures_are_the_commands_and_nothing_is_written(workdir, tmp_path, capsys):
    (tmp_path / "q.csv").write_text("prompt,response\n1+1,2\n12+3,15\n")
    capsys.readouterr()
    run("predict", f"--cfg.workdir={workdir}", tmp_path / "q.csv", "--json")
    rows = list(map(json.loads, capsys.readouterr().out.splitlines()))
    before, loaded = snapshot(workdir), diffcanvas.load(workdir)
    answers = loaded.generate(["1+1", [{"role": "user", "content": "12+3"}]])
    assert answers == [row["prediction"] for row in rows]
    assert loaded.trace("12+3")[-1]["text"] == answers[1]
    assert loaded.generate([]) == []

    ours, written = loaded.evaluate()["entropy_bound"], result_file(workdir)["entropy_bound"]
    assert ours.keys() == written.keys()
    assert [ours[x] for x in ("chrf", "denoising_steps")] == [
        written[x] for x in ("chrf", "denoising_steps")
    ]
    pairs = loaded.evaluate([("1+1", "2"), ("12+3", "15")])["entropy_bound"]
    assert pairs["chrf"] == loaded.evaluate(tmp_path / "q.csv")["entropy_bound"]["chrf"]
    assert snapshot(workdir) == before
    assert capsys.readouterr().out == ""


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda run: run.generate("1+1"), "a list of prompts"),
        (lambda run: run.generate(["1", "1" * 2000]), r"prompts\[1\].*tokens"),
        (lambda run: run.generate([3]), r"prompts\[0\] is neither text"),
        (lambda run: run.generate([[{"role": "assistant", "content": "x"}]]), "the user's turn"),
        (lambda run: run.generate(["1"], evaluator="x"), "Choose among: entropy_bound"),
        (lambda run: run.generate(["1"], seed="x"), "seed must be"),
        (lambda run: diffcanvas.load(run.workdir, overrides={"evals": {}}).evaluate(), "no evalu"),
        (lambda run: run.evaluate(["1+1"]), r"\(prompt, answer\) pair"),
        (lambda run: run.evaluate([("1+1", 2)]), "the answer must be text"),
        (lambda run: diffcanvas.load(run.workdir, 7), r"no checkpoint for step 7; it has \[3\]"),
        (lambda run: diffcanvas.load(run.workdir / "none"), "Train there first"),
        (lambda run: diffcanvas.load(run.workdir, overrides={"sed": 1}), "Unknown config field"),
        (lambda run: diffcanvas.load(run.workdir, overrides={"samplers": "Marging"}), "no Marging"),
    ],
)
def test_a_mistake_is_named(workdir, call, message):
    with pytest.raises(ValueError, match=message):
        call(diffcanvas.load(workdir))


def test_an_override_with_no_effect_gets_a_warning(workdir):
    with pytest.warns(UserWarning, match="aux.learning_rate has no effect") as warned:
        diffcanvas.load(workdir, overrides={"aux.learning_rate": 0.5, "seed": 1})
    assert [each.filename for each in warned if "no effect" in str(each.message)] == [__file__]


def test_importing_the_package_is_quick():
    check = "import diffcanvas, sys; assert 'jax' not in sys.modules and diffcanvas.load"
    assert subprocess.run([sys.executable, "-c", check]).returncode == 0


def test_each_task_takes_a_prompt_in_its_usual_forms():
    digits = np.array(list(PUZZLE.replace(".", "0")), int).reshape(4, 4)
    forms = [PUZZLE, "1 . . 4\n. 4 1 .\n2 . . 3\n. 3 2 .", digits, digits.tolist()]
    examples = sudoku.Sudoku4x4().examples_of(forms)
    assert set(zip(examples.inputs, examples.answers, strict=True)) == {
        (" ".join(PUZZLE.replace(".", "0")), " ".join(SOLUTION))
    }
    problems = countdown.Countdown().examples_of(["15, 44, 79, 50", [15, 44, 79, 50]])
    assert problems.inputs == ["15,44,79,50"] * 2
    turns = [{"role": "system", "content": "Add."}, {"role": "user", "content": "1+1"}]
    assert Task().examples_of(["a", turns]).turns(1) == (("system", "Add."), ("user", "1+1"))
    with pytest.raises(ValueError, match=r"prompts\[1\]: the puzzle has 15 cells"):
        sudoku.Sudoku4x4().examples_of([PUZZLE, PUZZLE[1:]])
    with pytest.raises(ValueError, match="contradicts the clues"):
        sudoku.Sudoku4x4().examples_of([PUZZLE], [SOLUTION[::-1].replace("1", "2")])
    with pytest.raises(ValueError, match=r"prompts\[0\]: 'x' is not a whole number"):
        countdown.Countdown().examples_of(["1,x,3"])


def test_predict_prints_every_pass_and_the_report_draws_them(workdir, tmp_path, capsys):
    (tmp_path / "q.csv").write_text("prompt\n1+1\n")
    capsys.readouterr()
    run("predict", f"--cfg.workdir={workdir}", tmp_path / "q.csv", "--trace")
    passes, printed = diffcanvas.load(workdir).trace("1+1"), capsys.readouterr().out
    assert printed.splitlines()[1:-1] == list(tracing.lines(passes))
    page = (workdir / "report.html").read_text()
    rows = result_file(workdir, "predictions.jsonl")
    traces = result_file(workdir, "traces.json")["traces"]
    assert {rows[x["row"]]["correct"] for x in traces} == {row["correct"] for row in rows}
    for each in traces:
        assert len(each["passes"]) == (count := rows[each["row"]]["steps"])
        assert f'max="{count - 1}"' in page


def test_a_printed_pass_marks_each_state_and_escapes_its_tokens():
    step = {
        "step": 2,
        "canvas": 0,
        "tokens": ["1", "\x1b", " a", "b", "c", "d"],
        "states": ["given", "revealed", "changed", "masked", "remasked", "kept"],
        "confidence": [1.0, 0.9, None, 0.5, 0.1, 1.0],
        "doubt": 0.25,
    }
    assert list(tracing.lines([step])) == [
        "pass 2: 2 masked, 1 revealed, 1 changed, confidence 50%, doubt 25%",
        r"  1 [\x1b 90%] {␣a} · ○ d",
    ]


@pytest.mark.parametrize(
    "sampler",
    [
        model.Confidence(threshold=0.9),
        model.Search(steps=12, width=4, reveal=0.9),
        model.DDIM(steps=4),
        model.Speculative(span=5),
    ],
    ids=lambda sampler: type(sampler).__name__,
)
def test_a_trace_tells_how_the_engine_s_answer_came_about(sampler):
    base, prompt = model.from_pretrained(DECODERS / "qwen2"), tokens(0, 5)
    mask, causal = base.backbone.mask_token, isinstance(sampler, model.Speculative)
    noise = (
        model.UniformNoise()
        if isinstance(sampler, model.DDIM)
        else model.MaskingNoise(mask_token=mask)
    )
    decoder = (CausalDecoder if causal else Decoder)(
        backbone=base.backbone, noise=noise, sampler=sampler, canvas_size=4, num_canvases=2
    )
    driver, request = (
        Driver.ready(decoder, base.params, slots=1, buckets=[8]),
        Request(prompt, seed=3),
    )
    (done,), passes = driver.generate([request]), driver.trace(request)
    assert (passes[-1].answer, passes[-1].step) == (done.tokens, done.steps)

    canvases = {}  # Played back from the states alone.
    for each in passes:
        canvas = canvases.setdefault(each.canvas, {})
        for place, (token, state) in enumerate(zip(each.tokens, each.states, strict=True)):
            assert (place in canvas) == (state in ("kept", "changed", "remasked"))
            assert (canvas.pop(place, None) == token) == (state == "kept") or state == "remasked"
            if "masked" not in state:
                canvas[place] = token
    assert [token for canvas in canvases.values() for token in canvas.values()] == done.tokens

    if causal:
        logits = base.next_token_logits(np.array([[*prompt, *done.tokens]]))[0, 4:-1]
        probs = np.exp(logits) / np.exp(logits).sum(-1, keepdims=True)
        np.testing.assert_allclose(passes[-1].confidence, probs.max(-1), atol=1e-4)
    elif noise.visible:
        logits = base.denoise(prompt[None], np.full((1, 4), mask))[0]
        probs = np.exp(logits) / np.exp(logits).sum(-1, keepdims=True)
        np.testing.assert_allclose(
            passes[0].confidence, probs[range(4), passes[0].tokens], atol=1e-4
        )


@pytest.mark.parametrize(
    ("text", "spelt", "name"),
    [
        ("ddim", "diffcanvas.model.DDIM()", "ddim"),
        (
            "entropy_bound(steps = 8)",
            "diffcanvas.model.EntropyBound(steps = 8)",
            "entropy_bound_steps8",
        ),
        ("py::my.pkg:Own(label='Margin(')", "my.pkg:Own(label='Margin(')", "own_label_margin"),
    ],
)
def test_a_short_name_is_spelt_out(text, spelt, name):
    assert (shorthand.spelt_out(text), shorthand.evaluator_name(text)) == (f"py::{spelt}", name)


@given(st.floats(0, 1))
def test_any_value_gives_an_evaluator_a_name_that_an_override_can_reach(threshold):
    assert shorthand.evaluator_name(f"Confidence(threshold={threshold})").isidentifier()
