"""The PEFT side of `lora_step.py`. It takes a step on the batch in each line of its input."""

import json
import sys
import time

import peft
import torch
import transformers

transformers.logging.set_verbosity_error()
transformers.logging.disable_progress_bar()
base = transformers.AutoModelForCausalLM.from_pretrained(sys.argv[1], dtype=torch.float32)
model = peft.get_peft_model(base, peft.LoraConfig(r=16, lora_alpha=16, target_modules="all-linear"))
model.train()
optimizer = torch.optim.Adam([x for x in model.parameters() if x.requires_grad], 1e-4, fused=True)

for line in sys.stdin:
    batch = {name: torch.tensor(rows) for name, rows in json.loads(line).items()}
    tokens, positions = batch["prompt"], torch.arange(batch["prompt"].shape[1])
    is_answer = (positions >= batch["places"][:, :1]) & (positions < batch["length"][:, None])
    began = time.perf_counter()
    # Padding is on the right, so causal attention needs no mask, and takes its fastest path.
    loss = model(tokens, labels=torch.where(is_answer, tokens, -100), use_cache=False).loss
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    print(json.dumps({"loss": loss.item(), "seconds": time.perf_counter() - began}), flush=True)
