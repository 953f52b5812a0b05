import jax
import numpy as np
import optax
import plain
import pytest
from helpers import collate, examples, sampled, small_config, tokens, write_pairs
from hypothesis import given, settings
from hypothesis import strategies as st

from diffcanvas import model
from diffcanvas.common.errors import UserError
from diffcanvas.configs.sudoku_lora import SYSTEM_PROMPT
from diffcanvas.data import CanvasDataset, load_tokenizer
from diffcanvas.data.tokenizing.admission import Admission
from diffcanvas.data.tokenizing.chat import gemma_turns
from diffcanvas.model.engine.slots import Decoder
from diffcanvas.model.networks.transformer import repeats
from diffcanvas.model.objectives.renaming import renamed

KEY = jax.random.key(0)


def test_losses_and_gradients_equal_the_full_logits_version_whatever_the_padding():
    backbone = model.Gemma(config=small_config(num_embed=4500), remat=True)
    objective, params = (
        model.Denoising(num_canvases=2, encoder_weight=0.7),
        jax.jit(backbone.init)(KEY),
    )
    prompts, answers = tokens(0, 6, 7, high=4500), tokens(1, 6, 6, high=4500)
    padded, exact = collate(prompts, answers, 10), collate(prompts, answers, 7)

    def total(losses):
        return jax.jit(jax.value_and_grad(lambda p: sum(losses(p).values())))(params)

    ours = total(lambda p: objective(backbone, p, padded, KEY, ())[0])
    theirs = total(lambda p: plain.losses(objective, backbone, p, exact, KEY))
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=2e-5, rtol=1e-4), ours, theirs)


@pytest.mark.slow
@pytest.mark.parametrize("layers", ["GGG", "LLGLLGLLGL"])
def test_a_loop_over_repeated_layers_has_the_losses_and_gradients_of_the_layers_one_by_one(
    layers, monkeypatch
):
    config, batch = small_config(attention_types=layers), collate([[2, 9, 7]], [[5] * 6], 4)
    objective = model.Denoising(num_canvases=2, self_conditioning=0)
    shapes, rng = jax.eval_shape(model.Gemma(config=config).init, KEY), np.random.default_rng(0)
    params = jax.tree.map(lambda x: np.float32(rng.normal(0.5, 0.3, x.shape)), shapes)

    def traced(remat, **options):
        backbone = model.Gemma(config=config, remat=remat, **options)
        total = jax.value_and_grad(
            lambda p: sum(objective(backbone, p, batch, KEY, ())[0].values())
        )
        return jax.jit(total).trace(params)

    unrolled, stacked = traced(False), traced(True, remat_matmuls=False)
    monkeypatch.setattr(repeats, "_STACKED_BYTES", 0)  # As in a large model.
    assert "length=3" not in str(unrolled.jaxpr)
    theirs = unrolled.lower().compile()(params)
    for looped in (stacked, traced(True)):
        assert "length=3" in str(looped.jaxpr)
        ours = looped.lower().compile()(params)
        jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, 1e-3, 2e-5), ours, theirs)


def test_an_example_has_the_same_losses_at_any_padding_through_the_pipeline(tmp_path):
    write_pairs(tmp_path, [("seven!", "answer")], eval_fraction=0)
    backbone = model.Gemma(config=small_config(num_embed=263))
    objective, params = model.Denoising(num_canvases=2), jax.jit(backbone.init)(KEY)
    found = []
    for prompt_len in (7, 40):  # The first has no padding at all.
        sizes = {"batch_size": 1, "prompt_len": prompt_len, "num_canvases": 2, "canvas_size": 4}
        batch = next(iter(CanvasDataset(bagz_path=tmp_path, training=True, seed=0, **sizes)))
        assert batch["encoder_target_mask"].sum() == 7 + 8 - 1  # All tokens but the first.
        found.append(jax.jit(lambda batch: objective(backbone, params, batch, KEY, ())[0])(batch))
    for name in ("canvas", "encoder"):
        assert np.ptp([losses[name] for losses in found]) < 1e-5


