"""What a result says of its examples and its answers, and an evaluation that is interrupted."""

import itertools
import json
import shutil

import numpy as np
import pytest
from helpers import SUMS, TINY_TEXT, examples, puzzles, result_file, run, write_pairs
from reports import Page

from diffcanvas.data.countdown import Countdown
from diffcanvas.data.sudoku import Sudoku
from diffcanvas.model.engine.driver import Driver


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """Its data is gone. It has hardly learnt to stop."""
    folder = tmp_path_factory.mktemp("honest")
    data = write_pairs(folder / "data", [(prompt, "abcd") for prompt, _ in SUMS], 0)
    flags = [f"--cfg.aux.data={data}", "--cfg.num_train_steps=20", "--cfg.evaluate_at_end=False"]
    run("train", *TINY_TEXT, *flags, f"--cfg.workdir={folder}/run")
    shutil.rmtree(data)
    pairs = [*SUMS[:3], *((f"q{i}", "#### " + "1" * 50) for i in range(17))]
    write_pairs(folder / "test", pairs, 1)
    return folder, [f"--cfg.workdir={folder}/run", f"--cfg.aux.data={folder}/test"]


def test_a_result_counts_cut_answers_and_prompts_that_were_trained_on(trained, tmp_path, capsys):
    run("eval", *trained[1], f"--out={tmp_path}")
    (metrics,) = result_file(tmp_path).values()
    rows = result_file(tmp_path, "predictions.jsonl")
    assert (len(rows), metrics["trained_on"]) == (20, 3)  # No reference is too long.
    assert metrics["unfinished"] == sum(row["finish_reason"] == "length" for row in rows) == 20
    table = capsys.readouterr().out
    assert "20 examples of eval, 3 of them trained on" in table
    assert table.index("final-answer accuracy") < table.index("unfinished")
    (card,) = Page(tmp_path / "report.html").cards
    assert (card["Unfinished"], card["Trained on"]) == ("20", "3")


def test_a_subset_says_how_many_examples_there_are(trained, tmp_path, capsys):
    run("eval", *trained[1], f"--out={tmp_path}", "--cfg.eval_ds.slice_stop=9")
    assert "9 of 20 examples" in capsys.readouterr().out
    assert "9 of 20 examples" in Page(tmp_path / "report.html").text


@pytest.mark.parametrize(
    ("sampler", "limit"), [("EntropyBound(steps=2)", 6), ("Autoregressive", 3)]
)
def test_max_tokens_sets_the_longest_answer(trained, capsys, sampler, limit):
    folder, flags = trained
    run(
        "predict",
        folder / "test",
        flags[0],
        f"--max_tokens={limit}",
        f"--sampler={sampler}",
        "--json",
    )
    said = capsys.readouterr()
    rows = list(map(json.loads, said.out.splitlines()))
    assert max(len(row["prediction"]) for row in rows) == limit
    assert "the eval split" in said.err
    assert f"cut at {limit} tokens" in said.err


def test_an_interrupted_evaluation_goes_on_where_it_stopped(trained, tmp_path, monkeypatch):
    stream, asked = Driver.stream, []

    def interrupted(self, prompts, **options):
        asked.append(len(prompts))
        yield from itertools.islice(stream(self, prompts, **options), 13)
        if len(prompts) > 13:
            raise KeyboardInterrupt

    run("eval", *trained[1], f"--out={tmp_path}/whole")
    monkeypatch.setattr(Driver, "stream", interrupted)
    with pytest.raises(KeyboardInterrupt):
        run("eval", *trained[1], f"--out={tmp_path}/parts")
    run("eval", *trained[1], f"--out={tmp_path}/parts")
    assert asked == [20, 7]
    whole, parts = (result_file(tmp_path / x, "predictions.jsonl") for x in ("whole", "parts"))
    assert parts == whole
    assert not (tmp_path / "parts/eval").exists()


def test_a_symmetry_of_a_training_prompt_counts_as_trained_on():
    grids = Sudoku().examples_of([puzzle for puzzle, _ in puzzles(20)])
    keys = Sudoku().prompt_keys(grids)
    moved = Sudoku().augment(grids, np.random.default_rng(0))
    assert (Sudoku().prompt_keys(moved) == keys).all()
    assert len(set(keys)) == 20
    first, reordered, other = Countdown().prompt_keys(examples(["1,2,3", "2,1,3", "1,2,2"]))
    assert first == reordered != other
