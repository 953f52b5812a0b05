"""The time and size of a report on 100,000 predictions, against just parsing them.

python benchmarks/report.py WORKDIR

It repeats the rows of the workdir's latest result, with every answer marked as wrong.
"""

import json
import pathlib
import shutil
import subprocess
import sys
import tempfile
import time

from diffcanvas.evaluation.provenance import hardware
from diffcanvas.workdir.folder import Workdir

COUNT = 100_000

with tempfile.TemporaryDirectory() as root:
    latest = Workdir(sys.argv[1]).results()[-1]
    folder = pathlib.Path(shutil.copytree(latest.folder, f"{root}/result"))
    files = sorted(folder.glob("*.jsonl"))
    for file in files:
        rows = [json.loads(line) | {"correct": False} for line in file.read_text().splitlines()]
        file.write_text("".join(json.dumps(rows[i % len(rows)]) + "\n" for i in range(COUNT)))

    began = time.perf_counter()
    for file in files:
        list(map(json.loads, file.read_text().splitlines()))
    parsing = time.perf_counter() - began
    began = time.perf_counter()
    subprocess.run([sys.executable, "-m", "diffcanvas.cli", "report", folder], check=True)
    seconds = time.perf_counter() - began
    print(
        f"{len(latest.sampled)} × {COUNT:,} predictions on {hardware()}: {seconds:.1f} s, "
        f"{seconds / parsing:.1f} times their parsing; "
        f"{(folder / 'report.html').stat().st_size / 1e6:.1f} MB"
    )
