import jax
import numpy as np
import pytest
from helpers import result_file, run

from diffcanvas import model
from diffcanvas.data import make_sudoku_ds, sudoku

BACKBONE = model.Lattice(layout=sudoku.layout(), vocab_size=96, layers=1, rounds=2)
PARAMS = BACKBONE.init(jax.random.key(0))
ONE, MASK = sudoku.layout().answer_tokens[0], 4


def test_relabelling_the_digits_relabels_the_logits():
    rng = np.random.default_rng(0)
    digits, blank, relabel = rng.integers(9, size=81), rng.random(81) < 0.6, rng.permutation(9)
    canvas = np.where(blank, MASK, np.stack([digits, relabel[digits]]) + ONE)
    logits, _, doubt = jax.jit(BACKBONE.denoise)(PARAMS, canvas, None, BACKBONE.start(2, 81))
    np.testing.assert_allclose(logits[0], logits[1][:, relabel], atol=1e-4)
    np.testing.assert_allclose(doubt[0], doubt[1], atol=1e-4)


def test_an_episode_keeps_its_puzzle_and_state_and_ends_soon_after_a_wrong_guess(puzzle_data):
    rollout = model.Rollout(max_dead_steps=1)
    batches = iter(make_sudoku_ds(puzzle_data, True, 2, seed=0))
    first = next(batches)
    step = jax.jit(lambda batch, carry: rollout(BACKBONE, PARAMS, batch, jax.random.key(0), carry))
    carry = step(next(batches), step(first, rollout.start(BACKBONE, first))[1])[1]
    episode = carry["episode"]
    np.testing.assert_array_equal(episode["clean"], first["canvas"][..., 0])
    clues = (first["prompt"][:, 1:] >= ONE).sum(1)
    np.testing.assert_array_equal((episode["canvas"] == episode["clean"]).sum(1), clues + 2)
    assert abs(episode["state"]).max() > 0

    wrong = (episode["clean"][0, 0] - ONE + 1) % 9 + ONE
    episode["canvas"] = episode["canvas"].at[0, 0].set(wrong)
    assert step(first, carry)[1]["ended"].tolist() == [True, False]


@pytest.mark.slow
@pytest.mark.ci
def test_the_config_learns_easy_puzzles_and_has_both_evaluators(tmp_path):
    run("generate", "--count=200", "--easy_share=1", f"--out={tmp_path}/data")
    run(
        "train",
        "--cfg=sudoku_lattice",
        f"--cfg.workdir={tmp_path}/run",
        f"--cfg.aux.data={tmp_path}/data",
        "--cfg.num_train_steps=300",
        "--cfg.aux.learning_rate=0.015",
        "--cfg.train_ds.batch_size=4",
        "--cfg.model.backbone.layers=1",
        "--cfg.evals.search.sampler.steps=64",
        "--cfg.evals.search_verifier_assisted.sampler.steps=64",
    )
    metrics = result_file(tmp_path / "run")
    assert list(metrics) == ["search", "search_verifier_assisted"]
    assert all(m["sudoku_accuracy_easy"] > 0.5 for m in metrics.values())
    assert "Accuracy against the budget" in (tmp_path / "run" / "report.html").read_text()
