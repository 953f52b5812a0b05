"""Our sampler beside `transformers`' `generate`, on one random mixture-of-experts checkpoint.

    python benchmarks/sampler.py --peer_python=PYTHON_WITH_TORCH

Both take the same prompts and run exactly `--steps` passes over one canvas of 256, prefill
included. They take turns, and each figure is the median over the turns. For the 26B shape on a GPU
or TPU, see `accelerator.py`.
"""

import argparse
import contextlib
import pathlib
import tempfile

import numpy as np
import random_model
from random_model import CANVAS, seconds


def compare(backbone, params, peer, batch, args, peak):
    """Prints one line for each way that we sample."""
    from diffcanvas.model.sampling_weights import quantize

    def engine(params, answer_tokens=None):
        return random_model.driver(backbone, params, batch, args.steps, answer_tokens)

    engines = {
        "ours": engine(params),
        "with 12 answer tokens": engine(params, tuple(range(5, 17))),
        "in int8": engine(quantize(params, backbone.input_axes, "int8")),
    }
    prompts, times, theirs = random_model.requests(batch), {name: [] for name in engines}, []
    for _ in range(args.repeats):
        for name, each in engines.items():
            times[name].append(seconds(each.generate, prompts))
        theirs += [peer(batch, args.steps)] if peer else []
    share = engines["ours"].engine.plan.flops * args.steps / np.median(times["ours"]) / peak
    print(f"batch {batch}, at {share:.0%} of the matmul rate:")
    for name, taken in (times | {"transformers": theirs} if peer else times).items():
        ratios = np.divide(theirs, taken) if peer and taken is not theirs else ()
        versus = (
            f", {np.median(ratios):.2f}x transformers ({min(ratios):.2f} to {max(ratios):.2f})"
            if len(ratios)
            else ""
        )
        print(f"  {name}: {batch * CANVAS / np.median(taken):,.1f} tokens/s{versus}", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--shape", choices=random_model.SHAPES, default="100m")
    parser.add_argument("--dtype", choices=("float32", "bfloat16"), default="float32")
    parser.add_argument("--batches", type=int, nargs="+", default=[1, 8])
    parser.add_argument("--steps", type=int, default=16)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--peer_python", help="a Python that has torch and transformers")
    args = parser.parse_args()

    backbone, params = random_model.build(args.shape, args.dtype)
    peak = random_model.matmul_rate(args.dtype)
    print(f"{args.shape} in {args.dtype}. A plain matmul does {peak / 1e9:,.0f} GFLOP/s")
    with contextlib.ExitStack() as stack:
        peer = None
        if args.peer_python:
            from diffcanvas.model.checkpoints.export import write_hub_folder

            folder = stack.enter_context(tempfile.TemporaryDirectory())
            write_hub_folder(pathlib.Path(folder), backbone.config, params)
            peer = stack.enter_context(random_model.peer(args.peer_python, folder, args.dtype))
        for batch in args.batches:
            compare(backbone, params, peer, batch, args, peak)


if __name__ == "__main__":
    main()
