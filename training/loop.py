"""The training loop. At each step it evaluates, saves, trains on a batch and logs, in that order.

It takes the place of Kauldron's, which logs one batch's loss and not a mean, saves nothing at the
last step or on SIGTERM, and scores a resumed step again.
"""

import contextlib
import functools
import math
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import jax
from kauldron import kd

from ..common.errors import UserError
from ..common.phases import Phase
from ..evaluation.evaluator import Evaluator
from ..evaluation.publishing import Outcome
from ..evaluation.scorers.reward import RewardError
from ..evaluation.session import AnyEvaluator, Session
from ..workdir import logs
from ..workdir.folder import Workdir
from ..workdir.record import Record
from .checkpointer import Saver, not_finite
from .logs.means import IntervalMeans
from .logs.messages import say
from .logs.speed import Speed
from .recipe import Recipe
from .rl.batches import Batches, Drawn
from .rl.progress import SampleLog


class Loop:
    """Trains one job's steps. Each of `evaluators` runs at the steps that its `run` chooses.

    Args:
      session_of: makes the session of a list of evaluators.
      rl: makes the batches of reinforcement learning, in place of the dataset.
    """

    def __init__(
        self,
        recipe: Recipe,
        workdir: Workdir,
        evaluators: Sequence[AnyEvaluator],
        session_of: Callable[[list[AnyEvaluator]], Session],
        rl: Batches | None = None,
    ) -> None:
        self._rl = rl
        self.recipe, self.workdir, self.evaluators = recipe, workdir, evaluators
        self._session_of, self._ranking = session_of, recipe.checkpointer.ranking(workdir)
        self._sessions: dict[str, Session] = {}

    def run(
        self, state: kd.train.TrainState, resumed: int | None, record: Record
    ) -> tuple[Any, Any]:
        """Returns the last state and figures.

        Args:
          resumed: the saved step that `state` is from.
          record: is written before each checkpoint, so that it describes them.
        """
        recipe, workdir, first = self.recipe, self.workdir, resumed or 0
        recipe.setup.run(recipe)
        if resumed is None:
            recipe.writer.write_texts(0, {"config": f"```python\n{recipe.raw_cfg!r}\n```"})
            spec = recipe.train_ds.element_spec
            recipe.exporter.export(
                model=recipe.model, state=state, element_spec=spec, is_training=True
            )
        curves = [row for row in workdir.curves() if row["step"] < first]
        means = IntervalMeans({} if resumed is None else workdir.checkpoints.sums(resumed))
        speed, aux = Speed(recipe.train_ds.batch_size, curves), None
        samples = SampleLog(recipe, workdir, first)
        with (
            Saver(recipe.checkpointer, workdir, resumed) as saver,
            contextlib.closing(recipe.train_ds.training_batches(first)) as batches,
            Phase("training", recipe.num_train_steps, "steps", done=first, stays=True) as phase,
        ):
            for step in self._steps(phase):
                due, saving = self._due(step, resumed), saver.should_save(step)
                if due or saving:
                    means.wait()  # The device finishes its steps before the clock stops.
                save = functools.partial(self._save, saver, state, step, means, record)
                if due:
                    with speed.pause("evals_along_train"), self._saving_on_error(step, save):
                        self._evaluate(due, state, step)
                if saving:
                    with speed.pause("checkpoint"):
                        save()

                # The last step's update is not saved. It runs only to log the final weights' loss.
                summaries = step % recipe.log_summaries_every == 0
                logging = summaries or step % recipe.log_metrics_every == 0
                if step == recipe.num_train_steps and not logging:
                    break
                if self._rl:  # Its attempts need the new weights, and that wait is not theirs.
                    means.wait()
                began = time.perf_counter()
                with self._saving_on_error(step, save):
                    batch, of_attempts, sample = self._next(batches, state, step)
                speed.add_batch(batch, waited=time.perf_counter() - began)
                means.add_figures(of_attempts)
                earlier, (state, aux) = aux, self._train(state, batch, summaries=summaries)
                # One queued step keeps the device busy. With more, the count would run ahead of it.
                jax.block_until_ready(earlier)
                means.add(aux)
                figures = means.take() if logging else None
                speed.finish_step()
                if figures is not None:
                    with speed.pause():
                        if sample:
                            samples.add(step, sample)
                        curves.append(self._log(step, figures | speed.take(), aux, summaries))
                        workdir.write_log(logs.CURVES, curves)
                    phase.note = f"{_headline(figures)} at step {step:,}"
                if jax.process_index() == 0:
                    recipe.profiler(step)
        return state, aux

    def note(self, step: int, outcomes: Sequence[Outcome], keys: Mapping[str, str]) -> None:
        """Adds what evaluators found to the run's held-out figures."""
        figures = {f"{x.name}.{name}": value for x in outcomes for name, value in x.metrics.items()}
        if not figures or not self.workdir.may_write():
            return
        self.workdir.add_held_out(step, figures, dict(keys))
        if (loss := figures.get(f"{logs.VALIDATION}.losses/total")) is not None:
            say(f"Step {step}: validation loss {loss:.4g}")
        ranking = self._ranking
        if ranking.path and ranking.evaluator in keys and not ranking.is_among(figures):
            say(f"Warning: {logs.HELD_OUT} has no {ranking.path} for this step.")

    def _steps(self, phase: Phase) -> Iterator[int]:
        """The last one only saves, evaluates and logs, so it is not counted."""
        last, stop = self.recipe.num_train_steps, self.recipe.stop_after_steps
        for step in range(phase.done, last + 1 if stop is None else min(last + 1, stop)):
            yield step
            if step < last:
                phase.advance()

    def _next(self, batches: Iterator[Any], state: kd.train.TrainState, step: int) -> Drawn:
        if not self._rl:
            return Drawn(next(batches), {}, None)
        return self._rl.at(step, self.recipe.model.weights(state.params, state.collections))

    def _save(
        self, saver: Saver, state: Any, step: int, means: IntervalMeans, record: Record
    ) -> None:
        means.wait()
        with Phase("saving"):
            saver.save(state, step, means.sums, record)

    @contextlib.contextmanager
    def _saving_on_error(self, step: int, save: Callable[[], None]) -> Iterator[None]:
        """A reward that fails stops the job, and must not cost it the steps since its last save."""
        try:
            yield
        except RewardError as error:
            if not step:
                raise
            if step not in self.workdir.checkpoints.steps():
                save()
            raise UserError(
                f"{error}\nStep {step} is saved. Mend the reward, and the same command resumes."
            ) from None

    def _train(self, state: kd.train.TrainState, batch: Any, *, summaries: bool) -> tuple[Any, Any]:
        checks = self.recipe.checkify_error_categories
        batch = kd.sharding.device_put(batch, self.recipe.sharding.batch)
        state, aux = self.recipe.trainstep.step(
            state, batch, return_summaries=summaries, checkify_error_categories=checks
        )
        if checks:
            jax.device_get(aux.error).throw()
        return state, aux

    def _log(self, step: int, figures: dict[str, float], aux: Any, summaries: bool) -> logs.Row:
        if not all(math.isfinite(x) for name, x in figures.items() if name.startswith("losses/")):
            raise not_finite("loss is", step, self.workdir)
        writer, schedules = self.recipe.writer, self.recipe.schedules
        figures |= {f"schedules/{name}": float(each(step)) for name, each in schedules.items()}
        writer.write_scalars(step, figures)
        if summaries:
            only = aux.replace(loss_states={}, metric_states={})
            writer.write_step_metrics(step=step, aux=only, schedules={}, log_summaries=True)
        writer.flush()
        return {"step": step, **figures}

    def _due(self, step: int, resumed: int | None) -> list[AnyEvaluator]:
        """Returns the evaluators that score a step. Each scores a step at most once."""
        recipe, due = self.recipe, []
        ranked = self._ranking.evaluator if self._ranking.path else None
        # The closing evaluation waits until the last checkpoint is safe.
        closing = step == recipe.num_train_steps and recipe.evaluate_at_end
        # The closing table compares the last step with the first of reinforcement learning.
        is_before = bool(self._rl and step == self._rl.settings.start and recipe.evaluate_at_end)
        for each in self.evaluators:
            is_validation = each.name not in recipe.evals
            ranks = is_validation or each.name == ranked
            if step == resumed:  # It was scored before it was saved, unless a signal saved it.
                wanted = (ranks or is_before) and not self._has_figures(step, each)
            else:
                saved = ranks and recipe.checkpointer.is_due(step)
                wanted = saved or is_before or each.run.should_eval_in_train(step)
            if wanted and (is_validation or not closing):
                due.append(each)
        return due

    def _evaluate(self, evaluators: Sequence[AnyEvaluator], state: Any, step: int) -> None:
        for each in evaluators:
            session = self._session(each)
            score = session.run if isinstance(each, Evaluator) else session.measure
            self.note(step, score(state, step, self.workdir, redo=True), session.keys)

    def _has_figures(self, step: int, evaluator: AnyEvaluator) -> bool:
        rows = (row for row in self.workdir.held_out() if row["step"] == step)
        key = self._session(evaluator).keys[evaluator.name]
        return any(row.get(logs.KEYS, {}).get(evaluator.name) == key for row in rows)

    def _session(self, evaluator: AnyEvaluator) -> Session:
        if evaluator.name not in self._sessions:
            self._sessions[evaluator.name] = self._session_of([evaluator])
        return self._sessions[evaluator.name]


def _headline(figures: Mapping[str, float]) -> str:
    if (reward := figures.get("metrics/reward")) is not None:
        return f"reward {reward:.4g}"
    return f"loss {figures['losses/total']:.4g}"
