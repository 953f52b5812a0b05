import itertools

import numpy as np
import pytest
from helpers import collate, examples
from hypothesis import given
from hypothesis import strategies as st

from diffcanvas.data import CanvasDataset, Task, load_tokenizer, make_sudoku_ds
from diffcanvas.data.store.writer import write_dataset
from diffcanvas.data.sudoku import grid


def text_ds(folder, prompts, **fields):
    write_dataset(folder, Task(), [examples(prompts, ["ok"] * len(prompts))], eval_fraction=0)
    shape = {"batch_size": 2, "prompt_len": 8, "num_canvases": 1, "canvas_size": 4, "seed": 0}
    return CanvasDataset(bagz_path=folder / "train.bagz", **shape | fields)


def texts(batch):
    return [load_tokenizer("bytes").decode(row) for row in batch["prompt"].tolist()]


def test_a_batch_equals_one_made_by_hand():
    batch = collate([[2, 9]], [[5, 6, 7]], 3, num_canvases=3, canvas_size=2)
    assert {name: x.ravel().tolist() for name, x in batch.items()} == {
        "prompt": [2, 9, 0],
        "prompt_length": [2],
        "answer_length": [3],
        "canvas": [5, 6, 7, 1, 0, 0],
        "canvas_id": [0, 0, 1, 1, 2, 2],
        "canvas_mask": [1, 1, 1, 1, 0, 0],
        "encoder_target": [9, 5, 5, 6, 7, 1, 0, 0, 0],
        "encoder_target_mask": [1, 1, 0, 1, 1, 1, 0, 0, 0],
    }
    assert {x.dtype.name for x in batch.values()} == {"int32", "bool"}


@given(canvases=st.integers(1, 4), size=st.integers(1, 5), data=st.data())
def test_an_answer_is_whole_and_ends_in_eos_unless_it_fills_every_canvas(canvases, size, data):
    length = data.draw(st.integers(0, canvases * size))
    canvas = collate([[2]], [np.full(length, 9)], 1, canvases, size)["canvas"]
    fill = 0 if length == canvases * size else size - length % size
    assert canvas.ravel().tolist() == [9] * length + [1] * fill + [0] * (
        canvases * size - length - fill
    )


def test_training_shuffles_within_the_slice_and_sees_each_record_once_an_epoch(tmp_path):
    ds = text_ds(tmp_path, list("abcdefghij"), training=True, slice_start=2, slice_stop=8)
    seen = "".join(text for batch in itertools.islice(iter(ds), 6) for text in texts(batch))
    assert sorted(seen[:6]) == sorted(seen[6:]) == list("cdefgh")
    assert seen[:6] != seen[6:]


def test_workers_and_a_later_start_give_the_same_valid_augmented_batches(puzzle_data):
    def batches(first, **fields):
        ds = make_sudoku_ds(puzzle_data, True, 4, seed=0, **{"augment": True} | fields)
        return list(itertools.islice(ds.training_batches(first), 5 - first))

    alone = batches(0)
    np.testing.assert_equal(batches(2, num_workers=2), alone[2:])
    assert (alone[0]["prompt"] != batches(0, augment=False)[0]["prompt"]).any()
    zero = load_tokenizer("cells").encode("0")[0]
    puzzles, solutions = (
        x.astype(np.uint8) - zero for x in (alone[0]["prompt"][:, 1:], alone[0]["canvas"][..., 0])
    )
    assert grid.solves(solutions, puzzles).all()


def test_evaluation_pads_its_last_batch_and_marks_the_real_rows(puzzle_data):
    batches = list(make_sudoku_ds(puzzle_data, False, 10, slice_stop=21, seed=0))
    assert [int(batch["example_mask"].sum()) for batch in batches] == [10, 10, 1]
    np.testing.assert_array_equal(batches[0]["solution_tokens"], batches[0]["canvas"][..., 0])
    np.testing.assert_array_equal(batches[0]["puzzle_tokens"][:, :81], batches[0]["prompt"][:, 1:])


@pytest.mark.parametrize("training", [True, False])
def test_a_long_record_is_refused_unless_skipping_is_asked_for(tmp_path, training, capsys):
    prompts = ["a", "b", "too long a prompt"]
    with pytest.raises(ValueError, match=r"train.bagz, record 2: the prompt has 18 tokens.* 8"):
        list(itertools.islice(iter(text_ds(tmp_path / "a", prompts, training=training)), 2))
    batch = next(iter(text_ds(tmp_path / "b", prompts, training=training, skip_long=True)))
    assert sorted(texts(batch)) == ["a", "b"]
    report = capsys.readouterr().err
    assert "record 2" in report
    assert "Skipped 1 of 3" in report
    assert report.count("\n") == 1
