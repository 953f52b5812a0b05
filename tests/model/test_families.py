"""Autoregressive checkpoints, against what `transformers` computed on the same tiny ones."""

import json
import shutil
import subprocess

import jax
import numpy as np
import pytest
import safetensors.numpy
from helpers import DECODERS, PEER

from diffcanvas import model
from diffcanvas.common.errors import UserError
from diffcanvas.model import lora
from diffcanvas.model.checkpoints.adapter import write_adapter
from diffcanvas.model.checkpoints.export import write_hub_folder
from diffcanvas.model.checkpoints.loaded import Model

NAMES = sorted(path.parent.name for path in DECODERS.glob("*/config.json"))


def edited(name, folder, drop=(), **changes):
    shutil.copytree(DECODERS / name, folder, dirs_exist_ok=True)
    config = json.loads((folder / "config.json").read_text())
    text = config.get("text_config", config)
    text.update(changes)
    for field in drop:
        del text[field]
    (folder / "config.json").write_text(json.dumps(config))
    return model.Pretrained(str(folder))


def tuned(name):
    base, rng = model.from_pretrained(DECODERS / name), np.random.default_rng(0)
    shapes = jax.eval_shape(lambda: model.LoRA(rank=2).init(base.backbone, jax.random.key(0)))
    factors = jax.tree.map(lambda x: rng.normal(0, 0.2, x.shape).astype(np.float32), shapes)
    return Model(base.backbone, lora.attach(base.params, factors))


@pytest.mark.parametrize("name", NAMES)
def test_logits_are_those_of_transformers_alone_and_in_a_padded_batch(name):
    tokens, logits = np.load(DECODERS / name / "expected.npz").values()
    batch = np.stack([tokens, np.where(np.arange(20) < 7, tokens, 2)])
    found = model.from_pretrained(DECODERS / name).next_token_logits(batch)
    np.testing.assert_allclose(found[0], logits, atol=1e-4)
    np.testing.assert_allclose(found[1, :7], logits[:7], atol=1e-4)


def test_the_configs_of_transformers_4_mean_the_same(tmp_path):
    rope = json.loads((DECODERS / "llama/config.json").read_text())["rope_parameters"]
    older = {
        "llama": {"rope_theta": rope.pop("rope_theta"), "rope_scaling": rope},
        "gemma3": {
            "rope_scaling": {"rope_type": "linear", "factor": 8},
            "sliding_window_pattern": 2,
        },
        "qwen2": {"rope_theta": 1e4, "rope_scaling": None},
    }
    for name, changes in older.items():
        drop = ["rope_parameters"] + ["layer_types"] * (name != "llama")
        found = edited(name, tmp_path / name, drop, **changes).config
        assert found == model.pretrained_config(str(DECODERS / name))


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("llama", {"model_type": "mamba"}, "model type 'mamba'.*llama, mistral"),
        ("llama", {"hidden_act": "relu"}, "hidden_act='relu'"),
        ("llama", {"mlp_bias": True}, "mlp_bias=True"),
        ("llama", {"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ("llama", {"quantization_config": {"bits": 4}}, "quantization_config"),
        ("llama", {"hidden_size": None}, "lacks hidden_size"),
        ("llama", {"hidden_size": "16"}, "wrong kind"),
        ("qwen2", {"rope_parameters": {"rope_type": "yarn", "factor": 4}}, "yarn"),
        ("qwen3", {"attention_bias": True}, "attention_bias=True"),
        ("qwen3", {"layer_types": ["linear_attention"] * 2}, "linear_attention"),
        ("gemma3", {"attn_logit_softcapping": 50.0}, "attn_logit_softcapping=50"),
        ("gemma3", {"use_bidirectional_attention": True}, "use_bidirectional_attention"),
        ("gemma4_text", {"vocab_size_per_layer_input": 32}, "vocab_size_per_layer_input=32"),
        ("gemma4_text", {"num_kv_shared_layers": 3}, "num_kv_shared_layers=3"),
    ],
)
def test_what_would_change_the_arithmetic_is_refused_by_name(tmp_path, name, changes, message):
    with pytest.raises(UserError, match=message):
        edited(name, tmp_path, **changes).config  # noqa: B018


def test_next_token_logits_takes_1024_tokens_and_refuses_1025():
    llama = model.from_pretrained(DECODERS / "llama")
    with pytest.raises(UserError, match=r"row 0.*1025"):
        llama.next_token_logits(np.zeros((1, 1025), int))  # Token 0 is text here.
    assert llama.next_token_logits(np.zeros((1, 1024), int)).shape == (1, 1024, 64)


@pytest.mark.parametrize("name", NAMES)
def test_an_untouched_export_has_the_base_s_tensors_and_the_mask_beside_them(tmp_path, name):
    base, loaded = model.Pretrained(str(DECODERS / name)), model.from_pretrained(DECODERS / name)
    table = loaded.params["embedder"]
    np.testing.assert_allclose(table["mask_embedding"], np.mean(table["input_embedding"], 0), 1e-4)
    table["mask_embedding"] = np.arange(16, dtype=np.float32) / 3
    write_hub_folder(tmp_path, base.config, loaded.params, base=base)
    files = [next(folder.glob("*.safetensors")) for folder in (tmp_path, DECODERS / name)]
    np.testing.assert_equal(*map(safetensors.numpy.load_file, files))
    np.testing.assert_equal(
        *jax.device_get([model.from_pretrained(tmp_path).params, loaded.params])
    )


