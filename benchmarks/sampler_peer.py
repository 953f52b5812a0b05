"""The `transformers` side of the sampling benchmarks. For each request on its input, it prints the
seconds that `generate` took."""

import json
import pathlib
import sys
import time

import torch
import transformers

folder, dtype = sys.argv[1], getattr(torch, sys.argv[2])
transformers.logging.set_verbosity_error()
transformers.logging.disable_progress_bar()
config = transformers.AutoConfig.from_pretrained(folder)
config.vision_config.num_hidden_layers = 1  # It never runs.
device = "cuda" if torch.cuda.is_available() else "cpu"
kind = transformers.DiffusionGemmaForBlockDiffusion
if any(pathlib.Path(folder).glob("*.safetensors")):
    model = kind.from_pretrained(folder, config=config, dtype=dtype).to(device)
else:
    with torch.device(device):
        model = kind._from_config(config, dtype=dtype).eval()


def seconds(prompts, steps):
    prompts, passes = torch.tensor(prompts, device=device), []
    hook = model.model.decoder.register_forward_hook(lambda *_: passes.append(1))
    began = time.perf_counter()
    settings = {"max_new_tokens": 256, "max_denoising_steps": steps, "confidence_threshold": 1e-30}
    model.generate(prompts, **settings).sequences.cpu()
    elapsed = time.perf_counter() - began
    hook.remove()
    assert len(passes) == steps, f"transformers ran {len(passes)} passes, not {steps}"
    return elapsed


print(seconds([[5] * 256], 1), flush=True)
for line in sys.stdin:
    print(seconds(*json.loads(line)), flush=True)
