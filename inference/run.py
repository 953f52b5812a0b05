"""`Run`: a trained model, as `diffcanvas.load` and every command after training use it."""

import functools
import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from kauldron import kd

from ..common.errors import UserError
from ..data import registry
from ..data.examples import Examples
from ..data.importing import user_input
from ..data.task import Prompt
from ..data.tokenizing.admission import Admitted
from ..evaluation import tracing
from ..evaluation.evaluator import Evaluator, describe
from ..evaluation.session import AnyEvaluator, Session
from ..model.backbone import Params
from ..training import following, preflight
from ..training.cfg import building
from ..training.weights import Weights
from ..workdir.folder import Workdir
from .hosting import as_a_guest
from .source import Source

type Pairs = Sequence[tuple[Prompt, str]]


class Run:
    """One step's weights, with the run's tokenizer, prompt and evaluators.

    The weights are loaded on first use, so a bad request is refused before that. Only `score` and
    `follow` write anything. Where a method takes an `evaluator`, that is a name, and the default
    is the first evaluator that samples.

    Args:
      step: a saved step, or "best". The default is the latest.
      ema: use the average of the weights.
      runs_model: if False, a large model is not refused on a CPU.
    """

    def __init__(
        self,
        source: Source,
        step: int | str | None = None,
        *,
        ema: bool = False,
        runs_model: bool = True,
    ) -> None:
        self.source, self.ema, self._step = source, ema, step
        self.recipe = building.build(source.config, source.workdir)
        self.workdir = source.workdir.path
        if runs_model:
            preflight.check_devices(self.recipe)
        preflight.check_usable(self.recipe, source.config, source.workdir)
        self._stored = Weights(self.recipe, source.workdir, source.workdir.run)

    def __repr__(self) -> str:
        return f"Run({str(self.workdir)!r}, step={self.step}{', ema=True' if self.ema else ''})"

    @functools.cached_property
    def step(self) -> int:
        recipe, workdir = self.recipe, self.source.workdir
        if self._step == "best":
            return recipe.checkpointer.ranking(workdir).best_step()
        if self._step == 0 and (recipe.model.pretrained or recipe.warm_start):
            return 0
        untuned = ", or pass --step=0 for the untuned model" if recipe.model.pretrained else ""
        return workdir.checkpoints.choose(self._step, untuned)  # type: ignore[arg-type]

    @functools.cached_property
    def weights(self) -> Params:
        """What the backbone runs on: the trained weights, attached to a LoRA's frozen base."""
        return self.recipe.model.weights(self._params, self._stored.base.collections)

    @property
    def evaluators(self) -> list[str]:
        return list(self.recipe.evals)

    @as_a_guest()
    def generate(
        self,
        prompts: Sequence[Prompt],
        *,
        evaluator: str | None = None,
        seed: int | None = None,
        max_tokens: int | None = None,
    ) -> list[str]:
        """Returns an answer for each prompt, the same that `diffcanvas predict` gives."""
        chosen = self.sampling(evaluator, seed)
        if max_tokens is not None:
            chosen = chosen.replace(max_tokens=max_tokens)
        if isinstance(prompts, str | bytes | Mapping):
            raise UserError("Give a list of prompts, even for one: generate([prompt]).")
        if not (prompts := list(prompts)):
            return []
        request = _admit(chosen, prompts)
        done = chosen.engine(self.weights, request).generate(request.prompts, seed=chosen.seed)
        rows, replies = chosen.judge(request, done).rows, chosen.ds.admission.replies
        # A scorer gives a task's usual form of an answer, unless it cannot read the model's text.
        return [
            str(found)
            if isinstance(found := row.get("prediction"), str)
            else replies.decode(each.tokens).answer
            for row, each in zip(rows, done, strict=True)
        ]

    @as_a_guest()
    def trace(
        self, prompt: Prompt, *, evaluator: str | None = None, seed: int | None = None
    ) -> list[tracing.Step]:
        """Returns each pass towards the answer of `generate`. docs/python.md has the fields."""
        request = _admit(chosen := self.sampling(evaluator, seed), [prompt])
        return chosen.passes(chosen.engine(self.weights, request), request.prompts[0])

    @as_a_guest()
    def evaluate(
        self,
        examples: str | os.PathLike[str] | Pairs | None = None,
        *,
        evaluators: Sequence[str] | None = None,
    ) -> dict[str, dict[str, float]]:
        """Returns `{evaluator: {metric: number}}`, as in the `metrics.json` of `diffcanvas eval`.

        Args:
          examples: a file, a dataset's folder, or pairs of a prompt and its answer. The default is
            the run's own evaluation set.
          evaluators: the default is all of them or, with `examples`, the first that samples.
        """
        names = [evaluators] if isinstance(evaluators, str) else evaluators
        chosen = self.choose(names, must_sample=examples is not None)
        if examples is None or isinstance(examples, str | os.PathLike):
            session = self.admit(chosen, None if examples is None else os.fspath(examples))
        else:
            session = self._session(chosen, [_from_pairs(chosen[0], examples)], None)
        return {x.name: x.metrics for x in session.measure(self._state(session), self.step, None)}

    def sampling(self, name: str | None = None, seed: int | None = None) -> Evaluator:
        """Returns an evaluator that samples."""
        found = {n: each for n, each in self.recipe.evals.items() if isinstance(each, Evaluator)}
        if not found:
            raise UserError("The run has no evaluator that samples.")
        if (name := name or next(iter(found))) not in found:
            exists = name in self.evaluators
            fault = f"{name} samples no answers" if exists else f"No evaluator {name!r}"
            raise UserError(f"{fault}. Choose among: {', '.join(found)}.")
        return found[name] if seed is None else found[name].replace(seed=seed)

    def choose(self, names: Sequence[str] | None, *, must_sample: bool) -> list[AnyEvaluator]:
        """Without names, it returns all evaluators or, if they must sample, the first that does."""
        if must_sample:
            return [self.sampling(name) for name in names] if names else [self.sampling()]
        if not self.evaluators:
            raise UserError("The run has no evaluators.")
        return self.recipe.evaluators(list(names or self.evaluators))

    def admit(
        self,
        evaluators: Sequence[AnyEvaluator],
        file: str | None = None,
        reading: Mapping[str, str | None] | None = None,
        *,
        need_answers: bool = True,
    ) -> Session:
        """Reads and admits all of a file, or else each evaluator's own dataset.

        Args:
          reading: the flags that say how to read the file, such as `prompt_column`.
        """
        flags = [name for name, value in (reading or {}).items() if value]
        if flags and (not file or user_input.is_dataset(file)):
            raise UserError(f"--{flags[0]} needs a file of examples to read.")
        examples = None
        if file:
            task = registry.with_flags(evaluators[0].ds.task, reading or {})
            examples = user_input.read(file, task, need_answers)
        return self._session(evaluators, examples, file)

    def score(self, session: Session, out: str | None = None) -> None:
        """Writes a session's result into the workdir, or into the folder `out`."""
        workdir, state = self.source.workdir, self._state(session)
        with self.recipe.tracker.job(workdir, "eval"):
            session.run(state, self.step, workdir, Workdir(out) if out else None)

    def follow(self, session: Session, patience: float) -> None:
        """Scores every saved step, for as long as a job trains in the workdir."""
        following.follow(self.recipe, self.source.workdir, session, patience)

    @functools.cached_property
    def _params(self) -> Params:
        return self._stored.params(self.step, ema=self.ema)

    def _session(
        self,
        evaluators: Sequence[AnyEvaluator],
        examples: Iterable[Examples] | None,
        file: str | None,
    ) -> Session:
        workdir = self.source.workdir
        # An untuned model belongs to no run, so its config identifies it.
        untuned = [self.recipe.model, self.recipe.warm_start]
        run_id = workdir.run_id if workdir.run else describe(untuned)
        trained = functools.partial(building.trained_prompts, workdir)
        return Session(evaluators, run_id, examples, file, ema=self.ema, trained_prompts=trained)

    def _state(self, session: Session) -> kd.train.TrainState:
        return self._stored.for_session(self.step, session, self._params)


def _admit(evaluator: Evaluator, prompts: Sequence[Prompt]) -> Admitted:
    """Refuses a long prompt even with `skip_long`, since a list of answers cannot show a gap."""
    return evaluator.ds.admission.admit(evaluator.ds.task.examples_of(prompts), answers=False)


def _from_pairs(evaluator: AnyEvaluator, given: Any) -> Examples:
    pairs = list(given)
    if not pairs or not all(isinstance(x, tuple | list) and len(x) == 2 for x in pairs):
        raise UserError("Give a file, or a list of at least one (prompt, answer) pair.")
    return evaluator.ds.task.examples_of(*zip(*pairs, strict=True))
