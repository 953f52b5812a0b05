"""Every objective and every sampler, on every backbone."""

import dataclasses
import functools

import jax
import numpy as np
import optax
import pytest
from helpers import TINY, collate, puzzles, read_curves, run, sampled, small_config

from diffcanvas import model
from diffcanvas.data import load_tokenizer, sudoku
from diffcanvas.model.engine.causal_slots import CausalDecoder
from diffcanvas.model.engine.slots import Decoder

KEY, CELLS = jax.random.key(0), load_tokenizer("cells")
CONFIG = small_config(num_embed=96, attention_types="G")
BACKBONES = {
    "gemma": model.Gemma(config=CONFIG),
    "gemma with a layout": model.Gemma(config=CONFIG, layout=sudoku.layout()),
    "recurrent gemma": model.Gemma(
        config=CONFIG, layout=sudoku.layout(), recurrence=model.Recurrence(), axes_by_head=True
    ),
    "lattice": model.Lattice(layout=sudoku.layout(), vocab_size=96, layers=1, rounds=1),
}
OBJECTIVES = {
    "denoising": model.Denoising(),
    "masked denoising": model.Denoising(noise=model.MaskingNoise()),
    # From its third step on it makes its own guesses, most of them wrong.
    "rollout": model.Rollout(teacher_forcing=0.0, warm_up=1),
}
SAMPLERS = [model.EntropyBound, model.DDIM, model.Margin, model.Search, model.Confidence]
SAMPLERS += [model.MostConfident, model.CheckedSearch]
PAIRS = puzzles(4, seed=2)
PROMPTS = [np.array([CELLS.bos, *CELLS.encode(puzzle)], np.int32) for puzzle, _ in PAIRS]
BATCH = collate(PROMPTS, [CELLS.encode(solution) for _, solution in PAIRS], 84, 1, 81)


@functools.cache
def params_of(backbone):
    return jax.jit(backbone.init)(KEY)


def test_these_are_all_that_there_are():
    offered = [getattr(model, name) for name in model.__all__]
    kinds = [kind for kind in offered if dataclasses.is_dataclass(kind)]
    assert {kind for kind in kinds if hasattr(kind, "move")} == set(SAMPLERS)
    # These go with none of them. See `test_adapted.py`, `test_likelihood.py` and
    # `test_masked_families.py`.
    apart = [model.BlockDiffusion, model.Elbo, model.MaskedBlocks, model.MaskedDiffusion]
    kinds = [kind for kind in kinds if kind not in (*apart, model.Bidirectional, model.BlockCausal)]
    for method, tested in (("denoise", BACKBONES), ("loss_names", OBJECTIVES)):
        assert {kind for kind in kinds if hasattr(kind, method)} == set(map(type, tested.values()))


@pytest.mark.parametrize("backbone", BACKBONES.values(), ids=BACKBONES)
@pytest.mark.parametrize("objective", OBJECTIVES.values(), ids=OBJECTIVES)
@pytest.mark.slow
def test_an_objective_has_finite_losses_and_a_gradient_that_lowers_them(objective, backbone):
    if objective is OBJECTIVES["masked denoising"] and not backbone.layout:
        objective = dataclasses.replace(objective, prompt_dropout=0.3)

    @jax.jit
    @functools.partial(jax.value_and_grad, has_aux=True)
    def step(params, key, carry):
        losses, carry = objective(backbone, params, BATCH, key, carry)
        return sum(losses.values()), (losses, carry)

    params, carry, went_wrong = params_of(backbone), objective.start(backbone, BATCH), False
    for key in jax.random.split(KEY, 6):
        (total, (losses, after)), grads = step(params, key, carry)
        assert set(losses) == set(objective.loss_names)
        assert all(np.isfinite(x).all() for x in jax.tree.leaves((losses, grads)))
        if total > 0:
            moved = optax.tree.add_scale(params, -1e-3 / optax.tree.norm(grads), grads)
            assert step(moved, key, carry)[0][0] < total
        carry = after
        went_wrong |= bool(carry and carry["episode"]["dead_for"].any())
    assert went_wrong == isinstance(objective, model.Rollout)


@pytest.mark.parametrize("backbone", [each for each in BACKBONES.values() if each.layout])
def test_a_prompt_that_a_layout_copies_to_the_canvas_cannot_be_hidden(backbone):
    for field in ("prompt_dropout", "renaming"):
        with pytest.raises(ValueError, match="no layout"):
            model.Denoising(**{field: 0.1}).start(backbone, BATCH)
    search = model.CheckedSearch(hides_prompt=True)
    with pytest.raises(ValueError, match="no layout"):
        Decoder(backbone=backbone, noise=model.MaskingNoise(), sampler=search, canvas_size=81)


