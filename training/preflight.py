"""What can refuse a job before it writes anything. `resuming` has the checks for a later job."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import jax
from jax.experimental import checkify
from kauldron import kd

from ..common.errors import UserError
from ..common.ranges import Count, Seed, Share, Whole, check_fields, check_value
from ..data.batching.pipeline import CanvasDataset
from ..evaluation.evaluator import Evaluator
from ..evaluation.mistakes import explaining_keys
from ..model.networks.transformer import parameters
from ..model.sharding import Mesh
from .checkpointer import Checkpointer
from .module import FROZEN, DiffusionModel
from .step import Outputs, TrainStep
from .wiring import datasets_of

_CPU_WEIGHTS = 5e9
# Kauldron's own would run, but would save frozen weights, skip the last step or miss the record.
_OUR_PARTS = {
    "model": DiffusionModel,
    "train_ds": CanvasDataset,
    "trainstep": TrainStep,
    "checkpointer": Checkpointer,
}


def check_settings(trainer: kd.train.Trainer) -> None:
    """Of the fields that Kauldron declares, and does not check."""
    check_fields(
        trainer,
        seed=Seed,
        num_train_steps=Whole,
        stop_after_steps=Whole | None,
        microbatches=Count,
        log_metrics_every=Count,
        log_summaries_every=Count,
        validation_examples=Whole,
        validate_every=Count | None,
        ema_decay=Share | None,
    )
    if not isinstance(trainer.warm_start, str):
        raise UserError(f"cfg.warm_start must be a workdir, as text, not {trainer.warm_start!r}.")
    if not isinstance(trainer.allow_cpu, bool):
        raise UserError(f"cfg.allow_cpu must be True or False, not {trainer.allow_cpu!r}.")
    if not isinstance(trainer.mesh, Mesh):
        raise UserError("cfg.mesh must be a diffcanvas.model.Mesh.")
    if set(trainer.checkify_error_categories) & checkify.index_checks:
        raise UserError(
            "checkify_error_categories has index_checks, which JAX cannot apply to this model's "
            "gradient. Use float_checks or user_checks."
        )
    for name, evaluator in (trainer.evals or {}).items():
        if isinstance(run := getattr(evaluator, "run", None), kd.evals.EveryNSteps):
            check_value(f"evals.{name}.run.n", run.n, Count)
        check_value(f"evals.{name}.num_batches", getattr(evaluator, "num_batches", 1), Count | None)


def check_parts(trainer: kd.train.Trainer) -> None:
    for name, kind in _OUR_PARTS.items():
        if not isinstance(getattr(trainer, name), kind):
            raise UserError(f"cfg.{name} must be a {kind.__name__} of diffcanvas.")


def check_devices(trainer: Any) -> None:
    """A driver that JAX cannot load leaves it on the CPU, where such a job would take months."""
    pretrained = trainer.model.pretrained
    if trainer.allow_cpu or not pretrained or jax.default_backend() != "cpu":
        return
    if (size := sum(map(math.prod, parameters.shapes(pretrained.config).values()))) > _CPU_WEIGHTS:
        raise UserError(
            f"{pretrained.source} has {size / 1e9:.0f} billion weights, and JAX sees no GPU or "
            'TPU. Install the extra (pip install ".[cuda]" or ".[tpu]"), check the driver and '
            "JAX_PLATFORMS, or pass --cfg.allow_cpu=True to run on the CPU all the same."
        )


def data_warnings(train: CanvasDataset, evaluators: Sequence[Any]) -> Iterator[str]:
    """Opens every dataset, which refuses a missing or damaged one."""
    rows = train.sliced
    if train.prompt_template and train.system_prompt:
        yield "system_prompt has no effect, since a prompt_template is the whole prompt."
    for ds in datasets_of(evaluators):
        shared = range(max(rows.start, ds.sliced.start), min(rows.stop, ds.sliced.stop))
        if ds.source.paths == train.source.paths and shared:
            yield (
                f"{len(shared)} records of {train.source.name} are both trained on and evaluated. "
                "`diffcanvas convert` makes a proper split."
            )
        readers = [e for e in evaluators if getattr(e, "ds", None) is ds]
        idle = [] if ds.training else ["augment", "num_workers"]
        if all(isinstance(reader, Evaluator) for reader in readers):  # They read no batches.
            idle += ["transforms"]
        for field in (field for field in idle if getattr(ds, field)):
            yield f"{field} has no effect on the dataset of {readers[0].name}."


def check_ranking(trainer: Any, validation: kd.evals.Evaluator | None) -> None:
    """A misspelt metric would otherwise show only at the first save."""
    ranking = trainer.checkpointer.ranking
    if not ranking.path:
        return
    sources = {"train": trainer.trainstep.aux}
    sources |= {each.name: each for each in (*trainer.evals.values(), validation) if each}
    if ranking.evaluator not in sources:
        raise UserError(
            f"best_metric_path must be EVALUATOR.METRIC, and {ranking.evaluator!r} is no "
            f"evaluator. There are: {', '.join(sources)}."
        )
    source = sources[ranking.evaluator]
    if isinstance(source, Evaluator):
        names = sorted(n for n in source.metric_names() if not n.endswith(("_low", "_high")))
        known = ranking.is_among(f"{source.name}.{name}" for name in names)
    elif hasattr(source, "losses"):  # A metric of Kauldron's may give figures below its own name.
        names = ["loss", *source.losses, *source.metrics]
        known = ranking.metric[:1] in [(name,) for name in ("total", *names)]
    else:  # Only running it would tell.
        return
    if not known:
        raise UserError(f"best_metric_path: {ranking.evaluator} has only {', '.join(names)}.")
    unlogged = trainer.checkpointer.save_interval_steps % trainer.log_metrics_every
    if ranking.evaluator == "train" and unlogged:
        raise UserError("To rank by a training figure, save at multiples of log_metrics_every.")


def rehearse(trainer: kd.train.Trainer, step: int) -> None:
    """Makes the first batch and compiles its step, which the loop then finds ready."""
    trainstep, state = trainer.trainstep, trainer.trainstep.state_shapes
    if trainer.model.pretrained:
        trainer.model.pretrained.check(state.collections.get(FROZEN, state.params))
    batch = kd.sharding.device_put(trainer.train_ds.training_batch(step), trainer.sharding.batch)
    trainstep.executor(batch, Outputs(checks=trainer.checkify_error_categories))
    for evaluator in trainer.evals.values():
        if isinstance(evaluator, kd.evals.Evaluator):
            first = next(iter(evaluator.ds_iter))
            with explaining_keys():
                jax.eval_shape(evaluator.step, step_nr=0, state=state, batch=first)
