"""Puzzles a second beside another version of diffcanvas, each with a run of its own or the same.

    python benchmarks/search.py FILE --workdir=DIR --baseline_python=PYTHON [--baseline_workdir=DIR]

The two take turns at `diffcanvas eval`, with each run's first evaluator.
"""

import argparse
import json
import pathlib
import statistics
import subprocess
import sys
import tempfile


def evaluate(python, workdir, file):
    with tempfile.TemporaryDirectory() as out:
        flags = [f"--cfg.workdir={workdir}", f"--examples={file}", f"--out={out}", "--cfg.seed=0"]
        command = [python, "-m", "diffcanvas.cli", "eval", *flags]
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
        (metrics,) = json.loads(pathlib.Path(out, "metrics.json").read_text()).values()
    return metrics


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file")
    parser.add_argument("--workdir", required=True)
    parser.add_argument("--baseline_python", required=True)
    parser.add_argument("--baseline_workdir")
    parser.add_argument("--repeats", type=int, default=3)
    args = parser.parse_args()
    sides = {
        "ours": (sys.executable, args.workdir),
        "baseline": (args.baseline_python, args.baseline_workdir or args.workdir),
    }
    rates = {name: [] for name in sides}
    for _ in range(args.repeats):
        for name, side in sides.items():
            found = evaluate(*side, args.file)
            rates[name].append(found["examples_per_second"])
            print(
                f"{name}: {found['sudoku_accuracy']:.1%} in {found['denoising_steps']:.1f} passes, "
                f"{rates[name][-1]:.1f} puzzles/s",
                flush=True,
            )
    ratios = [ours / theirs for ours, theirs in zip(*rates.values(), strict=True)]
    print(f"{statistics.median(ratios):.2f}x ({min(ratios):.2f} to {max(ratios):.2f})")


if __name__ == "__main__":
    main()
