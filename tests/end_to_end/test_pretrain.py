"""`configs/pretrain.py`, from a text file to a model that continues text."""

import io
import math

import jax
import numpy as np
import pytest
from helpers import TINY_TEXT, read_results, result_file, run, trainer_of, weights
from reports import page_of

import diffcanvas
from diffcanvas.common.errors import UserError

TEXT = "the fox ran. " * 300
TINY = [
    "--cfg=pretrain",
    "--cfg.model.backbone.config.attention_types=L",
    "--cfg.model.backbone.config.embed_dim=32",
    "--cfg.model.backbone.config.hidden_dim=32",
    "--cfg.optimizer=py::optax.adam(0.01)",
    "--cfg.aux.sequence_len=16",
    "--cfg.aux.canvas_size=4",
    "--cfg.validation_examples=0",
    "--cfg.num_train_steps=200",
]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    (file := (folder := tmp_path_factory.mktemp("pretrain")) / "fox.txt").write_text(TEXT)
    run("convert", file, "--task=documents", f"--out={folder}/data")
    run("train", *TINY, f"--cfg.aux.data={folder}/data", f"--cfg.workdir={folder}/run")
    return folder


def test_it_learns_the_text_and_reports_both_likelihoods(folder):
    (found,) = read_results(folder / "run")[0].metrics.values()
    assert (found["bytes"], found["tokens"]) == (390, 390)
    # Only a window's beginning is uncertain, where it may be any of 13 places in the sentence.
    assert math.log(13) / 16 - 0.01 < found["nats_per_byte"] < 0.3
    assert 0 < found["nats_per_byte_bound_stderr"] < 0.05 < found["nats_per_byte_bound"] < 0.6
    row, *_ = page_of(folder / "run").table("Evaluator likelihood")
    assert float(row["nats_per_byte"]) == pytest.approx(found["nats_per_byte"], rel=1e-3)


def test_a_file_gets_the_figure_that_python_gives_its_windows(folder, tmp_path):
    (file := tmp_path / "other.txt").write_text(text := "the café ran to the fox")
    run("eval", folder / "run", f"--examples={file}", f"--out={tmp_path}/out")
    data, loaded = text.encode(), diffcanvas.load(folder / "run")
    windows = loaded.log_likelihood(["", ""], [data[:16].decode(), data[16:].decode()])
    found = result_file(tmp_path / "out")["likelihood"]
    assert found["nats_per_byte"] == pytest.approx(-sum(windows) / 24, rel=1e-5)
    assert (
        found["trained_on"],
        loaded.evaluate(folder / "fox.txt")["likelihood"]["trained_on"],
    ) == (0, 1)
    with pytest.raises(UserError, match=r"raw text.*Only likelihood can score it"):
        loaded.evaluate(evaluators="diffusion")


def test_predict_and_chat_continue_a_text_beyond_the_training_length(folder, capsys, monkeypatch):
    (file := folder / "prompts.txt").write_text(prompt := "the fox ran. the fox ran. the fox")
    flags = [folder / "run", "--temperature=0", "--max_tokens=30"]
    capsys.readouterr()
    run("predict", *flags, file)
    monkeypatch.setattr("sys.stdin", io.StringIO(f"{prompt}\n" * 2))
    run("chat", *flags, "--eval_name=autoregressive")
    assert capsys.readouterr().out.splitlines() == [TEXT[len(prompt) :][:30]] * 3


def test_a_resumed_job_ends_with_the_same_weights(folder, tmp_path):
    flags = [*TINY, f"--cfg.aux.data={folder}/data", f"--cfg.workdir={tmp_path}"]
    flags += ["--cfg.checkpointer.save_interval_steps=70", "--cfg.evaluate_at_end=False"]
    run("train", *flags, "--cfg.stop_after_steps=80")
    run("train", *flags)
    jax.tree.map(
        np.testing.assert_array_equal, *(weights(x, 200) for x in (tmp_path, folder / "run"))
    )


def test_a_checkpoint_trains_on_generated_text_and_its_export_scores_alike(
    chat_checkpoint, tmp_path
):
    flags = [f"--cfg.aux.checkpoint={chat_checkpoint}", "--cfg.aux.sequence_len=16"]
    flags += ["--cfg.aux.canvas_size=1", "--cfg.train_ds.default_data.count=40"]
    flags += ["--cfg.eval_ds.default_data.count=40", "--cfg.model.backbone.dtype=float32"]
    run("train", "--cfg=pretrain:quick", *flags, f"--cfg.workdir={tmp_path}/run")
    found = result_file(tmp_path / "run")["likelihood"]
    assert found["nats_per_byte"] == found["nats_per_byte_bound"]
    run("export", f"--cfg.workdir={tmp_path}/run", f"--out={tmp_path}/export", "--dtype=float32")
    sources = tmp_path / "run", tmp_path / "export", chat_checkpoint
    tuned, exported, before = (
        diffcanvas.load(each).log_likelihood(["One night, a"], [" shy fox lost"])
        for each in sources
    )
    assert tuned == pytest.approx(exported, abs=1e-3) and tuned > before
    (file := tmp_path / "a.txt").write_text("One night, a shy fox lost a bell near the mill.")
    tuned, exported = (diffcanvas.load(x).evaluate(file)["likelihood"] for x in sources[:2])
    assert tuned["nats_per_byte"] == pytest.approx(exported["nats_per_byte"], rel=1e-4)


def test_parts_for_raw_text_and_parts_for_pairs_do_not_mix(folder):
    with pytest.raises(UserError, match="BlockDiffusion cannot train on a PackedDataset"):
        other = "py::diffcanvas.model.BlockDiffusion(canvas_size=4)"
        trainer_of(*TINY, f"--cfg.model.objective={other}").check_fit()
    with pytest.raises(UserError, match="Elbo cannot train on a CanvasDataset"):
        other = "py::diffcanvas.model.Elbo(canvas_size=4)"
        trainer_of(*TINY_TEXT, f"--cfg.model.objective={other}").check_fit()
    with pytest.raises(UserError, match="has no prompts to answer"):
        trainer_of("--cfg=distill", f"--cfg.warm_start={folder}/run")
