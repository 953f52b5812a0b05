"""Kauldron's trainer, with what a run needs before and after the loop."""

import contextlib
import dataclasses
import functools
import sys
from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import multihost_utils
from kauldron import kd

from ..common import buckets, lock
from ..common.errors import UserError
from ..common.files import folder_if_used
from ..common.limits import PATIENCE_SECONDS
from ..evaluation.mistakes import explaining_checks
from ..evaluation.session import Session
from ..model.backbone import Params
from ..model.sharding import Mesh
from . import follow, pinning, preflight, record, resuming, settings, wiring
from .checkpointer import Checkpointer
from .module import DiffusionModel
from .saved import restore_part, saved_steps, set_aside, verify
from .step import TrainStep, split_frozen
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

    def __post_init__(self) -> None:
        if "://" not in str(self.workdir):  # Orbax takes only absolute paths.
            object.__setattr__(self, "workdir", self.workdir.resolve())
        preflight.check_settings(self)
        wired = {
            "model": wiring.with_mask_token(wiring.with_trained_parts(self.model), self.train_ds),
            "train_losses": wiring.losses_for(self.model.objective, self.train_losses),
            "evals": wiring.evaluators_for(self.model.objective.noise, self.evals),
            "rng_streams": wiring.with_noise_in_evaluation(self.rng_streams),
        }
        for name, value in wired.items():
            object.__setattr__(self, name, value)
        super().__post_init__()

    def train(self) -> Any:
        """Returns Kauldron's last state and figures, or None if the run was already finished."""
        preflight.check_parts(self)
        preflight.check_devices(self)
        buckets.require(self.workdir)
        if not saved_steps(self.workdir):
            return self._train()
        return self.as_recorded(resuming=True)._train()

    def continuous_eval(self, names: str | list[str]) -> dict[str, Any]:
        """As `eval --follow`. Kauldron's own waits for ever after a killed run."""
        preflight.check_devices(self)
        follow.wait_for_first_step(self.workdir, PATIENCE_SECONDS)
        trainer = self.as_recorded()
        trainer.check_fit()
        session = Session(trainer.evaluators([names] if isinstance(names, str) else names))
        trainer.score(
            session, follow.new_steps(self.workdir, self.num_train_steps, PATIENCE_SECONDS)
        )
        return {}

    def evaluators(self, names: Iterable[str]) -> list[kd.evals.EvaluatorBase]:
        for name in names:
            if name not in self.evals:
                raise UserError(
                    f"There is no evaluator {name!r}; there are {', '.join(self.evals)}."
                )
        return [self.evals[name] for name in names]

    def score(
        self, session: Session, steps: Iterable[int], out: str | None = None, loaded: Any = None
    ) -> None:
        """Runs a session on saved steps. `loaded` is as for `weights_at`."""
        frozen = loaded or self.trainstep.frozen_weights()
        for step in steps:
            params, opt_state = self._saved(step, with_optimizer=session.needs_optimizer)
            state = kd.train.TrainState(
                step=jnp.int32(step), params=params, collections=frozen, opt_state=opt_state
            )
            session.run(state, step, out)

    def weights_at(self, step: int, loaded: Any = None) -> Params:
        """What the backbone runs on. Step 0 needs no checkpoint.

        Args:
          loaded: collections that hold the frozen weights, if those are already in memory.
        """
        return self.model.weights(self._saved(step)[0], loaded or self.trainstep.frozen_weights())

    def choose_step(self, step: int | None) -> int:
        """`step`, or the latest, if there are weights for it."""
        steps = saved_steps(self.workdir)
        if step in steps or (step == 0 and self.model.pretrained):
            return step
        if not steps:
            untuned = ", or pass --step=0 for the untuned model" * bool(self.model.pretrained)
            raise UserError(f"{self.workdir} has no checkpoint. Train there first{untuned}.")
        if step is not None:
            raise UserError(f"{self.workdir} has no checkpoint for step {step}; it has {steps}.")
        return steps[-1]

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
            _say("This run keeps the model of the config's earlier edition, which it began with.")
        trainer = pinning.revision(trainer, run)
        if not (resuming and self.train_ds.special_tokens):
            trainer = pinning.special_tokens(trainer, run.special_tokens)
        pinned = pinning.prompt(trainer, run.prompt)
        if resuming and pinned.train_ds.prompt != trainer.train_ds.prompt:
            _say(
                f"This run keeps the prompt that it began with: {pinned.train_ds.prompt.template!r}"
            )
        return pinned

    def _train(self) -> Any:
        self.check_fit()
        with contextlib.ExitStack() as stack:
            if jax.process_index() == 0:
                stack.enter_context(folder_if_used(self.workdir))
                stack.enter_context(lock.exclusive(self.workdir))

            # All that can refuse the job comes before anything is written.
            last, damaged = self.checkpointer.last_good_step()
            finished = last is not None and last >= self.num_train_steps
            run = None if last is None else self._check_resumable(last, restoring=not finished)
            evaluators = list(self.evals.values()) if self.evaluate_at_end else []
            for warning in preflight.data_warnings(self.train_ds, evaluators):
                _say(f"Warning: {warning}")
            session = Session(evaluators)
            if not finished:
                preflight.rehearse(self, last or 0)
            for step, fault in damaged.items():
                moved = set_aside(self.workdir, step).name
                _say(f"Warning: {fault} It is kept as {moved}. Going back to step {last}.")
            multihost_utils.sync_global_devices("checked")

            outcome = None
            if finished:
                _say(f"{self.workdir} is already trained to step {last}.")
            else:
                _say(f"Resuming from step {last}." if run else f"Training in {self.workdir}.")
                outcome = self._run_loop(run)
            last = max(saved_steps(self.workdir), default=-1)
            if evaluators and last >= self.num_train_steps:
                self.score(session, [last], loaded=outcome and split_frozen(outcome[0])[1])
        return outcome

    def _run_loop(self, resumed: record.Record | None) -> Any:
        if resumed:  # The record describes the checkpoints, so it changes when they do.
            self.checkpointer.after_next_save(functools.partial(self._record, resumed.tokenizer))
        else:
            self._record()
        with self.checkpointer.saving_on_sigterm(), explaining_checks():
            return super().train()

    def _saved(self, step: int, *, with_optimizer: bool = False) -> tuple[Any, Any]:
        """The trained weights at a step and, on request, the optimizer's state."""
        if step == 0 and step not in saved_steps(self.workdir):
            if not with_optimizer and isinstance(self.init_transform, kd.ckpts.NoopTransform):
                return self.trainstep.initial_params(), None
            state = self.init_state()
            return state.params, state.opt_state
        verify(self.workdir, step)
        params = restore_part(self.workdir, step, "params", self.trainstep.weight_shapes[0])
        if not with_optimizer:
            return params, None
        shapes = self.trainstep.state_shapes.opt_state
        return params, restore_part(self.workdir, step, "opt_state", shapes)

    @functools.cached_property
    def _identity(self) -> dict[str, str]:
        return self.model.identity() | {
            "tokenizer": self.train_ds.loaded_tokenizer.fingerprint[:16],
            "train_ds.canvas_size": str(self.train_ds.canvas_size),
        }

    def _check_resumable(self, step: int, *, restoring: bool) -> record.Record:
        if (run := record.read(self.workdir)) is None:
            raise UserError(f"{self.workdir} has checkpoints but no {record.NAME}; use another.")
        resuming.check_identity(run, self._identity, self.model.defaults(), self.workdir)
        changed = resuming.changed_settings(
            run, settings.to_json(self.raw_cfg), self.train_ds.prompt
        )
        if restoring:
            shapes = split_frozen(self.trainstep.state_shapes)[0]
            resuming.check_state(shapes, self.workdir, step, changed)
        if changed:
            _say(f"Warning: these settings differ from the run's so far:\n{changed}")
        return run

    def _record(self, saved_tokenizer: str | None = None) -> None:
        if jax.process_index() > 0:
            return
        tokenizer, datasets = self.train_ds.loaded_tokenizer, {"train_ds": self.train_ds}
        if self.evaluate_at_end:
            datasets |= {f"evals.{n}.ds": getattr(e, "ds", None) for n, e in self.evals.items()}
        record.Record(
            config=settings.to_json(self.raw_cfg),
            links=settings.aux_links(self.raw_cfg),
            identity=resuming.with_absolute_source(self._identity),
            tokenizer=saved_tokenizer or tokenizer.save(self.workdir),
            special_tokens=dataclasses.asdict(tokenizer.special_ids),
            prompt=dataclasses.asdict(self.train_ds.prompt),
            revision=self.model.pretrained.revision if self.model.pretrained else None,
            too_long={n: ds.too_long for n, ds in datasets.items() if getattr(ds, "too_long", 0)},
        ).write(self.workdir)


def _say(message: str) -> None:
    if jax.process_index() == 0:
        print(message, file=sys.stderr)
