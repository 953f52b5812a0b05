import json
import shutil

import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
import pytest
import safetensors.numpy
from helpers import REFERENCE, tokens
from hypothesis import given
from hypothesis import strategies as st

from diffcanvas import model
from diffcanvas.common.errors import CheckpointError
from diffcanvas.common.trees import flatten, nest
from diffcanvas.model import lora
from diffcanvas.model.checkpoints.export import write_hub_folder
from diffcanvas.model.checkpoints.orbax import Orbax
from diffcanvas.model.checkpoints.reading import shard_reader
from diffcanvas.model.checkpoints.tensors import INDEX, Safetensors

SHARD = "model-00002-of-00004.safetensors"


def edit_json(path, change):
    fields = json.loads(path.read_text())
    change(fields)
    path.write_text(json.dumps(fields))


def drop_a_tensor(folder, *, from_index):
    tensors = safetensors.numpy.load_file(folder / SHARD)
    name = next(name for name in sorted(tensors) if "decoder" in name)
    del tensors[name]
    safetensors.numpy.save_file(tensors, folder / SHARD)
    if from_index:
        edit_json(folder / INDEX, lambda index: index["weight_map"].pop(name))


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda f: (f / SHARD).unlink(), f"{SHARD} is missing"),
        (lambda f: (f / SHARD).write_bytes(b""), f"{SHARD} is empty"),
        (lambda f: (f / SHARD).write_bytes((f / SHARD).read_bytes()[:-9]), f"{SHARD} is short"),
        (lambda f: drop_a_tensor(f, from_index=False), f"{SHARD} holds .* the index lists"),
        (lambda f: drop_a_tensor(f, from_index=True), "lacks the weight model.decoder"),
        (
            lambda f: edit_json(
                f / "config.json", lambda c: c["text_config"].update(vocab_size=97)
            ),
            r"embed_tokens.*\(96, 32\).*\(97, 32\)",
        ),
        (
            lambda f: edit_json(
                f / "config.json", lambda c: c["text_config"].update(attention_bias=True)
            ),
            "attention_bias",
        ),
    ],
)
def test_a_damaged_checkpoint_is_refused_by_name(tmp_path, damage, message):
    damage(shutil.copytree(REFERENCE, tmp_path / "copy"))
    with pytest.raises(CheckpointError, match=message):
        model.from_pretrained(tmp_path / "copy")


def test_head_sizes_may_come_as_global_fields(tmp_path, reference):
    def respell(config):
        del config["text_config"]["per_layer_config"]
        config["text_config"].update(global_head_dim=16, num_global_key_value_heads=2)

    shutil.copy(REFERENCE / "config.json", tmp_path)
    edit_json(tmp_path / "config.json", respell)
    assert model.pretrained_config(str(tmp_path)) == reference.backbone.config


@given(data=st.data())
def test_any_slice_of_any_weight_is_read_exactly(reference, data):
    path, whole = data.draw(st.sampled_from(list(flatten(reference.params).items())))
    starts = [data.draw(st.integers(0, size - 1)) for size in whole.shape]
    index = tuple(
        slice(a, data.draw(st.integers(a + 1, n))) for a, n in zip(starts, whole.shape, strict=True)
    )
    base = model.Pretrained(str(REFERENCE))
    part = shard_reader(base.tensors, base.storage(path, whole.ndim), whole.shape, whole.dtype)(
        index
    )
    np.testing.assert_array_equal(part, np.asarray(whole)[index])


