import concurrent.futures
import dataclasses
from unittest import mock

import pytest
import sacrebleu
from helpers import examples
from hypothesis import given
from hypothesis import strategies as st

from diffcanvas.data import Task
from diffcanvas.data.conversations import Turn
from diffcanvas.evaluation import Evaluator, TaskScorer, TextScorer, same_final_answer
from diffcanvas.evaluation.publishing import Outcome
from diffcanvas.evaluation.scorers.scores import Unfinished

FORMULAS = [r"2\sqrt{7}", r"\frac{\pi}{3}", "(1, -2)", "4 + 3i", r"\text{Ann}", "x^2 + 1", "12"]


@pytest.mark.parametrize(
    ("prediction", "reference", "right"),
    [
        ("3 * 400 = <<3*400=1200>>1200\n#### 1,200", "3 of 400\n#### 1200", True),
        ("So she has $1,234.50.", "#### 1234.5", True),
        ("It falls to -4", "-4", True),
        ("It falls to 4", "-4", False),
        ("#### 18\nQuestion 2", "#### 18", True),
        ("**48**", "48", True),
        ("答案是48", "48", True),
        (r"It is \boxed{even}", "even", True),
        ("no", "on", False),
        (r"\boxed{\text{Even}}", "even", True),
        ("<answer>18</answer>", "#### 18", True),
        ("The answer is \u22125", "-5", True),
        ("a loss of -$4", "-4", True),
        ("2024-02-04", "2024-01-05", False),
        ("#### 1.\nAdd them: \\boxed{7}", "7", True),
        ("#### Step 1\nso 42", "#### 42", True),
        ("The answer is 7.\n#### 8", "#### 7", False),
        (r"$\boxed{-\frac{3}{2}}$ in 7 steps", "-1.5", True),
        (r"\boxed{3{,}600}", "#### 3", False),
        (r"It costs $3{,}600$.", "#### 3600", True),
        ("#### $5", "They pay 5 dollars.", True),
        ("2", r"\boxed{2\sqrt{7}}", False),
        (r"2\sqrt{7}", r"so \boxed{\sqrt{28}}", True),
        ("8:00", "10:00", False),
        (r"<think>\boxed{1}</think>It is 2.", "#### 2", True),
        ("<think>It is 2", "#### 2", False),
        ("No idea.", "#### 0", False),
        ("", "", False),
    ],
)
def test_final_answers_are_compared_as_mathematics(prediction, reference, right):
    assert same_final_answer(prediction, reference) == right


@given(st.sampled_from(FORMULAS), st.sampled_from(FORMULAS))
def test_a_boxed_formula_matches_itself_and_no_other(found, expected):
    assert same_final_answer(f"By 2 steps, $\\boxed{{{found}}}$.", expected) == (found == expected)


def test_final_answers_can_be_compared_in_any_thread():
    with concurrent.futures.ThreadPoolExecutor() as pool:
        assert pool.submit(same_final_answer, "It is 0.125", r"\frac18").result()


def test_marked_references_make_final_answers_the_headline_and_a_cut_one_earns_none():
    asked = examples(["a", "b"], ["2 + 2\n#### 4", r"So \boxed{5}"])
    scores = TextScorer().score(asked, ["It is 4", Unfinished("It is 5")])
    assert next(iter(scores.metrics.items())) == ("final_number_match", 0.5)
    assert [TextScorer().vote(row) for row in scores.rows] == ["4", None]
    headed = examples(["a"], ["#### Plan\nTake 2"])
    assert next(iter(TextScorer().score(headed, ["2"]).metrics)) == "exact_match"


def test_the_headline_decides_which_rows_are_correct():
    asked, texts = examples(["a", "b"], ["2 + 2\n#### 4", "#### 5"]), ["It is 4.0", "#### 6"]
    scores = TextScorer(headline="final_number_match").score(asked, texts)
    assert next(iter(scores.metrics.items())) == ("final_number_match", 0.5)
    assert (scores.metrics["exact_match"], scores.rows[0]["correct"]) == (0, True)
    assert "final_number_match" not in TextScorer().score(examples(["a"], ["b"]), ["b"]).metrics


def test_any_reference_of_the_same_whole_prompt_counts():
    asked = dataclasses.replace(
        examples(["p", "p", "p", "q"], ["one", "two", "three", "four"]),
        earlier=[(), (), (Turn("system", "s"),), ()],
        other_answers=[(), (), (), ("five",)],
    )
    for scorer in (TextScorer(), TaskScorer(Task())):
        rows = scorer.score(asked, ["two", "three", "three", "five"]).rows
        assert [row["correct"] for row in rows] == [True, False, True, True]


def test_rouge_l_and_chrf():
    asked = examples(["p", "q"], ["the cat sat down", "नमस्ते दुनिया"])
    texts = ["The cat fell down.", "नमस्ते"]
    metrics = TextScorer().score(asked, texts).metrics
    assert metrics["rouge_l"] == pytest.approx(100 * (3 / 4 + 2 / 3) / 2)
    assert metrics["chrf"] == sacrebleu.corpus_chrf(texts, [asked.answers]).score
    both = dataclasses.replace(asked, other_answers=[(texts[0],), (texts[1], "x")])
    metrics = TextScorer().score(both, texts).metrics
    assert [metrics[name] for name in ("rouge_l", "chrf", "bleu")] == pytest.approx([100] * 3)


def test_an_answer_is_shown_on_one_line_and_steers_no_terminal():
    shown = TextScorer().show({"prediction": "é\tb\nc\r\x1b[2J\x9b\u2028"})
    assert shown == "é\tb\\nc\\r\\x1b[2J\\x9b\\u2028"


def test_tensorboard_s_samples_are_labelled_and_have_their_references():
    pairs = [(f"<q{n}>", "yes", "aye") for n in range(6)]
    scores = TextScorer().score(examples(*list(zip(*pairs, strict=True))[:2]), ["no"] * 5 + ["yes"])
    evaluator = Evaluator(sampler=None, scorer=TextScorer(), writer=(writer := mock.Mock()))
    evaluator.log(7, Outcome(name="e", metrics={}, rows=scores.rows, examples=pairs))
    first, *_, last = writer.write_texts.call_args.args[1]["samples"].split("\n\n")
    assert (
        first
        == "<pre>Row 1: wrong\nPrompt: &lt;q0&gt;\nReference: yes\nReference: aye\nPrediction: no"
    )
    assert last.startswith("Row 6: right")
