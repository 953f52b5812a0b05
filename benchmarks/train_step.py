"""The lean losses and their gradients, beside a plain version that holds all the logits."""

import pathlib
import runpy
import statistics
import time

import jax
import numpy as np

from diffcanvas import model
from diffcanvas.commands.shared.process import keep_freed_memory

keep_freed_memory()
plain = runpy.run_path(pathlib.Path(__file__).parents[1] / "tests" / "plain.py")["losses"]
backbone = model.Gemma(
    config=model.GemmaConfig(
        num_embed=262_144,
        embed_dim=128,
        hidden_dim=512,
        num_heads=4,
        head_dim=32,
        num_kv_heads=2,
        attention_types="LG",
    )
)
objective, key = model.Denoising(), jax.random.key(0)
params = jax.jit(backbone.init)(key)
tokens = np.random.default_rng(0).integers(5, 262_144, (2, 512), np.int32)
batch = {
    "prompt": tokens[:, :256],
    "prompt_length": np.full(2, 256, np.int32),
    "canvas": tokens[:, 256:, None],
    "canvas_mask": np.ones((2, 256), bool),
    "encoder_target": np.roll(tokens, -1, 1),
    "encoder_target_mask": np.ones((2, 512), bool),
}
versions = {
    "lean": lambda params, batch: sum(objective(backbone, params, batch, key, ())[0].values()),
    "plain": lambda params, batch: sum(plain(objective, backbone, params, batch, key).values()),
}
seconds = {}
for name, loss in versions.items():
    step = jax.jit(jax.value_and_grad(loss)).lower(params, batch).compile()
    times = []
    for _ in range(4):
        began = time.perf_counter()
        value, _ = jax.block_until_ready(step(params, batch))
        times.append(time.perf_counter() - began)
    seconds[name] = statistics.median(times[1:])
    memory = step.memory_analysis().temp_size_in_bytes / 2**30
    print(f"{name}: loss {value:.5f}, {seconds[name]:.2f} s, {memory:.2f} GiB of temporary memory")
print(f"lean is {seconds['plain'] / seconds['lean']:.2f}x as fast")
