import dataclasses
import decimal

import pytest
import sacrebleu
from helpers import examples

from diffcanvas.data import Task
from diffcanvas.data.conversations import Turn
from diffcanvas.evaluation import TaskScorer, TextScorer
from diffcanvas.evaluation.scorers.text import final_number


@pytest.mark.parametrize(
    ("text", "number"),
    [
        ("3 * 400 = <<3*400=1200>>1200\n#### 1,200", "1200"),
        ("#### 18\nQuestion 2", "18"),
        ("So she has $1,234.50.", "1234.5"),
        ("It falls to -4", "-4"),
        ("a loss of -$4", "-4"),
        ("pages 3-5", "5"),
        ("1,2,3", "3"),
        ("#### Step 1\nso 42", "42"),
        (r"$\boxed{-\frac{3}{2}}$ in 7 steps", "-1.5"),
        ("It is 1/4.", "0.25"),
        ("#### $5", "5"),
        ("No idea.", None),
    ],
)
def test_the_final_number(text, number):
    assert final_number(text) == (number and decimal.Decimal(number))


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
