"""An adapted decoder: its objective, its joint passes and its samplers."""

import dataclasses
import functools

import jax
import numpy as np
import optax
import pytest
from helpers import (
    DECODERS,
    collate,
    sampled,
    small_config,
    tokens,
)

from diffcanvas import model, training
from diffcanvas.common.trees import flatten, nest
from diffcanvas.model import lora
from diffcanvas.model.checkpoints.loaded import Model
from diffcanvas.model.engine.causal_slots import CausalDecoder
from diffcanvas.model.engine.engine import Engine
from diffcanvas.model.engine.requests import Request
from diffcanvas.model.engine.slots import Decoder
from diffcanvas.model.networks.transformer import draft_mlp
from diffcanvas.model.networks.transformer.config import AUTOREGRESSIVE
from diffcanvas.model.ops.projection import project
from diffcanvas.model.ops.readout import Readout
from diffcanvas.model.ops.softmax import summarize
from diffcanvas.model.samplers import Belief, View
from diffcanvas.model.sampling_weights import fuse_all, quantize

MASK = 64
OBJECTIVE = model.BlockDiffusion(noise=model.MaskingNoise(mask_token=MASK), canvas_size=4)


def test_fused_weights_give_a_sampler_the_lora_s_logits():
    sizes = {"num_embed": 300, "embed_dim": 256, "hidden_dim": 256, "head_dim": 128}
    backbone = model.Gemma(config=small_config(**sizes, attention_types="G", **AUTOREGRESSIVE))
    rng, key = np.random.default_rng(0), jax.random.key(0)
    shapes = jax.eval_shape(lambda: (backbone.init(key), model.LoRA().init(backbone, key)))
    drawn = jax.tree.map(lambda x: np.float32(rng.normal(0, 0.1, x.shape)), shapes)
    params = lora.attach(*jax.device_put(drawn))

    def logits(params):
        hidden = backbone.encode(params, tokens(0, 2, 3), np.array([3, 3]))[0]
        return backbone.readout(params).logits(hidden)

    fused = fuse_all(fuse_all(params, backbone), backbone)
    with model.Mesh().in_sampling().tracing():  # The weights are large enough to go on the left.
        found = jax.jit(logits)(fused)
    np.testing.assert_allclose(found, jax.jit(logits)(params), atol=1e-5)


def test_int8_survives_outliers_and_rounds_the_readout_alike_on_every_path():
    rng = np.random.default_rng(0)
    table, hidden = np.float32(rng.normal(size=(2100, 64))), np.float32(rng.normal(size=(1, 3, 64)))
    table[:, 5], hidden[..., 5] = table[:, 5] / 100, 100  # Unrotated, the step would be 0.8.
    narrow = quantize({"embedder": {"input_embedding": table}}, lambda _: (), "int8")
    readout = Readout(narrow["embedder"]["input_embedding"], None, None)
    assert readout.table.values.dtype == np.int8
    with model.Mesh().in_sampling().tracing():
        logits, alone = (jax.jit(readout.logits)(x) for x in (hidden, hidden[:, :1]))
        keys = np.zeros((1, 2), np.uint32)
        in_pieces = jax.jit(summarize)(readout, hidden, np.ones(1), keys)
    assert np.std(logits - hidden @ table.T) < 0.1 * np.std(hidden @ table.T)
    np.testing.assert_allclose(alone, logits[:, :1], rtol=1e-5)
    probs = jax.nn.softmax(logits)
    np.testing.assert_allclose(in_pieces.top_probs[..., 0], probs.max(-1), rtol=1e-4)
    np.testing.assert_allclose(in_pieces.expected, probs @ table, atol=0.05)


def test_gradients_in_bfloat16_are_those_of_float32_but_for_rounding():
    x, w = np.random.default_rng(0).normal(size=(2, 8, 8)).astype(jax.numpy.bfloat16)
    gradients = jax.jit(jax.grad(lambda x, w: (project(x, w, (-1,)) ** 2).sum(), (0, 1)))
    for narrow, wide in zip(gradients(x, w), gradients(*np.float32([x, w])), strict=True):
        np.testing.assert_allclose(np.float32(narrow), wide, atol=0.01 * abs(wide).max())


