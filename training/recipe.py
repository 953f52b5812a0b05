"""The fields of a trainer, and the defaults that its parts take from each other."""

import dataclasses
import functools
from typing import Any

import optax
from jax.experimental import checkify
from kauldron import kd

from ..common.errors import UserError
from ..common.ranges import Count, Seed, Share, Whole, check_fields, check_value
from ..data.batching.pipeline import CanvasDataset
from ..evaluation.predictor import Predictor
from ..model.backbone import Params
from ..model.objectives import policy_gradient
from ..model.sharding import Mesh
from . import compatibility
from .checkpointer import Checkpointer
from .logs.events import Writer
from .logs.tracking import Tracker
from .module import DiffusionModel
from .rl.settings import Reinforcement
from .step.train_step import TrainStep
from .threshold_search import ThresholdSearch
from .weights.placed_shapes import WeightShapes

# Kauldron's own would run, but would save frozen weights, skip the last step or miss the record.
_OUR_PARTS = {
    "model": DiffusionModel,
    "train_ds": CanvasDataset,
    "trainstep": TrainStep,
    "checkpointer": Checkpointer,
    "mesh": Mesh,
}


class _WithAverage(optax.GradientTransformationExtraArgs):
    """Marks an optimizer that has its average, since `replace` runs `__post_init__` again."""


