"""LLaDA, Dream, SDAR and LLaDA2, against what their own code computed on tiny checkpoints."""

import dataclasses
import functools
import itertools
import json
import shutil
import subprocess

import hypothesis
import jax
import numpy as np
import pytest
import safetensors.numpy
import scipy.special
from helpers import MASKED, PEER, ROOT, collate, tokens
from hypothesis import strategies as st

from diffcanvas import model
from diffcanvas.common.errors import UserError
from diffcanvas.common.trees import flatten
from diffcanvas.model import lora
from diffcanvas.model.backbone import widened
from diffcanvas.model.checkpoints.adapter import read_adapter, write_adapter
from diffcanvas.model.checkpoints.export import write_hub_folder
from diffcanvas.model.checkpoints.reading import shard_reader
from diffcanvas.model.engine.driver import Driver, decoder_for
from diffcanvas.model.engine.engine import Engine
from diffcanvas.model.engine.requests import Request
from diffcanvas.model.likelihood import Likelihoods, Span

NAMES = ["llada", "dream", "sdar", "llada2_moe"]
MASK, PAD = 121, 112
NOISE = model.MaskingNoise(mask_token=MASK)
ENCODE = jax.jit(model.BlockCausal.encode, static_argnums=0)
DENOISE = jax.jit(model.BlockCausal.denoise, static_argnums=0)


@functools.cache
def loaded(name):
    return model.from_pretrained(MASKED / name, block_length=4 if name == "llada2_moe" else None)


def expected(name, array):
    stored = np.load(MASKED / name / "expected.npz")
    return [stored[f"{case}/{array}"].tolist() for case in "abc"]


def edited(name, folder, **changes):
    shutil.copytree(MASKED / name, folder, dirs_exist_ok=True)
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | changes))
    return folder


def log_probs(of, prompt, canvas):
    """Prompts are padded to one width, so that few programs are compiled."""
    padded = np.pad(prompt, (0, 24 - len(prompt)))[None]
    logits = of.denoise(padded, np.array(canvas)[None], prompt_length=[len(prompt)])
    return scipy.special.log_softmax(np.array(logits[0], float), -1)


def driver(of, sampler=None, max_tokens=8, slots=2, **fields):
    decoder = decoder_for(
        of.backbone,
        sampler or of.sampler,
        noise=NOISE,
        canvas_size=4,
        max_tokens=max_tokens,
        **fields,
    )
    return Driver(
        Engine(decoder, of.params, slots=slots, buckets=[3], longest=13, widths=[]), of.params
    )


def answers(driver, prompts, **fields):
    return [x.tokens for x in driver.generate([Request(np.int32(p), **fields) for p in prompts])]


def tuned(name):
    base, rng = loaded(name), np.random.default_rng(0)
    shapes = jax.eval_shape(lambda: model.LoRA(rank=2).init(base.backbone, jax.random.key(0)))
    factors = jax.tree.map(lambda x: rng.normal(0, 0.1, x.shape).astype(np.float32), shapes)
    return dataclasses.replace(base, params=lora.attach(base.params, factors))


@pytest.mark.parametrize("name", NAMES)
def test_logits_are_those_of_the_family_s_code_alone_and_in_a_padded_batch(name):
    prompts, canvases, logits = (expected(name, x) for x in ("prompt", "canvas", "logits"))
    alone = loaded(name).denoise(prompts[:1], canvases[:1])
    np.testing.assert_allclose(alone, logits[:1], atol=1e-4)
    padded = [prompt + [PAD] * (13 - len(prompt)) for prompt in prompts]
    np.testing.assert_allclose(loaded(name).denoise(padded, canvases), logits, atol=1e-4)


@pytest.mark.parametrize("name", NAMES)
def test_greedy_answers_are_those_of_the_family_s_code(name):
    sampler = dataclasses.replace(loaded(name).sampler, by_entropy=False)
    found = loaded(name).generate(expected(name, "prompt"), 8, sampler=sampler)
    assert found == expected(name, "answer")


@pytest.mark.parametrize(("name", "array"), [("llada", "answer_block4"), ("sdar", "answer")])
def test_answers_are_the_same_in_reused_slots_with_prompts_read_in_pieces(name, array):
    own = driver(loaded(name), max_tokens=16)
    assert answers(own, expected(name, "prompt") * 2, max_tokens=8) == expected(name, array) * 2


def test_dream_reveals_the_position_with_the_lowest_entropy_first():
    prompt, canvas = expected("dream", "prompt")[0], np.full(8, MASK)
    for _ in canvas:
        logs = log_probs(loaded("dream"), prompt, canvas)
        place = np.where(canvas == MASK, (np.exp(logs) * logs).sum(1), -np.inf).argmax()
        canvas[place] = logs[place].argmax()
    own = driver(loaded("dream"), max_tokens=200)  # Its canvas is longer than a pass.
    assert answers(own, [prompt], max_tokens=8) == [canvas.tolist()]


