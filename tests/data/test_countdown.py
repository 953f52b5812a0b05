import fractions
import itertools
import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from helpers import examples, result_file, run, trainer_of, weights
from hypothesis import given
from hypothesis import strategies as st

from diffcanvas.data import CanvasDataset, load_tokenizer, registry
from diffcanvas.data.countdown import Countdown, Generated, checker, solver
from diffcanvas.data.countdown.problem import Problem
from diffcanvas.data.countdown.task import TEST_TARGETS
from diffcanvas.evaluation import CountdownScorer
from diffcanvas.training.cfg import files

NUMBERS = st.lists(st.integers(1, 100), min_size=2, max_size=4).map(tuple)
SOLVED = [("7,3,5,20", "7-3=4,4*5=20"), ("9,2,40,13", "40/2=20,20-9=11")]
TARGETS = [
    ("7,3,5", "20"),
    ("9,2,40", "11"),
    ("8,1,30", "21"),
    ("50,7,3", "54"),
    ("12,4,9", "27"),
    ("61,60,17", "18"),
]


@pytest.mark.parametrize(
    "answer",
    [
        "7-3=4,4*5=20",
        "7-3=4,5*4=20",
        " 7 - 3 = 4\n4 × 5 = 20\n",
        "(7-3)*5",
        "5*(7\u22123)=20",
        "3-7=-4,-4*5=-20",  # With the target below.
    ],
)
def test_any_right_arithmetic_counts(answer):
    assert checker.fault(Problem((7, 3, 5), -20 if "-20" in answer else 20), answer) is None


@pytest.mark.parametrize(
    ("answer", "fault"),
    [
        ("", "leaves 7, 3, 5"),
        ("20", "20 is not among"),
        ("7-3=4", "leaves 5, 4"),
        ("7+3=4,4*5=20", "is 10, not 4"),
        ("7-3=4,4*4=16", "4 is not among"),
        ("7*3=21,21-5=16", "not just 20"),
        ("7/3=2,2*5=10", "not a whole number"),
        ("-3+7=4,4*5=20", "-3 is not among"),
        ("-(3-7)*5", "not arithmetic"),
        ("7**3**5", "not arithmetic"),
        ("7//3", "not arithmetic"),
        ("7(3)", "not arithmetic"),
        ("7-3=4=4,4*5=20", "not arithmetic"),
        ("__import__('os').abort()", "not arithmetic"),
        ("(" * 140 + "7" + ")" * 140, "leaves"),
        ("-" * 290 + "7", "not arithmetic"),
        ("7" * 10**6, "over 300"),
    ],
    ids=lambda text: text[:20],
)
def test_a_wrong_answer_is_told_why(answer, fault):
    assert fault in checker.fault(Problem((7, 3, 5), 20), answer)


def test_a_division_by_zero_is_wrong():
    assert "5/0" in checker.fault(Problem((3, 3, 5), 5), "3-3=0,5/0=5")


@given(st.text("0123456789+-*/()=, ", max_size=30))
def test_no_text_breaks_the_checker(text):
    assert checker.fault(Problem((999, 998), 997), text)


def reachable(numbers):
    """The slow, obvious way, with negative results."""
    if len(numbers) == 1:
        return {numbers[0]}
    found = set()
    for i, j in itertools.permutations(range(len(numbers)), 2):
        a, b, rest = numbers[i], numbers[j], [x for k, x in enumerate(numbers) if k not in (i, j)]
        results = [a + b, a - b, a * b] + ([fractions.Fraction(a, b)] if b else [])
        found.update(*(reachable([int(x), *rest]) for x in results if x == int(x)))
    return found


@given(NUMBERS)
def test_the_solver_finds_a_right_answer_for_just_the_targets_that_have_one(numbers):
    expected = reachable(numbers)
    for problem in (Problem(numbers, target) for target in range(1, 101, 3)):
        answer = solver.solve(problem)
        assert bool(answer) == (problem.target in expected)
        assert not answer or checker.fault(problem, answer) is None


@given(st.text("0123456789+-*/=, ", max_size=30))
def test_the_numbers_tokenizer_loses_nothing(text):
    tokenizer = load_tokenizer("numbers")
    assert tokenizer.decode(tokenizer.encode(text)) == text


