"""Time and peak memory of `diffcanvas convert`, beside a library merely reading the file.

    python benchmarks/convert.py ROWS [csv | jsonl | json | parquet | txt]

The CSV has puzzles, and the text file is one document with lines of 1,000 bytes. The others have
conversations of two exchanges, and so twice as many examples.
"""

import csv
import itertools
import json
import os
import pathlib
import subprocess
import sys
import tempfile
import time

import numpy as np


def write_puzzles(path, rows):
    from diffcanvas.data.sudoku import generator, symmetry

    rng = np.random.default_rng(0)
    pairs = np.concatenate([np.stack(chunk) for chunk in generator.generate(1000)], 1)
    with path.open("wb") as file:
        file.write(b"puzzle,solution\n")
        comma, newline = (np.full((1000, 1), ord(char), np.uint8) for char in ",\n")
        for _ in range(rows // 1000):
            puzzles, solutions = symmetry.shuffle(pairs, rng) + ord("0")
            file.write(np.hstack([puzzles, comma, solutions, newline]).tobytes())


def write_text(path, rows):
    rng, alphabet = np.random.default_rng(0), np.frombuffer(b"etaoinshrdlucm   ", np.uint8)
    with path.open("wb") as file:
        for _ in range(rows // 1000):
            lines = rng.choice(alphabet, (1000, 1000))
            lines[:, -1] = ord("\n")
            file.write(lines.tobytes())


def conversations(rows):
    rng = np.random.default_rng(0)
    for _ in range(rows):
        turns = zip(
            ["user", "assistant"] * 2, itertools.batched(rng.bytes(200).hex(), 100), strict=True
        )
        yield {"messages": [{"role": role, "content": "".join(text)} for role, text in turns]}


def write_conversations(path, rows):
    if path.suffix == ".parquet":  # In one group of rows, which is the hardest to stream.
        import pyarrow.parquet

        parts = map(
            pyarrow.Table.from_pylist, map(list, itertools.batched(conversations(rows), 9999))
        )
        pyarrow.parquet.write_table(pyarrow.concat_tables(parts), path, row_group_size=rows)
        return
    start, between, end = ("[", ",", "]") if path.suffix == ".json" else ("", "\n", "\n")
    with path.open("w") as file:
        for index, row in enumerate(conversations(rows)):
            file.write((between if index else start) + json.dumps(row))
        file.write(end)


def read_plainly(path):
    if path.suffix == ".parquet":
        import pyarrow.parquet

        return sum(len(b.to_pylist()) for b in pyarrow.parquet.ParquetFile(path).iter_batches(1024))
    with path.open() as file:
        if path.suffix == ".json":
            return len(json.load(file))
        if path.suffix == ".txt":
            return sum(1 for _ in file)
        return sum(
            1 for _ in (csv.reader(file) if path.suffix == ".csv" else map(json.loads, file))
        )


rows, kind = int(sys.argv[1]), [*sys.argv, "csv"][2]
# Linux counts a parent's peak of memory as its child's, so the parent of `convert` stays small.
with tempfile.TemporaryDirectory() as scratch:
    path, timing = pathlib.Path(scratch, f"rows.{kind}"), pathlib.Path(scratch, "seconds")
    if not os.fork():
        {"csv": write_puzzles, "txt": write_text}.get(kind, write_conversations)(path, rows)
        began = time.perf_counter()
        read_plainly(path)
        timing.write_text(str(time.perf_counter() - began))
        os._exit(0)
    os.wait()
    baseline, began = float(timing.read_text()), time.perf_counter()
    command = [sys.executable, "-m", "diffcanvas.cli", "convert", path, f"--out={scratch}/out"]
    command += ["--task=documents"] if kind == "txt" else []
    _, status, usage = os.wait4(subprocess.Popen(command).pid, 0)
    seconds = time.perf_counter() - began
assert status == 0
print(
    f"{rows:,} rows of {kind}: {seconds:.1f} s, {seconds / baseline:.0f}x the time of reading it, "
    f"peak {usage.ru_maxrss / 1024:.0f} MiB"
)
