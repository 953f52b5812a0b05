"""Samples and shortcuts that several test files use."""

import contextlib
import importlib.util
import io
import json
import os
import pathlib
import shutil
import subprocess
import sys
import time
from unittest import mock

import jax
import numpy as np
import sentencepiece
from tensorboard.backend.event_processing import event_accumulator
from tensorboard.util import tensor_util

from diffcanvas import cli, model
from diffcanvas.data import Examples, Task
from diffcanvas.data.batching.canvases import Collator
from diffcanvas.data.store.writer import write_dataset
from diffcanvas.data.sudoku import generator
from diffcanvas.inference.run import Run
from diffcanvas.inference.source import Source
from diffcanvas.model.engine.driver import Driver
from diffcanvas.model.engine.engine import Engine
from diffcanvas.model.engine.requests import Request
from diffcanvas.training import preflight
from diffcanvas.training.cfg import files, recorded
from diffcanvas.training.loop import Loop
from diffcanvas.workdir.folder import Workdir

ROOT = pathlib.Path(__file__).parents[1]
FIXTURES = ROOT / "tests/fixtures"
REFERENCE = FIXTURES / "reference_checkpoint"
DECODERS = REFERENCE.with_name("decoders")
MASKED = REFERENCE.with_name("masked")
COMMAND = [sys.executable, "-m", "diffcanvas.cli"]
PEER = os.environ.get("DIFFCANVAS_PEER_PYTHON") or (
    importlib.util.find_spec("torch") and sys.executable
)
# Overrides that make `configs/sudoku.py` quick to compile.
TINY = [
    "--cfg=sudoku",
    "--cfg.model.backbone.config.attention_types=G",
    "--cfg.model.backbone.config.embed_dim=16",
    "--cfg.optimizer=py::optax.adam(0.01)",
    "--cfg.train_ds.batch_size=4",
    "--cfg.validation_examples=0",
    "--cfg.evals={}",
]
TINY_TEXT = [
    "--cfg=text",
    "--cfg.model.backbone.config.attention_types=G",
    "--cfg.model.backbone.config.embed_dim=16",
    "--cfg.model.backbone.config.hidden_dim=16",
    "--cfg.optimizer=py::optax.adam(0.01)",
    "--cfg.aux.prompt_len=8",
    "--cfg.aux.num_canvases=1",
    "--cfg.aux.canvas_size=4",
    "--cfg.validation_examples=0",
    "--cfg.evals.entropy_bound.sampler.steps=2",
]
SUMS = [(f"{i}+{j}", str(i + j)) for i in range(0, 14, 2) for j in range(7)]
SENTENCE = "solve the grid then reply with digits 0 1 2 3 4 5 6 7 8 9 user model system <a> b|c"
ONE_EVALUATOR = (
    "--cfg.evals.margin=py::diffcanvas.evaluation.Evaluator("
    "sampler=diffcanvas.model.Margin(steps=4), scorer=diffcanvas.evaluation.SudokuScorer())"
)


def run(*args):
    cli.run([str(arg) for arg in args])


def start_without_training(*flags):
    """Leaves a run with a checkpoint of step 0, and compiles no training step."""
    short = [
        "--cfg.num_train_steps=0",
        "--cfg.validation_examples=0",
        "--cfg.evaluate_at_end=False",
    ]
    with (
        mock.patch.object(preflight, "compile_first_step"),
        mock.patch.object(Loop, "_train", side_effect=_Saved),
        contextlib.suppress(_Saved),
    ):
        run("train", *flags, *short)


class _Saved(Exception):
    pass


def spawn(*args, **options):
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True} | options
    return subprocess.Popen([*COMMAND, *map(str, args)], **options)


def wait_for(condition, *processes):
    deadline = time.monotonic() + 240
    while not condition():
        for process in processes:
            assert process.poll() is None, process.communicate()[0]
        assert time.monotonic() < deadline
        time.sleep(0.002)


def puzzles(count, **options):
    """Pairs of 81-digit strings."""
    chunks = generator.generate(count, **options)
    return [
        ("".join(map(str, p)), "".join(map(str, s)))
        for c in chunks
        for p, s in zip(*c, strict=True)
    ]


def examples(inputs, answers=None):
    return Examples(inputs, answers or [""] * len(inputs), lambda i: f"sample, record {i}")


def result_file(folder, name="metrics.json"):
    (path,) = pathlib.Path(folder).rglob(name)
    if name.endswith(".jsonl"):
        return [json.loads(line) for line in path.read_text().splitlines()]
    return json.loads(path.read_text())


