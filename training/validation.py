"""The training losses on held-out records. Every step gets the same examples and noise."""

import functools

from kauldron import kd

from ..common.errors import UserError
from ..data.batching.pipeline import CanvasDataset
from ..workdir.logs import VALIDATION
from .logs.messages import say
from .recipe import Recipe

_POINTS = 20  # On a run's curve.
_STEPS_A_BATCH = 10  # A batch takes a third of a training step, so about 3% of the time goes here.


class Validation(kd.evals.Evaluator):
    """Kauldron's evaluator, with a tuple of batches as its `ds`."""

    def evaluate(self, state: kd.train.TrainState, step: int) -> kd.train.AuxiliariesState:
        put, by_example = kd.sharding.device_put, self.base_cfg.sharding.batch
        parts = (
            self.step(
                step_nr=put(i, kd.sharding.REPLICATED), state=state, batch=put(batch, by_example)
            )
            for i, batch in enumerate(self.ds)
        )
        aux = functools.reduce(kd.train.AuxiliariesState.merge, parts)
        self.writer.write_step_metrics(step=step, aux=aux, schedules={}, log_summaries=False)
        return aux


def evaluators(recipe: Recipe) -> list[Validation]:
    """Returns the built-in validation, unless it is off or the config has an evaluator of its name.

    Its batches are shaped and transformed like training's, so that every loss can read them.
    """
    train_ds, has_data = recipe.train_ds, isinstance(recipe.eval_ds, CanvasDataset)
    if not (has_data and recipe.validation_examples) or VALIDATION in recipe.evals:
        if recipe.validate_every:
            say("Warning: validate_every has no effect, since the built-in validation is off.")
        return []
    try:
        size = train_ds.batch_size // recipe.microbatches
        batches = train_ds.batches_from(recipe.eval_ds, recipe.validation_examples, size)
    except UserError as error:  # A job must not fail for want of a figure that it did not ask for.
        say(f"Warning: there will be no validation loss. {error}")
        return []
    # The interval is rounded up, so that its points fall on steps that training logs.
    least = max(recipe.num_train_steps // _POINTS, _STEPS_A_BATCH * len(batches))
    every = -(-least // recipe.log_metrics_every) * recipe.log_metrics_every
    validation = Validation(
        name=VALIDATION,
        run=kd.evals.EveryNSteps(recipe.validate_every or every),
        ds=tuple(batches),
        metrics={},  # One may read the gradient, which validation does not compute.
        summaries={},
        checkify_error_categories=frozenset(),
    )
    return [validation.update_from_root_cfg(recipe)]
