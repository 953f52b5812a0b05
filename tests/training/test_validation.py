"""The validation loss, means over an interval, the best checkpoint and averaged weights."""

import json
import shutil
import types

import jax
import numpy as np
import pytest
from helpers import (
    TINY_TEXT,
    read_curves,
    read_held_out,
    read_results,
    run,
    saved_steps,
    scalars,
    snapshot,
    trainer_of,
    weights,
    write_pairs,
)
from hypothesis import given
from hypothesis import strategies as st

import diffcanvas
from diffcanvas.common.storage.files import write_lines
from diffcanvas.evaluation.session import Session
from diffcanvas.workdir.best import Ranking
from diffcanvas.workdir.folder import Workdir
from diffcanvas.workdir.logs import HELD_OUT

LOSS = "validation.losses/total"
ACCURACY = (
    "--cfg.train_metrics.right=py::kauldron.kd:metrics.Accuracy(pred_labels="
    "'preds.tokens.canvas.prediction', labels='preds.tokens.canvas.target')"
)
SCHEDULE = [
    "--cfg.validation_examples=12",
    "--cfg.validate_every=3",
    "--cfg.log_metrics_every=4",
    "--cfg.checkpointer.save_interval_steps=2",
    "--cfg.ema_decay=0.5",
    ACCURACY,
]


@pytest.fixture(scope="module")
def train(sums_data):
    def train(workdir, *flags, steps=8):
        place = [f"--cfg.workdir={workdir}", f"--cfg.aux.data={sums_data}"]
        tiny = TINY_TEXT[:-1] if any("--sampler" in flag for flag in flags) else TINY_TEXT
        run("train", *tiny, *SCHEDULE, *place, f"--cfg.num_train_steps={steps}", *flags)

    return train


@pytest.fixture(scope="module")
def whole(tmp_path_factory, train):
    workdir = tmp_path_factory.mktemp("whole")
    train(workdir, "--sampler=EntropyBound(steps=2)", "--sampler=DDIM(steps=1)")
    return workdir


def test_the_validation_loss_is_logged_on_schedule_and_at_every_save(whole):
    losses = {row["step"]: row[LOSS] for row in read_held_out(whole)}
    assert list(losses) == [0, 2, 3, 4, 6, 8]
    assert losses[8] < losses[0]
    assert scalars(whole / "validation")["losses/total"] == pytest.approx(losses)
    assert f"{whole.name}, validation" in (whole / "report.html").read_text()


def test_weights_that_stand_still_have_one_validation_loss(tmp_path, train):
    train(tmp_path, "--cfg.optimizer=optax.sgd(0.0)", "--cfg.evals={}")
    assert len({row[LOSS] for row in read_held_out(tmp_path)}) == 1
    assert len({row["losses/total"] for row in read_curves(tmp_path)}) == 3  # Its noise varies.


def test_validation_takes_held_out_records_and_none_of_training_s(sums_data):
    trainer = trainer_of(*TINY_TEXT, f"--cfg.aux.data={sums_data}")
    (batch,) = trainer.train_ds.batches_from(trainer.eval_ds, 100, len(trainer.eval_ds.source))
    drawn = [
        row[:n].tolist() for row, n in zip(batch["prompt"], batch["prompt_length"], strict=True)
    ]
    assert sorted(drawn) == sorted(p.tolist() for p in trainer.eval_ds.request().prompts)


def test_a_job_with_no_held_out_records_trains_and_says_what_it_lacks(tmp_path, train, capsys):
    data = write_pairs(tmp_path / "data", [("a", "b")] * 8, eval_fraction=0)
    train(tmp_path / "run", f"--cfg.aux.data={data}", "--cfg.evals={}", steps=1)
    assert "there will be no validation loss" in capsys.readouterr().err
    assert saved_steps(tmp_path / "run") == [1]


