"""Gives the tiny LLaDA, Dream, SDAR and LLaDA2 a tokenizer, in the files that Dream has."""

import json
import shutil

from helpers import MASKED

_TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.content }}<|im_end|>{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>{% endif %}"
)
_CONTROLS = {112: "<|endoftext|>", 113: "<|im_start|>", 114: "<|im_end|>", 121: "<|mask|>"}


def write(name, folder):
    """A token is one ASCII character. Only the block-causal models' tokenizers name the mask."""
    shutil.copytree(MASKED / name, folder, dirs_exist_ok=True)
    pieces = [*map(chr, range(33, 127)), "Ġ", "Ċ", *(f"x{i}" for i in range(96, 128))]
    vocab = {piece: i for i, piece in enumerate(pieces) if i not in _CONTROLS}
    (folder / "vocab.json").write_text(json.dumps(vocab))
    (folder / "merges.txt").write_text("#version: 0.2\n")
    settings = {
        "tokenizer_class": "DreamTokenizer",
        "added_tokens_decoder": {i: {"content": x, "special": True} for i, x in _CONTROLS.items()},
        "eos_token": _CONTROLS[112],
        "chat_template": _TEMPLATE,
    }
    if name in ("sdar", "llada2_moe"):
        settings["mask_token"] = _CONTROLS[121]
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return folder