@pytest.mark.parametrize("backbone", BACKBONES.values(), ids=BACKBONES)
def test_block_diffusion_and_the_causal_rules_say_why_not(backbone):
    with pytest.raises(ValueError, match=r"config is shifted.*Denoising"):
        model.BlockDiffusion().start(backbone, BATCH)
    if backbone.layout:
        with pytest.raises(ValueError, match=r"Speculative sampler does not work .* layout"):
            CausalDecoder(
                backbone=backbone, noise=None, sampler=model.Speculative(), canvas_size=81
            )


@pytest.mark.parametrize("backbone", BACKBONES.values(), ids=BACKBONES)
@pytest.mark.parametrize("kind", SAMPLERS)
def test_a_sampler_fills_the_canvas_and_keeps_what_a_layout_gives_away(kind, backbone):
    digits = sudoku.layout().answer_tokens
    decoder = Decoder(
        backbone=backbone,
        noise=model.UniformNoise() if kind.masking is False else model.MaskingNoise(),
        sampler=kind(steps=3),
        canvas_size=81,
        answer_tokens=digits,
    )
    (done,) = sampled(decoder, params_of(backbone), PROMPTS[:1], slots=1, buckets=[82])
    assert (len(done.tokens), done.steps) == (81, 3)
    assert set(done.tokens) <= set(digits)
    clues = np.isin(PROMPTS[0][1:], digits)
    assert (done.tokens == PROMPTS[0][1:])[clues].all() == bool(backbone.layout)


def test_the_encoder_is_not_asked_for_a_token_that_a_layout_cannot_write():
    backbone = BACKBONES["gemma with a layout"]
    scored = jax.jit(lambda p: model.Denoising()(backbone, p, BATCH, KEY, ())[0].tokens["encoder"])(
        params_of(backbone)
    )
    assert set(scored.target[scored.mask].tolist()) == set(backbone.layout.answer_tokens)


def test_under_uniform_noise_a_rollout_writes_only_true_tokens():
    objective = model.Rollout(noise=model.UniformNoise(), teacher_forcing=0.0, warm_up=0)
    backbone = BACKBONES["lattice"]
    step = jax.jit(functools.partial(objective, backbone, params_of(backbone), BATCH))
    carry, right = objective.start(backbone, BATCH), []
    for key in jax.random.split(KEY, 4):
        carry = step(key, carry)[1]
        right.append((carry["episode"]["canvas"] == carry["episode"]["clean"]).sum(1))
    assert (np.diff(right, axis=0) == 1).all()


def test_rollout_takes_batches_of_any_length_bucket():
    objective, backbone = model.Rollout(), BACKBONES["gemma"]
    wide, narrow = (collate([[2, 9, 0]], [[5, 6]], width, 1) for width in (16, 4))
    step = jax.jit(functools.partial(objective, backbone, params_of(backbone)))
    first, second = (step(b, KEY, objective.start(backbone, wide)) for b in (wide, narrow))
    np.testing.assert_allclose(first[0]["canvas"], second[0]["canvas"], atol=1e-5)
    assert second[1]["episode"]["prompt_length"].tolist() == [3]


def test_a_swapped_objective_brings_its_own_losses_if_the_config_s_are_cleared(
    tmp_path, puzzle_data
):
    swap = "--cfg.model.objective=py::diffcanvas.model.Rollout(teacher_forcing=0.0, warm_up=1)"
    flags = [f"--cfg.workdir={tmp_path}", f"--cfg.aux.data={puzzle_data}", swap]
    plain = ["train", "--cfg=sudoku_denoising", *TINY[1:]]
    with pytest.raises(ValueError, match=r"(?s)preds.encoder.*--cfg.train_losses={}"):
        run(*plain, *flags)
    plain.append("--cfg.train_losses={}")
    run(*plain, *flags, "--cfg.num_train_steps=8", "--cfg.log_metrics_every=1")
    curves = read_curves(tmp_path)
    assert [row["losses/doubt"] for row in curves] == [0] * 9  # This Gemma does not model doubt.
    assert "losses/encoder" not in curves[0]
    with pytest.raises(ValueError, match=r"model.objective\(\): Rollout -> Denoising"):
        run(*plain, *flags[:-1], "--cfg.num_train_steps=9")