def test_a_number_takes_one_token_below_200_and_two_up_to_10_000():
    encode = load_tokenizer("numbers").encode
    assert {len(encode(str(n))) for n in range(200)} == {1}
    assert {len(encode(str(n))) for n in range(200, 10_001)} == {2}


def test_generated_splits_share_no_numbers_and_leave_out_the_public_targets(tmp_path):
    run("generate", "--task=countdown", "--count=3000", "--sizes=2,3", f"--out={tmp_path}")
    sizes = {"batch_size": 1, "prompt_len": 10, "num_canvases": 1, "canvas_size": 21, "seed": 0}
    splits = []
    for training in (True, False):
        ds = CanvasDataset(bagz_path=tmp_path, training=training, task=Countdown(), **sizes)
        pairs = [pair for c in ds.scan() for pair in zip(c.inputs, c.answers, strict=True)]
        assert all(Countdown().is_correct(prompt, answer, "") for prompt, answer in pairs)
        problems = [Problem.parse(prompt) for prompt, _ in pairs]
        assert {problem.target for problem in problems}.isdisjoint(TEST_TARGETS)
        splits.append({tuple(sorted(problem.numbers)) for problem in problems})
    assert {len(numbers) for numbers in splits[1]} == {2, 3}
    assert splits[0].isdisjoint(splits[1])


def test_the_generator_follows_its_seed():
    first, again, other = (next(Generated(count=9, seed=s).chunks()).inputs for s in (1, 1, 2))
    assert first == again != other


def jsonl(rows, keys=("input", "output")):
    return "".join(json.dumps(dict(zip(keys, row, strict=True))) + "\n" for row in rows)


def read(path, **options):
    chunks = Countdown().read(str(path), **options)
    return [pair for chunk in chunks for pair in zip(chunk.inputs, chunk.answers, strict=True)]


@pytest.mark.parametrize(
    "text",
    [
        jsonl([("7,3,5,20", "7-3=4,4*5=20")]),
        jsonl([("7,3,5", "20")]),
        jsonl([("7, 3, 5", 20)]),
        jsonl([([7, 3, 5], 20)], ("nums", "target")),
        jsonl([("7,3,5,20", ["7-3=4", "4*5=20"])]),
        'My problems\n\nInput,Output\n"7,3,5,20","7-3=4,4*5=20"\n,\n',
        "TARGET;NUMS\r\n20.0;[7 3 5]\r\n",
        "problem\n7 3 5 20\n",
        "\n7,3,5,20\n\n",
        'My problems,,,\n\n"7","3","5","20.0"\n,,,\n',
        "```\n7 3 5 20\n```\n",
    ],
)
def test_each_form_of_a_file_gives_the_same_example(text, tmp_path):
    (path := tmp_path / "problems").write_text(text)
    assert read(path) == SOLVED[:1]
    assert read(path, need_answers=False) == [("7,3,5,20", "")]


@pytest.mark.parametrize(
    ("text", "fault"),
    [
        (",3,5,8\n", "line 1: a number is missing"),
        ("goal,a,b\n8,3,5\n", "no column for the problem"),
        ("target a b\n8 3 5\n", "names its columns"),
        ("7 x 5 20\n7 3 5 20\n", "names its columns"),
    ],
)
def test_lines_of_numbers_that_could_be_misread_are_refused(text, fault, tmp_path):
    (path := tmp_path / "a.csv").write_text(text)
    with pytest.raises(ValueError, match=fault):
        read(path)


def test_a_parquet_file_of_numbers_and_targets_is_read(tmp_path):
    pq.write_table(pa.table({"target": [20], "nums": [[7, 3, 5]]}), path := tmp_path / "a.parquet")
    assert read(path) == SOLVED[:1]


@pytest.mark.parametrize(
    ("row", "fault"),
    [
        (SOLVED[1], "the solution is wrong: it leaves 11"),
        (("1,1,1", "90"), "1,1,1,90 has no solution"),
        (("7,3,5", ""), "'output' is missing"),
        (("7,3,5", "20,21"), "neither a solution nor one target"),
        (("7,3.5,5", "20"), "'3.5' is not a whole number"),
        (("7", "7"), "2 to 6 numbers"),
        (("1,2,3,4,5,6,7", "7"), "2 to 6 numbers"),
        (("7,0,5000", "7"), "from 1 to 1000"),
    ],
)
def test_a_bad_row_is_named_and_can_be_skipped(row, fault, tmp_path):
    (path := tmp_path / "a.jsonl").write_text(jsonl([SOLVED[0], row]))
    with pytest.raises(ValueError, match=f"line 2: .*{fault}"):
        read(path)
    skipped = []
    assert (read(path, on_bad_row=skipped.append), len(skipped)) == (SOLVED[:1], 1)


