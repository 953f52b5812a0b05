"""The main job, made small: the Gemma model learns, as its evaluator shows during training."""

import os

import pytest
from helpers import read_results, result_file, run, scalars, spawn


def test_the_small_gemma_learns_to_solve_held_out_puzzles(tmp_path):
    run(
        "generate", "--count=300", "--easy_share=1", "--eval_fraction=0.2", f"--out={tmp_path}/data"
    )
    run(
        "train",
        "--cfg=sudoku",
        f"--cfg.workdir={tmp_path}/run",
        f"--cfg.aux.data={tmp_path}/data",
        "--cfg.num_train_steps=250",
        "--cfg.train_ds.batch_size=4",
        "--cfg.model.backbone.config.attention_types=GGG",
        "--cfg.model.backbone.config.embed_dim=32",
        "--cfg.model.backbone.config.hidden_dim=32",
        "--cfg.model.backbone.config.head_dim=16",
        "--cfg.validation_examples=0",
        "--cfg.evals.margin.sampler.steps=32",
        "--cfg.evals.margin.run=py::kauldron.kd:evals.EveryNSteps(250)",
        "--cfg.evaluate_at_end=False",  # So all results come from inside the loop.
    )
    before, after = (result.metrics["margin"] for result in read_results(tmp_path / "run"))
    assert before["sudoku_blank_accuracy"] < 0.2  # Chance is a ninth.
    assert after["sudoku_blank_accuracy"] > 0.6
    assert after["sudoku_accuracy_easy"] > 0.3
    assert list(scalars(tmp_path / "run/margin")["metrics/sudoku_accuracy"]) == [0, 250]


@pytest.mark.slow
def test_the_main_recipe_s_search_solves_held_out_puzzles(tmp_path):
    flags = ["--cfg=sudoku:quick", f"--cfg.workdir={tmp_path}", "--cfg.num_train_steps=1000"]
    flags += ["--cfg.train_ds.default_data.easy_share=1.0", "--cfg.evals.search.sampler.steps=100"]
    job = spawn("train", *flags, env=os.environ | {"XLA_FLAGS": ""})  # Optimised, it trains faster.
    output = job.communicate()[0]
    assert job.returncode == 0, output
    assert result_file(tmp_path)["search"]["sudoku_accuracy"] > 0.6
