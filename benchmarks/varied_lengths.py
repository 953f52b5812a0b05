"""Trains `adapt` on prompts of 4 to 955 tokens and answers of 1 to 255.

    python benchmarks/varied_lengths.py CHECKPOINT [--steps=520]

It prints the padding for three distributions of the lengths, beside that of rows padded to the
longest prompt and answer. It then trains on the first, and prints the time and the memory.
"""

import argparse
import pathlib
import subprocess
import sys
import tempfile
import time

import numpy as np
import psutil

from diffcanvas.commands.shared import process
from diffcanvas.data import Examples, Task, load_tokenizer
from diffcanvas.data.store.writer import write_dataset

RECORDS = 3000
DISTRIBUTIONS = {
    "uniform": lambda rng, low, high: rng.integers(low, high + 1, RECORDS),
    "log-uniform": lambda rng, low, high: np.exp(rng.uniform(*np.log([low, high + 1]), RECORDS)),
    "log-normal": lambda rng, low, high: rng.lognormal(np.log(high / 12), 1, RECORDS).clip(
        low, high
    ),
}


def write(folder, tokenizer, draw):
    rng = np.random.default_rng(0)
    words = [x for x in (" a", " b", " c") if len(tokenizer.encode(x)) == 1] or list("abc")
    prompts, answers = (
        ["".join(rng.choice(words, int(size))) for size in draw(rng, *ends)]
        for ends in ((4, 955), (1, 255))
    )
    write_dataset(folder, Task(), [Examples(prompts, answers, str)], eval_fraction=0.02)


def print_padding(name, flags, steps):
    from diffcanvas.training.cfg import building, files

    ds = building.for_training(files.load("adapt", flags), flags, is_recorded=False)[0].train_ds
    batches, shared = [ds.training_batch(step) for step in range(steps)], len(ds.shared_prefix)
    rows = [batch["packed_mask"][:, shared:] for batch in batches]
    widest = ds.lengths.prompts.max() - shared + 2 * max(x["canvas"].shape[1] for x in batches)
    real = sum(each.sum() for each in rows)
    print(
        f"{name}: {len({tuple(x.shape for x in batch.values()) for batch in batches})} shapes, "
        f"{1 - real / sum(each.size for each in rows):.0%} padding; in one shape, "
        f"{1 - real / (widest * steps * ds.batch_size):.0%}"
    )


def train(flags):
    flags = [f"--cfg.{field}={value}" for field, value in flags.items()]
    command = [sys.executable, "-m", "diffcanvas.cli", "train", "--cfg=adapt", *flags]
    began, memory = time.perf_counter(), []
    with subprocess.Popen([*command, "--cfg.evaluate_at_end=False"]) as job:
        while job.poll() is None:
            memory.append(psutil.Process(job.pid).memory_info().rss / 2**30)
            time.sleep(1)
    peaks = ", ".join(f"{part.max():.2f}" for part in np.array_split(memory, 4))
    print(f"Status {job.returncode} after {time.perf_counter() - began:.0f} s.")
    print(f"Peak GiB in each quarter of that time: {peaks}")


def main(scratch):
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("checkpoint")
    parser.add_argument("--steps", type=int, default=520)
    args = parser.parse_args()
    process.quieten()
    flags = {"aux.checkpoint": args.checkpoint, "workdir": str(scratch / "run")}
    for name, draw in DISTRIBUTIONS.items():
        write(scratch / name, load_tokenizer(args.checkpoint), draw)
        print_padding(name, flags | {"aux.data": str(scratch / name)}, args.steps)
    train(flags | {"aux.data": scratch / "uniform", "num_train_steps": args.steps})


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(pathlib.Path(folder))
