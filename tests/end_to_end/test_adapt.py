"""From an autoregressive checkpoint to a model that answers in three ways, and then faster."""

import json
import os
import shutil
import subprocess
from unittest import mock

import jax
import numpy as np
import pytest
import safetensors.numpy
import tokenizers
from helpers import (
    COMMAND,
    DECODERS,
    examples,
    read_curves,
    result_file,
    run,
    trainer_of,
    weights,
    write_pairs,
)
from hypothesis import given
from hypothesis import strategies as st
from reports import Page, check_result

import diffcanvas
from diffcanvas import model
from diffcanvas.common.errors import UserError
from diffcanvas.data import Task
from diffcanvas.data.batching.canvases import rounded_up
from diffcanvas.data.store.source import BagzSource, read_examples
from diffcanvas.data.text import Orders
from diffcanvas.evaluation.predictor import Predictor
from diffcanvas.workdir.folder import Workdir

CHATML = (
    "{% if messages[0].role != 'system' %}<|im_start|>system\nbe of use<|im_end|>\n{% endif %}"
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}>"
)
# Answers end before, at and after a canvas's edge. Token 0 is the digit 0.
PAIRS = {"a": "0", "b": "1020", "c0": "300450", "d": "5432100120"}


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    """As in SmolLM2, padding is EOS, there is no mask, and the template adds a system turn."""
    folder = shutil.copytree(DECODERS / "llama", tmp_path_factory.mktemp("base") / "llama")
    stored = safetensors.numpy.load_file(folder / "model.safetensors")
    stored["lm_head.weight"] *= 10  # It stays frozen, and could make no token likely.
    safetensors.numpy.save_file(stored, folder / "model.safetensors")
    pieces = ["0", "<|im_start|>", "<|im_end|>", *"123456789abcdefghijklmnopqrstuvwxyz \n>"]
    inner = tokenizers.Tokenizer(tokenizers.models.BPE({p: i for i, p in enumerate(pieces)}, []))
    inner.add_special_tokens(pieces[1:3])
    inner.decoder = tokenizers.decoders.Fuse()
    inner.save(str(folder / "tokenizer.json"))
    settings = {"eos_token": pieces[2], "pad_token": pieces[2], "chat_template": CHATML}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return folder


def flags_for(checkpoint, data):
    sizes = ["--cfg.aux.num_canvases=3", "--cfg.aux.canvas_size=4"]
    return ["--cfg=adapt", f"--cfg.aux.checkpoint={checkpoint}", f"--cfg.aux.data={data}", *sizes]


def learn_by_heart(checkpoint, folder, *more):
    """Fills a folder with `pairs.jsonl`, a `run` that has learnt it by heart, and its `data`."""
    lines = [json.dumps({"prompt": p, "response": r}) for p, r in PAIRS.items()]
    (file := folder / "pairs.jsonl").write_text("\n".join(lines * 2))
    run("convert", file, f"--out={folder}/data", "--eval_fraction=0")
    flags = [*flags_for(checkpoint, folder / "data"), "--cfg.model.backbone.dtype=float32"]
    flags += ["--cfg.num_train_steps=400", "--cfg.aux.learning_rate=0.01", *more]
    run("train", *flags, f"--cfg.workdir={folder}/run", "--cfg.evaluate_at_end=False")
    return folder


@pytest.fixture(scope="module")
def adapted(checkpoint, tmp_path_factory):
    return learn_by_heart(checkpoint, tmp_path_factory.mktemp("adapted"))


def test_a_file_becomes_three_rows_of_a_table_and_an_export(checkpoint, adapted, capsys):
    tmp_path, file, workdir = adapted, adapted / "pairs.jsonl", f"--cfg.workdir={adapted}/run"
    run("eval", workdir, f"--examples={file}", "--thresholds=0.6")

    metrics = result_file(tmp_path / "run")
    assert list(metrics)[:3] == ["diffusion", "autoregressive", "speculative"]
    assert all(each["exact_match"] == 1 for each in list(metrics.values())[:3])
    assert metrics["autoregressive"]["tokens_per_forward"] == 1
    passes = 4 * metrics["diffusion"]["denoising_steps"]  # For the four answers' 21 tokens.
    assert metrics["diffusion"]["tokens_per_forward"] == 21 / passes > 1.2
    assert metrics["speculative"]["tokens_per_forward"] > 1.2
    assert f"an AUP of {metrics['diffusion']['aup']:.0f}." in capsys.readouterr().out
    page = Page(tmp_path / "run/report.html")
    check_result(page, next(tmp_path.glob("run/eval/*/*")), "run")
    lines = page.chart("Accuracy against speed").lines
    assert list(lines)[1:] == ["run: autoregressive", "run: speculative"]
    assert "diffusion_threshold60, threshold 0.6" in next(iter(lines.values()))["note"]

    run("export", workdir, f"--out={tmp_path}/export")
    assert "chat template" not in capsys.readouterr().out
    run("export", workdir, f"--out={tmp_path}/adapter", "--adapter")
    assert (tmp_path / "adapter/adapter_model.safetensors").exists()
    again = [*flags_for(tmp_path / "export", tmp_path / "data"), f"--cfg.workdir={tmp_path}/new"]
    run("predict", file, *again, "--step=0")
    assert capsys.readouterr().out.split()[-4:] == list(PAIRS.values())
    run("predict", adapted / "run", "--quantize=int8", file, "--eval_name=speculative")
    assert capsys.readouterr().out.split()[-4:] == list(PAIRS.values())


