import pytest
import scipy.stats
from helpers import examples, puzzles
from hypothesis import given
from hypothesis import strategies as st

from diffcanvas.common.intervals import wilson
from diffcanvas.evaluation import SudokuScorer, TextScorer, throughput
from diffcanvas.evaluation.sweep import summarise

S = puzzles(1)[0][1]


def test_sudoku_metrics_equal_a_hand_calculation():
    easy, hard = S[:41] + "0" * 40, S[:21] + "0" * 60
    wrong_blank, wrong_clue = S[:80] + S[79], S[1] + S[1:]
    inputs = examples([" ".join(p) for p in (easy, easy, hard, hard)], [" ".join(S)] * 4)
    scores = SudokuScorer().score(
        inputs, [f"In 2 steps: {' '.join(S)}", wrong_blank, wrong_clue, S[:80]]
    )
    expected = {
        "sudoku_accuracy": 1 / 4,
        "sudoku_accuracy_easy": 1 / 2,
        "sudoku_accuracy_hard": 0,
        "sudoku_cell_accuracy": (40 + 39 + 60) / 81 / 4,
        "sudoku_blank_accuracy": (40 + 39 + 60) / 200,
        "sudoku_exact_mask_accuracy": 2 / 4,
        "sudoku_partial_mask_accuracy": (1 + 1 + 20 / 21) / 4,
        "sudoku_valid": 1 / 4,
        "sudoku_count": 4,
        "sudoku_unparsed": 1,
    }
    assert {name: scores.metrics[name] for name in expected} == pytest.approx(expected)
    assert not any("medium" in name for name in scores.metrics)
    assert [row["prediction"] for row in scores.rows] == [S, wrong_blank, wrong_clue, None]


def test_the_answer_may_follow_a_marker():
    scorer = SudokuScorer(after_marker=True)
    assert scorer.extract(f"Step 1. The answer is {S}, in 3 steps") == S
    assert scorer.extract(S) is None


@given(st.integers(1, 5000), st.floats(0, 1))
def test_the_interval_is_wilson_s(count, share):
    hits = round(share * count)
    expected = scipy.stats.binomtest(hits, count).proportion_ci(method="wilson")
    assert wilson(hits, count) == pytest.approx(tuple(expected), abs=1e-6)


def test_text_is_scored_by_exact_match_and_bleu():
    references = examples(["p", "q"], ["a b c d", "e f g h"])
    metrics = TextScorer().score(references, ["a b c d\n", "e f g x"]).metrics
    assert metrics["exact_match"] == 0.5
    assert metrics["bleu"] == pytest.approx(100 * (7 / 8 * 5 / 6 * 3 / 4 * 1 / 2) ** 0.25)


def test_the_sweep_s_functions_follow_their_definitions():
    levels = (1, 2, 4, 8)
    assert throughput.gains((100, 150, 120)) == pytest.approx([0.5, -0.2])
    assert throughput.saturation_point(levels, (100, 200, 209, 400)) == 2
    assert throughput.saturation_point(levels, (100, 105, 200, 400)) == 8  # Exactly 5% is enough.
    assert throughput.largest_within(levels, (5, 20, 10, 30), 10) == 4
    assert throughput.largest_within(levels, (5, 20, 10, 30), 4) is None
    assert throughput.best_level(levels, (1, 3, 3, 2)) == 2
    assert throughput.pct_change(30, 40) == -25
    assert throughput.ranges_overlap({"min": 1, "max": 2}, {"min": 2, "max": 3})
    assert not throughput.ranges_overlap({"min": 2.1, "max": 3}, {"min": 1, "max": 2})


def test_a_variant_is_summarised_against_the_default():
    def point(variant, speed, ttft, **level):
        figures = {"output_tokens_per_second": speed, "ttft_p50_ms": ttft, "ttft_p99_ms": 2 * ttft}
        figures |= {
            "goodput": speed / ttft,
            "accuracy": 0.9,
            "accuracy_low": 0.7,
            "accuracy_high": 0.95,
        }
        spread = {
            name: {"median": x, "min": 0.9 * x, "max": 1.1 * x} for name, x in figures.items()
        }
        return {"variant": variant, **level, **spread}

    points = [
        point(variant, speed, ttft, **level)
        for variant, rows in {
            "default": [(100, 100), (200, 600), (50, 100), (80, 200)],
            "int8": [(100, 100), (300, 400), (55, 110), (80, 100)],
        }.items()
        for (speed, ttft), level in zip(
            rows, [{"concurrency": 1}, {"concurrency": 32}, {"rate": 1}, {"rate": 2}], strict=True
        )
    ]
    summary = summarise(points, {"default": 400, "int8": 100}, throughput.Limits())
    expected = {
        "saturation_concurrency": 32,
        "slo_concurrency": 32,
        "best_goodput_concurrency": 1,
        "speedup_at_32": 1.5,
        "ttft_change_pct": (10 - 50) / 2,
        "throughput_change_pct": (10 + 0) / 2,
        "overlapping_rates": 1,
        "bytes_saved": 300,
    }
    assert {name: summary["int8"][name] for name in expected} == pytest.approx(expected)
    assert summary["default"]["slo_concurrency"] == 1
