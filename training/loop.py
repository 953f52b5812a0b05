"""Kauldron's loop, with means in its logs and our own schedule of evaluation."""

import copy
from collections.abc import Mapping
from typing import Any

import jax
from kauldron import kd

from ..common.files import write_lines
from ..evaluation.results import HELD_OUT, VALIDATION, read_held_out
from ..evaluation.session import figures_of
from . import means
from .messages import say
from .saved import folder_of


def run(trainer: Any, validation: kd.evals.Evaluator | None, resumed: int | None) -> Any:
    """Returns the last state and figures. `resumed` is the saved step that it starts from."""
    saved = folder_of(trainer.workdir, resumed) / means.NAME
    averaged = means.IntervalMeans(trainer.trainstep, saved.read_text() if saved.exists() else None)
    trainer.checkpointer.save_beside(means.NAME, averaged.dumps)
    _keep(trainer.workdir, -1 if resumed is None else resumed)
    stand_in = copy.copy(trainer)
    schedule = _Schedule(trainer, averaged, validation, resumed)
    vars(stand_in).update(trainstep=averaged, evals={"": schedule})
    return kd.train.Trainer.train(stand_in)


class _Schedule:
    """Stands in for all evaluators, and has each score a step at most once."""

    def __init__(
        self, trainer: Any, steps: means.IntervalMeans, validation: Any, resumed: int | None
    ) -> None:
        self._trainer, self._steps = trainer, steps
        self._validation, self._resumed = validation, resumed

    def maybe_eval(self, *, step: int, state: kd.train.TrainState) -> None:
        trainer, checkpointer = self._trainer, self._trainer.checkpointer
        # The closing evaluation waits until the last checkpoint is safe.
        closing = step == trainer.num_train_steps and trainer.evaluate_at_end
        evaluators = [self._validation] * bool(self._validation)
        evaluators += [] if closing else trainer.evals.values()
        ranked = checkpointer.ranking.path and checkpointer.ranking.evaluator
        resumed, found = step == self._resumed, {}
        for each in evaluators:
            ranks = each is self._validation or each.name == ranked
            if resumed:  # It was scored before it was saved, unless a signal asked for the save.
                wanted = ranks and not _has_figures(trainer.workdir, step, each.name)
                result = each.evaluate(state, step) if wanted else None
            elif ranks and checkpointer.is_due(step):
                result = each.evaluate(state, step)
            else:
                result = each.maybe_eval(step=step, state=state)
            if figures := figures_of(result):
                found[each.name] = figures
        note(trainer, step, found)
        # Steps that were still running when the clock stopped for a pause would seem to be free.
        self._steps.wait = checkpointer.is_due(step + 1) or any(
            each.run.should_eval_in_train(step + 1) for each in evaluators
        )


def _has_figures(workdir: Any, step: int, evaluator: str) -> bool:
    rows = (row for row in read_held_out(workdir) if row["step"] == step)
    return any(name.startswith(f"{evaluator}.") for row in rows for name in row)


def note(trainer: Any, step: int, found: Mapping[str, Mapping[str, float]]) -> None:
    """Adds what evaluators found to the run's held-out figures."""
    if not found or jax.process_index() > 0:
        return
    figures = {f"{name}.{key}": x for name, each in found.items() for key, x in each.items()}
    _keep(trainer.workdir, step, figures)
    if (loss := found.get(VALIDATION, {}).get("losses/total")) is not None:
        say(f"Step {step}: validation loss {loss:.4g}")
    ranking = trainer.checkpointer.ranking
    if ranking.path and ranking.evaluator in found and not ranking.is_among(figures):
        say(f"Warning: {HELD_OUT} has no {ranking.path} for this step.")


def _keep(workdir: Any, last: int, figures: Mapping[str, float] | None = None) -> None:
    """Drops the rows after a step, which will happen again, and adds to that step's row."""
    if jax.process_index() > 0:
        return
    before = read_held_out(workdir)
    rows = {row["step"]: row for row in before if row["step"] <= last}
    if figures:
        rows[last] = {"step": last} | rows.get(last, {}) | dict(figures)
    if figures or len(rows) < len(before):
        write_lines(workdir / HELD_OUT, rows.values())
