"""A LoRA training step beside `transformers` with PEFT, on the same batches, in float32.

    python benchmarks/lora_step.py DATASET --peer_python=PYTHON_WITH_PEFT

Both sides train rank 16 on SmolLM2's attention and MLP with Adam, on the next-token loss of the
answers, and they take turns. Ours is the trainer of `configs/adapt.py` with that objective. A batch
is padded to its longest row, and no side shares the rows' common prefix.
"""

import argparse
import dataclasses
import sys
import time

import peer_process

from diffcanvas.commands.shared.process import keep_freed_memory

keep_freed_memory()

import jax  # noqa: E402
import jax.numpy as jnp  # noqa: E402
import numpy as np  # noqa: E402
from kauldron import kd  # noqa: E402

from diffcanvas import model  # noqa: E402
from diffcanvas.common import compilation_cache  # noqa: E402
from diffcanvas.data.batching.canvases import pad  # noqa: E402
from diffcanvas.model.ops.readout import cross_entropy  # noqa: E402
from diffcanvas.training.cfg import building, files  # noqa: E402


@dataclasses.dataclass(frozen=True, kw_only=True)
class NextToken(model.BlockDiffusion):
    loss_names = ("encoder",)

    def __call__(self, backbone, params, batch, key, carry):
        tokens, places, counted = batch["prompt"], batch["places"], batch["counted"]
        hidden = backbone.encode(params, tokens, batch["length"])[0]
        before = jnp.take_along_axis(hidden, places[..., None] - 1, 1)
        targets = jnp.take_along_axis(tokens, places, 1)
        losses = cross_entropy(backbone.readout(params), before, targets, counted)
        return {"encoder": losses.sum() / counted.sum()}, carry


def as_rows(batch):
    """Joins each prompt to its answer and EOS. `places` are the positions of those two."""
    starts, sizes = batch["prompt_length"], batch["answer_length"] + 1
    parts = zip(batch["prompt"], starts, batch["canvas"][..., 0], sizes, strict=True)
    rows = [np.r_[prompt[:start], answer[:size]] for prompt, start, answer, size in parts]
    spans = [np.arange(start, len(row)) for start, row in zip(starts, rows, strict=True)]
    places, counted = pad(spans, sizes.max(), 1)
    tokens = pad(rows, max(map(len, rows)), 0)[0]
    return {"prompt": tokens, "length": starts + sizes, "places": places, "counted": counted}


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("dataset")
    parser.add_argument("--peer_python", default=sys.executable)
    parser.add_argument("--batches", type=int, default=3)
    parser.add_argument("--repeats", type=int, default=3)
    args = parser.parse_args()

    compilation_cache.turn_on()
    flags = {
        "aux.data": args.dataset,
        "workdir": "runs/none",  # Nothing is written.
        "model.backbone.dtype": "float32",
        "model.objective": "py::__main__.NextToken()",
        "optimizer": "py::optax.adam(1e-4)",
        "train_losses": "{}",
    }
    trainer = building.for_training(files.load("adapt", flags), flags, is_recorded=False)[0]
    state, seconds = trainer.trainstep.init(), {"ours": 0.0, "peft": 0.0}
    folder = trainer.model.pretrained.folder
    with peer_process.asking(args.peer_python, "lora_step_peer.py", folder) as ask:
        for index in range(args.batches):
            rows, times = as_rows(trainer.train_ds.training_batch(index)), []
            placed = kd.sharding.device_put(rows, trainer.sharding.batch)
            for _ in range(args.repeats + 1):
                began = time.perf_counter()
                state, aux = jax.block_until_ready(trainer.trainstep.step(state, placed))
                ours = time.perf_counter() - began
                theirs = ask({name: x.tolist() for name, x in rows.items()})
                if index == 0 and not times:
                    loss = float(aux.compute(flatten=True).loss_values["losses/total"])
                    print(f"The first loss: ours {loss:.4f}, PEFT's {theirs['loss']:.4f}")
                times.append((ours, theirs["seconds"]))
            ours, theirs = np.median(times[1:], 0)  # The first step compiles, or warms up.
            print(f"{rows['prompt'].shape} tokens: ours {ours:.2f} s, PEFT {theirs:.2f} s")
            seconds = {"ours": seconds["ours"] + ours, "peft": seconds["peft"] + theirs}
    print(f"Ours is {seconds['peft'] / seconds['ours']:.2f}x as fast.")


if __name__ == "__main__":
    main()
