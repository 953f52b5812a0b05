"""A trained model for use from Python: what `diffcanvas.load` returns."""

import os
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

from kauldron import kd

from ..common.errors import UserError
from ..common.hosting import as_a_guest
from ..data.examples import Examples
from ..data.importing import user_input
from ..data.task import Prompt
from ..data.tokenizing.admission import Admitted
from ..data.tokenizing.thoughts import read_reply
from ..evaluation import tracing
from ..evaluation.evaluator import Evaluator
from ..evaluation.session import Session
from . import configuration, unused

type Pairs = Sequence[tuple[Prompt, str]]

_USED = ("allow_cpu", "checkpointer", "eval_ds", "evals", "seed", "train_losses", "train_metrics")


class Run:
    """One step's weights, with the run's tokenizer, prompt and evaluators. It writes nothing.

    An `evaluator` is one's name. By default it is the first that samples.
    """

    def __init__(
        self,
        workdir: str | os.PathLike[str],
        step: int | str | None = None,
        *,
        ema: bool = False,
        overrides: Mapping[str, Any] | None = None,
    ) -> None:
        fields = {field: str(value) for field, value in (overrides or {}).items()}
        fields["workdir"] = os.fspath(workdir)
        trainer = configuration.open_run(None, fields)
        for complaint in unused.complaints(None, fields, trainer.workdir, _USED):
            warnings.warn(complaint, stacklevel=3)
        self._trainer = trainer.replace(writer=kd.train.metric_writer.NoopWriter())
        self._ema = ema
        self.workdir, self.step = trainer.workdir, trainer.choose_step(step)
        self._state = self._trainer.state_at(self.step, ema=ema)
        self._weights = trainer.model.weights(self._state.params, self._state.collections)

    def __repr__(self) -> str:
        return f"Run({str(self.workdir)!r}, step={self.step}{', ema=True' * self._ema})"

    @property
    def evaluators(self) -> list[str]:
        return list(self._trainer.evals)

    @as_a_guest()
    def generate(
        self, prompts: Sequence[Prompt], *, evaluator: str | None = None, seed: int | None = None
    ) -> list[str]:
        """An answer for each prompt, the same that `diffcanvas predict` gives."""
        chosen = self._sampling(evaluator, seed)
        if not (prompts := _listed(prompts)):
            return []
        request = _admit(chosen, chosen.ds.task.examples_of(prompts))
        done = chosen.engine(self._weights, request).generate(request.prompts, seed=chosen.seed)
        rows, tokenizer = chosen.judge(request, done).rows, chosen.ds.loaded_tokenizer
        # A scorer gives a task's usual form of an answer, unless it cannot read the model's text.
        return [
            found if isinstance(found := row.get("prediction"), str) else reply.answer
            for row, reply in zip(
                rows, (read_reply(tokenizer, x.tokens) for x in done), strict=True
            )
        ]

    @as_a_guest()
    def trace(
        self, prompt: Prompt, *, evaluator: str | None = None, seed: int | None = None
    ) -> list[tracing.Step]:
        """Each pass towards the answer that `generate` gives; docs/python.md has the fields."""
        chosen = self._sampling(evaluator, seed)
        request = _admit(chosen, chosen.ds.task.examples_of([prompt]))
        return chosen.passes(chosen.engine(self._weights, request), request.prompts[0])

    @as_a_guest()
    def evaluate(
        self,
        examples: str | os.PathLike[str] | Pairs | None = None,
        *,
        evaluators: Sequence[str] | None = None,
    ) -> dict[str, dict[str, float]]:
        """`{evaluator: {metric: number}}`, as `diffcanvas eval` writes it to `metrics.json`.

        Args:
          examples: a file, a dataset's folder, or pairs of a prompt and its answer. By default,
            the run's own evaluation set.
          evaluators: by default all or, with `examples`, the first that samples.
        """
        names = [evaluators] if isinstance(evaluators, str) else evaluators
        if not self.evaluators:
            raise UserError("The run has no evaluators.")
        if examples is None:
            session = Session(self._trainer.evaluators(names or self.evaluators))
        else:
            chosen = [self._sampling(name) for name in names or [None]]  # type: ignore[list-item]
            session = Session(chosen, _read(examples, chosen[0]))
        state = self._state
        if session.needs_optimizer:
            state = self._trainer.state_at(self.step, state.collections, ema=self._ema, whole=True)
        return session.figures(state, self.step)

    def _sampling(self, name: str | None, seed: int | None = None) -> Evaluator:
        sampling = {n: e for n, e in self._trainer.evals.items() if isinstance(e, Evaluator)}
        if not sampling:
            raise UserError("The run has no evaluator that samples.")
        if (name := name or next(iter(sampling))) not in sampling:
            raise UserError(f"No evaluator {name!r} samples. Choose among: {', '.join(sampling)}.")
        return sampling[name] if seed is None else sampling[name].replace(seed=seed)


def _admit(evaluator: Evaluator, examples: Examples) -> Admitted:
    """Even with `skip_long`: a list of answers has no way to show a gap."""
    return evaluator.ds.admission.admit(examples)


def _listed(items: Any) -> list[Any]:
    if isinstance(items, str | bytes | Mapping):
        raise UserError("Give a list of prompts, even for one: generate([prompt]).")
    return list(items)


def _read(examples: Any, evaluator: Evaluator) -> Any:
    task = evaluator.ds.task
    if isinstance(examples, str | os.PathLike):
        return user_input.read(os.fspath(examples), task, need_answers=True)
    pairs = list(examples)
    if not pairs or not all(isinstance(x, tuple | list) and len(x) == 2 for x in pairs):
        raise UserError("Give a file, or a list of at least one (prompt, answer) pair.")
    return [task.examples_of(*zip(*pairs, strict=True))]