def test_curves_are_means_over_the_interval(whole, tmp_path, train):
    train(tmp_path, "--cfg.log_metrics_every=1", "--cfg.evals={}")
    for name in ("losses/total", "losses/canvas", "metrics/right"):
        each = [row[name] for row in read_curves(tmp_path)]
        expected = [each[0], np.mean(each[1:5]), np.mean(each[5:9])]
        assert [row[name] for row in read_curves(whole)] == pytest.approx(expected, rel=1e-5)


def test_a_run_resumed_within_an_interval_logs_what_an_unbroken_one_does(whole, tmp_path, train):
    workdir = shutil.copytree(whole, tmp_path / "run")
    for step in (4, 6, 8):
        shutil.rmtree(workdir / f"checkpoints/ckpt_{step}")
    write_lines(workdir / HELD_OUT, read_held_out(whole)[:1])  # As when a signal saves the step.
    train(workdir, "--cfg.evals={}")
    for read, name in ((read_curves, "losses/total"), (read_held_out, LOSS)):
        assert [row[name] for row in read(workdir)] == [row[name] for row in read(whole)]


def test_every_evaluator_s_predictions_are_saved(whole):
    (folder,) = whole.glob("eval/step_8/eval-????????")
    for name, steps in (("predictions.jsonl", {1, 2}), ("predictions.ddim_steps1.jsonl", {1})):
        rows = list(map(json.loads, (folder / name).read_text().splitlines()))
        assert len(rows) == len(read_results(folder)[0].rows())
        assert max(row["steps"] for row in rows) == max(steps)


def test_each_step_is_scored_once_and_the_best_is_kept(tmp_path, train, monkeypatch, capsys):
    scored, measure = [], Session.measure

    def with_a_peak(self, state, step, *args, **options):
        outcomes = measure(self, state, step, *args, **options)
        for outcome in (each for each in outcomes if each.sampler):
            scored.append(step)
            outcome.metrics["chrf"] = -abs(step - 4)
        return outcomes

    monkeypatch.setattr(Session, "measure", with_a_peak)
    flags = [
        "--cfg.evals.entropy_bound.run=py::kauldron.kd:evals.EveryNSteps(3)",
        "--cfg.checkpointer.best_metric_path=entropy_bound.chrf",
        "--cfg.checkpointer.best_mode=max",
        "--cfg.checkpointer.max_to_keep=1",
    ]
    train(tmp_path, *flags, steps=6)
    train(tmp_path, *flags, steps=9)
    assert scored == [0, 2, 3, 4, 6, 8, 9]
    assert saved_steps(tmp_path) == [4, 9]
    assert "best checkpoint by entropy_bound.chrf is step 4" in capsys.readouterr().err
    run("eval", "--cfg=text", f"--cfg.workdir={tmp_path}", "--step=best", "--sampler=DDIM(steps=1)")
    assert scored[-1] == diffcanvas.load(tmp_path, "best").step == 4
    by_loss = {"checkpointer.best_metric_path": "validation.loss"}
    assert diffcanvas.load(tmp_path, "best", overrides=by_loss).step == 9
    # Step 4's figure is from other examples than the later ones, so it no longer competes.
    train(tmp_path, *flags, "--cfg.eval_ds.slice_stop=2", steps=10)
    assert "best checkpoint by entropy_bound.chrf is step 9" in capsys.readouterr().err


