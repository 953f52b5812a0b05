"""What `approximate_cache` costs in accuracy, on a small LLaDA that learns to sort 16 digits.

    python benchmarks/approximate_cache.py

The model has 4 layers of width 64. It is trained from random weights, and decodes in blocks of 8.
"""

import argparse
import json
import pathlib
import tempfile

import masked
import numpy as np

import diffcanvas
from diffcanvas import cli

FIELDS = {"model_type": "llada", "vocab_size": 263, "mask_token_id": 4, "weight_tying": False}
FIELDS |= {"d_model": 64, "mlp_hidden_size": 128, "n_layers": 4, "n_heads": 4}


def train(folder, pairs, steps):
    (base := folder / "base").mkdir()
    masked.write_checkpoint(base, FIELDS)
    rows = (json.dumps({"prompt": prompt, "response": answer}) for prompt, answer in pairs)
    (folder / "pairs.jsonl").write_text("\n".join(rows))
    cli.run(["convert", str(folder / "pairs.jsonl"), f"--out={folder / 'pairs'}"])
    flags = {"aux.checkpoint": base, "aux.data": folder / "pairs", "workdir": folder / "run"}
    flags |= {"aux.tokenizer": "bytes", "aux.prompt_len": 17, "aux.learning_rate": 5e-3}
    flags |= {"aux.canvas_size": 8, "aux.num_canvases": 3, "num_train_steps": steps}
    flags |= {"model.lora": None, "model.backbone.remat": False, "train_ds.batch_size": 32}
    flags |= {f"{ds}.prompt_template": "{text}" for ds in ("train_ds", "eval_ds")}
    flags |= {"evaluate_at_end": False, "validation_examples": 0}
    cli.run(["train", "--cfg=text", *(f"--cfg.{name}={x}" for name, x in flags.items())])
    return folder / "run"


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--steps", type=int, default=400)
    parser.add_argument("--count", type=int, default=500, help="of held-out prompts")
    args = parser.parse_args()
    drawn = np.random.default_rng(0).integers(0, 10, (20_000, 16)).astype(str)
    pairs = list({"".join(digits): "".join(sorted(digits)) for digits in drawn}.items())
    prompts, references = zip(*pairs[: args.count], strict=True)
    with tempfile.TemporaryDirectory() as folder:
        workdir = train(pathlib.Path(folder), pairs[args.count :], args.steps)
        exact, cached = (
            diffcanvas.load(workdir, overrides={"evals.*.approximate_cache": on}).generate(prompts)
            for on in (False, True)
        )
    for name, answers in (("Recomputed", exact), ("approximate_cache", cached)):
        print(f"{name}: {np.equal(answers, references).mean():.1%} right")
    print(f"The same answer for {np.equal(exact, cached).mean():.1%} of {args.count} prompts")


if __name__ == "__main__":
    main()
