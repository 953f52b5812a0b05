"""A new run from another's weights, and a LoRA whose base checkpoint has moved."""

import json
import shutil

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.numpy
from helpers import (
    DECODERS,
    TINY,
    TINY_TEXT,
    record_of,
    run,
    saved_steps,
    snapshot,
    weights,
    write_pairs,
)
from hypothesis import given
from hypothesis import strategies as st

import diffcanvas
from diffcanvas import model
from diffcanvas.model.checkpoints.fingerprint import Fingerprint
from diffcanvas.model.checkpoints.loaded import Model
from diffcanvas.training import warm_start

QUICK = ["--cfg.evaluate_at_end=False", "--cfg.num_train_steps=2"]
STILL = "--cfg.optimizer=optax.sgd(0.0)"


def same(a, b):
    return all(jax.tree.leaves(jax.tree.map(np.array_equal, a, b)))


@pytest.fixture(scope="module")
def train(sums_data):
    def train(workdir, *flags):
        place = [f"--cfg.workdir={workdir}", f"--cfg.aux.data={sums_data}"]
        run("train", *TINY_TEXT, *QUICK, *place, *flags)

    return train


@pytest.fixture(scope="module")
def first(tmp_path_factory, train):
    workdir = tmp_path_factory.mktemp("first")
    kept = ["--cfg.checkpointer.save_interval_steps=1", "--cfg.ema_decay=0.9"]
    train(workdir, *kept, "--cfg.validation_examples=8")
    return workdir


@pytest.mark.parametrize(
    ("suffix", "step", "ema"), [("", None, False), ("@1", 1, False), ("@best@ema", "best", True)]
)
def test_a_new_run_takes_the_chosen_weights(first, tmp_path, train, suffix, step, ema):
    before, source = snapshot(first), diffcanvas.load(first, step, ema=ema)
    train(tmp_path, f"--cfg.warm_start={first}{suffix}", STILL)
    assert same(weights(tmp_path, 2), source.weights)
    origin = {"workdir": str(first), "step": source.step, "ema": ema}
    assert record_of(tmp_path).warm_start == origin
    assert snapshot(first) == before


def test_it_may_have_other_data_and_noise_and_needs_its_origin_only_once(first, tmp_path, train):
    origin = shutil.copytree(first, tmp_path / "origin")
    data = write_pairs(tmp_path / "data", [(c, c.upper()) for c in "abcdefghijkl"])
    flags = [
        f"--cfg.warm_start={origin}",
        f"--cfg.aux.data={data}",
        "--cfg.model.objective.noise=MaskingNoise",
        "--cfg.init_transform=py::diffcanvas.training.NumberFeatures(tokenizer='bytes')",
    ]
    train(tmp_path / "run", *flags)
    assert same(weights(tmp_path / "run", 0), weights(origin, 2))
    shutil.rmtree(origin)
    train(tmp_path / "run", *flags, "--cfg.num_train_steps=3")
    assert saved_steps(tmp_path / "run") == [2, 3]
    for other in (first, f"{origin}@1", f"{origin}@best", f"{origin}@ema"):
        with pytest.raises(ValueError, match="already holds one, which began from"):
            train(tmp_path / "run", *flags, f"--cfg.warm_start={other}")


def test_a_recurrent_model_may_change_to_an_objective_that_trains_no_state(tmp_path, puzzle_data):
    flags = [*TINY, f"--cfg.aux.data={puzzle_data}", "--cfg.num_train_steps=0", STILL]
    run("train", *flags, f"--cfg.workdir={tmp_path}/a")
    plain = [f"--cfg.warm_start={tmp_path}/a", "--cfg.model.objective=Denoising", "--cfg.seed=1"]
    plain += ["--cfg.train_losses={}"]
    plain += [f"--cfg.model.backbone.recurrence.{part}=False" for part in ("carry", "doubt")]
    run("train", *flags, *plain, f"--cfg.workdir={tmp_path}/b")
    assert same(weights(tmp_path / "a", 0), weights(tmp_path / "b", 0))


@pytest.mark.parametrize(
    ("suffix", "flag", "message"),
    [
        (
            "",
            "--cfg.model.backbone.config.hidden_dim=8",
            r"another model(?s:.*)hidden_dim: 16 -> 8",
        ),
        ("@7", STILL, r"no checkpoint for step 7; it has \[1, 2\]"),
        ("/train", STILL, "has no run.json"),
    ],
)
def test_a_wrong_origin_is_refused_and_leaves_nothing(
    first, tmp_path, train, suffix, flag, message
):
    with pytest.raises(ValueError, match=message):
        train(tmp_path / "run", f"--cfg.warm_start={first}{suffix}", flag)
    assert snapshot(tmp_path) == {}


def test_a_resume_with_another_optimizer_points_to_a_warm_start(first, train):
    with pytest.raises(ValueError, match=f"adam -> sgd(?s:.*)--cfg.warm_start={first} "):
        train(first, STILL, "--cfg.num_train_steps=3")
    with pytest.raises(ValueError, match="already holds one"):
        train(first, STILL, f"--cfg.warm_start={first}")


def test_an_at_sign_may_be_part_of_a_folder_s_name():
    assert warm_start.parse("/a@b/c@d") == ("/a@b/c@d", None, False)
    assert warm_start.parse("gs://b/a@1@ema") == ("gs://b/a", "1", True)


