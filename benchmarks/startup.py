"""The CPU time of a `predict` of one prompt, beside that of starting JAX.

    python benchmarks/startup.py runs/sudoku [--prompt=TEXT]

The first call begins with an empty compilation cache. The later ones take turns with the baseline.
"""

import argparse
import os
import resource
import statistics
import subprocess
import sys
import tempfile

PUZZLE = "53..7....6..195....98....6.8...6...34..8.3..17...2...6.6....28....419..5....8..79"
BASELINE = ["-c", "import jax.numpy as n; n.ones(1)"]


def cpu_seconds(arguments, **options):
    def so_far():
        return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])

    before = so_far()
    done = subprocess.run([sys.executable, *arguments], capture_output=True, text=True, **options)
    if done.returncode:
        sys.exit(done.stderr)
    return so_far() - before


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("workdir")
    parser.add_argument("--prompt", default=PUZZLE)
    parser.add_argument("--repeats", type=int, default=5)
    args = parser.parse_args()

    predict = ["-m", "diffcanvas.cli", "predict", f"--cfg.workdir={args.workdir}", "-"]
    with tempfile.TemporaryDirectory() as cache:
        hub = os.environ.get("HF_HOME") or os.path.expanduser("~/.cache/huggingface")
        options = {
            "input": args.prompt,
            "env": os.environ | {"XDG_CACHE_HOME": cache, "HF_HOME": hub},
        }
        first = cpu_seconds(predict, **options)
        pairs = [
            (cpu_seconds(BASELINE), cpu_seconds(predict, **options)) for _ in range(args.repeats)
        ]
    baseline, later = map(statistics.median, zip(*pairs, strict=True))
    print(f"Starting JAX: {baseline:.2f} CPU seconds")
    for name, seconds in (("The first predict", first), ("A later one", later)):
        print(f"{name}: {seconds:.2f}, which is {seconds / baseline:.1f}x")


if __name__ == "__main__":
    main()
