"""Peak memory of loading a 2 GB checkpoint, and bytes read for 100 embedding rows. Linux only."""

import concurrent.futures
import multiprocessing
import pathlib
import re
import tempfile

import jax
import numpy as np

from diffcanvas import model
from diffcanvas.common.trees import nest
from diffcanvas.model.checkpoints.export import write_hub_folder
from diffcanvas.model.networks.transformer import parameters

CONFIG = model.GemmaConfig(
    num_embed=262_144,
    embed_dim=1024,
    hidden_dim=2048,
    num_heads=8,
    head_dim=128,
    num_kv_heads=4,
    attention_types="LLLG",
    k_eq_v_global=True,
    num_experts=32,
    expert_dim=512,
    top_k_experts=4,
)


def counter(file, name):
    return int(re.search(rf"{name}:\s+(\d+)", pathlib.Path("/proc/self", file).read_text())[1])


def write(folder):
    shapes = parameters.shapes(CONFIG)
    write_hub_folder(folder, CONFIG, nest({p: np.ones(s, np.float32) for p, s in shapes.items()}))


def load(folder):
    size = sum(path.stat().st_size for path in folder.glob("*.safetensors"))
    jax.devices()
    before = counter("status", "VmRSS")
    model.from_pretrained(folder)
    peak = 1024 * (counter("status", "VmHWM") - before)
    print(f"{size / 1e9:.2f} GB checkpoint: the peak is {peak / size:.2f}x its size")
    tensors = model.Pretrained(str(folder)).tensors
    before = counter("io", "rchar")
    rows = tensors.read_rows("model.decoder.embed_tokens.weight", range(0, 200_000, 2000))
    print(f"100 rows of {rows.nbytes:,} bytes: read {counter('io', 'rchar') - before:,}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        for job in (write, load):
            with concurrent.futures.ProcessPoolExecutor(
                1, multiprocessing.get_context("spawn")
            ) as pool:
                pool.submit(job, pathlib.Path(scratch)).result()