def test_per_token_outputs_are_those_of_the_full_logits_in_the_order_of_the_batch():
    backbone = model.Gemma(config=small_config(num_embed=4500))
    objective = model.Denoising(num_canvases=2, self_conditioning=0, noise=model.MaskingNoise())
    params, prompts, answers = jax.jit(backbone.init)(KEY), tokens(0, 6, 3), tokens(1, 6, 6)
    batch = collate(prompts, answers, 5)

    @jax.jit
    def both():
        losses = objective(backbone, params, batch, KEY, ())[0]
        index, _, noisy, _ = objective.corrupt(backbone, batch, jax.random.split(KEY)[0])
        sequence = np.hstack([prompts, batch["canvas"][..., 0]])
        encoded, cache = backbone.encode(params, sequence, 3 + 4 * index)
        hidden = backbone.denoise(params, noisy, cache, backbone.start(6, 4)).hidden
        return (
            losses,
            losses.tokens,
            index,
            *map(backbone.readout(params).logits, (encoded, hidden)),
        )

    losses, per_token, index, encoder_logits, canvas_logits = jax.device_get(both())
    places = {
        "encoder": np.tile(np.r_[0:3, 5:13], (6, 1)),  # Around the two tokens of padding.
        "canvas": 4 * index[:, None] + np.arange(4),
    }
    for name, logits in (("encoder", encoder_logits), ("canvas", canvas_logits)):
        loss, prediction, target, mask = (
            np.take_along_axis(x[..., 0], places[name], 1) for x in per_token[name]
        )
        expected = optax.softmax_cross_entropy_with_integer_labels(logits, target)
        np.testing.assert_allclose(loss[mask], expected[mask], atol=1e-4)
        np.testing.assert_array_equal(prediction, logits.argmax(-1))
        assert mask.sum() == per_token[name].mask.sum() > 0
        assert losses[name] == pytest.approx(loss[mask].mean(), abs=1e-5)


def test_no_clean_token_of_the_noised_canvas_reaches_the_denoiser():
    seen = []

    class Watched(model.Gemma):
        def denoise(self, *args):
            denoised = super().denoise(*args)
            jax.debug.callback(seen.append, denoised.hidden, ordered=True)
            return denoised

    backbone = Watched(config=small_config())
    objective = model.Denoising(noise=model.MaskingNoise(), num_canvases=2, max_clean=0.0)
    params = jax.jit(backbone.init)(KEY)
    loss = jax.jit(lambda batch: objective(backbone, params, batch, KEY, ()))
    prompts, answers = [tokens(i, 3 + i % 3) for i in range(12)], tokens(1, 12, 8)
    index = np.array(
        objective.corrupt(backbone, collate(prompts, answers, 6), jax.random.split(KEY)[0])[0]
    )
    assert set(index) == {0, 1}
    later = np.arange(8) >= 4 * index[:, None]
    for changed in (answers, np.where(later, 5, answers), np.where(later, answers, 5)):
        jax.block_until_ready(loss(collate(prompts, changed, 6)))
    jax.effects_barrier()
    original, hidden_changed, earlier_changed = seen[1::2]
    np.testing.assert_array_equal(original, hidden_changed)
    assert (abs(original - earlier_changed).max((1, 2)) > 1e-3).tolist() == (index == 1).tolist()


def test_prompt_dropout_hides_some_prompts_from_the_denoiser_and_none_from_the_encoder():
    backbone = model.Gemma(config=small_config())
    params, prompts, answers = jax.jit(backbone.init)(KEY), tokens(0, 200, 3), tokens(1, 200, 4)
    prompts = np.c_[np.full(200, 2), prompts]

    def tokens_of(share, *prompts):
        objective = model.Denoising(noise=model.MaskingNoise(), max_clean=0.0, prompt_dropout=share)
        run = jax.jit(lambda batch: objective(backbone, params, batch, KEY, ())[0].tokens)
        return [jax.device_get(run(collate(each, answers, 4, 1, 4))) for each in prompts]

    found, other = tokens_of(0.3, prompts, np.c_[prompts[:, :1], tokens(2, 200, 3)])
    is_dropped = (found["canvas"].loss == other["canvas"].loss).all((1, 2))
    assert is_dropped.mean() == pytest.approx(0.3, abs=0.1)
    assert found["canvas"].mask[is_dropped].mean() == pytest.approx(0.2, abs=0.08)
    assert found["canvas"].mask[~is_dropped].all()
    (undropped,) = tokens_of(0.0, prompts)
    np.testing.assert_allclose(found["encoder"].loss, undropped["encoder"].loss, atol=1e-5)


@settings(max_examples=20)
@given(st.integers(0, 2**32 - 1))
def test_renaming_swaps_one_copied_token_in_the_prompt_and_throughout_the_answer(seed):
    rng = np.random.default_rng(seed)
    prompts = [rng.integers(2, 12, rng.integers(1, 6)) for _ in range(32)]
    answers = [rng.integers(2, 12, rng.integers(1, 8)) for _ in range(32)]
    batch, rows = collate(prompts, answers, 6, pad=1), rng.random(32) < 0.7
    found = jax.device_get(jax.jit(renamed)(batch, rows, jax.random.key(seed)))
    copied = [
        {token for token in prompt if token in answer and (prompt == token).sum() == 1}
        for prompt, answer in zip(prompts, answers, strict=True)
    ]
    changed = (found["prompt"] != batch["prompt"]).any(1)
    assert changed.any()
    assert not changed[~rows].any()
    assert not found["encoder_target_mask"][changed].any()
    for name in batch:
        np.testing.assert_array_equal(found[name][~changed], batch[name][~changed])
    for row in np.flatnonzero(changed):
        (place,) = np.flatnonzero(found["prompt"][row] != batch["prompt"][row])
        old, new = batch["prompt"][row, place], found["prompt"][row, place]
        assert old in copied[row]
        assert new in set().union(*copied)
        canvas = batch["canvas"][row]
        np.testing.assert_array_equal(found["canvas"][row], np.where(canvas == old, new, canvas))