def test_a_threshold_reveals_several_tokens_and_only_the_answer_s_stop_ends_it():
    sdar, prompt, stop = loaded("sdar"), [30, 73, 64, 36, 20], 20  # It lies in the first block.
    text, passes = list(prompt), 0
    while stop not in text[len(prompt) :] and len(text) < 24:
        canvas = np.full(4 - len(text) % 4, MASK)
        while MASK in canvas[: [*canvas, stop].index(stop)]:
            probs = np.exp(log_probs(sdar, text, canvas)) * (np.arange(128) != MASK)
            top = np.where(canvas == MASK, probs.max(1), 0)
            canvas = np.where((top > 0.05) | (top == top.max()), probs.argmax(1), canvas)
            passes += 1
        text += canvas.tolist()
    own = driver(sdar, model.MostConfident(threshold=0.05), 40, stop_tokens=(stop,))
    (done,) = own.generate([Request(np.int32(prompt))])
    assert done.tokens == text[len(prompt) : text.index(stop, len(prompt))]
    assert done.stopped and done.passes == passes < len(text) - len(prompt)


@pytest.mark.parametrize("sampler", [model.MostConfident(), model.EntropyBound(steps=3)])
def test_the_mask_is_never_a_token_of_an_answer(sampler):
    sdar = loaded("sdar")
    table = np.array(sdar.params["embedder"]["output_embedding"])
    table[MASK] = 9 * table[25]  # 25 begins the first answer.
    params = sdar.params | {"embedder": sdar.params["embedder"] | {"output_embedding": table}}
    eager, prompts = dataclasses.replace(sdar, params=params), expected("sdar", "prompt")
    assert log_probs(eager, prompts[0], [MASK])[0, MASK] > -0.01
    own = driver(eager, sampler, steerable=True)
    found = answers(own, prompts) + answers(own, prompts, temperature=1.0)
    assert np.shape(found) == (6, 8) and MASK not in np.array(found)


@pytest.mark.parametrize("name", ["llada", "dream"])
def test_the_approximate_cache_is_exact_for_one_layer_whose_keys_have_no_context(name):
    whole = loaded(name)
    config = dataclasses.replace(whole.backbone.config, attention_types="G")
    one = dataclasses.replace(whole, backbone=dataclasses.replace(whole.backbone, config=config))
    exact, cached = (
        answers(
            driver(one, model.MostConfident(), 10, approximate_cache=x), expected(name, "prompt")
        )
        for x in (False, True)
    )
    assert cached == exact and np.shape(exact) == (3, 10)


@hypothesis.given(st.lists(st.integers(0, 5), min_size=3, max_size=3))
def test_a_block_causal_cache_does_not_depend_on_how_the_text_was_split(counts):
    sdar, text, canvas = loaded("sdar"), tokens(0, 20), np.full((1, 4), MASK)
    encode, cache, done = functools.partial(ENCODE, sdar.backbone), None, 0
    for count in [1, *counts]:
        piece = np.pad(text[done : done + count], (0, 5 - count))[None]
        cache, done = (
            widened(encode(sdar.params, piece, np.int32([count]), cache)[1], 16),
            done + count,
        )
    hidden = DENOISE(sdar.backbone, sdar.params, canvas, cache, ()).hidden
    found = jax.nn.log_softmax(sdar.backbone.readout(sdar.params).logits(hidden))[0]
    np.testing.assert_allclose(found, log_probs(sdar, text[:done], canvas[0]), atol=1e-4)