def test_the_fill_counts_for_little_and_token_0_in_full():
    batch = collate([[5]], [[0] * 19], 4, num_canvases=1, canvas_size=64, pad=1)
    hidden = dataclasses.replace(
        OBJECTIVE, canvas_size=64, max_clean=0, max_clean_start=0, falloff=1
    )
    weight = hidden.corrupt(None, batch, jax.random.key(0)).weight
    np.testing.assert_allclose(weight[0], [1] * 20 + [0.1] * 44)


@pytest.mark.parametrize("name", ["qwen2", pytest.param("gemma4_text", marks=pytest.mark.slow)])
def test_one_pass_gives_the_losses_of_each_canvas_by_itself(name):
    base, key = model.from_pretrained(DECODERS / name), jax.random.key(1)
    opening = list(tokens(0, 3))
    prompts, answers = [[*opening, 7], [*opening, 0, 9, 0]], [tokens(1, 9), [0, 8]]
    batch = collate(prompts, answers, 8, num_canvases=3, pad=1)

    @functools.partial(jax.jit, static_argnums=0)
    def per_token(objective, batch):
        return objective(base.backbone, base.params, batch, key, ())[0].tokens

    def losses(logits, targets):
        return -np.asarray(jax.nn.log_softmax(logits))[np.arange(len(targets)), targets]

    found = per_token(OBJECTIVE, batch | {"shared_prompt": batch["prompt"][:, :3]})
    whole = per_token(dataclasses.replace(OBJECTIVE, score_prompt=True), batch)["encoder"]
    noisy = OBJECTIVE.corrupt(base.backbone, batch, key).noisy
    packed = per_token(OBJECTIVE, batch | {"packed_mask": np.ones((2, 4 + 9 + 12), bool)})
    for name, each in packed.items():
        np.testing.assert_allclose(each.loss, found[name].loss, atol=1e-4)
    for row, (prompt, answer) in enumerate(zip(prompts, answers, strict=True)):
        clean = batch["canvas"][row, :, 0]
        text = np.pad([*prompt, *clean], (0, 8 - len(prompt)))[None]
        for start in range(0, len(answer) + 1, 4):
            span = slice(start, start + 4)
            logits = base.denoise(text, noisy[row, None, span], prompt_length=[len(prompt) + start])
            expected = losses(logits[0], clean[span])
            np.testing.assert_allclose(found["canvas"].loss[row, span, 0], expected, atol=1e-4)
        expected = losses(base.next_token_logits(text)[0], [*prompt[1:], *answer, 1])
        for each, first in ((found["encoder"], len(prompt) - 1), (whole, 0)):
            np.testing.assert_allclose(each.loss[row][each.mask[row]], expected[first:], atol=1e-4)


def test_cut_copies_have_the_losses_of_their_pieces_weighed_by_the_streak():
    base, key = model.from_pretrained(DECODERS / "qwen2"), jax.random.key(3)
    prompts, answers = [tokens(0, 4), tokens(2, 6)], [tokens(1, 9), [0, 8, 9, 9]]
    batch = collate(prompts, answers, 8, num_canvases=3, pad=1)
    objective = dataclasses.replace(OBJECTIVE, cut=True, copies=2, streak=0.25, falloff=1)
    denoise = jax.jit(lambda *given: base.backbone.denoise(base.params, *given, ()).hidden)
    encode = jax.jit(lambda *given: base.backbone.encode(base.params, *given)[1])
    readout, total, weights, sizes = base.backbone.readout(base.params), 0, 0, set()
    for each in (key, jax.random.fold_in(key, 2**30 + 1)):
        noisy, weight, first = map(np.asarray, objective.corrupt(base.backbone, batch, each))
        for row, prompt in enumerate(prompts):
            clean, begins = batch["canvas"][row, :, 0], np.arange(12) // 4 * 4 + first[row]
            text = np.pad([*prompt, *clean], (0, 8 - len(prompt)))[None]
            for begin in set(begins):
                sizes.add(len(places := np.flatnonzero(begins == begin)))
                cache = encode(text, np.array([len(prompt) + begin]))
                logits = readout.logits(denoise(noisy[row][None, places], cache))[0]
                reach = 1
                for place, probs in zip(places, np.asarray(jax.nn.softmax(logits)), strict=True):
                    if weight[row, place]:
                        total -= weight[row, place] * reach * np.log(probs[clean[place]])
                        reach *= 0.25 + 0.75 * probs[clean[place]]
        weights += weight.sum()
    assert len(sizes) > 2
    loss = jax.jit(lambda batch: objective(base.backbone, base.params, batch, key, ())[0]["canvas"])
    for each in (batch, batch | {"packed_mask": np.ones((2, 4 + 9 + 12), bool)}):
        assert loss(each) == pytest.approx(total / weights, rel=1e-4)


