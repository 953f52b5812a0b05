"""Each test fails when a dependency no longer needs the workaround that it names."""

import bagz
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gemma.gm.nn.gemma4 import _modules
from helpers import small_config, tokens

from diffcanvas import model


@pytest.mark.parametrize(("experts", "agrees"), [(0, True), (4, False)])
def test_gemma_s_block_takes_our_weights_and_agrees_but_for_its_router(experts, agrees):
    """`model/gemma.py` has its own block: gemma's gives the router an input that is normalised."""
    config = small_config(
        attention_types="L", num_kv_heads=2, num_experts=experts, expert_dim=8, top_k_experts=2
    )
    backbone, prompt = model.Gemma(config=config), tokens(0, 1, 9)
    params = jax.jit(backbone.init)(jax.random.key(0))
    params["layer_0"]["pre_ffw_norm"]["scale"] = jnp.linspace(-2, 2, 16)
    block = _modules.Block(
        num_heads=2,
        num_kv_heads=2,
        embed_dim=16,
        head_dim=8,
        hidden_dim=24,
        use_post_attn_norm=True,
        use_post_ffw_norm=True,
        attn_type=_modules.AttentionType.LOCAL_SLIDING,
        sliding_window_size=6,
        local_rope_proportion=1.0,
        enable_moe=bool(experts),
        num_experts=experts,
        expert_dim=8,
        top_k_experts=2,
    )
    x, causal = 4 * params["embedder"]["input_embedding"][prompt], np.tri(9, dtype=bool)[None]
    theirs = jax.jit(block.apply)(
        {"params": params["layer_0"]}, x, np.arange(9)[None], None, causal
    )[1]
    theirs /= np.sqrt(np.square(theirs).mean(-1, keepdims=True))
    ours = jax.jit(backbone.encode)(params, prompt, jnp.array([9]))[0]
    assert np.allclose(ours, theirs, atol=1e-4) == agrees


def test_ragged_dot_on_a_cpu_multiplies_every_token_by_every_expert():
    """`experts.run_in_tiles`."""
    shapes = jnp.ones((64, 16)), jnp.ones((32, 16, 16)), jnp.full(32, 2)
    assert jax.jit(jax.lax.ragged_dot).lower(*shapes).cost_analysis()["flops"] > 16 * (
        2 * 64 * 16 * 16
    )


def test_attention_s_softmax_totals_have_no_gradient():
    """The custom derivative of `attention.attend_fused`."""
    x = jnp.ones((1, 2, 1, 4))
    assert not jax.grad(
        lambda q: jax.nn.dot_product_attention(q, x, x, return_residual=True)[1].sum()
    )(x).any()


def test_bagz_returns_a_flipped_bit_without_complaint(tmp_path):
    """The checksums in `data/manifest.py`."""
    with bagz.Writer(tmp_path / "a.bagz") as writer:
        writer.write(b"abcdef")
    (tmp_path / "a.bagz").write_bytes((tmp_path / "a.bagz").read_bytes().replace(b"abc", b"abb"))
    assert bagz.Reader(tmp_path / "a.bagz")[0] == b"abbdef"


def test_xmanager_picks_the_wrong_machines():
    """`launching/clouds.py`."""
    from xmanager import xm, xm_local
    from xmanager.cloud import kubernetes, vertex

    job = xm.Job(None, xm_local.Vertex(xm.JobRequirements(h100=8)))
    assert vertex.get_machine_spec(job)["machine_type"].startswith("n1-")
    assert (
        kubernetes.requirements_from_executor(
            xm_local.Kubernetes(xm.JobRequirements(tpu_v5e=4))
        ).limits
        == {}
    )