@pytest.mark.parametrize("name", NAMES)
def test_each_family_s_loss_is_its_formula_whatever_the_padding(name):
    own, family = loaded(name), model.Pretrained(str(MASKED / name)).family
    in_blocks, rate = name in ("sdar", "llada2_moe"), 0.6
    objective = dataclasses.replace(family.objective, min_rate=rate, max_rate=rate, fill_token=9)
    prompts, given = [tokens(1, 5), tokens(2, 8)], [tokens(3, 4), tokens(4, 2)]

    @jax.jit
    def run(batch):
        losses = objective(own.backbone, own.params, batch, jax.random.key(3), ())[0]
        return losses["canvas"], losses.tokens["canvas"].mask[..., 0]

    loss, masks = run(collate(prompts, given, 8))
    total = count = 0
    for prompt, answer, masked in zip(prompts, given, np.array(masks), strict=True):
        edges = [0, *range(4 - len(prompt) % 4, len(answer) + 5, 4)] if in_blocks else [0, 8]
        clean = np.r_[answer, 1, [9] * 8][: edges[-1]]
        count += edges[-1] if name in ("llada", "sdar") else masked.sum()
        for start, end in itertools.pairwise(edges):
            canvas = np.where(masked[start:end], MASK, clean[start:end])
            logs = log_probs(own, np.r_[prompt, clean[:start]], canvas)
            for i in np.flatnonzero(masked[start:end]):
                distances = abs(np.r_[-len(prompt) : 0, np.flatnonzero(~masked)] - i)
                near = sum(0.1 * 0.9 ** (d - 1) / 2 for d in distances if d)
                weight = {"dream": near, "llada2_moe": 1}.get(name, 1 / rate)
                total -= weight * logs[i, clean[start + i]]
    assert 2 < masks.sum() < 14
    np.testing.assert_allclose(loss, total / count, rtol=1e-4)
    if name in ("llada", "sdar"):
        wider = collate(prompts, given, 11, num_canvases=3 if in_blocks else 2)
        np.testing.assert_allclose(run(wider)[0], loss, rtol=1e-5)


@pytest.mark.parametrize(("name", "edges"), [("dream", [3, 6]), ("sdar", [3, 4, 6])])
def test_the_bound_is_the_mean_over_all_orders_and_there_is_no_exact_likelihood(name, edges):
    own, text, total = loaded(name), tokens(5, 6), 0.0
    for start, end in itertools.pairwise(edges):
        orders = list(itertools.permutations(range(end - start)))
        for order in orders:
            canvas = np.full(end - start, MASK)
            for i in order:
                total += log_probs(own, text[:start], canvas)[i, text[start + i]] / len(orders)
                canvas[i] = text[start + i]
    likelihoods = Likelihoods(own.backbone, lambda: own.params, noise=NOISE, canvas_size=4)
    (found,) = likelihoods.of([Span(text, 3)])
    assert (found.kind, found) == ("bound", pytest.approx(total, abs=1e-4))
    with pytest.raises(UserError, match="no causal encoder"):
        likelihoods.of([Span(text, 3)], "exact")


@pytest.mark.parametrize("name", NAMES)
def test_an_untouched_export_has_the_base_s_tensors(tmp_path, name):
    base = model.Pretrained(str(MASKED / name))
    write_hub_folder(tmp_path, base.config, loaded(name).params, base=base)
    files = [next(folder.glob("*.safetensors")) for folder in (tmp_path, MASKED / name)]
    np.testing.assert_equal(*map(safetensors.numpy.load_file, files))


def test_an_export_has_the_checkpoint_s_own_code_which_never_runs_and_no_other_script(tmp_path):
    folder, fails = edited("dream", tmp_path / "base"), "raise SystemExit\n"
    (folder / "modeling_dream.py").write_text(f"{fails}from .generation_utils import x")
    for name in ("configuration_dream.py", "generation_utils.py", "private.py"):
        (folder / name).write_text(fails)
    base = model.Pretrained(str(folder))
    write_hub_folder(tmp_path / "out", base.config, model.from_pretrained(folder).params, base=base)
    copied = {path.stem for path in tmp_path.glob("out/*.py")}
    assert copied == {"configuration_dream", "generation_utils", "modeling_dream"}


def test_an_adapter_is_read_back_and_is_refused_for_packed_weights(tmp_path):
    base, ours = model.Pretrained(str(MASKED / "llada")), tuned("llada")
    write_adapter(tmp_path, ours.params, base)
    found = read_adapter(model.Pretrained(str(tmp_path)), loaded("llada").params, base)
    np.testing.assert_equal(*jax.device_get([found, ours.params]))
    with pytest.raises(UserError, match="packs queries"):
        base = model.Pretrained(str(MASKED / "llada2_moe"))
        write_adapter(tmp_path, tuned("llada2_moe").params, base)


def test_a_shard_reads_only_its_own_experts_and_its_own_rows_of_a_packed_tensor(monkeypatch):
    base, whole = model.Pretrained(str(MASKED / "llada2_moe")), flatten(loaded("llada2_moe").params)
    reads, fill = [], base.tensors.fill
    monkeypatch.setattr(base.tensors, "fill", lambda *x: reads.append(x[:2]) or fill(*x))
    shards = {"mlp/linear/w": np.s_[6:8, :, :], "attn/kv_einsum/w": np.s_[:, 1:2, :16, :]}
    for name, index in shards.items():
        weight = np.array(whole[path := f"layer_1/{name}"])
        read = shard_reader(
            base.tensors, base.storage(path, weight.ndim), weight.shape, weight.dtype
        )
        np.testing.assert_equal(read(index), weight[index])
    assert [(name.removeprefix("model.layers.1."), row) for name, row in reads] == [
        *((f"mlp.experts.{i}.down_proj.weight", 0) for i in (6, 7)),
        *(("attention.query_key_value.weight", row) for row in (80, 112)),
    ]


