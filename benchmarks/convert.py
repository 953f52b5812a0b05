"""Time and peak memory of `diffcanvas convert`, beside Python's `csv` merely reading the file.

python benchmarks/convert.py ROWS
"""

import csv
import pathlib
import resource
import subprocess
import sys
import tempfile
import time

import numpy as np

from diffcanvas.data.sudoku import generator, symmetry

rows, rng = int(sys.argv[1]), np.random.default_rng(0)
pairs = np.concatenate([np.stack(chunk) for chunk in generator.generate(1000)], 1)
with tempfile.TemporaryDirectory() as scratch:
    path = pathlib.Path(scratch) / "puzzles.csv"
    with path.open("wb") as file:
        file.write(b"puzzle,solution\n")
        comma, newline = (np.full((1000, 1), ord(char), np.uint8) for char in ",\n")
        for _ in range(rows // 1000):
            puzzles, solutions = symmetry.shuffle(pairs, rng) + ord("0")
            file.write(np.hstack([puzzles, comma, solutions, newline]).tobytes())
    began = time.perf_counter()
    with path.open() as file:
        sum(1 for _ in csv.reader(file))
    baseline, began = time.perf_counter() - began, time.perf_counter()
    command = [sys.executable, "-m", "diffcanvas.cli", "convert", path, f"--out={scratch}/out"]
    subprocess.run(command, check=True)
    seconds = time.perf_counter() - began
peak = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / 1024
print(f"{rows:,} rows: {seconds:.1f} s, {seconds / baseline:.0f}x csv's time, peak {peak:.0f} MiB")
