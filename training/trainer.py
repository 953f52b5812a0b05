"""Kauldron's trainer, with what a run needs before and after the loop."""

import contextlib
import dataclasses
import json
import sys
from typing import Any

import jax
from jax.experimental import multihost_utils
from kauldron import kd

from ..common import lock
from ..common.errors import UserError
from ..evaluation import session
from ..model.backbone import Params
from . import record
from .checkpointer import Checkpointer, restore_params, saved_steps
from .module import KEPT, DiffusionModel
from .step import TrainStep
from .writer import Writer


class Trainer(kd.train.Trainer):
    """`train()` checks the job, locks and records the workdir, trains or resumes, and evaluates.

    Attributes:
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
        if not isinstance(self.num_train_steps, int) or self.num_train_steps < 0:
            raise UserError(f"num_train_steps must be a count, not {self.num_train_steps!r}.")
        super().__post_init__()

    def train(self) -> Any:
        """Returns Kauldron's last state and figures, or None if the run was already finished."""
        self.check_fit()
        lead = jax.process_index() == 0
        with contextlib.ExitStack() as stack:
            if lead:
                self.workdir.mkdir(parents=True, exist_ok=True)
                stack.enter_context(lock.exclusive(self.workdir))
            steps = saved_steps(self.workdir)
            finished = bool(steps) and steps[-1] >= self.num_train_steps
            self._check_resumable(steps)
            evaluators = list(self.evals.values()) if self.evaluate_at_end else []
            self._check_data(evaluators)
            requests = session.admit(evaluators)
            multihost_utils.sync_global_devices("checked")
            outcome = None
            if finished:
                _say(f"{self.workdir} is already trained to step {steps[-1]}.")
            else:
                if lead:
                    self._record()
                _say(
                    f"Resuming from step {steps[-1]}." if steps else f"Training in {self.workdir}."
                )
                with self.checkpointer.saving_on_sigterm():
                    outcome = super().train()
            steps = saved_steps(self.workdir)
            if requests and steps and steps[-1] >= self.num_train_steps:
                params = self.weights_at(steps[-1], outcome and outcome[0].collections)
                session.evaluate(requests, params, steps[-1], self.workdir)
        return outcome

    def weights_at(self, step: int, loaded: Any = None) -> Params:
        """What the backbone runs on. Step 0 needs no checkpoint.

        Args:
          loaded: collections that hold the frozen weights, if those are already in memory.
        """
        if step == 0:
            params = self.trainstep.initial_params()
        else:
            params = restore_params(self.workdir, step, self.trainstep.weight_shapes[0])
        return self.model.weights(params, loaded or self.trainstep.frozen_weights())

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
        ds, backbone = self.train_ds, self.model.backbone
        tokenizer = ds.loaded_tokenizer
        if len(tokenizer.pieces) > backbone.vocab_size:
            raise UserError(
                f"The tokenizer has {len(tokenizer.pieces)} tokens and the model only "
                f"{backbone.vocab_size}."
            )
        if getattr(self.model.objective, "num_canvases", 1) != ds.num_canvases:
            raise UserError("The objective and the dataset disagree on num_canvases.")
        if layout := backbone.layout:
            empty = len(ds.admission.prompt_template.encode(""))
            answer_tokens = set(ds.answer_tokens()) - set(tokenizer.stop_tokens)
            fits = (ds.num_canvases, ds.canvas_size, empty) == (1, layout.size, layout.prompt_start)
            if not fits or not answer_tokens <= set(layout.answer_tokens):
                raise UserError(
                    f"The model's layout needs one canvas of {layout.size} tokens, the tokenizer "
                    "that it was made for, and no text in the prompt template. Undo the change, or "
                    "set --cfg.model.backbone.layout=None."
                )

    def _identity(self) -> dict[str, str]:
        ds = self.train_ds
        identity = self.model.identity() | {
            "tokenizer": ds.loaded_tokenizer.fingerprint[:16],
            "train_ds.canvas_size": str(ds.canvas_size),
        }
        if KEPT in self.trainstep.state_shapes.collections:  # It has a row for each example.
            identity["train_ds.batch_size"] = str(ds.batch_size)
        return identity

    def _check_resumable(self, steps: list[int]) -> None:
        if not steps:
            return
        if (run := record.read(self.workdir)) is None:
            raise UserError(f"{self.workdir} has checkpoints but no {record.NAME}; use another.")
        run.check_resumable(self._identity(), self.workdir)
        if changed := run.changed_settings(json.loads(self.raw_cfg.to_json())):
            _say(f"Warning: these settings differ from the run's so far:\n{changed}")

    def _check_data(self, evaluators: list[Any]) -> None:
        train = self.train_ds
        rows = train.sliced
        for ds in {id(evaluator.ds): evaluator.ds for evaluator in evaluators}.values():
            shared = range(max(rows.start, ds.sliced.start), min(rows.stop, ds.sliced.stop))
            if ds.source.paths == train.source.paths and shared:
                _say(
                    f"Warning: {len(shared)} records of {train.source.name} are both trained on "
                    "and evaluated. `diffcanvas convert` makes a proper split."
                )

    def _record(self) -> None:
        record.Record(
            config=json.loads(self.raw_cfg.to_json()),
            links=record.aux_links(self.raw_cfg),
            identity=self._identity(),
            tokenizer=self.train_ds.loaded_tokenizer.save(self.workdir),
        ).write(self.workdir)


def _say(message: str) -> None:
    if jax.process_index() == 0:
        print(message, file=sys.stderr)