def test_a_tied_table_that_is_stored_twice_is_exported_twice(tmp_path):
    base = edited("qwen3", tmp_path / "base")
    stored = safetensors.numpy.load_file(file := tmp_path / "base/model.safetensors")
    safetensors.numpy.save_file(
        stored | {"lm_head.weight": stored["model.embed_tokens.weight"]}, file
    )
    params = model.from_pretrained(base.source).params
    params["embedder"]["input_embedding"] += 1
    write_hub_folder(tmp_path / "out", base.config, params, base=base)
    written = safetensors.numpy.load_file(next(tmp_path.glob("out/*.safetensors")))
    np.testing.assert_equal(written["lm_head.weight"], stored["model.embed_tokens.weight"] + 1)


def test_a_stored_head_that_differs_from_a_tied_table_is_the_readout(tmp_path):
    edited("llama", tmp_path / "base", tie_word_embeddings=True)
    tokens, logits = np.load(DECODERS / "llama/expected.npz").values()
    loaded = model.from_pretrained(tmp_path / "base")
    np.testing.assert_allclose(loaded.next_token_logits(tokens[None])[0], logits, atol=1e-4)
    base = model.Pretrained(str(tmp_path / "base"))
    write_hub_folder(tmp_path / "out", base.config, loaded.params, base=base)
    assert json.loads((tmp_path / "out/config.json").read_text())["tie_word_embeddings"] is False
    files = [next(tmp_path.glob(f"{name}/*.safetensors")) for name in ("base", "out")]
    np.testing.assert_equal(*map(safetensors.numpy.load_file, files))


def test_gemma_3_is_read_and_exported_under_the_names_of_its_modules_too(tmp_path):
    base = edited("gemma3", tmp_path / "base")
    stored = safetensors.numpy.load_file(file := tmp_path / "base/model.safetensors")
    renamed = {f"model.{name.replace('.model.', '.')}": x for name, x in stored.items()}
    assert "model.language_model.embed_tokens.weight" in renamed
    safetensors.numpy.save_file(renamed, file)
    params, expected = (model.from_pretrained(x).params for x in (base.source, DECODERS / "gemma3"))
    np.testing.assert_equal(*jax.device_get([params, expected]))
    write_hub_folder(tmp_path / "out", base.config, params, base=base)
    written = safetensors.numpy.load_file(next(tmp_path.glob("out/*.safetensors")))
    np.testing.assert_equal(written, renamed)


def test_one_file_wins_over_the_index_of_an_earlier_save(tmp_path):
    base = edited("llama", tmp_path)
    stale = {"weight_map": {"lm_head.weight": "model-00001-of-00002.safetensors"}}
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps(stale))
    assert base.tensors.index == model.Pretrained(str(DECODERS / "llama")).tensors.index


@pytest.mark.parametrize(
    ("name", "changes", "types", "unrotated"),
    [
        ("mistral", {"sliding_window": None}, "GG", ()),
        ("smollm3", {"no_rope_layers": [0, 1]}, "GG", (0,)),
        (
            "smollm3",
            {"use_sliding_window": True, "sliding_window": 4, "layer_types": None},
            "GL",
            (1,),
        ),
    ],
)
def test_windows_and_rotary_positions_go_by_layer(tmp_path, name, changes, types, unrotated):
    config = edited(name, tmp_path, **changes).config
    assert (config.attention_types, config.layers_without_rope) == (types, unrotated)


def test_an_adapter_s_products_are_what_the_export_adds_to_the_base(tmp_path):
    base, params = model.Pretrained(str(DECODERS / "qwen2")), tuned("qwen2").params
    write_hub_folder(tmp_path, base.config, params, base=base)
    write_adapter(tmp_path, params, base)
    files = (*sorted(tmp_path.glob("*.safetensors")), DECODERS / "qwen2/model.safetensors")
    factors, fused, before = map(safetensors.numpy.load_file, files)
    config = json.loads((tmp_path / "adapter_config.json").read_text())
    assert len({path.stat().st_mode for path in tmp_path.iterdir()}) == 1
    assert len(config["target_modules"]) == 14 and config["r"] == config["lora_alpha"] == 2
    for module in config["target_modules"]:
        a, b = (factors[f"base_model.model.{module}.lora_{x}.weight"] for x in "AB")
        name = f"{module}.weight"
        np.testing.assert_allclose(b @ a, fused[name] - before[name], atol=1e-6)


@pytest.mark.skipif(not PEER, reason="needs the `peer` group, or DIFFCANVAS_PEER_PYTHON")
def test_transformers_loads_every_export_and_peft_every_adapter(tmp_path):
    tokens, expected = np.arange(3, 23)[None], {}
    for name in NAMES:
        base, ours = model.Pretrained(str(DECODERS / name)), tuned(name)
        write_hub_folder(tmp_path / name, base.config, ours.params, base=base)
        write_adapter(tmp_path / f"{name}.adapter", ours.params, base)
        expected[name] = ours.next_token_logits(tokens)
    script = f"""
import numpy, peft, torch, transformers
load, tokens = transformers.AutoModelForCausalLM.from_pretrained, torch.arange(3, 23)[None]
for name in {NAMES}:
    whole, info = load(f"{tmp_path}/{{name}}", output_loading_info=True)
    assert not info["missing_keys"] and not info["unexpected_keys"], info
    base = load(f"{DECODERS}/{{name}}")
    adapted = peft.PeftModel.from_pretrained(base, f"{tmp_path}/{{name}}.adapter")
    numpy.save(f"{tmp_path}/{{name}}.npy", [m(tokens).logits.detach() for m in (whole, adapted)])
"""
    subprocess.run([PEER, "-c", script], check=True)
    for name in NAMES:
        for found in np.load(tmp_path / f"{name}.npy"):
            np.testing.assert_allclose(found, expected[name], atol=1e-4, err_msg=name)
