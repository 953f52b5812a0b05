import itertools

import numpy as np
import pytest
from helpers import examples, read_curves, result_file, run
from hypothesis import given
from hypothesis import strategies as st

from diffcanvas.common.errors import UserError
from diffcanvas.data.lineup import Generated, Lineup
from diffcanvas.data.lineup.puzzle import Puzzle, draw
from diffcanvas.data.store.source import BagzSource, read_examples

PROMPT = "Line up cat, dog, fox, owl. Rules: fox before cat, dog after cat."


def test_exactly_the_orders_that_obey_the_rules_are_right():
    orders = map(" ".join, itertools.permutations(["cat", "dog", "fox", "owl"]))
    assert {order for order in orders if Lineup().is_correct(PROMPT, order, "")} == {
        "owl fox cat dog",
        "fox owl cat dog",
        "fox cat owl dog",
        "fox cat dog owl",
    }


@pytest.mark.parametrize(
    ("answer", "is_right"),
    [
        (" Fox,cat, DOG, owl.\n", True),
        ("fox, cat, dog", False),
        ("fox, cat, dog, dog", False),
        ("fox, cat, dog, owl, fox", False),
        ("not fox, cat, dog, owl", False),
        ("", False),
    ],
)
def test_an_answer_names_each_animal_once_and_nothing_else(answer, is_right):
    assert Lineup().is_correct(PROMPT, answer, "") is is_right


def test_case_and_spacing_do_not_change_a_puzzle():
    text = " LINE UP cat,dog ,  Fox, owl.\nrules: fox before cat,dog after cat"
    assert str(Puzzle.parse(text)) == PROMPT


@given(st.integers(0, 2**32), st.integers(4, 9), st.integers(1, 6))
def test_a_drawn_answer_solves_its_puzzle_and_its_reverse_does_not(seed, animals, rules):
    puzzle, answer = draw(np.random.default_rng(seed), animals, rules)
    assert Puzzle.parse(str(puzzle)) == puzzle
    assert len({frozenset(rule[::2]) for rule in puzzle.rules}) == rules
    assert puzzle.accepts(answer)
    assert not puzzle.accepts(" ".join(answer.split()[::-1]))


def test_no_held_out_puzzle_has_the_animals_of_a_training_puzzle(tmp_path):
    run("generate", "--task=lineup", "--count=400", "--animals=2", "--rules=1", f"--out={tmp_path}")
    sources = (BagzSource(str(tmp_path), split) for split in ("train", "eval"))
    prompts = (read_examples(x, Lineup(), range(len(x))).inputs for x in sources)
    train, held_out = ({frozenset(Puzzle.parse(x).animals) for x in each} for each in prompts)
    assert held_out
    assert not train & held_out


@pytest.mark.parametrize(
    ("prompt", "message"),
    [
        ("Sort cat and dog", "reads like"),
        ("Line up cat, dog. Rules: cat beside dog.", "reads like"),
        ("Line up cat, dog, cat. Rules: cat before dog.", "twice"),
        ("Line up cat, dog. Rules: cat before fox.", "two of the listed"),
        ("Line up cat, dog. Rules: cat before cat.", "two of the listed"),
    ],
)
def test_a_prompt_that_is_no_puzzle_is_named(prompt, message):
    with pytest.raises(UserError, match=f"record 1.*{message}"):
        Lineup().check(examples([PROMPT, prompt], ["", ""]))


def test_a_file_s_bad_rows_are_named_and_can_be_skipped(tmp_path):
    rows = [(PROMPT.upper(), "fox cat dog owl"), ("Hello", "cat"), (PROMPT, "cat fox dog owl")]
    (file := tmp_path / "a.tsv").write_text("Prompt\tAnswer\n" + "\n".join(map("\t".join, rows)))
    with pytest.raises(UserError, match=r"a\.tsv, line 3: a lineup puzzle reads like"):
        list(Lineup().read(str(file), need_answers=False))
    skipped = []
    (kept,) = Lineup().read(str(file), skipped.append)
    assert (kept.inputs, kept.answers) == ([PROMPT], ["fox cat dog owl"])
    assert "line 4: the answer does not solve" in skipped[1]


@pytest.mark.parametrize("sizes", [{"animals": 1}, {"animals": 99}, {"animals": 3, "rules": 4}])
def test_sizes_that_no_puzzle_has_are_refused(sizes):
    with pytest.raises(UserError, match="animals"):
        Generated(count=1, **sizes)


@pytest.mark.slow
def test_the_config_trains_and_reinforcement_learning_goes_on_from_it(tmp_path, chat_checkpoint):
    """This tokenizer spells an animal in several tokens, so the puzzles are small."""
    data, first, second = (tmp_path / name for name in ("data", "first", "second"))
    run("generate", "--task=lineup", "--animals=3", "--rules=1", "--count=60", f"--out={data}")
    flags = [f"--cfg.aux.checkpoint={chat_checkpoint}", f"--cfg.aux.data={data}"]
    flags += ["--cfg.train_ds.num_canvases=3", "--cfg.eval_ds.num_canvases=3"]
    run("train", "--cfg=lineup", *flags, "--cfg.num_train_steps=2", f"--cfg.workdir={first}")
    (count,) = (metrics["count"] for metrics in result_file(first).values())
    assert count > 0

    flags = [f"--cfg.warm_start={first}", "--cfg.num_train_steps=1", f"--cfg.workdir={second}"]
    run("train", "--cfg=rl", *flags)
    assert read_curves(second)[-1]["metrics/answer_tokens"] > 0
