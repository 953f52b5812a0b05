"""One training job, from the checks that may refuse it to its closing evaluation."""

import copy
import dataclasses
import functools
import uuid
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils

from ..common.errors import UserError
from ..common.phases import Phase
from ..evaluation.mistakes import explaining_checks
from ..evaluation.session import Session
from ..workdir.folder import Workdir
from ..workdir.record import Record, Settings
from . import compatibility, data_checks, preflight, validation
from .cfg import building, changes, recorded
from .logs.messages import say
from .loop import Loop
from .recipe import Recipe
from .rl.batches import Batches
from .rl.progress import print_before_and_after
from .threshold_search import with_threshold
from .warm_start import Origin
from .weights import states
from .weights.stored import Weights


def run(recipe: Recipe, settings: Settings) -> Any:
    """Trains or resumes, and then evaluates the last step.

    Returns the last state and Kauldron's figures, or None if the run was already finished.
    """
    compatibility.check_devices(recipe.model.pretrained, recipe.allow_cpu)
    recipe.tracker.check_installed()
    with Workdir(recipe.workdir).held(is_writer=jax.process_index() == 0) as workdir:
        with Phase("checking the job"):
            job = _Job(recipe, settings, workdir)
        return job.run()


class _Job:
    """Creating a job runs every check that can refuse it, and writes nothing."""

    def __init__(self, recipe: Recipe, settings: Settings, workdir: Workdir) -> None:
        self.recipe, self.settings, self.workdir = recipe, settings, workdir
        self.last, self.damaged = _last_good_step(workdir)
        self.before = None if self.last is None else recorded.require_run(workdir)
        self.finished = self.last is not None and self.last >= recipe.num_train_steps
        self.origin = Origin.of(recipe.warm_start, self.before)
        self.steering, inherited = [], self.before
        if self.last is not None:
            self.steering = preflight.check_resumable(recipe, settings.config, workdir, self.last)
        else:
            preflight.check_new_home(recipe, workdir)
            if self.origin:
                inherited = preflight.check_warm_start(recipe, settings.config, self.origin)
        recipe.check_fit()
        rl = Batches(recipe, recipe.reinforcement) if recipe.reinforcement else None

        closing = recipe.scored if recipe.evaluate_at_end else []
        for warning in data_checks.warnings(recipe.train_ds, closing):
            say(f"Warning: {warning}")
        if not self.finished:
            data_checks.admit(recipe, settings.links, closing)
        earlier = self.origin and not self.before and Workdir(self.origin.workdir)
        known = building.trained_prompts(earlier or workdir) if inherited else None
        self.prompts = data_checks.prompt_keys(recipe.train_ds, known)
        self.run_id = workdir.run_id if self.before else uuid.uuid4().hex[:8]
        self.session_of = session = functools.partial(
            Session, run_id=self.run_id, trained_prompts=lambda: self.prompts
        )
        self.closing, scheduled = session(closing), []
        search = recipe.threshold_search
        self.held_out = search and search.held_out(
            recipe.train_ds, recipe.evals.get(search.evaluator)
        )
        if not self.finished:
            if rl:
                rl.check_data()
            say(rl.describe(recipe.num_train_steps) if rl else data_checks.describe(recipe))
            preflight.compile_first_step(recipe, self.last or 0, rl)
            scheduled = [*validation.evaluators(recipe), *recipe.scored]
            preflight.check_ranking(recipe, workdir, scheduled)
        self.loop = Loop(recipe, workdir, scheduled, session, rl)
        self.weights = Weights(recipe, workdir, inherited)

    def run(self) -> Any:
        workdir, last, outcome = self.workdir, self.last, None
        # Loading can still refuse the job, so it too comes before anything is written.
        base_fingerprint = self.weights.base.fingerprint
        state = None
        if not self.finished:
            state = states.for_training(self.recipe.trainstep, self.weights, last, self.origin)
        multihost_utils.sync_global_devices("checked")
        for step, fault in self.damaged.items():
            moved = workdir.checkpoints.set_aside(step).name
            say(f"Warning: {fault} It is kept as {moved}. Going back to step {last}.")
        if aside := workdir.rewind(last):
            say(f"Files that belong to no checkpoint were moved to {aside}.")
        record = self._record(base_fingerprint)
        if self.finished or last is None:  # Otherwise it changes with the first new checkpoint.
            workdir.write_record(record)
        workdir.write_trained_prompts(self.prompts)
        multihost_utils.sync_global_devices("recorded")

        if self.finished:
            say(f"{workdir} is already trained to step {last}.")
        elif last is None:
            say(f"Training in {workdir}{f', from {self.origin}' if self.origin else ''}.")
        else:
            say("\n".join([f"Resuming from step {last}.", *map(str, self.steering)]))
        with self.recipe.tracker.job(workdir, "train"), explaining_checks():
            if state is not None:
                outcome = self.loop.run(state, last, record)
            self._close()
        return outcome

    def _record(self, base_fingerprint: str | None) -> Record:
        """Describes the run as this job trains it. A first job also copies the tokenizer."""
        recipe, before, train_ds = self.recipe, self.before, self.recipe.train_ds
        tokenizer, pretrained = train_ds.loaded_tokenizer, recipe.model.pretrained
        stored = before.tokenizer if before else ""
        if not before and jax.process_index() == 0:
            stored = tokenizer.save(self.workdir.path)
        fingerprints = {
            "tokenizer": tokenizer.fingerprint[:16],
            "data": train_ds.source.fingerprint,
        }
        too_long = {f"evals.{n}.ds": x.too_long for n, x in self.closing.requests.items()}
        if train_ds.skip_long:
            too_long["train_ds"] = int((~train_ds.fits).sum())
        steered = [{"step": self.last, **change._asdict()} for change in self.steering]
        return Record(
            **dataclasses.asdict(self.settings),
            tokenizer=stored,
            special_tokens=dataclasses.asdict(tokenizer.special_ids),
            prompt=dataclasses.asdict(train_ds.prompt),
            revision=pretrained.revision if pretrained else None,
            base_config=changes.base_config(recipe.model),
            fingerprints=fingerprints | ({"base": base_fingerprint} if base_fingerprint else {}),
            too_long={name: count for name, count in too_long.items() if count},
            warm_start=dataclasses.asdict(self.origin) if self.origin else None,
            changes=[*before.changes, *steered] if before else [],
            run_id=self.run_id,
        )

    def _choose_threshold(self, step: int) -> None:
        """Gives the search's threshold to the run's record, and to the closing evaluation."""
        recipe, search = self.recipe, self.recipe.threshold_search
        if not (search and self.held_out):
            return
        evaluator: Any = recipe.evals[search.evaluator]
        weights = recipe.model.weights(self.weights.params(step), self.weights.base.collections)
        threshold = search.choose(evaluator, weights, self.held_out)
        record: Any = copy.deepcopy(self.workdir.record)
        record.config["evals"][search.evaluator]["sampler"]["threshold"] = threshold
        self.workdir.write_record(record)
        self.closing = self.session_of(
            with_threshold(evaluator, threshold) if each is evaluator else each
            for each in self.closing.evaluators
        )

    def _close(self) -> None:
        workdir = self.workdir
        steps, ranking = workdir.checkpoints.steps(), self.recipe.checkpointer.ranking(workdir)
        if is_trained := bool(steps) and steps[-1] >= self.recipe.num_train_steps:
            self._choose_threshold(steps[-1])
        if is_trained and (session := self.closing).evaluators:
            step = steps[-1]
            state = states.for_session(self.recipe.trainstep, self.weights, step, session)
            outcomes = session.run(state, step, workdir, redo=True)
            self.loop.note(step, outcomes, session.keys)
            if (rl := self.recipe.reinforcement) and jax.process_index() == 0:
                print_before_and_after(workdir, rl.start, step, outcomes, session.keys)
            say(f"Checkpoints and TensorBoard events: {workdir}")
        if ranking.path and (best := ranking.best_of(steps)) is not None:
            say(f"The best checkpoint by {ranking.path} is step {best}.")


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
