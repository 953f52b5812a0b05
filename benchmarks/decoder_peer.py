"""The `transformers` side of `adapted.py`. It answers a JSON request on each line of its input."""

import json
import sys
import time

import numpy as np
import torch
import transformers

transformers.logging.set_verbosity_error()
transformers.logging.disable_progress_bar()
model = transformers.AutoModelForCausalLM.from_pretrained(sys.argv[1], dtype=torch.float32)
tokenizer = transformers.AutoTokenizer.from_pretrained(sys.argv[1])


def answer(text, most, logits_file=None):
    chat = [{"role": "user", "content": text}]
    inputs = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
    prompt, began = inputs["input_ids"][0].tolist(), time.perf_counter()
    greedy = {"do_sample": False, "repetition_penalty": 1.0}  # Qwen's files set a penalty.
    tokens = model.generate(**inputs, **greedy, max_new_tokens=most)[0, len(prompt) :]
    seconds = time.perf_counter() - began
    if logits_file:
        np.save(logits_file, model(**inputs).logits[0].detach())
    text = tokenizer.decode(tokens, skip_special_tokens=True)
    return {"prompt": prompt, "text": text, "seconds": seconds}


for line in sys.stdin:
    print(json.dumps(answer(*json.loads(line))), flush=True)
