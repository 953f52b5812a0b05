"""A sampler's pass over random weights of the 26B shape, on this machine's GPUs or TPUs.

    python benchmarks/accelerator.py
    python benchmarks/accelerator.py --quantized=int8     # For a 40 GB card.

It needs JAX alone, runs from a bare clone, and downloads nothing. If this Python also has `torch`
and `transformers`, they run first, on one GPU and on random weights of their own: two copies of the
model would not fit. A pass is timed apart from the prefill, and tokens/s includes it.
"""

import argparse
import importlib.util
import json
import os
import pathlib
import sys
import tempfile

os.environ.setdefault("XLA_PYTHON_CLIENT_MEM_FRACTION", "0.92")

import jax
import jax.numpy as jnp
import numpy as np
import random_model
from random_model import CANVAS, seconds

from diffcanvas.model.chips import CHIPS, Chip, Kind
from diffcanvas.model.families import diffusion_gemma


def time_peer(args):
    """For each batch size, the seconds of a pass and of a whole answer."""
    with tempfile.TemporaryDirectory() as folder:
        config = diffusion_gemma.format_config(random_model.SHAPES[args.shape])
        (pathlib.Path(folder) / "config.json").write_text(json.dumps(config))
        with random_model.peer(args.peer_python, folder, args.dtype) as generate:
            for batch in args.batches:
                generate(batch, 1)
                one, whole = (
                    np.median([generate(batch, steps) for _ in range(args.repeats)])
                    for steps in (1, args.steps)
                )
                yield batch, ((whole - one) / (args.steps - 1), whole)


def time_ours(driver, args):
    engine, passes = driver.engine, []
    requests = random_model.requests(engine.slots)
    whole = [seconds(driver.generate, requests) for _ in range(args.repeats + 1)][1:]
    for _ in range(args.repeats):
        for request in requests:
            engine.submit(request)
        for _ in range(
            len(requests) + 1
        ):  # Each prompt takes a step. The first pass waits for them.
            engine.step(driver.params)
        passes.append(seconds(engine.step, driver.params, args.steps))
    return np.median(passes) / (args.steps - 1), np.median(whole)


def this_chip(dtype):
    """From its data sheet, or else from a large matmul and a large sum."""
    kind = jax.devices()[0].device_kind
    if known := next((chip for chip in CHIPS.values() if chip.device_kind == kind), None):
        return known, "data sheet"
    x, total = jnp.ones(2**27), jax.jit(jnp.sum)
    bandwidth = x.nbytes / min(seconds(total, x) for _ in range(5))
    return Chip(kind, 0, random_model.matmul_rate(dtype), bandwidth), "measured"


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--shape", choices=random_model.SHAPES, default="26b")
    parser.add_argument("--dtype", choices=("float32", "bfloat16"), default="bfloat16")
    parser.add_argument("--quantized", choices=("int8", "fp8"))
    parser.add_argument("--batches", type=int, nargs="+", default=[1, 8])
    parser.add_argument("--steps", type=int, default=16)
    parser.add_argument("--repeats", type=int, default=3)
    has_peer = all(map(importlib.util.find_spec, ("torch", "transformers")))
    parser.add_argument(
        "--peer_python",
        default=sys.executable * has_peer,
        help="a Python with torch and transformers, or '' for none; default: this one",
    )
    args = parser.parse_args()
    if args.steps < 2:
        parser.error("--steps must be at least 2")

    theirs = dict(time_peer(args)) if args.peer_python else {}  # Before JAX takes the memory.
    chip, source = this_chip(args.dtype)
    print(
        f"{args.shape} in {args.quantized or args.dtype} on {jax.device_count()} × "
        f"{chip.device_kind}: {chip.flops / 1e12:.3g} TFLOP/s and {chip.bandwidth / 1e12:.3g} TB/s "
        f"each ({source})"
    )
    if Kind.of(chip.device_kind) is Kind.HOPPER and not importlib.util.find_spec("absl"):
        print("The experts run in portable tiles. For JAX's faster kernel: pip install absl-py")
    backbone, params = random_model.build(args.shape, args.dtype, args.quantized)
    for batch in args.batches:
        driver = random_model.driver(backbone, params, batch, args.steps)
        (a_pass, whole), plan = time_ours(driver, args), driver.engine.plan
        flops = plan.flops / jax.device_count()
        least = chip.seconds_at_roofline(flops, plan.argument_bytes)
        print(
            f"batch {batch}: {a_pass * 1e3:,.1f} ms a pass, {least / a_pass:.0%} of the roofline, "
            f"{batch * CANVAS / whole:,.0f} tokens/s at {args.steps} passes a canvas",
            flush=True,
        )
        if batch in theirs:
            their_pass, their_whole = theirs[batch]
            print(
                f"  transformers: {their_pass * 1e3:,.1f} ms a pass, "
                f"{batch * CANVAS / their_whole:,.0f} tokens/s; ours is {their_whole / whole:.2f}x"
            )


if __name__ == "__main__":
    main()
