"""Several answers to each example, and the intervals of means."""

import itertools

import numpy as np
import pytest
from helpers import ONE_EVALUATOR, TINY, examples, result_file, run
from hypothesis import given
from hypothesis import strategies as st
from reports import assert_shows, check_result, page_of, with_interval

from diffcanvas.evaluation import TextScorer, sampling
from diffcanvas.evaluation.scorers.scores import mean_with_interval, rate_with_interval


@given(st.lists(st.booleans(), min_size=1, max_size=7), st.integers(1, 7))
def test_pass_at_k_is_the_mean_over_every_choice_of_k_samples(hits, k):
    k = min(k, len(hits))
    expected = np.mean([any(some) for some in itertools.combinations(hits, k)])
    assert sampling.pass_at(k, len(hits), sum(hits)) == pytest.approx(expected)


def combined(scorer, *answers):
    """Each argument is one example's samples. The right answer is always 1."""
    asked = examples([str(i) for i in range(len(answers))], ["1"] * len(answers))
    draws = [scorer.score(asked, texts) for texts in zip(*answers, strict=True)]
    return sampling.combine(draws, scorer)


def test_the_figures_equal_a_hand_calculation_and_a_tie_goes_to_the_earlier_answer():
    scores = combined(TextScorer(), "2113", "2211", "1223", "2345")
    assert [row["majority"] for row in scores.rows] == list("1222")
    expected = {"exact_match": 1 / 4, "pass_at_1": 5 / 16, "pass_at_k": 3 / 4}
    expected |= {"pass_at_2": (5 / 6 + 5 / 6 + 1 / 2) / 4, "majority_accuracy": 1 / 4}
    assert {name: scores.metrics[name] for name in expected} == pytest.approx(expected)
    for name, value in expected.items():
        assert scores.metrics[f"{name}_low"] < value < scores.metrics[f"{name}_high"]


def test_answers_with_one_final_number_vote_together():
    scorer = TextScorer(headline="final_number_match")
    assert combined(scorer, ["2", "so 1", "1.0", "?", "?", "?"]).metrics["majority_accuracy"] == 1


@given(st.lists(st.booleans(), min_size=1, max_size=50), st.integers(1, 81))
def test_cells_that_are_right_or_wrong_together_count_as_one_trial(hits, cells):
    found = mean_with_interval("x", cells * np.array(hits), cells)
    assert found == pytest.approx(rate_with_interval("x", hits))


def test_two_examples_that_happen_to_agree_give_a_wide_interval():
    found = mean_with_interval("x", np.array([20, 21]), 50)
    assert found["x_high"] - found["x_low"] > 0.5


def test_the_interval_of_a_mean_covers_the_truth_95_times_in_100():
    rng = np.random.default_rng(0)
    found = [mean_with_interval("x", rng.binomial(50, rng.beta(3, 1, 80)), 50) for _ in range(600)]
    assert 0.92 < np.mean([each["x_low"] < 0.75 < each["x_high"] for each in found]) < 0.98


def test_samples_differ_and_the_first_is_the_one_that_a_single_draw_gives(tmp_path, puzzle_data):
    workdir, drawn = f"--cfg.workdir={tmp_path}/run", "--cfg.evals.margin.sampler.temperature=1.0"
    flags = [workdir, f"--cfg.aux.data={puzzle_data}", ONE_EVALUATOR, drawn]
    run("train", *TINY, *flags, "--cfg.num_train_steps=1")
    run("eval", workdir, "--cfg.evals.margin.samples=3", f"--out={tmp_path}/three")
    one, three = (result_file(tmp_path / name, "predictions.jsonl") for name in ("run", "three"))
    assert [row["samples"][0] for row in three] == [row["prediction"] for row in one]
    metrics = result_file(tmp_path / "three")["margin"]
    assert metrics["distinct_answers"] == 3
    accuracies = [name for name in metrics if "accuracy" in name or "pass_at" in name]
    bare = {name.removesuffix("_low").removesuffix("_high") for name in accuracies}
    assert len(accuracies) == 3 * len(bare)
    check_result(page := page_of(tmp_path / "three", tmp_path / "run"), tmp_path / "three", "three")
    (row,) = page.table("Over several samples")
    names = ("samples", "pass_at_1", "pass_at_k", "majority_accuracy", "distinct_answers")
    for cell, name in zip(list(row.values())[2:], names, strict=True):
        assert_shows(cell, *with_interval(metrics, name))
    assert "samples=3" in page.table("On the same examples")[0]["From"]
    assert "trained with the same settings" in page.text
    with pytest.raises(ValueError, match="samples must be a whole number, at least 1"):
        run("eval", workdir, "--cfg.evals.margin.samples=0")
