import dataclasses

import jax
import numpy as np
import optax
import pytest
from helpers import REFERENCE, TINY, TINY_TEXT, trainer_of
from kauldron import kd

from diffcanvas import model
from diffcanvas.model.planning.costs import matmul_flops
from diffcanvas.training.weights.stored import Weights
from diffcanvas.workdir.folder import Workdir

TOKENS = "preds.tokens.canvas"


def one_step(trainer, microbatches):
    trainer = trainer.replace(microbatches=microbatches, optimizer=optax.sgd(1.0))
    batch = kd.sharding.device_put(next(iter(trainer.train_ds)), trainer.sharding.batch)
    state, aux = trainer.trainstep.step(trainer.init_state(), batch)
    figures = aux.compute(flatten=True)
    return state.params, state.collections, figures.loss_values, figures.metric_values


def assert_same_step(trainer, microbatches):
    whole, split = one_step(trainer, 1), one_step(trainer, microbatches)
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-5), whole, split)


@pytest.mark.slow
@pytest.mark.ci
def test_a_split_step_has_the_same_update_losses_and_metrics(sums_data):
    """Masking leaves each part another number of tokens to score."""
    trainer = trainer_of(
        *TINY_TEXT,
        f"--cfg.aux.data={sums_data}",
        "--cfg.train_ds.batch_size=8",
        "--cfg.model.objective.noise=py::diffcanvas.model.MaskingNoise()",
        "--cfg.model.objective.prompt_dropout=0.3",
        "--cfg.model.objective.renaming=0.4",
        "--cfg.evals={}",
    )
    masked = kd.losses.Value(values=f"{TOKENS}.loss", mask=f"{TOKENS}.mask", weight=0.5)
    norm = kd.metrics.Norm(tensor=f"{TOKENS}.loss", mask=None)
    losses = {**trainer.train_losses, "masked": masked}
    assert_same_step(trainer.replace(train_losses=losses, train_metrics={"norm": norm}), 4)


@pytest.mark.slow
@pytest.mark.ci
def test_a_split_step_carries_the_same_episodes(puzzle_data):
    fields = "warm_up=0, teacher_forcing=0.0, max_clean=0.5, encoder_weight=0.0"
    rollout = f"--cfg.model.objective=Rollout({fields})"
    assert_same_step(trainer_of(*TINY, f"--cfg.aux.data={puzzle_data}", rollout), 2)


def test_splitting_adds_no_pass_through_the_network():
    def flops(count):
        step = trainer_of(*TINY, f"--cfg.microbatches={count}").trainstep
        return matmul_flops(step.program(step.batch_shapes).traced.jaxpr.jaxpr)

    assert flops(1) <= flops(4) < 1.02 * flops(1)  # The layout is embedded once for each part.


@dataclasses.dataclass(frozen=True)
class Draws(model.Denoising):
    def __call__(self, backbone, params, batch, key, carry):
        noise = jax.random.uniform(key, jax.tree.map(len, batch)["prompt"])
        return {"canvas": noise.mean(), "encoder": 0 * noise.sum()}, {"noise": noise}

    def start(self, backbone, batch):
        return {"noise": jax.numpy.zeros(len(batch["prompt"]))}


def test_an_objective_that_knows_nothing_of_parts_draws_new_noise_for_each(puzzle_data):
    trainer = trainer_of(*TINY, f"--cfg.aux.data={puzzle_data}")
    trainer = trainer.replace(
        model=trainer.model.clone(objective=Draws(noise=model.MaskingNoise())), train_losses={}
    )
    _, collections, losses, _ = one_step(trainer, 2)
    noise = np.array(collections["kept"]["objective"]["noise"])
    assert len(set(noise)) == 4
    np.testing.assert_allclose(losses["losses/canvas"], noise.mean(), rtol=1e-6)


def test_frozen_weights_open_whatever_the_number_of_microbatches(tmp_path):
    flags = [
        f"--cfg.aux.checkpoint={REFERENCE}",
        "--cfg.aux.tokenizer=cells",
        "--cfg.microbatches=3",
    ]
    weights = Weights(trainer_of("--cfg=sudoku_lora", *flags), Workdir(tmp_path), None)
    assert "layer_0" in weights.base.collections["frozen"]


@pytest.mark.parametrize(("count", "message"), [(3, "multiple of 3"), (0, "at least 1")])
def test_a_number_that_cannot_split_the_batch_is_refused(count, message):
    with pytest.raises(ValueError, match=message):
        trainer_of(*TINY, f"--cfg.microbatches={count}").init_state()