def test_a_distillation_learns_its_teacher_s_answers_resumes_exactly_and_exports(adapted, tmp_path):
    (file := tmp_path / "prompts.csv").write_text("\n".join(["prompt", *PAIRS, "a", "e"]))
    scored = write_pairs(tmp_path / "scored", [("e", "1")], eval_fraction=1)
    flags = ["--cfg=distill", f"--cfg.warm_start={adapted}/run", f"--cfg.aux.data={file}"]
    flags += [f"--cfg.eval_ds.bagz_path={scored}", "--cfg.num_train_steps=150"]
    flags += ["--cfg.aux.learning_rate=0.01", "--cfg.evaluate_at_end=False"]
    flags += ["--cfg.checkpointer.save_interval_steps=100"]
    run("train", *flags, f"--cfg.workdir={tmp_path}/whole")
    (labels,) = adapted.glob("run/own_answers/*")
    own = read_examples(source := BagzSource(labels), Task(), range(len(source)))
    assert sorted(zip(own.inputs, own.answers, strict=True)) == list(PAIRS.items())

    with mock.patch.object(Predictor, "completions", side_effect=AssertionError("not cached")):
        run(
            "train",
            *flags,
            parts := f"--cfg.workdir={tmp_path}/parts",
            "--cfg.stop_after_steps=101",
        )
        run("train", parts, "--cfg.evaluate_at_end=False")
    jax.tree.map(
        np.testing.assert_array_equal, *(weights(tmp_path / x, 150) for x in ("whole", "parts"))
    )

    pair = ["a"], ["1020"]
    teacher, trained = (diffcanvas.load(x) for x in (adapted / "run", tmp_path / "parts"))
    assert trained.log_likelihood(*pair) == teacher.log_likelihood(*pair)
    (bound,) = trained.log_likelihood(*pair, kind="bound")
    for name, flag in (("adapter", "--adapter"), ("export", "--dtype=float32")):
        run("export", parts, f"--out={tmp_path / name}", flag)
        student = diffcanvas.load(tmp_path / name)
        assert student.log_likelihood(*pair, kind="bound") == pytest.approx([bound], abs=1e-3)
    assert student.generate(list(PAIRS)) == list(PAIRS.values())
    assert len(student.trace("d")) < 3  # The teacher's three canvases took at least three passes.
    assert model.from_pretrained(tmp_path / "export").params["layer_0"]["draft_mlp"]["linear"].any()


@pytest.mark.slow
@pytest.mark.parametrize("setting", ["lora=None", "objective.noise=UniformNoise"])
def test_a_distillation_on_a_mesh_equals_one_on_a_single_device(checkpoint, tmp_path, setting):
    teacher = learn_by_heart(checkpoint, tmp_path, f"--cfg.model.{setting}") / "run"
    flags = ["--cfg=distill", f"--cfg.warm_start={teacher}", "--cfg.evaluate_at_end=False"]
    flags += ["--cfg.num_train_steps=30", "--cfg.sharding.params.min_size_to_shard_mb=0"]
    losses = []
    for devices, more in (("1", []), ("4", ["--cfg.mesh.data=2", "--cfg.microbatches=2"])):
        workdir, env = tmp_path / devices, os.environ | {"JAX_NUM_CPU_DEVICES": devices}
        command = [*COMMAND, "train", *flags, *more, f"--cfg.workdir={workdir}"]
        subprocess.run(command, check=True, env=env)
        losses.append([row["losses/total"] for row in read_curves(workdir)])
    assert losses[1] == pytest.approx(losses[0], rel=1e-2)
    before, after = (
        diffcanvas.load(each).log_likelihood(["a"], ["10"], evaluator="autoregressive")
        for each in (teacher, tmp_path / "1")
    )
    assert after == before


def test_reinforcement_draws_from_a_merged_lora_what_the_unmerged_one_replays(adapted, tmp_path):
    flags = ["--cfg=rl", f"--cfg.warm_start={adapted}/run", f"--cfg.workdir={tmp_path}"]
    flags += ["--cfg.num_train_steps=2", "--cfg.log_metrics_every=1", "--cfg.evaluate_at_end=False"]
    run("train", *flags, "--cfg.reinforcement.group=2", "--cfg.train_ds.batch_size=4")
    assert Workdir(tmp_path).run.config["reinforcement"]["fuse_lora"]
    for row in read_curves(tmp_path):
        assert row["metrics/reward"] > 0.5
        assert row["metrics/replay_kl"] < 1e-7 < row["losses/encoder"]


