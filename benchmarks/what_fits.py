"""Plans `adapt` for models of several sizes, on the cards that people have. Nothing is run.

    python benchmarks/what_fits.py [--targets t4 l4 rtx4090]

It needs the `cuda` extra, and no GPU. The models have Qwen 3's architecture, with weights stored in
bfloat16. For each card it tries ever larger models, until one does not fit.
"""

import argparse
import json
import pathlib
import subprocess
import sys
import tempfile

FIELDS = ("num_hidden_layers", "hidden_size", "intermediate_size", "num_attention_heads")
FIELDS += ("num_key_value_heads", "head_dim", "vocab_size", "tie_word_embeddings")
SHAPES = {
    "135M": (30, 576, 1536, 9, 3, 64, 49_152, True),
    "0.6B": (28, 1024, 3072, 16, 8, 128, 151_936, True),
    "1.7B": (28, 2048, 6144, 16, 8, 128, 151_936, True),
    "4B": (36, 2560, 9728, 32, 8, 128, 151_936, True),
    "8B": (36, 4096, 12288, 32, 8, 128, 151_936, False),
}
LEAN = [
    "--cfg.model.backbone.remat_matmuls=True",
    "--cfg.microbatches=8",
    "--cfg.evals.*.fuse_lora=False",
    "--cfg.evals.*.dtype=None",
    "--cfg.eval_ds.batch_size=4",
]


def plan(size, target, flags):
    with tempfile.TemporaryDirectory() as folder:
        config = dict(zip(FIELDS, SHAPES[size], strict=True))
        config |= {"model_type": "qwen3", "dtype": "bfloat16"}
        pathlib.Path(folder, "config.json").write_text(json.dumps(config))
        command = [sys.executable, "-m", "diffcanvas.cli", "plan", "--cfg=adapt", "--json"]
        command += [f"--target={target}:1", f"--cfg.aux.checkpoint={folder}", *flags]
        return json.loads(subprocess.check_output(command))


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--targets", nargs="+", default=["t4", "l4", "rtx4090"])
    for target in parser.parse_args().targets:
        sizes = list(SHAPES)
        for name, flags in (("default", []), ("lean", LEAN)):
            while sizes:
                found = plan(sizes[0], target, flags)
                step, sampling = (x["total_bytes"] / 2**30 for x in (found, found["sampler"]))
                verdict = "fits" if found["fits"] else "does not fit"
                figures = f"training {step:.1f} GiB, sampling {sampling:.1f} GiB"
                print(f"{target}, {name}, {sizes[0]}: {figures}; {verdict}", flush=True)
                if not found["fits"]:
                    break
                sizes.pop(0)


if __name__ == "__main__":
    main()
