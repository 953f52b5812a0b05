import json
import shutil
import subprocess

import jax
import numpy as np
import orbax.checkpoint as ocp
import pytest
from helpers import PEER, REFERENCE, flip, opened, read_curves, result_file, run, tokens, trainer_of

from diffcanvas import model
from diffcanvas.common.trees import flatten
from diffcanvas.configs.sudoku_lora import SYSTEM_PROMPT
from diffcanvas.data.tokenizing.chat import gemma_turns
from diffcanvas.model.checkpoints.loaded import Model
from diffcanvas.model.ops.projection import size_in_bytes
from diffcanvas.model.ops.quantized import Quantized
from diffcanvas.training.cfg import files, recorded

SMALL = [
    f"--cfg.aux.checkpoint={REFERENCE}",
    "--cfg.aux.tokenizer=cells",
    "--cfg.train_ds.batch_size=2",
    "--cfg.train_ds.canvas_size=96",
    "--cfg.eval_ds.canvas_size=96",
    "--cfg.eval_ds.slice_stop=2",
    "--cfg.validation_examples=0",
    "--cfg.evaluate_at_end=False",
]
INPUTS = tokens(0, 1, 20), tokens(1, 1, 8)


@pytest.fixture(scope="module")
def tuned(tmp_path_factory, puzzle_data):
    folder = tmp_path_factory.mktemp("lora")
    flags = [
        "--cfg=sudoku_lora",
        *SMALL,
        f"--cfg.aux.data={puzzle_data}",
        f"--cfg.workdir={folder}/run",
    ]
    run("train", *flags, "--cfg.num_train_steps=20", "--cfg.aux.learning_rate=0.02")
    run("export", f"--cfg.workdir={folder}/run", f"--out={folder}/export")
    return folder


def test_the_loss_falls_and_only_the_lora_is_saved(tuned):
    curves = read_curves(tuned / "run")
    assert curves[-1]["losses/canvas"] < 0.8 * curves[0]["losses/canvas"]
    saved = ocp.PyTreeCheckpointer().restore(tuned / "run/checkpoints/ckpt_20/default")
    assert {path[-2:] for path in flatten(saved["params"])} == {"/a", "/b"}
    assert "embedder" not in repr(saved)


def test_the_export_gives_the_tuned_logits(tuned, reference):
    expected = Model(reference.backbone, opened(tuned / "run").weights).denoise(*INPUTS)
    np.testing.assert_allclose(
        model.from_pretrained(tuned / "export").denoise(*INPUTS), expected, atol=1e-4
    )
    assert abs(expected - reference.denoise(*INPUTS)).max() > 0.1
    with pytest.raises(ValueError, match="new or empty"):
        run("export", f"--cfg.workdir={tuned}/run", f"--out={tuned}/export")


def test_the_export_records_its_prompt_and_canvas(tuned):
    config = json.loads((tuned / "export/config.json").read_text())
    assert config["canvas_length"] == config["diffcanvas"]["canvas_size"] == 96
    expected = {
        "template": gemma_turns(SYSTEM_PROMPT),
        "bos": True,
        "trim": True,
        "from_chat": True,
    }
    assert config["diffcanvas"]["prompt"].items() >= expected.items()


def test_an_export_with_a_flipped_bit_is_refused(tuned, tmp_path):
    (shard,) = shutil.copytree(tuned / "export", tmp_path / "export").glob("*.safetensors")
    flip(shard, 8 * shard.stat().st_size - 100)
    with pytest.raises(ValueError, match=f"{shard.name} has changed since it was saved"):
        model.from_pretrained(tmp_path / "export")


@pytest.mark.parametrize(
    "command",
    ["train --cfg=sudoku_lora", "eval --cfg=sudoku_full --step=0", "bench --cfg=sudoku_lora"],
)
def test_the_real_checkpoint_runs_on_a_cpu_only_when_told_to(tmp_path, capsys, command):
    flags = [*command.split(), f"--cfg.workdir={tmp_path}"]
    with pytest.raises(ValueError, match=r"25 billion weights.*no GPU or TPU.*allow_cpu=True"):
        run(*flags)
    assert capsys.readouterr().err.startswith("Devices: 1 × cpu")
    with pytest.raises(ValueError, match="HF_HUB_OFFLINE"):  # It goes on to the download.
        run(*flags, "--cfg.allow_cpu=True")