def test_a_draft_mlp_changes_only_the_predictions_after_the_first_mask():
    base, prompt = model.from_pretrained(DECODERS / "gemma3"), tokens(0, 1, 9)
    backbone = dataclasses.replace(base.backbone, draft_mlp=8)
    shapes = flatten(jax.eval_shape(backbone.init, jax.random.key(0)))
    new = draft_mlp.initial(shapes, jax.random.key(0))
    canvas = np.array([[5, 6, MASK, MASK, 7, 8]])

    def logits(own):
        student = Model(backbone, nest(flatten(base.params) | own))
        return student.next_token_logits(prompt), np.asarray(student.denoise(prompt, canvas))

    before = base.next_token_logits(prompt), np.asarray(base.denoise(prompt, canvas))
    jax.tree.map(functools.partial(np.testing.assert_allclose, atol=1e-5), logits(new), before)
    encoded, denoised = logits({path: x + 0.1 for path, x in new.items()})
    np.testing.assert_array_equal(encoded, before[0])
    np.testing.assert_allclose(denoised[:, :3], before[1][:, :3], atol=1e-5)
    assert abs(denoised - before[1])[0, 3:].max(-1).min() > 1e-2


def test_a_canvas_is_the_encoder_s_up_to_its_first_mask_and_two_way_after_it():
    base, prompts = model.from_pretrained(DECODERS / "gemma3"), tokens(0, 1, 9).repeat(2, 0)
    canvases = np.array([[5, 6, MASK, MASK, 7, 8], [5, 6, MASK, MASK, 9, 8]])
    found = np.asarray(base.denoise(prompts, canvases))
    expected = base.next_token_logits(np.hstack([prompts, canvases[:, :2]]))[:, -3:]
    np.testing.assert_allclose(found[:, :3], expected, atol=1e-5)
    assert abs(found[0, 3] - found[1, 3]).max() > 1e-3


def test_the_pass_that_checks_a_draft_also_denoises_the_masks_after_it():
    base, prompt = model.from_pretrained(DECODERS / "gemma3"), tokens(0, 1, 9)

    @jax.jit
    def logits(params):
        cache = base.backbone.encode(params, np.pad(prompt, ((0, 0), (0, 4))), np.array([8]))[1]
        read = np.c_[prompt[:, 8:], [[5, 6, MASK, MASK]]]
        hidden = base.backbone.check_and_draft(params, read, cache)[0]
        return base.backbone.readout(params).logits(hidden)

    expected = base.denoise(prompt, np.array([[5, 6, MASK, MASK, MASK]]))
    np.testing.assert_allclose(logits(base.params), expected, atol=1e-5)


@pytest.mark.parametrize(("padding", "masks"), [(5, 3), (2, 2), (0, 0)])
def test_the_padding_of_a_prompt_s_last_piece_makes_the_first_draft(padding, masks):
    base, prompt = model.from_pretrained(DECODERS / "gemma3"), tokens(0, 9)
    decoder = CausalDecoder(
        backbone=base.backbone,
        noise=OBJECTIVE.noise,
        sampler=model.Speculative(threshold=0, span=4),
        canvas_size=4,
    )
    options = {"buckets": [6 + padding], "shared_prefix": prompt[:3]}
    engine = Engine(decoder, base.params, slots=1, **options)
    engine.submit(Request(prompt, traced=True))
    engine.step(base.params)
    slot = engine._traced()
    expected = base.denoise(prompt[None], np.full((1, 1 + masks), MASK)).argmax(-1)[0].tolist()
    assert [slot.answer[0, 0], *slot.canvas[0]] == expected + [MASK] * (3 - masks)


