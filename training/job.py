"""One training job, from the checks that may refuse it to its closing evaluation."""

import contextlib
import dataclasses
import functools
import uuid
from typing import Any

import jax
from jax.experimental import multihost_utils

from ..common import lock
from ..common.errors import UserError
from ..common.files import folder_if_used
from ..evaluation.mistakes import explaining_checks
from ..evaluation.session import Session
from . import base, loop, preflight, record, resuming, settings, validation, warm_start
from .messages import say
from .saved import saved_steps, set_aside
from .step import split_frozen


def run(trainer: Any) -> Any:
    """Returns Kauldron's last state and figures, or None if the run was already finished."""
    trainer.check_fit()
    workdir = trainer.workdir
    with contextlib.ExitStack() as stack:
        if jax.process_index() == 0:
            stack.enter_context(folder_if_used(workdir))
            stack.enter_context(lock.exclusive(workdir))

        # All that can refuse the job comes before anything is written.
        last, damaged = trainer.checkpointer.last_good_step()
        finished = last is not None and last >= trainer.num_train_steps
        before = None if last is None else _check_resumable(trainer, last, restoring=not finished)
        if origin := None if before else trainer.trainstep.origin:
            origin.check(trainer)
        evaluators = list(trainer.evals.values()) if trainer.evaluate_at_end else []
        for warning in preflight.data_warnings(trainer.train_ds, evaluators):
            say(f"Warning: {warning}")
        session, validating = Session(evaluators), None
        if not finished:
            preflight.rehearse(trainer, last or 0)
            validating = _validation(trainer)
            preflight.check_ranking(trainer, validating)
            trainer.trainstep.check_frozen()
        for step, fault in damaged.items():
            moved = set_aside(workdir, step).name
            say(f"Warning: {fault} It is kept as {moved}. Going back to step {last}.")
        multihost_utils.sync_global_devices("checked")

        if finished:
            say(f"{workdir} is already trained to step {last}.")
        elif before:
            say(f"Resuming from step {last}.")
        else:
            say(f"Training in {workdir}{f', from {origin}' if origin else ''}.")
        current = before or write_record(trainer)
        stack.enter_context(trainer.tracking("train"))
        if finished:
            outcome, frozen = None, _follow_base(trainer)
        else:
            # The record describes the checkpoints, so it changes when they do.
            trainer.checkpointer.after_next_save(functools.partial(write_record, trainer, current))
            with trainer.checkpointer.saving_on_sigterm(), explaining_checks():
                outcome = loop.run(trainer, validating, last)
            frozen = split_frozen(outcome[0])[1]
        _close(trainer, session if evaluators else None, frozen)
    return outcome


def _check_resumable(trainer: Any, step: int, *, restoring: bool) -> record.Record:
    workdir = trainer.workdir
    if (run := record.read(workdir)) is None:
        raise UserError(f"{workdir} has checkpoints but no {record.NAME}; use another.")
    warm_start.check_resumable(trainer.warm_start, run, workdir)
    resuming.check_identity(run := base.following(run, trainer.model), trainer)
    config = settings.to_json(trainer.raw_cfg)
    changed = resuming.changed_settings(run, config, trainer.train_ds.prompt)
    if restoring:
        shapes = split_frozen(trainer.trainstep.state_shapes)[0]
        resuming.check_state(shapes, workdir, step, changed)
    if changed:
        say(f"Warning: these settings differ from the run's so far:\n{changed}")
    if trainer.checkpointer.ranking.path and (scoring := resuming.changed_scoring(run, config)):
        say(f"Warning: the best checkpoint's figure may not compare with later ones:\n{scoring}")
    if "\n  optimizer" in f"\n{changed}":
        say(resuming.how_to_branch(workdir))
    return run


def _validation(trainer: Any) -> validation.Validation | None:
    """A job must not fail for want of a figure that it did not ask for."""
    if trainer.validate_every and not validation.is_wanted(trainer):
        say("Warning: validate_every has no effect, since the built-in validation is off.")
    try:
        return validation.make(trainer) if validation.is_wanted(trainer) else None
    except UserError as error:
        say(f"Warning: there will be no validation loss. {error}")
        return None


def write_record(trainer: Any, before: record.Record | None = None) -> record.Record:
    """What the run's first job settled comes from `before`."""
    train_ds, pretrained, writes = (
        trainer.train_ds,
        trainer.model.pretrained,
        not jax.process_index(),
    )
    tokenizer, datasets = train_ds.loaded_tokenizer, {"train_ds": train_ds}
    if trainer.evaluate_at_end:
        datasets |= {f"evals.{n}.ds": getattr(e, "ds", None) for n, e in trainer.evals.items()}
    if before:
        saved_tokenizer, origin = before.tokenizer, before.warm_start
    else:
        saved_tokenizer = tokenizer.save(trainer.workdir) if writes else ""
        origin = trainer.trainstep.origin and dataclasses.asdict(trainer.trainstep.origin)
    run = record.Record(
        config=settings.to_json(trainer.raw_cfg),
        links=settings.aux_links(trainer.raw_cfg),
        identity=resuming.identity_of(trainer),
        tokenizer=saved_tokenizer,
        special_tokens=dataclasses.asdict(tokenizer.special_ids),
        prompt=dataclasses.asdict(train_ds.prompt),
        revision=pretrained.revision if pretrained else None,
        too_long={n: ds.too_long for n, ds in datasets.items() if getattr(ds, "too_long", 0)},
        base_fingerprint=trainer.trainstep.base_fingerprint,
        warm_start=origin,
        run_id=before.run_id if before else uuid.uuid4().hex[:8],
    )
    if writes:
        run.write(trainer.workdir)
    return run


def _follow_base(trainer: Any) -> Any:
    """If a finished run's base has moved: loads and so checks it, and records its new place."""
    run: Any = record.read(trainer.workdir)
    if (moved := base.following(run, trainer.model)) is run:
        return None
    frozen = trainer.trainstep.frozen_weights()
    if jax.process_index() == 0:
        fingerprint, revision = (
            trainer.trainstep.base_fingerprint,
            trainer.model.pretrained.revision,
        )
        moved = dataclasses.replace(moved, base_fingerprint=fingerprint, revision=revision)
        moved.write(trainer.workdir)
    return frozen


def _close(trainer: Any, session: Session | None, frozen: Any) -> None:
    steps, ranking = saved_steps(trainer.workdir), trainer.checkpointer.ranking
    if session and steps and steps[-1] >= trainer.num_train_steps:
        loop.note(trainer, steps[-1], trainer.score(session, steps[-1:], loaded=frozen))
    if ranking.path and (best := ranking.best_of(steps)) is not None:
        say(f"The best checkpoint by {ranking.path} is step {best}.")