@pytest.mark.skipif(not PEER, reason="needs the `peer` group, or DIFFCANVAS_PEER_PYTHON")
def test_transformers_loads_the_export_and_agrees(tuned):
    script = f"""
import numpy, torch, transformers
kind = transformers.DiffusionGemmaForBlockDiffusion
peer, info = kind.from_pretrained("{tuned}/export", output_loading_info=True)
assert not info["missing_keys"] and not info["unexpected_keys"], info
prompt, canvas = map(torch.tensor, {[x.tolist() for x in INPUTS]})
numpy.save("{tuned}/peer.npy", peer(prompt, decoder_input_ids=canvas).logits.detach())
"""
    subprocess.run([PEER, "-c", script], check=True)
    ours = model.from_pretrained(tuned / "export").denoise(*INPUTS)
    np.testing.assert_allclose(ours, np.load(tuned / "peer.npy"), atol=1e-4)


def test_an_int8_base_holds_the_experts_in_8_bits_and_stays_close(reference):
    trainer = trainer_of("--cfg=sudoku_lora", *SMALL, "--cfg.model.lora.base_dtype=int8")
    frozen = trainer.init_state(skip_optimizer=True).collections["frozen"]
    experts = frozen["layer_0"]["mlp"]["linear"]["w"]
    assert isinstance(experts, Quantized) and experts.values.dtype == np.int8
    assert size_in_bytes(frozen) < 0.4 * size_in_bytes(reference.params)
    exact = reference.denoise(*INPUTS)
    error = Model(reference.backbone, frozen).denoise(*INPUTS) - exact
    assert 0 < np.median(abs(error)) < 0.03 * exact.std()
    with pytest.raises(ValueError, match="base_dtype must be int8 or None, not 'int4'"):
        model.LoRA(base_dtype="int4")


@pytest.mark.slow
def test_an_int8_base_learns_and_exports_what_it_learnt(tmp_path, puzzle_data, reference):
    flags = [
        "--cfg=sudoku_lora",
        *SMALL,
        f"--cfg.aux.data={puzzle_data}",
        f"--cfg.workdir={tmp_path}/run",
    ]
    flags += ["--cfg.model.lora.base_dtype=int8", "--cfg.num_train_steps=20"]
    trainer = trainer_of(*flags, "--cfg.aux.learning_rate=0.02")
    trainer.train()
    curves = read_curves(tmp_path / "run")
    assert curves[-1]["losses/canvas"] < 0.8 * curves[0]["losses/canvas"]

    run("export", f"--cfg.workdir={tmp_path}/run", f"--out={tmp_path}/export")
    expected = Model(reference.backbone, opened(tmp_path / "run").weights).denoise(*INPUTS)
    exported = model.from_pretrained(tmp_path / "export").denoise(*INPUTS)
    np.testing.assert_allclose(exported, expected, atol=1e-4)


def test_a_full_fine_tune_steps_by_its_rate_whatever_the_weight_s_size():
    optimizer = trainer_of(
        "--cfg=sudoku_full", *SMALL, "--cfg.schedules.learning_rate.warm_up=0"
    ).optimizer
    params = {"w": np.full((128, 128), 0.02, np.float32)}
    state = optimizer.init(params)
    step = jax.jit(optimizer.update)({"w": params["w"] / 100}, state, params)[0]
    np.testing.assert_allclose(step["w"], -1.5e-4 * (1 + 1e-4 * 0.02), rtol=1e-4)


def test_step_0_scores_the_untuned_model_with_no_workdir(tmp_path, puzzle_data):
    name = "sample_ar_steps32_early_stopping"
    flags = [
        f"--cfg.aux.data={puzzle_data}",
        f"--cfg.workdir={tmp_path}/new",
        f"--eval_names={name}",
    ]
    run(
        "eval",
        "--cfg=sudoku_lora",
        *SMALL,
        *flags,
        "--step=0",
        f"--cfg.evals.{name}.answer_tokens_only=True",
    )
    metrics = result_file(tmp_path)[name]
    assert (metrics["sudoku_count"], metrics["layout"], metrics["answer_tokens_only"]) == (2, 0, 1)


@pytest.mark.slow
@pytest.mark.ci
def test_a_full_fine_tune_starts_from_the_checkpoint_and_is_planned_from_shapes(reference, capsys):
    overrides = dict(flag.removeprefix("--cfg.").split("=") for flag in SMALL)
    state = recorded.resolve(files.load("sudoku_full", overrides)).init_state()
    weights = flatten(reference.params)
    for path, weight in flatten(state.params).items():
        np.testing.assert_array_equal(weight, weights[path])
    one_pass = [
        f"--cfg.model.objective.{name}=0.0" for name in ("self_conditioning", "encoder_weight")
    ]
    run("plan", "--cfg=sudoku_full", *SMALL, *one_pass, "--memory_gib=0.0001", "--json")
    plan = json.loads(capsys.readouterr().out)
    assert plan["weights_bytes"] == 4 * sum(weight.size for weight in weights.values())
    assert (plan["backend"], plan["fits"]) == ("cpu", False)
    assert min(plan["activation_bytes"], plan["optimizer_bytes"], plan["flops_per_step"]) > 0
