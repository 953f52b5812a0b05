"""Our sampler beside `transformers`' `generate`, on one random mixture-of-experts checkpoint.

    python benchmarks/sampler.py --peer_python=PYTHON_WITH_TORCH
    python benchmarks/sampler.py --shape=26b --dtype=bfloat16        # Ours alone.

Both take the same prompts and run exactly `--steps` passes over one canvas of 256, prefill
included. Without a peer it needs JAX and `etils[epath]` alone, and runs from a bare clone.
"""

import argparse
import importlib.util
import json
import pathlib
import statistics
import subprocess
import sys
import tempfile
import time

HERE = pathlib.Path(__file__).resolve().parent
if importlib.util.find_spec("diffcanvas") is None:
    spec = importlib.util.spec_from_file_location("diffcanvas", HERE.parent / "__init__.py")
    sys.modules["diffcanvas"] = importlib.util.module_from_spec(spec)

from diffcanvas.commands.process import keep_freed_memory  # noqa: E402

keep_freed_memory()

import jax  # noqa: E402
import jax.numpy as jnp  # noqa: E402
import numpy as np  # noqa: E402

from diffcanvas import model  # noqa: E402
from diffcanvas.common.trees import nest  # noqa: E402
from diffcanvas.model.engine.loop import Engine  # noqa: E402
from diffcanvas.model.engine.slots import Decoder  # noqa: E402
from diffcanvas.model.families import diffusion_gemma  # noqa: E402
from diffcanvas.model.networks.transformer import parameters  # noqa: E402

CANVAS = PROMPT = 256


def small(vocab, width, layers, experts, expert_dim):
    return model.GemmaConfig(
        num_embed=vocab,
        embed_dim=width,
        hidden_dim=2 * width,
        num_heads=width // 64,
        head_dim=64,
        num_kv_heads=width // 128,
        attention_types=("LLLLLG" * layers)[: layers - 1] + "G",
        global_key_size=128,
        num_global_kv_heads=1,
        k_eq_v_global=True,
        num_experts=experts,
        expert_dim=expert_dim,
        top_k_experts=4,
    )


SHAPES = {
    "100m": small(262_144, 256, 6, 32, 192),  # Gemma's vocabulary, which is most of the work.
    "100m_32k": small(32_768, 512, 6, 32, 256),  # The experts are most of the work.
    "26b": diffusion_gemma.CONFIG_26B,
}


def random_params(config, dtype):
    def make(key, path, shape):
        return parameters.initial_value(key, path, shape).astype(dtype)

    make = jax.jit(make, static_argnums=(1, 2))
    shapes = parameters.shapes(config).items()
    return nest(
        {
            path: make(jax.random.key(i), path.partition("/")[2], shape)
            for i, (path, shape) in enumerate(shapes)
        }
    )


def median_seconds(call, repeats):
    def once():
        began = time.perf_counter()
        jax.block_until_ready(call())
        return time.perf_counter() - began

    return statistics.median(once() for _ in range(repeats))


def matmul_rate(dtype):
    size = 2048 if jax.default_backend() == "cpu" else 8192
    x = jnp.ones((size, size), dtype)
    multiply = jax.jit(lambda x: jnp.dot(x, x, preferred_element_type=jnp.float32))
    return 2 * size**3 / median_seconds(lambda: multiply(x), 9)


def ours(backbone, params, prompts, args, answer_tokens=None):
    """Tokens per second, and matmul FLOPs per second in the denoising passes."""
    decoder = Decoder(
        backbone=backbone,
        noise=model.UniformNoise(),
        sampler=model.EntropyBound(steps=args.steps, stop_entropy=None),
        canvas_size=CANVAS,
        answer_tokens=answer_tokens,
    )
    engine = Engine(decoder, params, slots=len(prompts), buckets=[PROMPT])
    seconds = median_seconds(lambda: engine.generate(list(prompts)), args.repeats)
    return len(prompts) * CANVAS / seconds, engine.plan.flops * args.steps / seconds


def peer(folder, prompts, args):
    np.save(folder / "prompts.npy", prompts)
    settings = [folder, args.dtype, args.steps, args.repeats]
    command = [args.peer_python, HERE / "sampler_peer.py", *settings]
    output = subprocess.run(list(map(str, command)), check=True, stdout=subprocess.PIPE).stdout
    return json.loads(output.splitlines()[-1])


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--shape", choices=SHAPES, default="100m")
    parser.add_argument("--dtype", choices=("float32", "bfloat16"), default="float32")
    parser.add_argument("--batches", type=int, nargs="+", default=[1, 8])
    parser.add_argument("--steps", type=int, default=16)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--peer_python", help="a Python that has torch and transformers")
    args = parser.parse_args()

    config = SHAPES[args.shape]
    backbone, params = (
        model.Gemma(config=config, dtype=args.dtype),
        random_params(config, args.dtype),
    )
    peak = matmul_rate(args.dtype)
    count = sum(leaf.size for leaf in jax.tree.leaves(params))
    print(f"{count / 1e6:,.0f}M parameters on {jax.devices()[0].device_kind}, {args.dtype}")
    print(f"A plain matmul does {peak / 1e9:,.0f} GFLOP/s")
    with tempfile.TemporaryDirectory() as scratch:
        if args.peer_python:
            from diffcanvas.model.checkpoints.export import write_hub_folder

            write_hub_folder(pathlib.Path(scratch), config, params)
        for batch in args.batches:
            prompts = np.random.default_rng(0).integers(5, 30_000, (batch, PROMPT), np.int32)
            speed, flops = ours(backbone, params, prompts, args)
            listed, _ = ours(backbone, params, prompts, args, answer_tokens=tuple(range(5, 17)))
            print(
                f"batch {batch}: {speed:,.1f} tokens/s at {flops / peak:.0%} of the matmul rate; "
                f"{listed:,.1f} with 12 answer tokens"
            )
            if args.peer_python:
                theirs = peer(pathlib.Path(scratch), prompts, args)
                print(
                    f"  transformers: {theirs:,.1f} tokens/s; ours is {speed / theirs:.2f}x, "
                    f"and {listed / theirs:.1f}x with answer tokens"
                )


if __name__ == "__main__":
    main()
