"""The training losses on held-out records. Examples and noise never change, so steps compare."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
from kauldron import kd

from ..data.batching.canvases import Batch
from ..data.batching.pipeline import CanvasDataset
from ..evaluation.results import VALIDATION

_POINTS = 20  # Of a run's curve.
_STEPS_A_BATCH = 10  # A batch takes a third of a training step, so about 3% of the time goes here.


class Validation(kd.evals.Evaluator):
    """Kauldron's evaluator over batches that are made once. Its noise follows from their places."""

    batches: Sequence[Batch] = dataclasses.field(default=(), repr=False)

    def evaluate(self, state: kd.train.TrainState, step: int) -> kd.train.AuxiliariesState:
        put, by_example = kd.sharding.device_put, self.base_cfg.sharding.batch
        parts = (
            self.step(
                step_nr=put(i, kd.sharding.REPLICATED), state=state, batch=put(batch, by_example)
            )
            for i, batch in enumerate(self.batches)
        )
        with jax.transfer_guard("allow"):
            aux = functools.reduce(kd.train.AuxiliariesState.merge, parts)
        self.writer.write_step_metrics(step=step, aux=aux, schedules={}, log_summaries=False)
        return aux


def is_wanted(trainer: Any) -> bool:
    """An evaluator of the same name takes its place."""
    has_data = isinstance(trainer.eval_ds, CanvasDataset)
    return has_data and trainer.validation_examples > 0 and VALIDATION not in trainer.evals


def make(trainer: Any) -> Validation:
    """Its batches are shaped and transformed as training's are, so every loss can read them."""
    train_ds = trainer.train_ds
    size = train_ds.batch_size // trainer.microbatches
    batches = train_ds.batches_from(trainer.eval_ds, trainer.validation_examples, size)
    # Rounded up, so that its points stand at steps that training logs.
    least = max(trainer.num_train_steps // _POINTS, _STEPS_A_BATCH * len(batches))
    every = -(-least // trainer.log_metrics_every) * trainer.log_metrics_every
    return Validation(
        name=VALIDATION,
        run=kd.evals.EveryNSteps(trainer.validate_every or every),
        batches=batches,
        metrics={},  # One may read the gradient.
        summaries={},
        checkify_error_categories=frozenset(),
    ).update_from_root_cfg(trainer)