@pytest.mark.parametrize(
    ("rows", "task"),
    [
        (SOLVED[:1], "Countdown"),
        (TARGETS, "Countdown"),
        ([(numbers, str(sum(map(int, numbers.split(","))))) for numbers, _ in TARGETS], "Text"),
        ([(numbers, numbers.split(",")[0]) for numbers, _ in TARGETS], "Text"),
        ([(f"1,2,3,4,{n}", str(10 + n)) for n in range(1, 9)], "Text"),
        ([("1,2,3", "1+1=2")], "Text"),
        ([("two and two", "4")], "Text"),
    ],
)
def test_a_file_is_taken_for_countdown_only_if_it_could_be_little_else(rows, task, tmp_path):
    (path := tmp_path / "a.jsonl").write_text(jsonl(rows))
    assert type(registry.detect(str(path))).__name__ == task


def test_the_scorer_ignores_the_reference_and_counts_by_size():
    problems = examples(["7,3,5,20", "7,3,5,20", "6,6,1"], ["7-3=4,4*5=20"] * 2 + ["6/6=1"])
    scores = CountdownScorer().score(problems, ["5*(7-3)", "7+3=10,10+5=20", "6/6=1"])
    assert [row["correct"] for row in scores.rows] == [True, False, True]
    assert (scores.metrics["accuracy_3_numbers"], scores.metrics["count_2_numbers"]) == (0.5, 1)


@pytest.mark.slow
@pytest.mark.ci
def test_the_config_trains_and_answers_both_ways(tmp_path, capsys):
    run("generate", "--task=countdown", "--count=60", f"--out={tmp_path}/data")
    flags = [
        "--cfg=countdown",
        f"--cfg.workdir={tmp_path}/run",
        f"--cfg.aux.data={tmp_path}/data",
        "--cfg.model.backbone.config.attention_types=G",
        "--cfg.optimizer=py::optax.adam(1e-9)",
        "--cfg.num_train_steps=1",
        "--cfg.evals.search.sampler.steps=30",
    ]
    run("train", *flags)
    improving = files.load("rl", {"warm_start": f"{tmp_path}/run"})
    assert improving.reinforcement.sampler.steps == 21  # That of `diffusion`, and not the search.
    student = files.load("distill", {"warm_start": f"{tmp_path}/run"}).model.objective
    assert (student.prompt_dropout, student.renaming) == (0, 0)
    metrics = result_file(tmp_path / "run")
    assert list(metrics) == ["search", "diffusion", "autoregressive", "diffusion_sampled"]
    assert metrics["diffusion_sampled"]["distinct_answers"] > 4
    assert "pass_at_k" in capsys.readouterr().out

    table = weights(tmp_path / "run", 1)["embedder"]["input_embedding"]
    a, near, far = (table[load_tokenizer("numbers").encode(str(n))[0]] for n in (40, 70, 41))
    assert a[:3] == pytest.approx(near[:3], abs=1e-4)  # Periods 2, 3 and 5 divide 30.
    assert a[0] == pytest.approx(-far[0], abs=1e-4)
    with pytest.raises(ValueError, match=r"context of 31 .* needs 35"):
        trainer_of(*flags, "--cfg.train_ds.prompt_len=14").check_fit()

    with pytest.raises(ValueError, match="never trains without one"):
        trainer_of(*flags, "--cfg.model.objective.prompt_dropout=0").evals["search"].decoder()
    rotary = trainer_of(*flags, "--cfg.model.backbone.positions=None").evals
    assert rotary["search"].most_tokens == 21 < rotary["diffusion"].most_tokens
    with pytest.raises(ValueError, match="tokens from other examples"):
        trainer_of(*flags, "--cfg.train_ds.batch_size=1").check_fit()