@pytest.fixture(scope="module")
def lora_flags(sums_data):
    return [
        "--cfg=text",
        f"--cfg.aux.data={sums_data}",
        "--cfg.aux.tokenizer=cells",
        "--cfg.train_ds.prompt_template={text}",
        "--cfg.eval_ds.prompt_template={text}",
        "--cfg.model.backbone.dtype=float32",
        "--cfg.ema_decay=0.9",
        *TINY_TEXT[4:],
        *QUICK,
    ]


@pytest.fixture(scope="module")
def trained_on_a_base_now_gone(tmp_path_factory, lora_flags):
    folder = tmp_path_factory.mktemp("moving")
    base = shutil.copytree(DECODERS.with_name("reference_checkpoint"), folder / "old")
    run("train", *lora_flags, f"--cfg.aux.checkpoint={base}", f"--cfg.workdir={folder}/run")
    traced = diffcanvas.load(folder / "run").trace("2+3")
    base.rename(folder / "new")
    altered = shutil.copytree(folder / "new", folder / "altered")
    shard = min(altered.glob("*.safetensors"))
    tensors = safetensors.numpy.load_file(shard)
    tensors[max(name for name in tensors if "decoder.layers" in name)].flat[-1] += 1e-3
    safetensors.numpy.save_file(tensors, shard)
    return folder, traced


@pytest.fixture
def moved(trained_on_a_base_now_gone, tmp_path):
    folder, traced = trained_on_a_base_now_gone
    return shutil.copytree(folder / "run", tmp_path / "run"), folder, traced


def test_a_moved_base_is_asked_for_and_then_gives_the_same_answers(moved, capsys):
    workdir, folder, traced = moved
    with pytest.raises(ValueError, match=r"If it has moved.*--cfg.aux.checkpoint"):
        diffcanvas.load(workdir)
    found = diffcanvas.load(workdir, overrides={"aux.checkpoint": folder / "new"})
    assert found.trace("2+3") == traced
    run("eval", f"--cfg.workdir={workdir}", f"--cfg.aux.checkpoint={folder}/new")
    assert "Warning" not in capsys.readouterr().err


@pytest.mark.parametrize("steps", [2, 3])
def test_training_records_the_new_place(moved, lora_flags, steps, capsys):
    workdir, folder, _ = moved
    flags = [f"--cfg.workdir={workdir}", f"--cfg.aux.checkpoint={folder}/new"]
    run("train", *lora_flags, *flags, f"--cfg.num_train_steps={steps}")
    assert "Warning" not in capsys.readouterr().err
    assert diffcanvas.load(workdir).step == steps


@pytest.mark.parametrize("command", ["eval", "resume", "finished", "warm start"])
def test_a_base_with_one_other_value_is_refused(moved, lora_flags, command, tmp_path):
    workdir, folder, _ = moved
    before, place = record_of(workdir), f"--cfg.workdir={workdir}"
    flags = {
        "eval": ["eval", place],
        "resume": ["train", *lora_flags, place, "--cfg.num_train_steps=3"],
        "finished": ["train", *lora_flags, place],
        "warm start": ["train", *lora_flags, f"{place}2", f"--cfg.warm_start={workdir}"],
    }
    with pytest.raises(ValueError, match="altered has other weights"):
        run(*flags[command], f"--cfg.aux.checkpoint={folder}/altered")
    assert (record_of(workdir), saved_steps(workdir)) == (before, [2])
    assert not (tmp_path / "run2").exists()


def test_a_record_with_no_fingerprint_is_checked_by_the_old_place_or_with_a_warning(moved, capsys):
    workdir, folder, _ = moved
    fields = json.loads((workdir / "run.json").read_text())
    del fields["fingerprints"]["base"]
    (workdir / "run.json").write_text(json.dumps(fields))
    diffcanvas.load(workdir, overrides={"aux.checkpoint": folder / "new"})
    assert "Only the config and shapes" in capsys.readouterr().err
    (workdir / "run.json").write_text(json.dumps(fields).replace(f"{folder}/old", f"{folder}/new"))
    with pytest.raises(ValueError, match="altered has other weights"):
        diffcanvas.load(workdir, overrides={"aux.checkpoint": folder / "altered"})


def test_an_export_takes_the_average_and_a_moved_base(moved, reference, tmp_path):
    workdir, folder, _ = moved
    flags = [f"--cfg.workdir={workdir}", f"--cfg.aux.checkpoint={folder}/new"]
    run("export", *flags, "--ema", f"--out={tmp_path}/out")
    inputs = np.arange(5, 11)[None], np.arange(8, 12)[None]
    exported = model.from_pretrained(tmp_path / "out").denoise(*inputs)
    for ema in (True, False):
        loaded = diffcanvas.load(workdir, ema=ema, overrides={"aux.checkpoint": folder / "new"})
        logits = Model(reference.backbone, loaded.weights).denoise(*inputs)
        assert np.allclose(exported, logits, atol=1e-4) == ema


@given(st.permutations(range(6)), st.integers(0, 5), st.integers(0, 15))
def test_a_fingerprint_tells_any_flipped_bit_and_any_other_order(order, place, bit):
    def of(bits):
        (fingerprint := Fingerprint()).add("w", jnp.asarray(bits.reshape(2, 3).view(jnp.bfloat16)))
        return fingerprint.hexdigest()

    bits = np.arange(16_000, 16_006, dtype=np.uint16)
    assert (of(bits[order]) == of(bits)) == (order == sorted(order))
    assert of(bits ^ ((np.arange(6) == place) << bit).astype(np.uint16)) != of(bits)
