"""What the sampling benchmarks share: random weights, our engine, and `transformers` beside it.

Importing it makes `diffcanvas` importable from a bare clone.
"""

import contextlib
import importlib.util
import json
import pathlib
import subprocess
import sys
import time

HERE = pathlib.Path(__file__).resolve().parent
if importlib.util.find_spec("diffcanvas") is None:
    spec = importlib.util.spec_from_file_location("diffcanvas", HERE.parent / "__init__.py")
    sys.modules["diffcanvas"] = importlib.util.module_from_spec(spec)

from diffcanvas.commands.shared.process import keep_freed_memory  # noqa: E402

keep_freed_memory()

import jax  # noqa: E402
import jax.numpy as jnp  # noqa: E402
import numpy as np  # noqa: E402

from diffcanvas import model  # noqa: E402
from diffcanvas.common.trees import flatten, nest  # noqa: E402
from diffcanvas.model.engine.driver import Driver  # noqa: E402
from diffcanvas.model.engine.requests import Request  # noqa: E402
from diffcanvas.model.engine.slots import Decoder  # noqa: E402
from diffcanvas.model.families import diffusion_gemma  # noqa: E402
from diffcanvas.model.networks.transformer import parameters  # noqa: E402
from diffcanvas.model.placement import weight_shardings  # noqa: E402
from diffcanvas.model.sampling_weights import quantize  # noqa: E402

CANVAS = PROMPT = 256


def _small(vocab, width, layers, experts, expert_dim):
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
    "100m": _small(262_144, 256, 6, 32, 192),  # Gemma's vocabulary, which is most of the work.
    "100m_32k": _small(32_768, 512, 6, 32, 256),  # The experts are most of the work.
    "26b": diffusion_gemma.CONFIG_26B,
}


def build(shape, dtype, quantized=None):
    """A backbone and its weights, each made where it will lie, and quantized before the next."""
    backbone = model.Gemma(config=SHAPES[shape], dtype=dtype)
    arrangement = model.Mesh().in_sampling()

    def make(key, path, shape):
        weight = {path: parameters.initial_value(backbone.config, key, path, shape).astype(dtype)}
        weight = quantize(weight, backbone.input_axes, quantized) if quantized else nest(weight)
        shardings = weight_shardings(arrangement, backbone, weight)
        return flatten(jax.lax.with_sharding_constraint(weight, shardings))[path]

    make = jax.jit(make, static_argnums=(1, 2))  # By the path within a layer, so layers share it.
    shapes = parameters.shapes(backbone.config).items()
    return backbone, nest(
        {
            path: jax.block_until_ready(make(jax.random.key(i), path.partition("/")[2], shape))
            for i, (path, shape) in enumerate(shapes)
        }
    )


def prompts(batch):
    return np.random.default_rng(0).integers(5, 30_000, (batch, PROMPT), np.int32)


def requests(batch):
    return list(map(Request, prompts(batch)))


def driver(backbone, params, batch, steps, answer_tokens=None):
    """Every canvas takes exactly `steps` passes."""
    decoder = Decoder(
        backbone=backbone,
        noise=model.UniformNoise(),
        sampler=model.EntropyBound(steps=steps, stop_entropy=None),
        canvas_size=CANVAS,
        answer_tokens=answer_tokens,
    )
    return Driver.ready(decoder, params, slots=batch, buckets=[PROMPT])


def seconds(call, *args):
    began = time.perf_counter()
    jax.block_until_ready(call(*args))
    return time.perf_counter() - began


def matmul_rate(dtype):
    """FLOPs a second of one large product on one device."""
    size = 2048 if jax.default_backend() == "cpu" else 8192
    x = jnp.ones((size, size), dtype)
    multiply = jax.jit(lambda x: jnp.dot(x, x, preferred_element_type=jnp.float32))
    return 2 * size**3 / np.median([seconds(multiply, x) for _ in range(9)])


@contextlib.contextmanager
def peer(python, folder, dtype):
    """`transformers` in a process of its own, as a function from a batch size and steps to seconds.

    `folder` has a config and, unless the peer is to make up its own, weights.
    """
    command = [python, HERE / "sampler_peer.py", folder, dtype]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, **pipes) as process:

        def answer():
            if not (line := process.stdout.readline()):
                sys.exit("transformers failed; its error is above.")
            return float(line)

        def generate(batch, steps):
            print(json.dumps([prompts(batch).tolist(), steps]), file=process.stdin, flush=True)
            return answer()

        answer()  # It has loaded and warmed up.
        yield generate
