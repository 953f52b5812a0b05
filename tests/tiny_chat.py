"""A tiny random chat model, whose tokenizer can spell any text."""

import json

import numpy as np
import safetensors.numpy
import tokenizers

CONTROLS = ["<|im_start|>", "<|im_end|>"]
_TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
_TEXT = '{"name": "Oslo", "items": [1, 2], "ok": true} it is the capital, user assistant'


def write_tokenizer(folder):
    tokenizer = tokenizers.ByteLevelBPETokenizer()
    tokenizer.train_from_iterator([_TEXT] * 9, 400, special_tokens=CONTROLS, show_progress=False)
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {"eos_token": CONTROLS[1], "chat_template": _TEMPLATE}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return tokenizer.get_vocab_size()


def write(folder):
    """Its likeliest tokens stand out, so that rounding decides between none."""
    vocab, width, rng = write_tokenizer(folder), 16, np.random.default_rng(0)
    config = {"model_type": "llama", "vocab_size": vocab, "hidden_size": width}
    config |= {"intermediate_size": width, "num_hidden_layers": 1, "num_attention_heads": 2}
    (folder / "config.json").write_text(json.dumps(config))
    layer = "model.layers.0."
    square = [f"self_attn.{x}" for x in "qkvo"] + [f"mlp.{x}" for x in ("gate", "up", "down")]
    norms = ["model.norm", f"{layer}input_layernorm", f"{layer}post_attention_layernorm"]
    tensors = {f"{layer}{name}_proj": rng.normal(size=(width, width)) / 3 for name in square}
    tensors |= {name: rng.normal(size=(vocab, width)) for name in ("model.embed_tokens", "lm_head")}
    tensors |= {name: np.ones(width) for name in norms}
    tensors = {f"{name}.weight": np.float32(x) for name, x in tensors.items()}
    safetensors.numpy.save_file(tensors, folder / "model.safetensors")
    return folder
