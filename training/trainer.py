"""Kauldron's trainer, with what a run needs before and after the loop."""

import contextlib
import dataclasses
import zlib
from collections.abc import Iterable
from typing import Any

import jax.numpy as jnp
from kauldron import kd

from ..common import buckets
from ..common.errors import UserError
from ..common.limits import PATIENCE_SECONDS
from ..common.trees import by_name
from ..evaluation.session import Figures, Session
from ..model.backbone import Params
from ..model.sharding import Mesh
from . import averaged, base, follow, job, pinning, preflight, record, wiring
from .checkpointer import Checkpointer
from .messages import say
from .module import DiffusionModel
from .resuming import check_identity
from .saved import choose_saved, restore_part, saved_steps, verify
from .step import TrainStep
from .tracking import Tracker
from .writer import Writer


class Trainer(kd.train.Trainer):
    """`train()` checks the job, locks and records the workdir, trains or resumes, and evaluates.

    Attributes:
      train_losses: if there are none, all of the objective's.
      evaluate_at_end: turn off when another job follows the checkpoints.
      mesh: along which of their axes the weights that `sharding` splits are split.
      microbatches: a step takes its batch in this many parts, and sums their gradients.
      allow_cpu: let a checkpoint of over 5 billion weights run without a GPU or TPU.
      edition: of a bundled config's recipe, for the record; see `common/editions.py`.
      validation_examples: how many of `eval_ds` the validation loss takes. 0 turns it off.
      validate_every: steps. By default about 20 times a run, and at every saved step in any case.
      ema_decay: keep an average of the weights, as `kd.optim.ema_params` after the optimizer.
      warm_start: a new run takes the weights of `DIR`, `DIR@STEP` or `DIR@best`; with a further
        `@ema`, their average.
      tracker: `wandb` or `trackio`, with `:PROJECT` if that is not `diffcanvas`.
    """

    model: DiffusionModel
    trainstep: TrainStep = dataclasses.field(default_factory=TrainStep, repr=False)
    checkpointer: Checkpointer = dataclasses.field(
        default_factory=lambda: Checkpointer(save_interval_steps=1000)
    )
    writer: Writer = dataclasses.field(default_factory=Writer)
    profiler: Any = None
    evaluate_at_end: bool = True
    mesh: Mesh = dataclasses.field(default_factory=Mesh)
    microbatches: int = 1
    allow_cpu: bool = False
    edition: int = 1
    validation_examples: int = 128
    validate_every: int | None = None
    ema_decay: float | None = None
    warm_start: str = ""
    tracker: Any = ""

    def __post_init__(self) -> None:
        if "://" not in str(self.workdir):  # Orbax takes only absolute paths.
            object.__setattr__(self, "workdir", self.workdir.resolve())
        preflight.check_settings(self)
        wired = {
            "model": wiring.with_mask_token(wiring.with_trained_parts(self.model), self.train_ds),
            "train_losses": wiring.losses_for(self.model.objective, self.train_losses),
            "evals": wiring.evaluators_for(self.model.objective.noise, self.evals),
            "rng_streams": wiring.with_noise_in_evaluation(self.rng_streams),
            "optimizer": averaged.with_average(self.optimizer, self.ema_decay),
            "tracker": self.tracker if isinstance(self.tracker, Tracker) else Tracker(self.tracker),
        }
        for name, value in wired.items():
            object.__setattr__(self, name, value)
        super().__post_init__()

    def train(self) -> Any:
        """Returns Kauldron's last state and figures, or None if the run was already finished."""
        preflight.check_parts(self)
        preflight.check_devices(self)
        buckets.require(self.workdir)
        self.tracker.check_installed()
        if saved_steps(self.workdir):
            return job.run(self.as_recorded(resuming=True))
        origin = self.trainstep.origin
        return job.run(pinning.inherited(self, origin.record) if origin else self)

    def continuous_eval(self, names: str | list[str]) -> dict[str, Any]:
        """As `eval --follow`. Kauldron's own waits for ever after a killed run."""
        preflight.check_devices(self)
        follow.wait_for_first_step(self.workdir, PATIENCE_SECONDS)
        trainer = self.as_recorded()
        trainer.check_fit()
        session = Session(trainer.evaluators([names] if isinstance(names, str) else names))
        steps = follow.new_steps(self.workdir, self.num_train_steps, PATIENCE_SECONDS)
        with trainer.tracking("eval"):
            trainer.score(session, steps)
        return {}

    def evaluators(self, names: Iterable[str]) -> list[kd.evals.EvaluatorBase]:
        for name in names:
            if name not in self.evals:
                raise UserError(
                    f"There is no evaluator {name!r}; there are {', '.join(self.evals)}."
                )
        return [self.evals[name] for name in names]

    def score(
        self,
        session: Session,
        steps: Iterable[int],
        out: str | None = None,
        loaded: Any = None,
        *,
        ema: bool = False,
    ) -> Figures:
        """Runs a session on saved steps, and returns the last one's figures. See `state_at`."""
        frozen, figures = loaded or self.trainstep.frozen_weights(), {}
        for step in steps:
            state = self.state_at(step, frozen, ema=ema, whole=session.needs_optimizer)
            figures = session.run(state, step, out, ema=ema)
        return figures

    def state_at(
        self, step: int, loaded: Any = None, *, ema: bool = False, whole: bool = False
    ) -> kd.train.TrainState:
        """A saved step's weights. Step 0 needs no checkpoint.

        Args:
          loaded: collections that hold the frozen weights, if those are already in memory.
          ema: the average of the weights, in their place.
          whole: with the optimizer's state.
        """
        params, opt_state = self._saved(step, ema=ema, with_optimizer=whole)
        frozen = loaded or self.trainstep.frozen_weights()
        return kd.train.TrainState(
            step=jnp.int32(step), params=params, collections=frozen, opt_state=opt_state
        )

    def weights_at(self, step: int, loaded: Any = None, *, ema: bool = False) -> Params:
        """What the backbone runs on. See `state_at`."""
        state = self.state_at(step, loaded, ema=ema)
        return self.model.weights(state.params, state.collections)

    def choose_step(self, step: int | str | None) -> int:
        """`step`, the "best" or the latest, if there are weights for it."""
        if step == "best":
            return self.checkpointer.ranking.best_step()
        if step == 0 and (self.model.pretrained or self.warm_start):
            return 0
        untuned = ", or pass --step=0 for the untuned model" * bool(self.model.pretrained)
        return choose_saved(self.workdir, step, untuned)  # type: ignore[arg-type]

    def tracking(self, kind: str) -> contextlib.AbstractContextManager[None]:
        """Meanwhile, scalars also go to the tracker. Jobs may overlap, so each kind has its run."""
        run, suffix = record.read(self.workdir), f"-{kind}" * (kind != "train")
        run_id = (run and run.run_id) or f"{zlib.crc32(str(self.workdir).encode()):08x}"
        config = by_name(run.config) if run else {}
        config = {name.replace("__", ""): x for name, x in config.items()}  # Trackio reserves it.
        return self.tracker.job(self.workdir.name + suffix, run_id + suffix, config)

    def check_fit(self) -> None:
        """Refuses parts that would run together but give nonsense."""
        wiring.check_fit(self.model, self.train_ds, wiring.datasets_of(self.evals.values()))

    def as_recorded(self, *, resuming: bool = False) -> "Trainer":
        """With the edition, Hub revision, special tokens and prompt that the run began with.

        Args:
          resuming: special tokens that the config sets hold instead.
        """
        if (run := record.read(self.workdir)) is None:
            return self
        if (trainer := pinning.edition(self, run)) is not self:
            say("This run keeps the model of the config's earlier edition, which it began with.")
        trainer = pinning.inherited(trainer, run, own_tokens=resuming)
        if not resuming and (moved := base.following(run, trainer.model)) is not run:
            check_identity(moved, trainer)
        pinned = pinning.prompt(trainer, run.prompt)
        if resuming and pinned.train_ds.prompt != trainer.train_ds.prompt:
            say(
                f"This run keeps the prompt that it began with: {pinned.train_ds.prompt.template!r}"
            )
        return pinned

    def _saved(self, step: int, *, ema: bool, with_optimizer: bool) -> tuple[Any, Any]:
        """The trained weights at a step and, on request, the optimizer's state."""
        if step == 0 and step not in saved_steps(self.workdir):
            plain = self.warm_start or isinstance(self.init_transform, kd.ckpts.NoopTransform)
            if plain and not with_optimizer:
                return self.trainstep.initial_params(), None
            state = self.init_state()
            return state.params, state.opt_state
        verify(self.workdir, step)
        shapes = self.trainstep.weight_shapes[0]
        if ema:
            params = averaged.restore(self.workdir, step, shapes)
        else:
            params = restore_part(self.workdir, step, "params", shapes)
        if not with_optimizer:
            return params, None
        shapes = self.trainstep.state_shapes.opt_state
        return params, restore_part(self.workdir, step, "opt_state", shapes)
