"""One training job, from the checks that may refuse it to its closing evaluation."""

import contextlib
import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils

from ..common import lock
from ..common.errors import UserError
from ..common.files import folder_if_used
from ..common.trees import short_hash
from ..evaluation.mistakes import explaining_checks
from ..evaluation.session import Session
from ..workdir.folder import Workdir
from ..workdir.record import Record, Settings
from . import preflight, validation, weights
from .cfg import building, changes
from .logs.messages import say
from .loop import Loop
from .recipe import Recipe
from .step.train_step import join_frozen
from .warm_start import Origin


def run(recipe: Recipe, settings: Settings) -> Any:
    """Trains or resumes, and then evaluates the last step.

    Returns the last state and Kauldron's figures, or None if the run was already finished.
    """
    preflight.check_devices(recipe)
    recipe.tracker.check_installed()
    workdir = Workdir(recipe.workdir)
    with contextlib.ExitStack() as stack:
        check_lock: lock.Check = lambda: None  # noqa: E731
        if jax.process_index() == 0:
            stack.enter_context(folder_if_used(workdir.path))
            check_lock = stack.enter_context(lock.exclusive(workdir.path))
        return _run(recipe, settings, workdir, check_lock)


def _run(recipe: Recipe, settings: Settings, workdir: Workdir, check_lock: lock.Check) -> Any:
    # Everything that can refuse the job comes before anything is written.
    last, damaged = _last_good_step(workdir)
    before = None if last is None else building.require_run(workdir)
    finished = last is not None and last >= recipe.num_train_steps
    origin = Origin.of(recipe.warm_start, before)
    steering, trained_before = [], before
    if before and last is not None:
        steering = preflight.check_resumable(recipe, settings.config, workdir, before, last)
    elif origin:
        trained_before = preflight.check_warm_start(recipe, settings.config, origin)
    recipe.check_fit()
    evaluators = list(recipe.evals.values()) if recipe.evaluate_at_end else []
    for warning in preflight.data_warnings(recipe.train_ds, evaluators):
        say(f"Warning: {warning}")
    run_id = workdir.run_id if before else _new_run_id()
    closing, scheduled = Session(evaluators, run_id), []
    if not finished:
        preflight.compile_first_step(recipe, last or 0)
        scheduled = [*validation.evaluators(recipe), *recipe.evals.values()]
        preflight.check_ranking(recipe, scheduled)
    base = weights.load_base(recipe, trained_before)
    if last is None:
        state = weights.initial_state(recipe, origin, base)
    multihost_utils.sync_global_devices("checked")

    if jax.process_index() == 0:
        _clear_up(workdir, last, damaged)
    record = _record(recipe, settings, workdir, before, base, origin, run_id)
    steered = [{"step": last, **change._asdict()} for change in steering]
    record = dataclasses.replace(record, changes=[*record.changes, *steered])

    def write_record() -> None:
        check_lock()
        if jax.process_index() == 0 and record != workdir.record:
            workdir.write_record(record)

    if finished or not before:  # Otherwise it changes with the first new checkpoint.
        write_record()
    multihost_utils.sync_global_devices("recorded")
    outcome = None
    with recipe.tracker.job(workdir, "train"):
        loop = Loop(recipe, workdir, scheduled, run_id, check_lock, before_save=write_record)
        if finished:
            say(f"{workdir} is already trained to step {last}.")
        else:
            if last is None:
                say(f"Training in {workdir}{f', from {origin}' if origin else ''}.")
            else:
                say("\n".join([f"Resuming from step {last}.", *map(str, steering)]))
                state = _restore(recipe, workdir, last, base)
            with explaining_checks():
                outcome = loop.run(state, last)
        _close(recipe, workdir, closing, base, loop.note, check_lock)
    return outcome


