"""Our sampling from LLaDA, Dream, SDAR and LLaDA2, beside a plain PyTorch loop.

    python benchmarks/masked.py --peer_python=PYTHON_WITH_TORCH

Each family gets a random checkpoint of about 100M weights, and decodes one request in its own way,
in float32. No token of a random model passes a threshold, so each pass reveals one. The two sides
take turns, and each figure is the median over the turns. The prompt's pass is included.
"""

import argparse
import collections
import dataclasses
import json
import math
import pathlib
import tempfile
import time

import jax
import numpy as np
import peer_process
import safetensors.numpy

from diffcanvas import model
from diffcanvas.common.trees import flatten
from diffcanvas.model.engine.driver import Driver, decoder_for
from diffcanvas.model.engine.engine import Engine
from diffcanvas.model.engine.requests import Request
from diffcanvas.model.networks.transformer.masked import usual_canvas_size
from diffcanvas.model.sampling_weights import fuse_all

_SHARED = {"vocab_size": 32_768, "mask_token_id": 32_767, "rope_theta": 5e5, "rms_norm_eps": 1e-5}
_QWEN = _SHARED | {"hidden_size": 640, "intermediate_size": 1920, "num_hidden_layers": 12}
_QWEN |= {"num_attention_heads": 10, "num_key_value_heads": 2, "head_dim": 64}
_QWEN |= {"tie_word_embeddings": False}
_EXPERTS = {"num_experts": 16, "num_experts_per_tok": 4, "moe_intermediate_size": 128}
_EXPERTS |= {"num_shared_experts": 1, "first_k_dense_replace": 1, "n_group": 4, "topk_group": 2}
_OLMO = {"d_model": 640, "mlp_hidden_size": 1728, "n_layers": 12, "n_heads": 10, "n_kv_heads": 10}
SHAPES = {
    "llada": _SHARED | _OLMO | {"weight_tying": False},
    "Dream": _QWEN,
    "sdar": _QWEN,
    "llada2_moe": _QWEN | _EXPERTS | {"routed_scaling_factor": 2.5, "partial_rotary_factor": 0.5},
}


def write_checkpoint(folder, fields):
    """Writes random weights in a family's format. Returns their number."""
    (folder / "config.json").write_text(json.dumps(fields))
    checkpoint, parts = model.Pretrained(str(folder)), collections.defaultdict(dict)
    weights = flatten(jax.device_get(jax.jit(checkpoint.stated_backbone.init)(jax.random.key(0))))
    for path, weight in weights.items():
        own = checkpoint.family.storage(path, weight.ndim)
        for name, first, part in zip(own.names, own.first_rows, own.to_stored(weight), strict=True):
            parts[name][first] = part
    tensors = {name: np.concatenate([x[i] for i in sorted(x)]) for name, x in parts.items()}
    safetensors.numpy.save_file(tensors, folder / "model.safetensors")
    return sum(math.prod(x.shape) for x in weights.values())


def drivers(loaded, args):
    backbone, sampler = loaded.backbone, loaded.sampler

    def driver(params, sampler=sampler, **options):
        decoder = decoder_for(
            backbone,
            sampler,
            noise=model.MaskingNoise(mask_token=backbone.mask),
            canvas_size=usual_canvas_size(backbone),
            max_tokens=args.answer,
            **options,
        )
        return Driver(Engine(decoder, params, slots=1, buckets=[args.prompt]), params)

    fused = fuse_all(loaded.params, backbone)  # As `diffcanvas.load` does.
    found = {"ours": driver(fused)}
    if not backbone.abilities.block_length:
        in_blocks = dataclasses.replace(sampler, whole_answer=False)
        found["approximate_cache"] = driver(fused, in_blocks, approximate_cache=True)
    return found


def compare(folder, ask, args):
    loaded = model.from_pretrained(folder)
    sampler, ours = loaded.sampler, drivers(loaded, args)
    settings = {
        "count": args.answer,
        "mask": loaded.backbone.mask,
        "size": args.answer if sampler.whole_answer else usual_canvas_size(loaded.backbone),
        "block_causal": bool(loaded.backbone.abilities.block_length),
        "threshold": sampler.threshold,
        "by_entropy": sampler.by_entropy,
    }
    times, same = collections.defaultdict(list), collections.Counter()
    for turn in range(args.repeats + 1):  # The first compiles, and is not counted.
        prompt = np.random.default_rng(turn).integers(0, 32_000, args.prompt, np.int32)
        theirs, seconds = ask(settings | {"prompt": prompt.tolist()})
        times["PyTorch"].append(seconds)
        for name, driver in ours.items():
            began = time.perf_counter()
            (done,) = driver.generate([Request(prompt)])
            times[name].append(time.perf_counter() - began)
            same[name] += done.tokens == theirs
    for name, taken in times.items():
        line = f"  {name}: {args.answer / np.median(taken[1:]):.1f} tokens/s"
        if name in ours:
            ratios = np.divide(times["PyTorch"], taken)[1:]
            line += f", {np.median(ratios):.2f}x ({min(ratios):.2f} to {max(ratios):.2f})"
            line += f", the same tokens for {same[name]} of {len(taken)} prompts"
        print(line, flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--peer_python", required=True, help="has torch and transformers")
    parser.add_argument("--families", nargs="+", choices=SHAPES, default=list(SHAPES))
    parser.add_argument("--prompt", type=int, default=64, help="tokens")
    parser.add_argument("--answer", type=int, default=64, help="tokens")
    parser.add_argument("--repeats", type=int, default=3)
    args = parser.parse_args()
    for name in args.families:
        with tempfile.TemporaryDirectory() as folder:
            size = write_checkpoint(pathlib.Path(folder), SHAPES[name] | {"model_type": name})
            print(f"{name}, with {size / 1e6:.0f}M weights:")
            with peer_process.asking(args.peer_python, "masked_peer.py", folder) as ask:
                compare(folder, ask, args)


if __name__ == "__main__":
    main()