@pytest.mark.slow
@pytest.mark.parametrize("pass_cost", [0.0, 0.05], ids=["encoder", "denoiser"])
def test_reinforcement_of_a_lora_on_a_mesh_equals_that_on_one_device(
    checkpoint, tmp_path, pass_cost
):
    learn_by_heart(checkpoint, tmp_path, "--cfg.num_train_steps=30")  # It is still unsure.
    (tmp_path / "own.py").write_text("def ones(prompt, answer, row):\n    return answer.count('1')")
    (tmp_path / "new.txt").write_text("\n".join(a + b for a in "abcdef" for b in "xyz12"))
    flags = ["--cfg=rl", "--cfg.warm_start=run", "--cfg.aux.data=new.txt"]
    flags += ["--cfg.aux.reward=own:ones", f"--cfg.aux.pass_cost={pass_cost}"]
    flags += ["--cfg.num_train_steps=3", "--cfg.log_metrics_every=1", "--cfg.evaluate_at_end=False"]
    flags += ["--cfg.sharding.params.min_size_to_shard_mb=0"]
    for devices, more in (("1", []), ("4", ["--cfg.mesh.data=2", "--cfg.microbatches=2"])):
        command = [*COMMAND, "train", *flags, *more, f"--cfg.workdir={devices}"]
        env = os.environ | {"JAX_NUM_CPU_DEVICES": devices}
        subprocess.run(command, check=True, env=env, cwd=tmp_path)
    for alone, split in zip(*(read_curves(tmp_path / x) for x in "14"), strict=True):
        assert alone["metrics/groups_without_signal"] < 1
        assert split["metrics/replay_kl"] < 1e-7
        for name in ("metrics/reward", "losses/policy", "losses/canvas"):
            assert split[name] == pytest.approx(alone[name], rel=1e-2, abs=1e-4)


def test_a_distillation_needs_a_run_to_begin_from(tmp_path):
    for command in ("train", "eval"):
        with pytest.raises(UserError, match=r"--cfg\.warm_start=DIR"):
            run(command, "--cfg=distill", f"--cfg.workdir={tmp_path}")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "setting"),
    [("qwen2", "lora.rank=2"), ("gemma4_text", "lora=None"), ("llama", "lora.base_dtype=int8")],
)
def test_a_resumed_job_on_a_mesh_equals_one_on_a_single_device(checkpoint, tmp_path, name, setting):
    data = write_pairs(tmp_path / "data", [(f"a{i}", f"{i * 7}") for i in range(48)])
    flags = [*flags_for(DECODERS / name, data), f"--cfg.aux.tokenizer={checkpoint}"]
    flags += [f"--cfg.model.{setting}", "--cfg.model.backbone.dtype=float32"]
    flags += ["--cfg.sharding.params.min_size_to_shard_mb=0", "--cfg.evaluate_at_end=False"]
    flags += ["--cfg.num_train_steps=2", "--cfg.log_metrics_every=1"]
    found = []
    for devices, more in (("1", []), ("4", ["--cfg.mesh.data=2", "--cfg.microbatches=2"])):
        workdir, env = tmp_path / devices, os.environ | {"JAX_NUM_CPU_DEVICES": devices}
        train, score = ["train", *flags, *more], ["eval", "--eval_names=speculative,diffusion"]
        interrupted = [[*train, "--cfg.stop_after_steps=1"]] if more else []
        for command in (*interrupted, train, score):
            subprocess.run([*COMMAND, *command, f"--cfg.workdir={workdir}"], check=True, env=env)
        losses = [row["losses/total"] for row in read_curves(workdir)]
        found.append((losses, result_file(workdir, "predictions.jsonl")))
    assert found[1][0] == pytest.approx(found[0][0], rel=1e-4)
    assert found[1][1] == found[0][1]
    plan = json.loads(subprocess.check_output([*COMMAND, "plan", *flags, "--devices=4", "--json"]))
    assert plan["total_bytes"] > plan["weights_bytes"] > 0


def test_the_limit_counts_what_the_template_renders(checkpoint, sums_data):
    admission = trainer_of(*flags_for(checkpoint, sums_data)).train_ds.admission
    rendered = len("_system\nbe of use_\n_user\n_\n>")
    assert len(admission.prompt_template.encode("")) == rendered
    admission.admit(examples(["a" * (1024 - rendered)]))
    with pytest.raises(UserError, match="has 1025 tokens"):
        admission.admit(examples(["a" * (1025 - rendered)]))


@given(st.integers(0, 10**6))
def test_sizes_are_rounded_up_by_less_than_half(count):
    assert count <= rounded_up(count) == rounded_up(rounded_up(count)) <= max(1, 1.5 * count)


def test_generated_orders_are_distinct_and_name_only_what_was_asked():
    orders = Orders(count=200).examples()
    assert len(set(orders.inputs)) == len(orders) > 150
    for request, call in zip(orders.inputs, orders.answers, strict=True):
        assert all(pair.split("=")[1] in request for pair in call[:-1].split(", "))