@pytest.mark.parametrize("kind", [Safetensors, Orbax])
def test_a_large_tensor_is_read_only_in_ranges_which_may_span_chunks(tmp_path, kind):
    table = np.random.default_rng(0).normal(size=(9000, 512)).astype(jnp.bfloat16)
    if kind is Orbax:
        args = ocp.args.PyTreeSave(
            {"table": table}, save_args={"table": ocp.SaveArgs(chunk_byte_size=2**20)}
        )
        ocp.PyTreeCheckpointer().save(tmp_path / "c", args=args)
    else:
        (tmp_path / "c").mkdir()
        safetensors.numpy.save_file({"table": table}, tmp_path / "c" / "model.safetensors")
    tensors = kind(tmp_path / "c")
    assert tensors.read("table", 700, 5000).tobytes() == table[700:5000].tobytes()
    assert tensors.read_rows("table", [8999, 3]).tobytes() == table[[8999, 3]].tobytes()
    with pytest.raises(CheckpointError, match="8 MiB"):
        tensors.read("table")
    with pytest.raises(CheckpointError, match="out of bounds"):
        tensors.read("table", 8999, 9001)


def test_the_orbax_layout_loads_with_its_extra_w_and_one_scale_for_both_roles(tmp_path, reference):
    weights = flatten(reference.params)
    stored = {
        path + "/w" * ("mlp2/" in path or "ffw/" in path): weight
        for path, weight in weights.items()
        if "encoder_skip" not in path
    }
    ocp.PyTreeCheckpointer().save(tmp_path / "c", nest(stored))
    shutil.copy(REFERENCE / "config.json", tmp_path / "c")
    for path, weight in flatten(model.from_pretrained(tmp_path / "c").params).items():
        np.testing.assert_array_equal(weight, weights[path.replace("encoder_skip", "skip")])


def test_bfloat16_weights_stay_bit_for_bit(tmp_path, reference):
    narrow = jax.tree.map(lambda x: np.asarray(x).astype(jnp.bfloat16), reference.params)
    write_hub_folder(tmp_path, reference.backbone.config, narrow)
    loaded = model.from_pretrained(tmp_path)
    assert loaded.backbone.config == reference.backbone.config
    assert jax.tree.all(
        jax.tree.map(lambda a, b: a.tobytes() == b.tobytes(), loaded.params, narrow)
    )


def test_an_export_in_float32_keeps_an_update_that_bfloat16_would_round(tmp_path, reference):
    config, params = reference.backbone.config, reference.params
    write_hub_folder(tmp_path / "base", config, params, dtype="bfloat16")
    base = model.Pretrained(str(tmp_path / "base"))
    write_hub_folder(tmp_path / "out", config, params, base=base, dtype="float32")
    jax.tree.map(
        np.testing.assert_array_equal, model.from_pretrained(tmp_path / "out").params, params
    )


def test_a_fused_lora_on_every_target_gives_the_logits_of_the_unfused_one(tmp_path, reference):
    rng, backbone = np.random.default_rng(0), reference.backbone
    shapes = jax.eval_shape(
        lambda key: model.LoRA(rank=2, targets=tuple(lora.TARGETS)).init(backbone, key),
        jax.random.key(0),
    )
    assert shapes["layer_0"]["mlp"]["linear"]["w"]["a"].shape == (4, 24, 2)
    factors = jax.tree.map(lambda x: rng.normal(0, 0.1, x.shape).astype(np.float32), shapes)
    adapted = type(reference)(backbone, lora.attach(reference.params, factors))
    write_hub_folder(
        tmp_path, backbone.config, adapted.params, base=model.Pretrained(str(REFERENCE))
    )
    inputs = tokens(0, 1, 5), tokens(1, 1, 8), rng.normal(size=(1, 8, 96)).astype(np.float32)
    np.testing.assert_allclose(
        model.from_pretrained(tmp_path).denoise(*inputs), adapted.denoise(*inputs), atol=1e-4
    )
    assert abs(adapted.denoise(*inputs) - reference.denoise(*inputs)).max() > 0.01
    assert Safetensors(tmp_path).index == Safetensors(REFERENCE).index  # The vision tower too.


def test_a_lora_that_matches_nothing_is_refused(reference):
    with pytest.raises(ValueError, match="'q_proj' matches no weight"):
        model.LoRA(targets=("attention", "q_proj")).init(reference.backbone, jax.random.key(0))
