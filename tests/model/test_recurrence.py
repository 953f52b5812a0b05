"""The carried state, learned positions, heads along a layout's axes, and rollouts."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import DECODERS, REFERENCE, collate, small_config, tokens

from diffcanvas import model
from diffcanvas.data import sudoku
from diffcanvas.model import lora
from diffcanvas.model.networks.transformer.positions import AxesByHead

KEY = jax.random.key(0)
PLAIN = model.Gemma(
    config=small_config(attention_types="G"),
    self_conditioning=False,
    recurrence=model.Recurrence(),
    positions=model.LearnedPositions(context=12, canvas_size=4),
)


@functools.cache
def params_of(backbone):
    return jax.jit(backbone.init)(KEY)


@functools.partial(jax.jit, static_argnums=(0, 4))
def passes(backbone, params, prompt, canvas, count):
    cache = backbone.encode(params, prompt, jnp.full(len(prompt), 3))[1]
    found = [backbone.denoise(params, canvas, cache, backbone.start(*canvas.shape))]
    while len(found) < count:
        found.append(backbone.denoise(params, canvas, cache, found[-1].state))
    return found


def test_two_passes_of_one_round_are_one_pass_of_two_unless_the_state_is_not_carried():
    def hidden(count, **fields):
        backbone = dataclasses.replace(PLAIN, recurrence=model.Recurrence(**fields))
        found = passes(backbone, params_of(PLAIN), tokens(0, 2, 3), tokens(1, 2, 4), count)
        return [each.hidden for each in found]

    first, second = hidden(2)
    assert abs(first - second).max() > 0.1
    np.testing.assert_allclose(hidden(1, rounds=2)[0], second, atol=1e-5)
    np.testing.assert_allclose(hidden(2, carry=False)[1], first, atol=1e-5)


def test_learned_positions_do_not_see_padding_whether_or_not_it_fits_their_table():
    prompt, canvas = tokens(0, 2, 20), tokens(1, 2, 4)
    bare, padded = (passes(PLAIN, params_of(PLAIN), prompt[:, :n], canvas, 1) for n in (3, 20))
    np.testing.assert_allclose(bare[0].hidden, padded[0].hidden, atol=1e-5)


@pytest.mark.parametrize(("layer", "count", "kv_heads"), [(0, 3, 3), (1, 4, 2)])
def test_each_head_attends_within_the_units_of_one_axis(layer, count, kv_heads):
    rng, layout = np.random.default_rng(0), sudoku.layout(4)
    q, k, v = (rng.normal(size=(1, 16, n, 8)).astype("f4") for n in (count, kv_heads, kv_heads))
    heads = small_config(num_heads=count, num_kv_heads=kv_heads).heads(1)
    found = AxesByHead(layout).for_layer(layer).attend_canvas({}, heads, q, (k, v), None, None)
    for head in range(count):
        unit, own = np.array(layout.coordinates[(layer + head) % 3]), head * kv_heads // count
        weights = np.exp(q[0, :, head] @ k[0, :, own].T) * (unit[:, None] == unit)
        expected = weights @ v[0, :, own] / weights.sum(1, keepdims=True)
        np.testing.assert_allclose(found[0, :, head], expected, atol=1e-5)


@pytest.mark.parametrize("source", [REFERENCE, DECODERS / "llama"], ids=["diffusion", "decoder"])
@pytest.mark.slow
def test_a_pretrained_model_starts_as_it_was_and_a_lora_trains_its_recurrence(source):
    base = model.Pretrained(str(source))
    plain = model.Gemma(config=base.config)
    backbone = dataclasses.replace(plain, recurrence=model.Recurrence())
    params = base.load(base.describe(jax.eval_shape(backbone.init, KEY)))
    prompt, canvas = tokens(0, 2, 3), tokens(1, 2, 4)
    expected = passes(plain, params, prompt, canvas, 1)[0].hidden

    def loss(factors):
        last = passes(backbone, lora.attach(params, factors), prompt, canvas, 2)[1]
        return last.doubt.sum() + last.hidden[..., 0].sum(), last.hidden

    factors = model.LoRA(rank=1, targets=("layer_0/attn/q.*",)).init(backbone, KEY)
    grads, hidden = jax.jit(jax.grad(loss, has_aux=True))(factors)
    np.testing.assert_allclose(hidden, expected, atol=1e-4)
    assert all(abs(grad).max() > 0 for grad in grads["recurrence"].values())


def test_an_episode_on_a_later_canvas_reads_the_earlier_ones():
    objective = model.Rollout(num_canvases=2, encoder_weight=1.0, self_conditioning=0.5)
    batch, backbone = collate([[2, 9]] * 8, [[5, 6, 7, 8, 10]] * 8, 4), PLAIN
    step = jax.jit(functools.partial(objective, backbone, params_of(backbone), batch))
    losses, carry = step(KEY, objective.start(backbone, batch))
    episode = jax.device_get(carry["episode"])
    rows = zip(episode["prompt"], episode["prompt_length"], episode["clean"], strict=True)
    assert {(*prompt[:length], *clean) for prompt, length, clean in rows} == {
        (2, 9, 5, 6, 7, 8),
        (2, 9, 5, 6, 7, 8, 10, 1, 1, 1),
    }
    denoising = jax.jit(functools.partial(model.Denoising(num_canvases=2), backbone))
    expected = denoising(params_of(backbone), batch, KEY, ())[0]["encoder"]
    np.testing.assert_allclose(losses["encoder"], expected, atol=1e-5)


def test_a_spoiled_canvas_has_one_wrong_token_which_the_model_learns_to_mend():
    objective = model.Rollout(
        search=model.Search(reveal=1.0), teacher_forcing=1.0, near_miss_rate=1.0
    )
    batch = collate([[2, 9]] * 3, [[5, 6, 7, 8]] * 3, 4, 1)

    @jax.jit
    def step(key, carry):
        losses, carry = objective(PLAIN, params_of(PLAIN), batch, key, carry)
        return losses.tokens["canvas"].mask, carry

    carry = objective.start(PLAIN, batch)
    for key in jax.random.split(KEY, 4):
        carry = step(key, carry)[1]
    canvas = carry["episode"]["canvas"]
    assert (canvas != np.array([5, 6, 7, 8])).sum(1).tolist() == [1] * 3
    scored, carry = step(KEY, carry)
    assert scored.all()
    assert carry["ended"].all()
