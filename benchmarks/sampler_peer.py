"""The `transformers` side of `sampler.py`, in a process of its own. Prints tokens per second."""

import statistics
import sys
import time

import numpy as np
import torch
import transformers

folder, dtype, steps, repeats = sys.argv[1:]
transformers.logging.set_verbosity_error()
transformers.logging.disable_progress_bar()
config = transformers.AutoConfig.from_pretrained(folder)
config.vision_config.num_hidden_layers = 1  # It never runs.
device = "cuda" if torch.cuda.is_available() else "cpu"
model = transformers.DiffusionGemmaForBlockDiffusion.from_pretrained(
    folder, config=config, dtype=getattr(torch, dtype)
).to(device)
prompts = torch.tensor(np.load(f"{folder}/prompts.npy"), dtype=torch.long, device=device)


def seconds(prompts, steps):
    passes = []
    hook = model.model.decoder.register_forward_hook(lambda *_: passes.append(1))
    began = time.perf_counter()
    settings = {"max_new_tokens": 256, "max_denoising_steps": steps, "confidence_threshold": 1e-30}
    model.generate(prompts, **settings).sequences.cpu()
    elapsed = time.perf_counter() - began
    hook.remove()
    assert len(passes) == steps, f"transformers ran {len(passes)} passes, not {steps}"
    return elapsed


seconds(prompts[:1], 1)
print(
    len(prompts)
    * 256
    / statistics.median(seconds(prompts, int(steps)) for _ in range(int(repeats)))
)
