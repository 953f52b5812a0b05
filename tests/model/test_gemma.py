import dataclasses
import re
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import REFERENCE, collate, small_config, tokens

from diffcanvas import model
from diffcanvas.data import sudoku
from diffcanvas.model.families import diffusion_gemma
from diffcanvas.model.ops.projection import size_in_bytes
from diffcanvas.model.sampling_weights import quantize

EXPECTED = np.load(REFERENCE / "expected.npz")
CASES = ("short", "medium", "past_window")


@pytest.mark.parametrize(
    "cases",
    [*(pytest.param([case], marks=pytest.mark.slow) for case in CASES[:2]), CASES[2:], CASES],
    ids="+".join,
)
def test_logits_are_those_of_transformers_alone_and_padded_into_a_batch(reference, cases):
    def stacked(name):
        return np.stack([EXPECTED[f"{case}/{name}"] for case in cases])

    prompts = [EXPECTED[f"{case}/prompt"] for case in cases]
    width = max(map(len, prompts)) + 4 * (len(cases) > 1)
    prompts = np.stack([np.pad(prompt, (0, width - len(prompt))) for prompt in prompts])
    first = reference.denoise(prompts, stacked("canvas"))
    second = reference.denoise(prompts, stacked("canvas"), stacked("logits"))
    np.testing.assert_allclose(first, stacked("logits"), atol=1e-4)
    np.testing.assert_allclose(second, stacked("self_conditioned_logits"), atol=1e-4)


def test_chunked_prefill_gives_the_logits_of_transformers(reference):
    backbone, params = reference.backbone, reference.params
    prompt = np.pad(EXPECTED["past_window/prompt"], (0, 5))[None]
    encode = jax.jit(backbone.encode)
    cache = encode(params, prompt, jnp.array([0]))[1]
    hidden = []
    for start in range(0, 32, 8):
        part, cache = encode(
            params, prompt[:, start : start + 8], jnp.array([min(8, 27 - start)]), cache
        )
        hidden.append(part[0])
    denoised = jax.jit(backbone.denoise)(
        params, EXPECTED["past_window/canvas"][None], cache, backbone.start(1, 8)
    )
    np.testing.assert_allclose(
        np.concatenate(hidden)[:27], EXPECTED["past_window/encoder_hidden"], atol=1e-4
    )
    logits = backbone.readout(params).logits(denoised.hidden)
    np.testing.assert_allclose(logits[0], EXPECTED["past_window/logits"], atol=1e-4)


def test_denoise_refuses_a_prompt_of_1025_tokens(reference):
    with pytest.raises(ValueError, match=r"1025 tokens.*1024"):
        reference.denoise(tokens(0, 1, 1025), tokens(1, 1, 8))


def test_given_its_length_a_prompt_may_end_in_token_0_and_be_padded_with_anything(reference):
    canvas = tokens(1, 3, 8)
    prompts = np.array([[2, 9, 0, 0, 0], [2, 9, 0, 7, 8], [2, 9, 0, 0, 0]])
    logits = reference.denoise(prompts, canvas[:1].repeat(3, 0), prompt_length=[3, 3, 2])
    np.testing.assert_allclose(logits[0], logits[1], atol=1e-5)
    assert abs(logits[0] - logits[2]).max() > 1e-3
    with pytest.raises(ValueError, match="prompt_length needs 3 whole numbers from 0 to 5"):
        reference.denoise(prompts, canvas, prompt_length=[3, 3, 6])


def test_a_profile_can_tell_the_parts_apart(reference):
    objective, batch = model.Denoising(num_canvases=2), collate([[2, 9]], [[5, 6]], 4)
    step = jax.jit(lambda p: objective(reference.backbone, p, batch, jax.random.key(0), ())[0])
    program = step.lower(reference.params).as_text(debug_info=True)
    for scope in ("encoder", "denoiser", "attention", "experts", "readout"):
        assert re.search(rf'loc\("([^"]*/)?{scope}/[\w/()]+"', program), scope


def test_with_a_layout_the_first_layer_carries_a_change_along_its_row_only():
    backbone = model.Gemma(config=small_config(attention_types="G"), layout=sudoku.layout())
    params = jax.jit(backbone.init)(jax.random.key(0))
    prompt, canvas = tokens(0, 1, 82).repeat(3, 0), tokens(1, 1, 81).repeat(3, 0)
    canvas[1, 20] = prompt[2, 1 + 20] = 4

    @jax.jit
    def hidden():
        cache = backbone.encode(params, prompt, jnp.full(3, 82))[1]
        return backbone.denoise(params, canvas, cache, backbone.start(3, 81)).hidden

    same, *others = hidden()
    for other in others:
        assert np.flatnonzero(abs(other - same).max(-1) > 1e-6).tolist() == list(range(18, 27))


@pytest.mark.parametrize(
    ("name", "dtype", "error"), [("int8", "int8", 0.03), ("fp8", "float8_e4m3fn", 0.15)]
)
def test_quantized_weights_include_the_experts_and_stay_close(reference, name, dtype, error):
    params = jax.jit(quantize, static_argnums=(1, 2))(
        reference.params, reference.backbone.input_axes, name
    )
    assert params["layer_0"]["mlp"]["gating_einsum"]["w"].values.dtype == dtype
    assert size_in_bytes(params) < 0.4 * size_in_bytes(reference.params)
    logits = type(reference)(reference.backbone, params).denoise(
        EXPECTED["short/prompt"][None], EXPECTED["short/canvas"][None]
    )
    assert (
        0
        < np.median(abs(logits[0] - EXPECTED["short/logits"]))
        < error * EXPECTED["short/logits"].std()
    )


def test_the_26b_shape_is_the_gemma_package_s_preset():
    from gemma import gm

    preset, ours = gm.nn.Gemma4_26B_A4B.config, dataclasses.fields(model.GemmaConfig)
    fields = {field.name: getattr(preset, field.name, field.default) for field in ours}
    fields["attention_types"] = "".join(kind.name[0] for kind in preset.attention_types)
    assert model.GemmaConfig(**fields) == diffusion_gemma.CONFIG_26B


def test_the_model_package_imports_without_the_training_stack():
    heavy = "{'tensorflow', 'grain', 'kauldron', 'flax', 'gemma', 'orbax', 'tokamax'}"
    script = "import sys; sys.modules['etils'] = None; import diffcanvas.model.engine.engine\n"
    script += f"print({heavy} & sys.modules.keys())"
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "set()\n"
