"""Distilling a model that was trained from scratch, and choosing its threshold."""

import dataclasses
import math
import types

import jax
import numpy as np
import pytest
from helpers import (
    TINY_TEXT,
    collate,
    examples,
    record_of,
    result_file,
    run,
    small_config,
    trainer_of,
    write_pairs,
)
from hypothesis import given
from hypothesis import strategies as st
from reports import page_of

import diffcanvas
from diffcanvas import model, training
from diffcanvas.common.errors import UserError
from diffcanvas.data import Task
from diffcanvas.evaluation.trade_off import aup
from diffcanvas.inference import own_answers
from diffcanvas.training.cfg import files, from_data


@pytest.fixture(scope="module")
def teacher(tmp_path_factory):
    folder = tmp_path_factory.mktemp("teacher")
    data = write_pairs(folder / "data", [(f"{i}", "abc") for i in range(60)])
    flags = [f"--cfg.aux.data={data}", "--cfg.num_train_steps=400", "--cfg.evaluate_at_end=False"]
    flags += ["--cfg.model.objective.noise=MaskingNoise", "--sampler=Confidence(threshold=1.0)"]
    run("train", *TINY_TEXT[:-1], *flags, f"--cfg.workdir={folder}/run")
    return folder / "run"


def test_a_run_from_scratch_gets_a_threshold_that_every_command_then_uses(
    teacher, tmp_path, capsys
):
    flags = ["--cfg=distill", f"--cfg.warm_start={teacher}", "--cfg.num_train_steps=20"]
    flags += ["--cfg.threshold_search.thresholds=(1, 0.2)", "--cfg.evaluate_at_end=False"]
    run("train", *flags, f"--cfg.workdir={tmp_path}")
    assert "diffusion gets the threshold 0.2. On 5 held-out prompts" in capsys.readouterr().err
    assert diffcanvas.load(tmp_path).sampling().sampler.threshold == 0.2
    assert record_of(tmp_path).config["model"]["objective"]["wholly_corrupted"] == 0.5

    run("eval", "--cfg=distill", f"--cfg.workdir={tmp_path}", "--thresholds=1")
    fast, slow = result_file(tmp_path).values()
    assert (fast["exact_match"], fast["tokens_per_forward"], fast["trained_on"]) == (1, 3, 0)
    assert (slow["exact_match"], slow["tokens_per_forward"]) == (1, 0.75)
    assert fast["aup"] == pytest.approx(300)
    run("eval", teacher, "--thresholds=0.2")
    page = page_of(teacher, tmp_path)
    assert [row["AUP"] for row in page.table("Accuracy under parallelism")] == ["300", "300"]
    lines = page.chart("Accuracy against tokens per pass").lines
    assert [line["x"] for line in lines.values()] == [[0.75, 3]] * 2


def test_a_long_prompt_is_refused_with_a_remedy_that_works(teacher, tmp_path):
    (file := tmp_path / "prompts.txt").write_text("seventy\n" + "x" * 8)
    flags = ["--cfg=distill", f"--cfg.warm_start={teacher}", f"--cfg.aux.data={file}"]
    with pytest.raises(UserError, match=r"(?s)line 2.*--cfg\.train_ds\.skip_long=True"):
        run("train", *flags, f"--cfg.workdir={tmp_path}/run")
    assert not (tmp_path / "run").exists()
    assert trainer_of(*flags, "--cfg.train_ds.skip_long=True").train_ds.default_data.skip_long


@pytest.mark.parametrize(
    ("flag", "value", "searches"),
    [
        ("evals.diffusion.sampler.threshold", "0.7", False),
        ("evals.*.sampler.threshold", "0.7", False),
        ("evals.diffusion.sampler", "Margin", False),
        ("evals.diffusion.sampler.steps", "9", True),
    ],
)
def test_a_threshold_that_a_flag_gives_is_kept(teacher, flag, value, searches):
    cfg = files.load(f"distill:{teacher}", {flag: value})
    from_data.choose_threshold(cfg, [flag])
    assert bool(cfg.threshold_search) == searches


def test_thresholds_replace_only_the_evaluators_on_the_first_one_s_curve():
    flags = {"evals.diffusion_threshold30.sampler.steps": "2", "thresholds": "[0.8]"}
    assert [name for name in files.load("adapt", flags).evals if "threshold" in name] == [
        "diffusion_threshold30",
        "diffusion_threshold80",
    ]


@dataclasses.dataclass(frozen=True)
class Worsening:
    """An evaluator with 100 answers. One changes for each 0.05 that the threshold is under 1."""

    sampler: model.Confidence = dataclasses.field(default_factory=model.Confidence)

    def replace(self, sampler=None, **_):
        return Worsening(sampler or self.sampler)

    def driver(self, *_):
        return None

    weights = driver

    def completions(self, *_):
        changed = round((1 - self.sampler.threshold) / 0.05)
        return [types.SimpleNamespace(tokens=[i < changed]) for i in range(100)]


@pytest.mark.parametrize(("agreement", "chosen"), [(1, 0.98), (0.98, 0.9), (0.93, 0.7), (0, 0.5)])
def test_the_search_takes_the_lowest_threshold_that_keeps_enough_answers(agreement, chosen):
    assert training.ThresholdSearch(agreement=agreement).choose(Worsening(), {}, None) == chosen


@given(st.lists(st.lists(st.integers(0, 40), min_size=1), min_size=1), st.integers(1, 6))
def test_the_sample_of_prompts_has_no_repeat_or_scored_one_and_ignores_their_order(chunks, count):
    scored = Task().prompt_keys(examples(["0", "1"]))

    def sample(chunks):
        given = [examples(list(map(str, each))) for each in [*chunks, [2]]]
        return list(own_answers._sample(given, Task(), count, scored).inputs)

    allowed = {str(x) for each in chunks for x in each} - {"0", "1"} | {"2"}
    assert len(set(found := sample(chunks)) & allowed) == len(found) == min(count, len(allowed))
    assert found == sample([sorted(x for each in chunks for x in each)])


def test_the_aup_equals_a_hand_calculation():
    points = [(4, 0.76), (1, 0.8), (2, 0.8), (9, 0.7)]  # The last has lost over 5 points.
    curve = [{"accuracy": y, "tokens_per_forward": x} for x, y in points]
    assert aup(curve, 0.8) == pytest.approx(80 + 80 + (80 + 76 * math.exp(-0.15)))
    assert aup(curve[1:3], 1) == pytest.approx(80 + 80 * math.exp(-0.6))
    assert aup([{"accuracy": 0, "tokens_per_forward": x} for x in (1, 2)], 0) == 0


@pytest.mark.parametrize("share", [0, 0.5, 1])
def test_a_share_of_the_canvases_is_wholly_corrupted(share):
    batch = collate([[5]] * 400, [[6] * 64] * 400, 1, num_canvases=1, canvas_size=64)
    objective = model.Denoising(noise=model.MaskingNoise(), wholly_corrupted=share)
    scored = objective.corrupt(model.Gemma(config=small_config()), batch, jax.random.key(0)).scored
    assert np.mean(scored.all(1)) == pytest.approx(share, abs=0.06)