def test_a_canvas_s_first_pass_also_encodes_the_one_before():
    base, sampler = model.from_pretrained(DECODERS / "qwen2"), model.Confidence(threshold=0)
    prompts = [tokens(seed, 2 + seed) for seed in range(3)]
    texts = np.array([np.pad(prompt, (0, 16 - len(prompt))) for prompt in prompts])
    for start in (0, 4, 8):  # At this threshold, one pass reveals a whole canvas.
        ends = np.array([2, 3, 4]) + start
        best = base.denoise(texts, np.full((3, 4), MASK), prompt_length=ends).argmax(-1)
        np.put_along_axis(texts, ends[:, None] + np.arange(4), best, 1)
    sizes = {"canvas_size": 4, "num_canvases": 3}
    decoder = Decoder(backbone=base.backbone, noise=OBJECTIVE.noise, sampler=sampler, **sizes)
    done = sampled(decoder, base.params, prompts, slots=2, buckets=[8])
    for answer, text, prompt in zip(done, texts, prompts, strict=True):
        assert (answer.tokens, answer.passes) == (text[len(prompt) :][:12].tolist(), 3)


def test_muon_orthogonalises_each_factor_of_each_layer_and_expert_by_itself():
    config = small_config(num_experts=3, top_k_experts=1, expert_dim=8, **AUTOREGRESSIVE)
    backbone, rng = model.Gemma(config=config), np.random.default_rng(0)
    adapter = model.LoRA(rank=2, targets=("attention", "experts"))
    shapes = jax.eval_shape(functools.partial(adapter.init, backbone), jax.random.key(0))
    grads = jax.tree.map(
        lambda x: np.float32(rng.normal(size=x.shape) * rng.lognormal(0, 3)), shapes
    )
    muon = training.lora_muon(optax.constant_schedule(1.0), backbone)
    updates = flatten(jax.jit(lambda g: muon.update(g, muon.init(g), g)[0])(grads))
    for path, gradient in flatten(grads).items():
        if "embedder" in path:
            assert (np.sign(updates[path]) == -np.sign(gradient)).all()
            continue
        stack = 3 if "/mlp/" in path else 1
        shape = (stack, -1, 2) if path.endswith("a") else (stack, 2, -1)
        u, _, vt = np.linalg.svd(gradient.reshape(shape), full_matrices=False)
        along = (
            -u.mT
            @ updates[path].reshape(shape)
            @ vt.mT
            / (0.2 * max(*u.shape[1:], vt.shape[2]) ** 0.5)
        )
        np.testing.assert_allclose(along, np.tile(0.9 * np.eye(2), (stack, 1, 1)), atol=0.31)


@pytest.mark.parametrize(
    ("name", "sampler", "noise", "options"),
    [
        ("qwen2", model.Autoregressive(), OBJECTIVE.noise, {"buckets": [4], "longest": 8}),
        (
            "qwen2",
            model.Speculative(span=5),
            model.UniformNoise(),
            {},
        ),  # Drafts need their own pass.
        (
            "gemma4_text",
            model.Speculative(threshold=0, span=5),
            OBJECTIVE.noise,
            {"buckets": [4], "longest": 8},
        ),
        pytest.param(
            "gemma4_experts",
            model.Confidence(threshold=1),
            OBJECTIVE.noise,
            {},
            marks=pytest.mark.slow,
        ),
    ],
)
def test_the_causal_rules_and_diffusion_of_one_token_a_pass_give_the_greedy_text(
    name, sampler, noise, options
):
    base = model.from_pretrained(DECODERS / name)
    prompts, expected = [tokens(seed, 1 + seed) for seed in range(8)], []
    for prompt in prompts:
        text = np.pad(prompt, (0, 20 - len(prompt)))
        for i in range(len(prompt), len(prompt) + 12):
            text[i] = base.next_token_logits(text[None])[0, i - 1].argmax()
        expected.append(text[len(prompt) :][:12].tolist())
    stop = expected[0][-1]
    expected = [each[: each.index(stop)] if stop in each else each for each in expected]
    assert len({len(each) for each in expected}) > 1
    decoder = (Decoder if isinstance(sampler, model.Confidence) else CausalDecoder)(
        backbone=base.backbone,
        noise=noise,
        sampler=sampler,
        canvas_size=4,
        num_canvases=3,
        stop_tokens=(stop,),
    )
    done = sampled(decoder, base.params, prompts, slots=3, **options)
    assert [answer.tokens for answer in done] == expected
    assert all(0 < answer.first_canvas <= answer.end for answer in done)