def answers_in(folder):
    """The predictions, without the field that earlier releases did not write."""
    rows = result_file(folder, "predictions.jsonl")
    return [{key: x for key, x in row.items() if key != "finish_reason"} for row in rows]


def small_config(**changes):
    sizes = {"num_embed": 40, "embed_dim": 16, "hidden_dim": 24, "num_heads": 2, "head_dim": 8}
    return model.GemmaConfig(
        **sizes | {"num_kv_heads": 1, "attention_types": "LG", "sliding_window_size": 6} | changes
    )


def mesh_of(device_kind):
    device = jax.sharding.AbstractDevice(device_kind, 1, "tpu" if "TPU" in device_kind else "gpu")
    return jax.sharding.AbstractMesh((1,), ("devices",), abstract_device=device)


def tokens(seed, *shape, high=40):
    return np.random.default_rng(seed).integers(5, high, shape, np.int32)


def sampled(decoder, params, prompts, slots=1, buckets=(8,), **options):
    """The completions of an engine that is made for them."""
    driver = Driver(Engine(decoder, params, slots=slots, buckets=buckets, **options), params)
    return driver.generate(list(map(Request, prompts)))


@contextlib.contextmanager
def compilations():
    """Yields a list, which gets an entry whenever JAX traces or compiles."""
    events = []

    def listen(event, seconds, **_):
        events.append(event)

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        yield events
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)


def collate(prompts, answers, prompt_len, num_canvases=2, canvas_size=4, pad=0):
    sizes = {"prompt_len": prompt_len, "num_canvases": num_canvases, "canvas_size": canvas_size}
    return Collator(**sizes, eos=1, pad=pad)(list(prompts), list(answers))


def write_pairs(folder, pairs, eval_fraction=0.25):
    prompts, answers = zip(*pairs, strict=True)
    write_dataset(folder, Task(), [examples(prompts, answers)], eval_fraction=eval_fraction)
    return folder


def trainer_of(*flags):
    """From the flags of `train`."""
    fields = dict(str(flag).split("=", 1) for flag in flags)
    name = fields.pop("--cfg")
    overrides = {field.removeprefix("--cfg."): value for field, value in fields.items()}
    return recorded.resolve(files.load(name, overrides))


def opened(workdir, step=None, **flags):
    """Unlike `diffcanvas.load`, it reads no weights until they are needed."""
    return Run(Source(None, {"workdir": str(workdir), **flags}), step)


def weights(workdir, step):
    return jax.tree.map(np.asarray, opened(workdir, step).weights)


def record_of(workdir):
    return Workdir(workdir).record


def saved_steps(workdir):
    return Workdir(workdir).checkpoints.steps()


def read_curves(workdir):
    return Workdir(workdir).curves()


def read_held_out(workdir):
    return Workdir(workdir).held_out()


def read_results(workdir):
    return Workdir(workdir).results()


def copy_fixtures(folder):
    """Stored files hold absolute paths, in which `{fixtures}` stands for the copy's place."""
    copy = shutil.copytree(FIXTURES, folder / "fixtures")
    for path in copy.glob("format_*/**/*.json"):
        if b"{fixtures}" in (content := path.read_bytes()):
            path.write_bytes(content.replace(b"{fixtures}", bytes(copy)))
    return copy


def snapshot(folder):
    """Every file's bytes, and every folder."""
    return {path: path.is_file() and path.read_bytes() for path in pathlib.Path(folder).rglob("*")}


def flip(path, bit):
    data = bytearray(path.read_bytes())
    data[bit // 8] ^= 1 << bit % 8
    path.write_bytes(data)


def scalars(folder):
    """What TensorBoard has in one folder, as `{tag: {step: value}}`."""
    events = event_accumulator.EventAccumulator(str(folder), {"tensors": 0}).Reload()
    return {
        tag: {e.step: tensor_util.make_ndarray(e.tensor_proto) for e in events.Tensors(tag)}
        for tag in events.Tags()["tensors"]
    }


def write_sentencepiece(path, text=SENTENCE, **options):
    """Like Gemma's in its first ids, unless `options` say otherwise."""
    trained = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter([text] * 20),
        model_writer=trained,
        model_type="bpe",
        vocab_size=420,
        hard_vocab_limit=False,
        byte_fallback=True,
        user_defined_symbols=["<mask>", "<|turn>", "<turn|>", "<|tool_response>"],
        minloglevel=2,
        **{"pad_id": 0, "eos_id": 1, "bos_id": 2, "unk_id": 3} | options,
    )
    path.write_bytes(trained.getvalue())
    return path