def test_a_mask_that_no_file_names_is_asked_for(tmp_path):
    (edited("sdar", tmp_path) / "tokenizer_config.json").unlink()
    with pytest.raises(UserError, match=r"--cfg\.model\.backbone\.mask_token=ID"):
        model.from_pretrained(tmp_path)
    assert model.pretrained_backbone(str(tmp_path), mask_token=MASK) == loaded("sdar").backbone


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("llada", {"alibi": True}, "alibi=True"),
        ("llada", {"num_experts": 64}, "num_experts=64"),
        ("llada", {"mask_token_id": 128}, "only 128 tokens"),
        ("dream", {"use_sliding_window": True}, "use_sliding_window=True"),
        ("sdar", {"attention_bias": True}, "attention_bias=True"),
        ("llada2_moe", {"score_function": "softmax"}, "score_function='softmax'"),
        ("llada2_moe", {"rotary_dim": 4}, "rotary_dim=4"),
        ("llada2_moe", {"n_group": 3}, "cannot pick 4 of 16"),
    ],
)
def test_what_would_change_the_arithmetic_is_refused_by_name(tmp_path, name, changes, message):
    with pytest.raises(UserError, match=message):
        model.pretrained_backbone(str(edited(name, tmp_path, **changes)))


def test_a_config_that_transformers_5_wrote_means_the_same(tmp_path):
    rope = {"rope_type": "default", "rope_theta": 600_000, "partial_rotary_factor": 0.5}
    changes = {"rope_theta": None, "partial_rotary_factor": None, "is_causal": False}
    folder = edited("llada2_moe", tmp_path, rope_parameters=rope, block_size=4, **changes)
    assert model.pretrained_backbone(str(folder)) == loaded("llada2_moe").backbone


def test_what_needs_another_kind_of_attention_is_refused_by_name():
    llada, dream, sdar = map(loaded, NAMES[:3])
    refusals = {
        "needs a causal encoder": lambda: driver(llada, model.Speculative()),
        "trial needs": lambda: driver(sdar, model.Confidence(trial=0.3)),
        "approximate_cache is only": lambda: driver(sdar, approximate_cache=True),
        "whole_answer is only": lambda: driver(sdar, dream.sampler),
        "there is only one": lambda: driver(dream, approximate_cache=True),
        "blocks of 4": lambda: sdar.generate([[5]], 8, canvas_size=8),
        "no next token": lambda: dream.next_token_logits([[5]]),
        "configs/text.py": lambda: model.pretrained_config(str(MASKED / "llada")),
        "takes no block_length": lambda: model.from_pretrained(MASKED / "llada", block_length=4),
        "no causal encoder to train": lambda: model.Denoising().start(sdar.backbone, {}),
        "needs a BlockCausal": lambda: model.MaskedBlocks().start(llada.backbone, {}),
        "needs a Bidirectional": lambda: model.MaskedDiffusion().start(sdar.backbone, {}),
    }
    for message, action in refusals.items():
        with pytest.raises(UserError, match=message):
            action()


def test_llada_8b_has_its_published_number_of_weights_without_a_download():
    backbone = model.pretrained_backbone("GSAI-ML/LLaDA-8B-Instruct")
    shapes = jax.tree.leaves(jax.eval_shape(backbone.init, jax.random.key(0)))
    assert round(sum(x.size for x in shapes) / 1e9, 2) == 8.02


@pytest.mark.skipif(not PEER, reason="needs the `peer` group, or DIFFCANVAS_PEER_PYTHON")
def test_the_stock_classes_give_the_logits_of_every_export(tmp_path):
    text, ours = tokens(0, 1, 16, high=128), {}
    for name in NAMES:
        base, own = model.Pretrained(str(MASKED / name)), tuned(name)
        write_hub_folder(tmp_path / name, base.config, own.params, base=base, dtype="float32")
        ours[name] = own.denoise(text[:, :7], text[:, 7:])[0]
    script = f"""
import masked_peer, numpy, torch
for name, block in zip({NAMES}, (None, None, 4, 4)):
    stock = masked_peer.Stock(f"{tmp_path}/{{name}}")
    numpy.save(f"{tmp_path}/{{name}}.npy", stock.logits(torch.tensor({text[0].tolist()}), block))
"""
    subprocess.run([PEER, "-c", script], check=True, cwd=ROOT / "benchmarks")
    for name in NAMES:
        np.testing.assert_allclose(ours[name], np.load(tmp_path / f"{name}.npy")[7:], atol=1e-4)
