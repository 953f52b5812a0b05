"""Runs a run's evaluators. Some may be Kauldron's own, so this builds the whole trainer."""

import functools
from collections.abc import Callable, Iterable, Sequence

from kauldron import kd

from ..data.examples import Examples
from ..evaluation.session import AnyEvaluator, Session
from ..model.backbone import Params
from ..training import following
from ..training.cfg import building
from ..training.weights import states
from ..training.weights.stored import Weights
from ..workdir.folder import Workdir
from .source import Source


class Scoring:
    """`load` returns the step to score and its trained weights. It is called after admission."""

    def __init__(
        self,
        source: Source,
        stored: Weights,
        load: Callable[[], tuple[int, Params]],
        *,
        run_id: str,
        ema: bool,
    ) -> None:
        self._workdir, self._stored, self._load, self._ema = source.workdir, stored, load, ema
        self._run_id = run_id
        self.recipe = building.build(source.config, source.workdir)
        self.recipe.check_fit()

    def choose(self, names: Sequence[str]) -> list[AnyEvaluator]:
        return [self.recipe.evals[name] for name in names]

    def admit(
        self,
        evaluators: Sequence[AnyEvaluator],
        examples: Iterable[Examples] | None = None,
        file: str | None = None,
    ) -> Session:
        """Admits all of `examples`, which may come from a `file`, or each evaluator's dataset."""
        trained = functools.partial(building.trained_prompts, self._workdir)
        return Session(
            evaluators, self._run_id, examples, file, ema=self._ema, trained_prompts=trained
        )

    def measure(self, session: Session) -> dict[str, dict[str, float]]:
        """Returns each evaluator's metrics, and writes nothing."""
        return {each.name: each.metrics for each in session.measure(*self._state(session), None)}

    def score(self, session: Session, out: str | None = None) -> None:
        """Writes a session's result into the workdir, or into the folder `out`."""
        state, step = self._state(session)
        with self.recipe.tracker.job(self._workdir, "eval"):
            session.run(state, step, self._workdir, Workdir(out) if out else None)

    def follow(self, session: Session, patience: float) -> None:
        """Scores every saved step, for as long as a job trains in the workdir."""
        following.follow(self.recipe, self._workdir, session, patience)

    def _state(self, session: Session) -> tuple[kd.train.TrainState, int]:
        step, params = self._load()
        return states.for_session(self.recipe.trainstep, self._stored, step, session, params), step
