"""Each test fails when a dependency no longer needs the workaround that it names."""

import dataclasses
from unittest import mock

import bagz
import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
import pytest
from gemma.gm.nn.gemma4 import _modules
from helpers import flip, small_config, tokens, write_sentencepiece
from jax.experimental import checkify

from diffcanvas import model
from diffcanvas.model.ops import experts


@pytest.mark.parametrize("num_experts", [0, 4])
@pytest.mark.slow
def test_gemma_s_block_differs_from_ours_in_its_router_s_input_alone(num_experts, monkeypatch):
    """`transformer/gemma.py` has its own block: gemma's routes on the experts' normalised input."""
    config = small_config(
        attention_types="L", num_kv_heads=2, num_experts=num_experts, expert_dim=8, top_k_experts=2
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
        enable_moe=bool(num_experts),
        num_experts=num_experts,
        expert_dim=8,
        top_k_experts=2,
    )
    x, causal = 4 * params["embedder"]["input_embedding"][prompt], np.tri(9, dtype=bool)[None]
    theirs = jax.jit(block.apply)(
        {"params": params["layer_0"]}, x, np.arange(9)[None], None, causal
    )[1]
    theirs /= np.sqrt(np.square(theirs).mean(-1, keepdims=True))

    def ours(backbone):
        return jax.jit(backbone.encode)(params, prompt, jnp.array([9]))[0]

    if num_experts:
        assert abs(ours(backbone) - theirs).max() > 0.1
        mixture = experts.mixture
        monkeypatch.setattr(experts, "mixture", lambda p, _, x, *sizes: mixture(p, x, x, *sizes))
        # Another backbone, so that the block is traced again, with gemma's fault.
        backbone = dataclasses.replace(backbone, remat=True)
    np.testing.assert_allclose(ours(backbone), theirs, atol=1e-4)


def test_ragged_dot_on_a_cpu_multiplies_every_token_by_every_expert():
    """`experts.run_in_tiles`."""
    shapes = jnp.ones((64, 16)), jnp.ones((32, 16, 16)), jnp.full(32, 2)
    flops = jax.jit(jax.lax.ragged_dot).lower(*shapes).cost_analysis()["flops"]
    assert flops / (2 * 64 * 16 * 16) == pytest.approx(32, rel=0.15)


def test_attention_s_softmax_totals_have_no_gradient():
    """The custom derivative of `attention.attend_fused`."""
    x = jnp.ones((1, 2, 1, 4))

    def log_totals(q):
        return jax.nn.dot_product_attention(q, x, x, scale=1.0, return_residual=True)[1].sum()

    # The value follows the queries, each of whose elements adds itself to every score.
    assert log_totals(2 * x) - log_totals(x) == pytest.approx(x.size)
    np.testing.assert_array_equal(jax.grad(log_totals)(x), 0)


def test_checkify_cannot_check_the_indices_of_a_batched_scatter():
    """The trainer's refusal of `index_checks`."""
    grad = jax.grad(lambda x: jnp.take_along_axis(x, jnp.zeros((2, 1), int), 1).sum())
    with pytest.raises(IndexError, match="tuple index out of range"):
        checkify.checkify(grad, checkify.index_checks)(jnp.ones((2, 3)))


def test_bagz_returns_a_flipped_bit_without_complaint(tmp_path):
    """The checksums in `data/manifest.py`."""
    with bagz.Writer(tmp_path / "a.bagz") as writer:
        writer.write(b"abcdef")
    (tmp_path / "a.bagz").write_bytes((tmp_path / "a.bagz").read_bytes().replace(b"abc", b"abb"))
    assert bagz.Reader(tmp_path / "a.bagz")[0] == b"abbdef"


def test_orbax_restores_a_flipped_bit_without_complaint(tmp_path):
    """`common/storage/checksums.py`."""
    saved = np.random.default_rng(0).normal(size=10_000).astype(np.float32)
    ocp.PyTreeCheckpointer().save(tmp_path / "c", {"w": saved})
    flip(max(tmp_path.rglob("d/*"), key=lambda path: path.stat().st_size), 8 * 20_000)
    assert (ocp.PyTreeCheckpointer().restore(tmp_path / "c")["w"] != saved).any()


def test_gm_text_gives_any_file_gemma_s_special_tokens(tmp_path):
    """`sentence_piece.SentencePiece`."""
    from gemma import gm

    path = write_sentencepiece(tmp_path / "t.model", unk_id=0, bos_id=1, eos_id=2, pad_id=-1)
    tokenizer = gm.text.Gemma4Tokenizer(path=path)
    assert tokenizer.tokens[tokenizer.special_tokens.BOS] == "</s>"


def test_xmanager_picks_the_wrong_machines():
    """`launching/clouds.py`."""
    from xmanager import xm, xm_local
    from xmanager.cloud import kubernetes, vertex

    job = xm.Job(None, xm_local.Vertex(xm.JobRequirements(h100=8)))
    assert vertex.get_machine_spec(job)["machine_type"] == "n1-standard-4"
    assert (
        kubernetes.requirements_from_executor(
            xm_local.Kubernetes(xm.JobRequirements(tpu_v5e=4))
        ).limits
        == {}
    )


def test_xmanager_announces_the_end_of_jobs_that_have_ended(monkeypatch, capsys):
    """`Launch.start`."""
    from xmanager.xm_local import execution

    ended = mock.Mock(**{"process.returncode": 0})
    monkeypatch.setattr(execution, "_local_jobs", [ended])
    execution._terminate_local_jobs()
    assert "Terminating 1 local job(s)" in capsys.readouterr().out
