"""Loading a 2 GB checkpoint: peak memory, and bytes read from a disk and a bucket. Linux only.

The bucket is the tests' emulator, on 127.0.0.1.
"""

import concurrent.futures
import multiprocessing
import os
import pathlib
import re
import runpy
import tempfile
import time

import jax
import numpy as np
import orbax.checkpoint as ocp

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


def write(scratch):
    rng = np.random.default_rng(0)
    shapes = parameters.shapes(CONFIG)
    params = nest({path: rng.random(shape, np.float32) for path, shape in shapes.items()})
    write_hub_folder(scratch / "safetensors", CONFIG, params)
    chunks = jax.tree.map(lambda _: ocp.SaveArgs(chunk_byte_size=64 * 2**20), params)
    ocp.PyTreeCheckpointer().save(scratch / "orbax", params, save_args=chunks)
    (scratch / "orbax/config.json").write_bytes((scratch / "safetensors/config.json").read_bytes())


def load(source, size):
    jax.devices()
    before, began = counter("status", "VmRSS"), time.perf_counter()
    model.from_pretrained(source)
    peak = 1024 * (counter("status", "VmHWM") - before)
    print(f"  {time.perf_counter() - began:.1f} s, and a peak of {peak / size:.2f}x the weights")


def read_rows(source):
    checkpoint = model.Pretrained(str(source))
    (name,) = checkpoint.storage("embedder/input_embedding", 2).names
    before, began = counter("io", "rchar"), time.perf_counter()
    rows = checkpoint.tensors.read_rows(name, range(0, 200_000, 2000))
    read, seconds = counter("io", "rchar") - before, time.perf_counter() - began
    print(f"  100 embedding rows of {rows.nbytes:,} bytes: read {read:,} in {seconds:.2f} s")


def in_a_new_process(job, *args):
    with concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        pool.submit(job, *args).result()


def main(scratch):
    emulator = runpy.run_path(pathlib.Path(__file__).parents[1] / "tests" / "emulator.py")
    size = 4 * sum(map(np.prod, parameters.shapes(CONFIG).values()))
    in_a_new_process(write, scratch)
    for folder in (scratch / "safetensors", scratch / "orbax"):
        stored = sum(path.stat().st_size for path in folder.rglob("*"))
        print(f"{folder.name}, {stored / 1e9:.2f} GB on disk:", flush=True)
        in_a_new_process(load, folder, size)
        in_a_new_process(read_rows, folder)
        with emulator["running"]() as cloud:
            os.environ.update(emulator["ANONYMOUS"] | cloud.environment)
            source = cloud.upload(folder, cloud.make_bucket("bucket"), folder.name)
            print("From a bucket:", flush=True)
            in_a_new_process(load, source, size)
            print(f"  It fetched {cloud.served / stored:.3f}x the checkpoint's size", flush=True)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(pathlib.Path(scratch))
