"""Kauldron's trainer, with what a run needs before and after the loop."""

import contextlib
import dataclasses
import functools
import sys
from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import checkify, multihost_utils
from kauldron import kd

from ..common import lock
from ..common.errors import UserError
from ..common.files import folder_if_used
from ..common.ranges import Count, Seed, Whole, check_fields, check_value
from ..data.pipeline import CanvasDataset
from ..evaluation.evaluator import Evaluator
from ..evaluation.mistakes import explaining_checks, explaining_keys
from ..evaluation.session import Session
from ..model.backbone import Params
from . import follow, record, resuming, settings, wiring
from .checkpointer import Checkpointer, restore_part, saved_steps
from .module import FROZEN, DiffusionModel
from .step import Outputs, TrainStep, split_frozen
from .writer import Writer

# Kauldron's own would run, but would save frozen weights, skip the last step or miss the record.
_OUR_PARTS = {
    "model": DiffusionModel,
    "train_ds": CanvasDataset,
    "trainstep": TrainStep,
    "checkpointer": Checkpointer,
}


class Trainer(kd.train.Trainer):
    """`train()` checks the job, locks and records the workdir, trains or resumes, and evaluates.

    Attributes:
      train_losses: if there are none, all of the objective's.
      evaluate_at_end: turn off when another job follows the checkpoints.
    """

    model: DiffusionModel
    trainstep: TrainStep = dataclasses.field(default_factory=TrainStep, repr=False)
    checkpointer: Checkpointer = dataclasses.field(
        default_factory=lambda: Checkpointer(save_interval_steps=1000)
    )
    writer: Writer = dataclasses.field(default_factory=Writer)
    profiler: Any = None
    evaluate_at_end: bool = True

    def __post_init__(self) -> None:
        if "://" not in str(self.workdir):  # Orbax takes only absolute paths.
            object.__setattr__(self, "workdir", self.workdir.resolve())
        self._check_settings()
        wired = {
            "model": wiring.with_mask_token(self.model, self.train_ds),
            "train_losses": wiring.losses_for(self.model.objective, self.train_losses),
            "rng_streams": wiring.with_noise_in_evaluation(self.rng_streams),
        }
        for name, value in wired.items():
            object.__setattr__(self, name, value)
        super().__post_init__()

    def train(self) -> Any:
        """Returns Kauldron's last state and figures, or None if the run was already finished."""
        for name, kind in _OUR_PARTS.items():
            if not isinstance(getattr(self, name), kind):
                raise UserError(f"cfg.{name} must be a {kind.__name__} of diffcanvas.")
        resumes = saved_steps(self.workdir) and not self.train_ds.special_tokens
        return (self.with_recorded_tokens() if resumes else self)._train()

    def continuous_eval(self, names: str | list[str]) -> dict[str, Any]:
        """As `eval --follow`. Kauldron's own waits for ever after a killed run."""
        follow.wait_for_first_step(self.workdir, follow.PATIENCE)
        trainer = self.with_recorded_tokens()
        trainer.check_fit()
        session = Session(trainer.evaluators([names] if isinstance(names, str) else names))
        trainer.score(
            session, follow.new_steps(self.workdir, self.num_train_steps, follow.PATIENCE)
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
        wiring.check_fit(self.model, self.train_ds, _datasets(self.evals.values()))

    def with_recorded_tokens(self) -> "Trainer":
        """A run keeps the special tokens that it began with, whatever its tokenizer says now."""
        if (run := record.read(self.workdir)) is None:
            return self
        tokenizer = self.train_ds.loaded_tokenizer
        try:
            same = tokenizer.with_special(run.special_tokens).special_ids == tokenizer.special_ids
        except UserError:  # Another vocabulary altogether, which the run's identity refuses.
            return self
        if same and not any(
            ds.special_tokens for ds in [self.train_ds, *_datasets(self.evals.values())]
        ):
            return self

        def pinned(ds: Any) -> Any:
            ours = isinstance(ds, CanvasDataset)
            return dataclasses.replace(ds, special_tokens=run.special_tokens) if ours else ds

        evals = {
            n: e.replace(ds=pinned(e.ds)) if hasattr(e, "ds") else e for n, e in self.evals.items()
        }
        return self.replace(
            train_ds=pinned(self.train_ds), eval_ds=pinned(self.eval_ds), evals=evals
        )

    def _check_settings(self) -> None:
        check_fields(
            self,
            seed=Seed,
            num_train_steps=Whole,
            stop_after_steps=Whole | None,
            log_metrics_every=Count,
            log_summaries_every=Count,
        )
        if set(self.checkify_error_categories) & checkify.index_checks:
            raise UserError(
                "checkify_error_categories has index_checks, which JAX cannot apply to this "
                "model's gradient. Use float_checks or user_checks."
            )
        for name, evaluator in (self.evals or {}).items():
            if isinstance(run := getattr(evaluator, "run", None), kd.evals.EveryNSteps):
                check_value(f"evals.{name}.run.n", run.n, Count)
            check_value(
                f"evals.{name}.num_batches", getattr(evaluator, "num_batches", 1), Count | None
            )

    def _train(self) -> Any:
        self.check_fit()
        with contextlib.ExitStack() as stack:
            if jax.process_index() == 0:
                stack.enter_context(folder_if_used(self.workdir))
                stack.enter_context(lock.exclusive(self.workdir))

            # All that can refuse the job comes before anything is written.
            last = max(saved_steps(self.workdir), default=None)
            finished = last is not None and last >= self.num_train_steps
            run = None if last is None else self._check_resumable(last, restoring=not finished)
            evaluators = list(self.evals.values()) if self.evaluate_at_end else []
            self._check_data(evaluators)
            session = Session(evaluators)
            if not finished:
                self._rehearse(last or 0)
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

    def _rehearse(self, step: int) -> None:
        """Makes the first batch and compiles its step, which the loop then finds ready."""
        trainstep, (params, frozen) = self.trainstep, self.trainstep.weight_shapes
        if self.model.pretrained:
            self.model.pretrained.check(frozen.get(FROZEN, params))
        batch = kd.sharding.device_put(self.train_ds.training_batch(step), self.sharding.batch)
        trainstep.executor(batch, Outputs(checks=self.checkify_error_categories))
        state = trainstep.state_shapes
        for evaluator in self.evals.values():
            if isinstance(evaluator, kd.evals.Evaluator):
                first = next(iter(evaluator.ds_iter))
                with explaining_keys():
                    jax.eval_shape(evaluator.step, step_nr=0, state=state, batch=first)

    def _saved(self, step: int, *, with_optimizer: bool = False) -> tuple[Any, Any]:
        """The trained weights at a step and, on request, the optimizer's state."""
        if step == 0 and step not in saved_steps(self.workdir):
            if not with_optimizer and isinstance(self.init_transform, kd.ckpts.NoopTransform):
                return self.trainstep.initial_params(), None
            state = self.init_state()
            return state.params, state.opt_state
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
        changed = resuming.changed_settings(run, settings.to_json(self.raw_cfg))
        if restoring:
            shapes = split_frozen(self.trainstep.state_shapes)[0]
            resuming.check_state(shapes, self.workdir, step, changed)
        if changed:
            _say(f"Warning: these settings differ from the run's so far:\n{changed}")
        return run

    def _check_data(self, evaluators: list[Any]) -> None:
        train = self.train_ds
        rows = train.sliced
        for ds in _datasets(evaluators):
            shared = range(max(rows.start, ds.sliced.start), min(rows.stop, ds.sliced.stop))
            if ds.source.paths == train.source.paths and shared:
                _say(
                    f"Warning: {len(shared)} records of {train.source.name} are both trained on "
                    "and evaluated. `diffcanvas convert` makes a proper split."
                )
            readers = [e for e in evaluators if getattr(e, "ds", None) is ds]
            idle = [] if ds.training else ["augment", "num_workers"]
            if all(isinstance(reader, Evaluator) for reader in readers):  # They read no batches.
                idle += ["transforms"]
            for field in (field for field in idle if getattr(ds, field)):
                _say(f"Warning: {field} has no effect on the dataset of {readers[0].name}.")

    def _record(self, saved_tokenizer: str | None = None) -> None:
        if jax.process_index() > 0:
            return
        tokenizer = self.train_ds.loaded_tokenizer
        record.Record(
            config=settings.to_json(self.raw_cfg),
            links=settings.aux_links(self.raw_cfg),
            identity=resuming.with_absolute_source(self._identity),
            tokenizer=saved_tokenizer or tokenizer.save(self.workdir),
            special_tokens=dataclasses.asdict(tokenizer.special_ids),
        ).write(self.workdir)


def _datasets(evaluators: Iterable[Any]) -> list[CanvasDataset]:
    """Each once, however many evaluators share it."""
    found = (getattr(evaluator, "ds", None) for evaluator in evaluators)
    return list(dict.fromkeys(ds for ds in found if isinstance(ds, CanvasDataset)))


def _say(message: str) -> None:
    if jax.process_index() == 0:
        print(message, file=sys.stderr)