@pytest.mark.parametrize(
    ("from_the_left", "best", "sure", "canvas", "done"),
    [
        (True, [5, 6, 7, 8], [0.2, 0.5, 0.95, 0.3], [5, MASK, 7, MASK], False),
        (False, [5, 6, 7, 8], [0.2, 0.5, 0.1, 0.3], [MASK, 6, MASK, MASK], False),
        (True, [5, 2, 7, 8], [0.2, 0.95, 0.1, 0.3], [5, 2, MASK, MASK], True),
    ],
)
def test_confidence_reveals_the_sure_and_one_more_up_to_a_stop(
    from_the_left, best, sure, canvas, done
):
    sampler = model.Confidence(from_the_left=from_the_left)
    assert moved(sampler, [MASK] * 4, best, sure) == (canvas, done)


def test_a_joint_threshold_reveals_from_the_left_while_the_product_is_above_it():
    sampler, best = model.Confidence(threshold=0.8, joint=True), [5, 6, 7, 8]
    assert moved(sampler, [MASK] * 4, best, [0.1, 0.9, 0.9, 0.9]) == ([5, 6, 7, MASK], False)
    assert moved(sampler, [MASK] * 4, best, [0.1, 0.5, 1, 1]) == ([5, MASK, MASK, MASK], False)
    assert moved(sampler, [9, MASK, MASK, MASK], best, [0, 0, 0.9, 0.9]) == ([9, 6, 7, 8], True)


@pytest.mark.parametrize(
    ("best", "canvas", "done"),
    [
        ([5, 6, 7, 9], [5, 6, 7, 8], True),  # After a mask, a clean token's prediction is noise.
        ([5, 9, 7, 8], [5, 9, MASK, MASK], False),
        ([2, 9, 7, 8], [2, MASK, MASK, MASK], True),
    ],
)
def test_confidence_revises_the_first_token_that_the_model_no_longer_chooses(best, canvas, done):
    assert moved(model.Confidence(trial=1), [5, 6, MASK, 8], best, [1] * 4) == (canvas, done)


@pytest.mark.parametrize(
    ("best", "sure", "canvas"),
    [
        ([5, 6, 7, 8], [0.1, 0.8, 0.8, 0.8], [5, 6, 7, MASK]),
        ([5, 6, 7, 8], [0.1, 0.8, 0.6, 0.8], [5, 6, MASK, MASK]),
        ([5, 6, 7, 8], [0.1, 0.8, 0.8, 1.0], [5, 6, MASK, 8]),
        ([5, 2, 7, 8], [0.1, 0.8, 0.8, 0.8], [5, MASK, MASK, MASK]),
    ],
)
def test_tokens_on_trial_never_finish_a_canvas(best, sure, canvas):
    assert moved(model.Confidence(trial=0.5), [MASK] * 4, best, sure) == (canvas, False)


def moved(sampler, canvas, best, sure):
    masks, belief = np.full(4, MASK), Belief(None, None, np.c_[best], np.c_[sure], None)
    view = View(0, np.array(canvas), masks > 0, belief, None, (), masks, None, None, (2,))
    move = sampler.move(view, ())
    return move.canvas.tolist(), move.done