class Recipe(kd.train.Trainer):
    """A resolved config. `Trainer` adds the methods that run it.

    Attributes:
      train_losses: the losses to minimise. If there are none, they are all of the objective's.
      evaluate_at_end: turn this off when another job follows the checkpoints.
      mesh: the axes along which weights are split, if `sharding` splits them.
      microbatches: a step takes its batch in this many parts, and sums their gradients.
      allow_cpu: let a checkpoint of over 5 billion weights run without a GPU or TPU.
      validation_examples: how many records of `eval_ds` the validation loss takes. 0 turns it off.
      validate_every: in steps. By default it is about 20 times a run. Saved steps always have one.
      ema_decay: keep an average of the weights, as `kd.optim.ema_params` does.
      warm_start: a new run takes the weights of `DIR`, `DIR@STEP` or `DIR@best`. A further `@ema`
        takes their average.
      reinforcement: train on a reward, and not only on the objective.
      threshold_search: chooses an evaluator's threshold after the last step. The record keeps it.
      tracker: `wandb` or `trackio`, followed by `:PROJECT` if that is not `diffcanvas`.
    """

    model: DiffusionModel
    train_ds: CanvasDataset
    trainstep: TrainStep = dataclasses.field(default_factory=TrainStep, repr=False)
    checkpointer: Checkpointer = dataclasses.field(
        default_factory=lambda: Checkpointer(save_interval_steps=1000)
    )
    writer: Writer = dataclasses.field(default_factory=Writer)
    profiler: Any = None
    evaluate_at_end: bool = True
    mesh: Mesh = dataclasses.field(default_factory=Mesh)
    microbatches: Count = 1
    allow_cpu: bool = False
    validation_examples: Whole = 128
    validate_every: Count | None = None
    ema_decay: Share | None = None
    warm_start: str | None = None
    reinforcement: Reinforcement | None = None
    threshold_search: ThresholdSearch | None = None
    tracker: Any = None

    def __post_init__(self) -> None:
        self._check_fields()
        losses = {
            name: kd.losses.Value(values=f"preds.{name}")
            for name in getattr(self.model.objective, "loss_names", ())
        }
        filled_in: dict[str, Any] = {
            # Orbax takes only absolute paths.
            "workdir": self.workdir if "://" in str(self.workdir) else self.workdir.resolve(),
            "model": compatibility.with_special_tokens(self.model, self.train_ds),
            "train_losses": self.train_losses or losses,
            "rng_streams": _with_noise_in_evaluation(self.rng_streams),
            "tracker": self.tracker if isinstance(self.tracker, Tracker) else Tracker(self.tracker),
        }
        if self.reinforcement:
            loss, kl = (
                {name: kd.losses.Value(values=f"preds.{name}")}
                for name in (policy_gradient.LOSS, policy_gradient.KL)
            )
            filled_in["model"] = filled_in["model"].clone(replays=True)
            only = not self.reinforcement.demonstrations
            filled_in["train_ds"] = dataclasses.replace(self.train_ds, prompts_only=only)
            filled_in["train_losses"] = loss | dict(filled_in["train_losses"])
            filled_in["train_metrics"] = kl | dict(self.train_metrics)
        if self.ema_decay is not None and not isinstance(self.optimizer, _WithAverage):
            average = kd.optim.ema_params(decay=self.ema_decay)
            filled_in["optimizer"] = _WithAverage(*optax.chain(self.optimizer, average))
        for name, value in filled_in.items():
            object.__setattr__(self, name, value)
        super().__post_init__()

    @functools.cached_property
    def state_specs(self) -> kd.train.TrainState:
        """Kauldron's version would load the pretrained weights to find their shapes."""
        return self.trainstep.state_shapes

    @property
    def weight_shapes(self) -> WeightShapes:
        return self.trainstep.weight_shapes

    def initial_params(self) -> Params:
        """Returns the weights of step 0, after any `init_transform`."""
        return self.trainstep.init(frozen={}, skip_optimizer=True).params

    @property
    def scored(self) -> list[kd.evals.EvaluatorBase]:
        """The evaluators that have something to score. Raw text gives a sampler no prompts."""
        every = self.evals.values()
        return [x for x in every if not (isinstance(x, Predictor) and x.ds.task.is_raw_text)]

    def evaluators(self, names: list[str]) -> list[kd.evals.EvaluatorBase]:
        if unknown := [name for name in names if name not in self.evals]:
            raise UserError(
                f"There is no evaluator {unknown[0]!r}; there are {', '.join(self.evals)}."
            )
        return [self.evals[name] for name in names]

    def check_fit(self) -> None:
        """Refuses parts that would run together but give nonsense."""
        compatibility.check(self.model, self.train_ds, self.evals.values())
        compatibility.check_training(self.model, self.train_losses, self.train_ds)

    def _check_fields(self) -> None:
        every = {"log_metrics_every": Count, "log_summaries_every": Count}
        check_fields(self, seed=Seed, num_train_steps=Whole, stop_after_steps=Whole | None, **every)
        for name, kind in _OUR_PARTS.items():
            if not isinstance(getattr(self, name), kind):
                raise UserError(f"cfg.{name} must be a {kind.__name__} of diffcanvas.")
        if not isinstance(self.warm_start, str | None):
            raise UserError(f"cfg.warm_start must be a workdir, as text, not {self.warm_start!r}.")
        for name, kind in (("threshold_search", ThresholdSearch), ("reinforcement", Reinforcement)):
            if not isinstance(getattr(self, name), kind | None):
                raise UserError(f"cfg.{name} must be a {kind.__name__}, or None.")
        if not isinstance(self.allow_cpu, bool):
            raise UserError(f"cfg.allow_cpu must be True or False, not {self.allow_cpu!r}.")
        if set(self.checkify_error_categories) & checkify.index_checks:
            raise UserError(
                "checkify_error_categories has index_checks, which JAX cannot apply to this "
                "model's gradient. Use float_checks or user_checks."
            )
        for name, each in (self.evals or {}).items():
            if isinstance(run := getattr(each, "run", None), kd.evals.EveryNSteps):
                check_value(f"evals.{name}.run.n", run.n, Count)
            check_value(f"evals.{name}.num_batches", getattr(each, "num_batches", 1), Count | None)


def _with_noise_in_evaluation(streams: kd.train.RngStreams) -> kd.train.RngStreams:
    """An objective always draws noise, but by default Kauldron gives evaluators no random numbers.

    Their noise depends only on the batch's number, so the losses of two steps can be compared.
    """
    default = dataclasses.replace(streams.streams["default"], eval=True)
    others = [stream for stream in streams.stream_overwrites if stream.name != "default"]
    return dataclasses.replace(streams, stream_overwrites=(*others, default))
