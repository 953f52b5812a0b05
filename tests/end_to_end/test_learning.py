"""The main job, made small: the Gemma model learns, as its evaluator shows during training."""

from helpers import read_results, run, scalars


def test_the_small_gemma_learns_to_solve_held_out_puzzles_with_and_without_search(tmp_path):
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
        "--cfg.evals.search.sampler.steps=64",
        "--cfg.evals.search.run=py::kauldron.kd:evals.Once(250)",
        "--cfg.evals.margin.run=py::kauldron.kd:evals.EveryNSteps(250)",
        "--cfg.evaluate_at_end=False",  # So all results come from inside the loop.
    )
    before, search, after = (m for x in read_results(tmp_path / "run") for m in x.metrics.values())
    assert search["sudoku_accuracy_easy"] > 0.3
    assert 1 < search["denoising_steps"] < 64  # It stops by itself on the puzzles that it solves.
    assert before["sudoku_blank_accuracy"] < 0.2  # Chance is a ninth.
    assert after["sudoku_blank_accuracy"] > 0.6
    assert after["sudoku_accuracy_easy"] > 0.3
    assert list(scalars(tmp_path / "run/margin")["metrics/sudoku_accuracy"]) == [0, 250]
