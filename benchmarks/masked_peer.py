"""LLaDA, Dream, SDAR and LLaDA2 checkpoints in the stock classes of `transformers`.

Run as a script, it is the peer of `masked.py`. For each request on its input, it prints the tokens
that a plain loop gives, and the seconds that they took.
"""

import json
import pathlib
import re
import sys
import tempfile
import time

import safetensors.torch
import torch
import transformers

_NAMES = {
    r"transformer\.blocks": "layers",
    r"model\.transformer\.ff_out": "lm_head",
    r"transformer\.wte|word_embeddings": "embed_tokens",
    r"transformer\.ln_f": "norm",
    r"(?<=\d\.)(?=[qkv]_proj)": "self_attn.",
    r"attn_out|attention\.dense": "self_attn.o_proj",
    r"(?<=\d\.)up_proj": "mlp.up_proj",
    r"ff_proj": "mlp.gate_proj",
    r"ff_out": "mlp.down_proj",
    r"attn_norm": "input_layernorm",
    r"ff_norm": "post_attention_layernorm",
    r"attention\.(q|k)\w+_layernorm": r"self_attn.\1_norm",
    r"expert_bias": "e_score_correction_bias",
}
_SHARED = (
    *("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "head_dim"),
    *("num_attention_heads", "num_key_value_heads", "rms_norm_eps", "rope_theta"),
    *("tie_word_embeddings", "moe_intermediate_size", "num_experts_per_tok", "n_group"),
    *("topk_group", "routed_scaling_factor", "first_k_dense_replace", "partial_rotary_factor"),
)


def _config(own):
    shared = {name: own[name] for name in _SHARED if name in own}
    match own["model_type"]:
        case "llada":
            sizes = {
                "hidden_size": own["d_model"],
                "intermediate_size": own["mlp_hidden_size"],
                "num_hidden_layers": own["n_layers"],
                "num_attention_heads": own["n_heads"],
                "num_key_value_heads": own["n_kv_heads"],
            }
            return transformers.LlamaConfig(
                **shared, **sizes, tie_word_embeddings=own["weight_tying"]
            )
        case "Dream":
            return transformers.Qwen2Config(**shared)
        case "sdar":
            return transformers.Qwen3Config(**shared)
    experts = {
        "n_routed_experts": own["num_experts"],
        "n_shared_experts": own["num_shared_experts"],
    }
    return transformers.Glm4MoeConfig(**shared, **experts, use_qk_norm=True)


class Stock:
    def __init__(self, folder):
        transformers.logging.disable_progress_bar()
        folder = pathlib.Path(folder)
        own = json.loads((folder / "config.json").read_text())
        self.shift, config, tensors = own["model_type"] == "Dream", _config(own), {}
        for path in folder.glob("*.safetensors"):
            for name, x in safetensors.torch.load_file(path).items():
                for theirs, stock in _NAMES.items():
                    name = re.sub(theirs, stock, name)
                parts = {name: x}
                if "query_key_value" in name:
                    keys = config.num_key_value_heads * config.head_dim
                    names = (re.sub(r"attention\.\w+", f"self_attn.{x}_proj", name) for x in "qkv")
                    parts = dict(zip(names, x.split([len(x) - 2 * keys, keys, keys]), strict=True))
                tensors |= {name: part.clone() for name, part in parts.items()}
        with tempfile.TemporaryDirectory() as renamed:
            config.save_pretrained(renamed)
            safetensors.torch.save_file(tensors, f"{renamed}/model.safetensors", {"format": "pt"})
            self.model, info = transformers.AutoModelForCausalLM.from_pretrained(
                renamed, dtype=torch.float32, output_loading_info=True
            )
        assert not info["missing_keys"] and not info["unexpected_keys"], info

    @torch.inference_mode()
    def logits(self, tokens, block=None, cache=None):
        """Predicts each of the tokens, which follow the cache's. Without `block`, all see all."""
        start = cache.get_seq_length() if cache else 0
        blocks = torch.arange(start + len(tokens)) // (block or 10**9)
        sees = (blocks <= blocks[start:, None])[None, None]
        options = {"past_key_values": cache, "use_cache": cache is not None}
        logits = self.model(tokens[None], attention_mask=sees, **options).logits[0]
        return torch.cat([logits[:1], logits[:-1]]) if self.shift else logits

    def generate(self, prompt, count, mask, size, block_causal, threshold, by_entropy):
        """Decodes greedily. A block-causal model keeps its finished blocks in a KV cache."""
        first = len(prompt) // size * size if block_causal else len(prompt)
        end = first + -(-(len(prompt) + count - first) // size) * size
        tokens = torch.tensor(prompt + [mask] * (end - len(prompt)))
        cache = transformers.DynamicCache() if block_causal else None
        for start in range(first, end, size):
            canvas = tokens[start : start + size]
            if block_causal and start:
                self.logits(tokens[cache.get_seq_length() : start], size, cache)
            while (masked := canvas == mask).any():
                if block_causal:
                    logits = self.logits(canvas, size, cache)
                    cache.crop(-size)
                else:
                    logits = self.logits(tokens)[start : start + size]
                probs = logits.softmax(-1)
                top, best = probs.index_fill(1, torch.tensor(mask), 0).max(-1)
                confidence = -torch.special.entr(probs).sum(-1) if by_entropy else top
                revealed = masked & (top > threshold)
                revealed[confidence.where(masked, -torch.inf).argmax()] = True
                canvas[revealed] = best[revealed]
        return tokens[len(prompt) :][:count].tolist()


if __name__ == "__main__":
    stock = Stock(sys.argv[1])
    for line in sys.stdin:
        began = time.perf_counter()
        answer = stock.generate(**json.loads(line))
        print(json.dumps([answer, time.perf_counter() - began]), flush=True)