def test_renaming_leaves_alone_a_stop_token_that_also_ends_a_turn_of_the_prompt():
    stop = collate([[2]], [[]], 1, 1, 4)["canvas"][0, 0, 0]
    words = np.arange(10, 42)[:, None]
    prompts = np.c_[np.full(32, 2), words, np.full(32, stop)]
    batch = collate(prompts, words, 3, 1, 4)
    found = jax.device_get(jax.jit(renamed)(batch, np.ones(32, bool), KEY))
    assert (found["prompt"][:, 1] != words[:, 0]).any()
    assert np.isin(found["prompt"][:, 1], words).all()
    assert (found["prompt"][:, 2] == stop).all()
    assert (found["canvas"][:, 1:] == stop).all()


def test_renamed_examples_train_the_denoiser_on_a_mostly_clean_canvas_and_not_the_encoder():
    backbone = model.Gemma(config=small_config())
    params, copies = jax.jit(backbone.init)(KEY), np.arange(200)[:, None] % 20 + 10
    batch = collate(np.c_[np.full(200, 2), copies], np.c_[copies, np.full((200, 2), 5)], 2, 1, 4)
    objective = model.Denoising(noise=model.MaskingNoise(), max_clean=0.0, renaming=0.3)
    found = jax.device_get(jax.jit(lambda: objective(backbone, params, batch, KEY, ())[0].tokens)())
    is_renamed = (found["canvas"].target != batch["canvas"]).any((1, 2))
    assert is_renamed.mean() == pytest.approx(0.3, abs=0.1)
    assert found["canvas"].mask[is_renamed].mean() == pytest.approx(0.2, abs=0.08)
    np.testing.assert_array_equal(found["encoder"].mask.any((1, 2)), ~is_renamed)
    with pytest.raises(UserError, match="add up to 1 or less"):
        model.Denoising(prompt_dropout=0.8, renaming=0.3)


def test_the_canvas_loss_covers_the_answer_and_its_fill_and_nothing_of_the_template():
    tokenizer = load_tokenizer("bytes")
    admitted = Admission(
        tokenizer, gemma_turns(SYSTEM_PROMPT), prompt_len=256, answer_len=16
    ).admit(examples(["1 2"], ["3 4"]))
    batch = collate(admitted.prompts, admitted.answers, 256, canvas_size=8)
    backbone = model.Gemma(config=small_config(num_embed=263))
    index, clean, _, scored = model.Denoising(num_canvases=2).corrupt(backbone, batch, KEY)
    assert (index.tolist(), clean[0].tolist()) == ([0], [*tokenizer.encode("3 4"), 1, 1, 1, 1, 1])
    assert scored.all()
    assert admitted.prompts[0][-7:].tolist() == tokenizer.encode("<|turn>model\n")


@pytest.mark.parametrize(
    ("noise", "samplers"),
    [
        (model.UniformNoise(), [model.EntropyBound(), model.DDIM(steps=16)]),
        (model.MaskingNoise(), [model.Margin()]),
    ],
)
@pytest.mark.slow
def test_a_tiny_model_learns_a_task_of_two_canvases_and_generates_it(noise, samplers):
    prompts = [np.array([2] * (1 + start % 2) + [start], np.int32) for start in range(5, 13)]
    answers = [np.arange(start, start + 3 + start % 5, dtype=np.int32) for start in range(5, 13)]
    batch = collate(prompts * 4, answers * 4, 4)
    backbone = model.Gemma(config=small_config(embed_dim=32, hidden_dim=64, attention_types="G"))
    objective = model.Denoising(noise=noise, num_canvases=2, encoder_weight=0.1, skew=2.0)
    optimizer = optax.adam(optax.linear_schedule(1e-2, 0, 900))

    def step(carry, key):
        grads = jax.grad(lambda p: sum(objective(backbone, p, batch, key, ())[0].values()))(
            carry[0]
        )
        updates, state = optimizer.update(grads, carry[1])
        return (optax.apply_updates(carry[0], updates), state), None

    params = jax.jit(backbone.init)(KEY)
    (params, _), _ = jax.lax.scan(
        step, (params, optimizer.init(params)), jax.random.split(KEY, 900)
    )
    for sampler in samplers:
        decoder = Decoder(
            backbone=backbone,
            noise=noise,
            sampler=sampler,
            canvas_size=4,
            num_canvases=2,
            stop_tokens=(1,),
        )
        done = sampled(decoder, params, prompts, slots=3, buckets=[4])
        assert [d.tokens for d in done] == [answer.tolist() for answer in answers]
        assert [d.canvases for d in done] == [1 + (len(answer) >= 4) for answer in answers]
