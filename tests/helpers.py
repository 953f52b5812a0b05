"""Samples and shortcuts that several test files use."""

import io
import json
import pathlib
import subprocess
import sys

import numpy as np
import sentencepiece

from diffcanvas import cli, model
from diffcanvas.data import Examples
from diffcanvas.data.sudoku import generator

REFERENCE = pathlib.Path(__file__).parent / "fixtures" / "reference_checkpoint"
COMMAND = [sys.executable, "-m", "diffcanvas.cli"]
# Overrides that make `configs/sudoku.py` quick to compile.
TINY = [
    "--cfg=sudoku",
    "--cfg.model.backbone.config.attention_types=G",
    "--cfg.model.backbone.config.embed_dim=16",
    "--cfg.optimizer=py::optax.adam(0.01)",
    "--cfg.train_ds.batch_size=4",
    "--cfg.evals={}",
]
ONE_EVALUATOR = (
    "--cfg.evals.margin=py::diffcanvas.evaluation.Evaluator("
    "sampler=diffcanvas.model.Margin(steps=4), scorer=diffcanvas.evaluation.SudokuScorer())"
)


def run(*args):
    cli.run([str(arg) for arg in args])


def spawn(*args, **options):
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True} | options
    return subprocess.Popen([*COMMAND, *map(str, args)], **options)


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


def small_config(**changes):
    sizes = {"num_embed": 40, "embed_dim": 16, "hidden_dim": 24, "num_heads": 2, "head_dim": 8}
    return model.GemmaConfig(
        **sizes | {"num_kv_heads": 1, "attention_types": "LG", "sliding_window_size": 6} | changes
    )


def tokens(seed, *shape, high=40):
    return np.random.default_rng(seed).integers(5, high, shape, np.int32)


def write_sentencepiece(path, **options):
    text = "solve the grid then reply with digits 0 1 2 3 4 5 6 7 8 9 user model system <a> b|c"
    trained = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter([text] * 20),
        model_writer=trained,
        model_type="bpe",
        vocab_size=380,
        hard_vocab_limit=False,
        byte_fallback=True,
        user_defined_symbols=["<mask>", "<|turn>", "<turn|>", "<|tool_response>"],
        pad_id=0,
        eos_id=1,
        bos_id=2,
        unk_id=3,
        minloglevel=2,
        **options,
    )
    path.write_bytes(trained.getvalue())
    return path