def test_by_default_the_best_step_has_the_lowest_validation_loss(whole):
    saved = [row for row in read_held_out(whole) if row["step"] in saved_steps(whole)]
    assert diffcanvas.load(whole, "best").step == min(saved, key=lambda row: row[LOSS])["step"]
    worst = diffcanvas.load(whole, "best", overrides={"checkpointer.best_mode": "max"})
    assert worst.step == max(saved, key=lambda row: row[LOSS])["step"]
    with pytest.raises(ValueError, match=r"has a figure for a\.b"):
        diffcanvas.load(whole, "best", overrides={"checkpointer.best_metric_path": "a.b"})


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("checkpointer.best_metric_path=exact_match", "are: train, validation, entropy_bound"),
        ("checkpointer.best_metric_path=train.los", "has only loss, canvas, encoder, right"),
        ("checkpointer.best_metric_path=train.loss", "multiples of log_metrics_every"),
        ("model.objective.noise=Margin", "a kind of noise"),
        ("evals.entropy_bound.sampler=UniformNoise", "is no sampler"),
        ("checkpointer.best_metric_path=entropy_bound.exact", "has only .*exact_match"),
        ("checkpointer.best_metric_path=validation.lost", "has only loss, canvas, encoder"),
        ("checkpointer.best_mode=low", "min or max"),
        ("validate_every=0", "validate_every must be"),
        ("ema_decay=2", "ema_decay must be"),
    ],
)
def test_a_mistake_is_refused_before_training(tmp_path, train, flag, message):
    with pytest.raises(ValueError, match=message):
        train(tmp_path, f"--cfg.{flag}")
    assert snapshot(tmp_path) == {}


@given(st.lists(st.integers(-3, 3), min_size=1), st.sampled_from(["loss", "total", "losses/total"]))
def test_the_best_is_the_last_of_the_lowest_losses(tmp_path_factory, losses, spelling):
    folder = tmp_path_factory.mktemp("ranked")
    write_lines(folder / HELD_OUT, [{"step": i, LOSS: x} for i, x in enumerate(losses)])
    best = Ranking(Workdir(folder), f"validation.{spelling}").best_of(range(len(losses)))
    assert losses[best] == min(losses) < min(losses[best + 1 :], default=4)


def test_a_checkpoint_with_no_figure_is_kept(tmp_path):
    write_lines(tmp_path / HELD_OUT, [{"step": 2, LOSS: 1}, {"step": 3, LOSS: float("nan")}])
    checkpoints = [types.SimpleNamespace(step=step) for step in (1, 2, 3)]
    assert Ranking(Workdir(tmp_path)).should_preserve(checkpoints, context=None) == [
        True,
        True,
        False,
    ]


def test_the_average_follows_its_definition(tmp_path, train):
    train(tmp_path, "--cfg.checkpointer.save_interval_steps=1", "--cfg.evals={}", steps=3)
    before, after = (diffcanvas.load(tmp_path, step, ema=True).weights for step in (2, 3))
    decay = 4 / 13  # Kauldron's rises from 0.1 towards the one that was asked for.
    expected = jax.tree.map(lambda a, b: decay * a + (1 - decay) * b, before, weights(tmp_path, 3))
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-6), after, expected)


def test_eval_and_predict_take_the_average_and_keep_its_results_apart(whole, tmp_path, capsys):
    workdir = shutil.copytree(whole, tmp_path / "run")
    run("eval", f"--cfg.workdir={workdir}", "--ema")
    assert [result.label for result in read_results(workdir)] == ["eval", "eval (averaged weights)"]
    (events,) = workdir.glob("events/eval-ema-*/ddim_steps1")
    assert "metrics/exact_match" in scalars(events)

    (tmp_path / "q.jsonl").write_text('{"prompt": "2+3"}')
    capsys.readouterr()
    run("predict", f"--cfg.workdir={workdir}", tmp_path / "q.jsonl", "--ema", "--json", "--trace")
    traced = json.loads(capsys.readouterr().out)["trace"]
    assert traced == diffcanvas.load(workdir, ema=True).trace("2+3")
    assert traced != diffcanvas.load(workdir).trace("2+3")


def test_a_run_without_an_average_says_how_to_keep_one(tmp_path, train):
    train(tmp_path, "--cfg.ema_decay=None", "--cfg.evaluate_at_end=False", steps=1)
    with pytest.raises(ValueError, match=r"no average.*ema_decay"):
        run("eval", f"--cfg.workdir={tmp_path}", "--ema")
