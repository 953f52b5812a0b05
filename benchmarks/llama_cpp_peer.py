"""The llama.cpp side of `adapted.py`. It answers a JSON request on each line of its input.

It writes a Llama checkpoint as GGUF, and runs `llama-server` on it. That needs the `gguf` package.
"""

import json
import pathlib
import socket
import subprocess
import sys
import time
import urllib.request

import gguf
import safetensors.numpy

programs, folder, kind, threads = (
    pathlib.Path(sys.argv[1]),
    pathlib.Path(sys.argv[2]),
    *sys.argv[3:],
)


def write_gguf(path):
    config = json.loads((folder / "config.json").read_text())
    assert config["model_type"] == "llama" and not config.get("rope_scaling"), "not a plain Llama"
    heads = {"q": config["num_attention_heads"], "k": config["num_key_value_heads"]}
    out = gguf.GGUFWriter(path, "llama")
    out.add_block_count(config["num_hidden_layers"])
    out.add_context_length(config["max_position_embeddings"])
    out.add_embedding_length(config["hidden_size"])
    out.add_feed_forward_length(config["intermediate_size"])
    out.add_head_count(heads["q"])
    out.add_head_count_kv(heads["k"])
    out.add_layer_norm_rms_eps(config["rms_norm_eps"])
    out.add_rope_freq_base(config.get("rope_parameters", config)["rope_theta"])

    # Prompts arrive as ids, so only the stop token and the tokens' spellings matter.
    tokenizer = json.loads((folder / "tokenizer.json").read_text())["model"]
    out.add_tokenizer_model("gpt2")
    out.add_tokenizer_pre("smollm")
    out.add_token_list(sorted(tokenizer["vocab"], key=tokenizer["vocab"].get))
    out.add_token_merges([x if isinstance(x, str) else " ".join(x) for x in tokenizer["merges"]])
    out.add_eos_token_id(config["eos_token_id"])

    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    for shard in folder.glob("*.safetensors"):
        for name, w in safetensors.numpy.load_file(shard).items():
            if count := heads.get(name.removesuffix("_proj.weight").rpartition(".")[2]):
                # Its rotary pairs are neighbours, and ours are half a head apart.
                w = w.reshape(count, 2, -1, w.shape[1]).swapaxes(1, 2).reshape(w.shape)
            out.add_tensor(names.get_name(name, try_suffixes=(".weight",)), w)
    out.write_header_to_file()
    out.write_kv_data_to_file()
    out.write_tensors_to_file()
    out.close()


def answer(prompt, most):
    """The time is the server's own, without HTTP. Like us, it keeps a shared prefix's cache."""
    body = {"prompt": prompt, "n_predict": most, "temperature": 0, "top_k": 1, "cache_prompt": True}
    with local.open(f"{address}/completion", json.dumps(body).encode()) as reply:
        found = json.load(reply)
    seconds = (found["timings"]["prompt_ms"] + found["timings"]["predicted_ms"]) / 1000
    return {"text": found["content"], "seconds": seconds}


def is_ready():
    assert server.poll() is None, "llama-server has stopped"
    try:
        return local.open(f"{address}/health").status == 200
    except OSError:
        return False


quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
write_gguf(model := folder / f"for_{kind}.gguf")
if kind != "F32":
    whole, model = model, folder / f"{kind}.gguf"
    subprocess.run([programs / "llama-quantize", whole, model, kind], check=True, **quiet)
with socket.create_server(("127.0.0.1", 0)) as free:
    port = free.getsockname()[1]
address, local = (
    f"http://127.0.0.1:{port}",
    urllib.request.build_opener(urllib.request.ProxyHandler({})),
)
flags = ["--model", model, "--host", "127.0.0.1", "--port", str(port), "--threads", threads]
server = subprocess.Popen([programs / "llama-server", *flags, "--parallel", "1"], **quiet)
try:
    while not is_ready():
        time.sleep(0.2)
    for line in sys.stdin:
        print(json.dumps(answer(*json.loads(line))), flush=True)
finally:
    server.terminate()
