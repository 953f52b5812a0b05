"""A config that has been through its record takes flags as its file does."""

import json
import math

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from kauldron import konfig

from diffcanvas.common.trees import by_name
from diffcanvas.training.cfg import files, overrides, references

FLAGS = st.fixed_dictionaries(
    {},
    optional={
        "num_train_steps": st.integers(1, 10**6).map(str),
        "aux.learning_rate": st.floats(1e-6, 1).map(str),
        "aux.data": st.sampled_from(["gs://a/b", "123"]),
        "eval_ds.bagz_path": st.just("gs://a/other"),
        "schedules.learning_rate.warm_up": st.integers(0, 9).map(str),
    },
)


def through_the_record(cfg):
    return references.from_settings(references.to_settings(cfg))


@pytest.mark.parametrize("name", ["sudoku", "sudoku_plain", "sudoku_full", "text", "adapt"])
@settings(max_examples=10)
@given(first=FLAGS, second=FLAGS)
def test_flags_mean_the_same_to_a_record_as_to_its_file(name, first, second):
    expected, found = files.load(name, first), through_the_record(files.load(name, first))
    for cfg in (expected, found):
        overrides.apply_all(cfg, second)
    found = by_name(references.to_json(through_the_record(found)))
    expected = by_name(references.to_json(expected))
    assert found.keys() == expected.keys()
    for field, value in expected.items():
        assert found[field] == (pytest.approx(value) if isinstance(value, float) else value), field


def test_a_schedule_that_is_replaced_is_replaced_in_the_optimizer_too():
    cfg = through_the_record(files.load("sudoku", {}))
    overrides.apply_all(cfg, {"schedules.learning_rate": "optax.constant_schedule(0.5)"})
    assert references.to_json(cfg)["optimizer"]["muon"]["rate"]["0"] == 0.5


def test_finding_the_references_leaves_the_config_as_it_was():
    cfg = files.load("text", {})
    before = json.loads(cfg.to_json())
    references.to_settings(cfg)
    assert json.loads(cfg.to_json()) == before
    cfg.aux.checkpoint = "owner/name"
    assert (cfg.train_ds.tokenizer, cfg.schedules.learning_rate.peak) == ("owner/name", 1.5e-4)


@pytest.mark.parametrize(
    "formula", [lambda steps: min(8, steps // 2), lambda steps: steps // 10, math.isqrt]
)
def test_a_formula_that_is_no_multiple_is_not_taken_for_one(formula):
    cfg = files.load("text", {"num_train_steps": "4"})
    cfg.schedules.learning_rate.warm_up = konfig.ref_fn(formula, cfg.ref.num_train_steps)
    found = references.to_settings(cfg)
    assert "schedules.learning_rate.warm_up" in found.derived["num_train_steps"]
    assert "schedules.learning_rate.warm_up" not in found.links["num_train_steps"]


def test_a_relative_path_in_a_user_s_own_field_works_from_any_folder(tmp_path, monkeypatch):
    (tmp_path / "held").mkdir()
    monkeypatch.chdir(tmp_path)
    cfg = files.load("text", {})
    cfg.aux.held_out = "held"
    cfg.eval_ds.bagz_path = cfg.ref.aux.held_out
    cfg = through_the_record(cfg)
    monkeypatch.chdir("/")
    cfg = through_the_record(cfg)
    assert cfg.eval_ds.bagz_path == str(tmp_path / "held")
    cfg.aux.held_out = "gs://a/b"
    assert cfg.eval_ds.bagz_path == "gs://a/b"


@pytest.mark.parametrize("first", ["aux.data", "train_ds.bagz_path"])
@pytest.mark.parametrize("second", ["aux.data", "train_ds.bagz_path"])
def test_either_field_moves_the_data_of_both_splits(first, second):
    cfg = through_the_record(files.load("text", {first: "gs://a/old"}))
    overrides.apply_all(cfg, {second: "gs://a/new"})
    assert (cfg.train_ds.bagz_path, cfg.eval_ds.bagz_path) == ("gs://a/new", "gs://a/new")


def test_an_argument_that_was_given_by_position_can_be_overridden_by_name():
    cfg = through_the_record(files.load("text", {"optimizer": "optax.adamw(1e-3)"}))
    overrides.apply_all(cfg, {"optimizer.learning_rate": "0.5", "optimizer.b1": "0.8"})
    found = references.to_json(cfg)["optimizer"]
    assert (found["0"], found["b1"], "learning_rate" in found) == (0.5, 0.8, False)