def _last_good_step(workdir: Workdir) -> tuple[int | None, dict[int, str]]:
    """Returns the step to resume from, and the fault of each later one. Process 0 decides."""
    good, faults = -1, {}
    for step in reversed(workdir.checkpoints.steps()) if jax.process_index() == 0 else ():
        if not (fault := workdir.checkpoints.fault(step)):
            good = step
            break
        faults[step] = fault
    if faults and good < 0:
        raise UserError(
            f"{faults[max(faults)]}\nThere is no good checkpoint before it. Restore a copy, or "
            "start again in a new --cfg.workdir."
        )
    good = int(multihost_utils.broadcast_one_to_all(np.int32(good)))
    return None if good < 0 else good, faults


def _new_run_id() -> str:
    """All processes get the same one."""
    number = multihost_utils.broadcast_one_to_all(
        np.random.default_rng().integers(2**31, dtype=np.int32)
    )
    return short_hash(int(number))


def _clear_up(workdir: Workdir, last: int | None, damaged: dict[int, str]) -> None:
    for step, fault in damaged.items():
        moved = workdir.checkpoints.set_aside(step).name
        say(f"Warning: {fault} It is kept as {moved}. Going back to step {last}.")
    if aside := workdir.rewind(last):
        say(f"Files from an earlier job that belong to no checkpoint were moved to {aside}.")


def _record(
    recipe: Recipe,
    settings: Settings,
    workdir: Workdir,
    before: Record | None,
    base: weights.Base,
    origin: Origin | None,
    run_id: str,
) -> Record:
    """Describes the run as this job trains it. A first job also copies the tokenizer."""
    train_ds, pretrained = recipe.train_ds, recipe.model.pretrained
    tokenizer = train_ds.loaded_tokenizer
    datasets: dict[str, Any] = {"train_ds": train_ds}
    if recipe.evaluate_at_end:
        datasets |= {f"evals.{n}.ds": getattr(e, "ds", None) for n, e in recipe.evals.items()}
    if before:
        stored = before.tokenizer
    else:
        stored = tokenizer.save(workdir.path) if jax.process_index() == 0 else ""
    fingerprints = {
        "tokenizer": tokenizer.fingerprint[:16],
        "data": train_ds.source.fingerprint,
        "base": base.fingerprint,
    }
    first_start = before.config.get("warm_start") if before else None
    special = tokenizer.special_ids
    return Record(
        config=settings.config | ({"warm_start": first_start} if first_start else {}),
        links=settings.links,
        derived=settings.derived,
        tokenizer=stored,
        special_tokens=dataclasses.asdict(special) | {"stop_tokens": list(special.stop_tokens)},
        prompt=dataclasses.asdict(train_ds.prompt),
        revision=pretrained.revision if pretrained else None,
        base_config=changes.base_config(recipe),
        fingerprints={name: value for name, value in fingerprints.items() if value},
        too_long={n: ds.too_long for n, ds in datasets.items() if getattr(ds, "too_long", 0)},
        warm_start=dataclasses.asdict(origin) if origin else None,
        changes=before.changes if before else [],
        run_id=run_id,
    )


def _restore(recipe: Recipe, workdir: Workdir, step: int, base: weights.Base) -> Any:
    state = workdir.checkpoints.restore_state(step, recipe.trainstep.saved_shapes)
    return join_frozen(state, base.collections)


def _close(
    recipe: Recipe,
    workdir: Workdir,
    session: Session,
    base: weights.Base,
    note: Callable[..., None],
    check_lock: lock.Check,
) -> None:
    steps, ranking = workdir.checkpoints.steps(), recipe.checkpointer.ranking(workdir)
    if session.evaluators and steps and steps[-1] >= recipe.num_train_steps:
        check_lock()
        params = weights.params_at(recipe, workdir, steps[-1])
        state = weights.state_at(recipe, workdir, steps[-1], params, base, session)
        note(steps[-1], session.run(state, steps[-1], workdir, redo=True), session.keys)
        say(f"Checkpoints and TensorBoard events: {workdir}")
    if ranking.path and (best := ranking.best_of(steps)) is not None:
        say(f"The best checkpoint by {ranking.path} is step {best}.")
