"""The Sudoku pipeline beside a chain of stock per-record `gm.data` transforms, in one process."""

import itertools
import pathlib
import runpy
import tempfile
import time

import bagz
import grain
import numpy as np
import tensorflow as tf
from gemma import gm

from diffcanvas.configs.sudoku_lora import SYSTEM_PROMPT
from diffcanvas.data import make_sudoku_ds
from diffcanvas.data.batching.batcher import epoch_order
from diffcanvas.data.store.writer import write_dataset
from diffcanvas.data.sudoku import Generated, Sudoku
from diffcanvas.data.tokenizing import chat

TEMPLATE = chat.gemma_turns(SYSTEM_PROMPT)
BATCH, LENGTH, RECORDS, BATCHES = 64, 256, 2048, 192


def train_tokenizer(path):
    """Like Gemma's in what matters here: BPE, single digits, and its first token ids."""
    words = TEMPLATE.replace("<|turn>", " ").replace("<turn|>", " ")
    helpers = runpy.run_path(pathlib.Path(__file__).parents[1] / "tests" / "helpers.py")
    helpers["write_sentencepiece"](
        path,
        f"{words} 0 1 2 3 4 5 6 7 8 9",
        split_digits=True,
        add_dummy_prefix=False,
        normalization_rule_name="identity",
    )
    return gm.text.Gemma4Tokenizer(path=path)


def stock_batches(path, tokenizer):
    def parse(record):
        features = tf.train.Example.FromString(record).features.feature
        return {
            "prompt": features["puzzle"].bytes_list.value[0],
            "canvas": features["solution"].bytes_list.value[0],
        }

    def finish(example):
        """Canvases and encoder targets, which `gm.data` has no transform for."""
        prompt, answer = example["prompt"], example["canvas"]
        canvas = np.where(answer == 0, 1, answer)
        tokens = np.concatenate([prompt, canvas])
        length = np.int32(np.count_nonzero(prompt))
        target = np.append(tokens[1:], 0)
        target[length - 1] = canvas[0]
        return {
            "prompt": prompt,
            "prompt_length": length,
            "canvas": canvas[:, None],
            "answer_length": np.int32(np.count_nonzero(answer)),
            "canvas_id": np.zeros(LENGTH, np.int32),
            "canvas_mask": np.ones(LENGTH, bool),
            "encoder_target": target,
            "encoder_target_mask": (tokens > 0) & (target > 0),
        }

    order = np.concatenate([epoch_order(RECORDS, 0, epoch) for epoch in range(8)]).tolist()
    ds = grain.MapDataset.source(order).map(bagz.Reader(path).__getitem__).map(parse)
    for transform in (
        gm.data.DecodeBytes(key=["prompt", "canvas"]),
        gm.data.FormatText(key="prompt", template=TEMPLATE),
        gm.data.Tokenize(key="prompt", tokenizer=tokenizer, add_bos=True),
        gm.data.Tokenize(key="canvas", tokenizer=tokenizer),
        gm.data.Pad(key=["prompt", "canvas"], max_length=LENGTH),
    ):
        ds = ds.map(transform.map)
    options = grain.ReadOptions(num_threads=0, prefetch_buffer_size=0)
    return iter(ds.map(finish).to_iter_dataset(options).batch(BATCH))


def timed(batches):
    """The first epoch's batches, to compare, and the records per second after it."""
    kept = list(itertools.islice(batches, RECORDS // BATCH))
    began = time.perf_counter()
    count = sum(len(batch["prompt"]) for batch in itertools.islice(batches, BATCHES))
    return kept, count / (time.perf_counter() - began)


with tempfile.TemporaryDirectory() as scratch:
    folder = pathlib.Path(scratch)
    tokenizer = train_tokenizer(folder / "tokenizer.model")
    write_dataset(folder, Sudoku(), Generated(count=RECORDS).chunks(), eval_fraction=0)
    path = str(folder / "train.bagz")
    ds = make_sudoku_ds(
        path, True, BATCH, LENGTH, 1, LENGTH, prompt_template=TEMPLATE, tokenizer=tokenizer, seed=0
    )
    ours, our_rate = timed(iter(ds))
    theirs, their_rate = timed(stock_batches(path, tokenizer))
for a, b in zip(ours, theirs, strict=True):
    np.testing.assert_equal(a, dict(b))
print(
    f"ours {our_rate:,.0f} records/s, stock {their_rate:,.0f}: "
    f"{our_rate / their_rate:.1f}x, with identical batches"
)
