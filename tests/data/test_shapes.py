"""Data of any lengths trains in a few shapes, with little padding."""

import dataclasses

import numpy as np
import pytest
from helpers import write_pairs
from hypothesis import given
from hypothesis import strategies as st

from diffcanvas.data import CanvasDataset
from diffcanvas.data.batching import shapes
from diffcanvas.data.batching.batcher import even_order
from diffcanvas.data.tokenizing.admission import Admission

LENGTHS = {
    "uniform": lambda rng, low, high: rng.integers(low, high + 1, 1001),
    "log-uniform": lambda rng, low, high: np.geomspace(low, high, 1001)[rng.permutation(1001)],
    "long tail": lambda rng, low, high: np.clip(rng.lognormal(3.5, 1, 1001), low, high),
}


def dataset(folder, **fields):
    sizes = {"batch_size": 8, "prompt_len": 1024, "num_canvases": None, "canvas_size": 8}
    given = {"training": True, "seed": 0, "batch_by_length": True, **sizes} | fields
    return CanvasDataset(bagz_path=folder, **given)


@pytest.mark.parametrize("kind", LENGTHS)
def test_an_epoch_has_every_record_in_eight_shapes_with_a_quarter_of_padding(tmp_path, kind):
    rng = np.random.default_rng(0)
    lengths = zip(LENGTHS[kind](rng, 4, 955), LENGTHS[kind](rng, 1, 255), strict=True)
    pairs = [(f"{i:04}".ljust(int(p), "a"), "b" * int(a)) for i, (p, a) in enumerate(lengths)]
    ds = dataset(write_pairs(tmp_path, pairs, 0), prompt_template="A shared opening: {text}")
    batches = [ds.training_batch(step) for step in range(126)]
    texts = [ds.loaded_tokenizer.decode(row) for batch in batches for row in batch["prompt"]]
    assert {int(text[18:22]) for text in texts} == set(range(1001))
    assert len({tuple(x.shape for x in batch.values()) for batch in batches}) <= 8
    assert {batch["shared_prompt"].shape for batch in batches} == {(8, 18)}
    rows = [x["prompt_length"] + x["answer_length"] + x["canvas_mask"].sum(1) for x in batches]
    assert all((x <= b["packed_mask"].shape[1]).all() for x, b in zip(rows, batches, strict=True))
    assert (np.array(rows) - 18).sum() > 0.75 * sum(x["packed_mask"][:, 18:].size for x in batches)
    np.testing.assert_equal(dataclasses.replace(ds).training_batch(40), batches[40])


@given(st.lists(st.tuples(st.integers(1, 1024), st.integers(0, 2048)), min_size=1))
def test_each_example_gets_a_shape_that_holds_it_and_the_last_holds_all(lengths):
    needs = shapes.Shape.of(*np.array(lengths).T, canvas_size=8, limit=None)
    chosen, places = shapes.choose(needs, 8)
    assert len(chosen) <= 8
    assert chosen[-1].holds(needs).all()
    assert all(chosen[place].holds(needs)[i] for i, place in enumerate(places))


@given(st.integers(100, 1024), st.integers(0, 2**32), st.floats(0, 0.9))
def test_a_tenth_of_the_batches_never_waits_over_twice_its_usual_time(count, seed, start):
    order = even_order(count, np.random.default_rng(seed))
    assert sorted(order) == list(range(count))
    first = int(start * count)
    steps = np.flatnonzero((order >= first) & (order <= first + count // 10))
    assert np.diff(steps).max() <= 21


def test_the_lengths_of_a_dataset_are_measured_once(tmp_path, monkeypatch):
    folder = write_pairs(tmp_path, [(f"a{i}", "b") for i in range(1000)], 0)
    counts, encode = [], Admission.encode
    monkeypatch.setattr(Admission, "encode", lambda *x: counts.append(len(x[1])) or encode(*x))
    for template, measured in (("{text}", True), ("{text}", False), ("{text}!", True)):
        counts.clear()
        lengths = dataset(folder, prompt_template=template).lengths
        assert (sum(counts) >= 1000, lengths.prompts[999]) == (measured, len(template) - 1)


def test_a_subset_of_a_sorted_split_is_a_fixed_random_sample(tmp_path):
    folder = write_pairs(tmp_path, [(f"{i:03}", "abcd"[i // 250]) for i in range(1000)], 1)

    def chosen(path, **fields):
        return dataset(path, training=False, **fields).request().examples

    sample = chosen(folder, slice_stop=256)
    assert all(44 < sample.answers.count(label) < 84 for label in "abcd")
    assert set(chosen(folder, slice_stop=50).inputs) < set(sample.inputs)
    assert chosen(folder, slice_stop=256, seed=1).inputs == sample.inputs
    assert chosen(folder, slice_start=0, slice_stop=2).inputs == ["000", "001"]
    assert chosen(folder / "eval.bagz", slice_stop=2).inputs == ["000", "001"]
    (batch,) = dataset(folder).batches_from(dataset(folder, training=False), 64, 64)
    assert len(set(batch["canvas"][:, 0, 0])) == 4
