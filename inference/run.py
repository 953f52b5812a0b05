"""`Run`: a trained model, as `diffcanvas.load` and every command after training use it."""

import functools
import itertools
import os
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from ..common.errors import UserError
from ..data import registry
from ..data.examples import Examples
from ..data.importing import user_input
from ..data.task import Prompt, Task
from ..data.tokenizing.admission import Admitted
from ..evaluation import tracing
from ..evaluation.predictor import Predictor
from ..model.backbone import Params
from ..training import compatibility
from ..training.cfg import changes, recorded
from ..training.weights.stored import Weights
from ..workdir.best import Ranking
from . import parts
from .hosting import as_a_guest, importing_the_trainer
from .source import Source

if TYPE_CHECKING:
    from .scoring import Scoring

type Pairs = Sequence[tuple[Prompt, str]]


class Run:
    """One step's weights, with the run's tokenizer, prompt and evaluators.

    The weights are loaded on first use, so a bad request is refused before that. Only `scoring`
    imports the trainer, or writes anything. Where a method takes an `evaluator`, that is a name,
    and the default is the first evaluator that samples.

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
        if runs_model and not source.workdir.run:
            recorded.check_base(source.as_given)
        self.parts, self.workdir = parts.build(source.config, source.workdir), source.workdir.path
        model, ds = self.parts.model, self.parts.train_ds
        if runs_model:
            compatibility.check_devices(model.pretrained, self.parts.allow_cpu)
        changes.check_usable(source.workdir, source.config, model, ds)
        compatibility.check(model, ds, self.parts.evals.values())
        self._stored = Weights(self.parts, source.workdir, source.workdir.run)

    def __repr__(self) -> str:
        return f"Run({str(self.workdir)!r}, step={self.step}{', ema=True' if self.ema else ''})"

    @functools.cached_property
    def step(self) -> int:
        pretrained, workdir = self.parts.model.pretrained, self.source.workdir
        if self._step == "best":
            return Ranking.of(workdir, self.source.config).best_step()
        if self._step == 0 and (pretrained or self.parts.warm_start):
            return 0
        untuned = ", or pass --step=0 for the untuned model" if pretrained else ""
        return workdir.checkpoints.choose(self._step, untuned)  # type: ignore[arg-type]

    @functools.cached_property
    def weights(self) -> Params:
        """What the backbone runs on: the trained weights, attached to a LoRA's frozen base."""
        return self.parts.model.weights(self._params, self._stored.base.collections)

    @property
    def evaluators(self) -> list[str]:
        return list(self.source.config.get("evals") or ())

    @functools.cached_property
    def scoring(self) -> "Scoring":
        with importing_the_trainer():
            from .scoring import Scoring

        return Scoring(self.source, self._stored, lambda: (self.step, self._params), ema=self.ema)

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
        if examples is None:
            return self.scoring.measure(self.scoring.admit(self.scoring.choose(names)))
        chosen = [self.sampling(name) for name in names or [None]]  # type: ignore[list-item]
        task, file = chosen[0].ds.task, None
        if isinstance(examples, str | os.PathLike):
            chunks = read(file := os.fspath(examples), task)
        else:
            chunks = [_from_pairs(task, examples)]
        scorers = self.scoring.choose([each.name for each in chosen])
        return self.scoring.measure(self.scoring.admit(scorers, chunks, file))

    def sampling(self, name: str | None = None, seed: int | None = None) -> Predictor:
        """Returns an evaluator that samples."""
        if not (found := self.parts.evals):
            raise UserError("The run has no evaluator that samples.")
        if (name := name or next(iter(found))) not in found:
            exists = name in self.evaluators
            fault = f"{name} samples no answers" if exists else f"No evaluator {name!r}"
            raise UserError(f"{fault}. Choose among: {', '.join(found)}.")
        return found[name] if seed is None else found[name].replace(seed=seed)

    @functools.cached_property
    def _params(self) -> Params:
        stored = self._stored
        if not stored.is_saved(self.step) and self.source.config.get("init_transform"):
            workdir = self.source.workdir  # Only a trainer can apply that transform.
            stored = Weights(self.scoring.recipe, workdir, workdir.run)
        return stored.params(self.step, ema=self.ema)


def read(
    file: str | None,
    task: Task,
    flags: Mapping[str, str | None] | None = None,
    *,
    need_answers: bool = True,
) -> Iterable[Examples] | None:
    """Returns the chunks of examples in a user's file, if there is one.

    Args:
      flags: those that say how to read it, such as `prompt_column`.
    """
    given = [name for name, value in (flags or {}).items() if value]
    if given and (not file or user_input.is_dataset(file)):
        raise UserError(f"--{given[0]} needs a file of examples to read.")
    if not file:
        return None
    chunks = user_input.read(file, registry.with_flags(task, flags or {}), need_answers)
    first = list(itertools.islice(chunks, 1))  # A missing or misread file is refused at once.
    return itertools.chain(first, chunks)


def _admit(evaluator: Predictor, prompts: Sequence[Prompt]) -> Admitted:
    """Refuses a long prompt even with `skip_long`, since a list of answers cannot show a gap."""
    return evaluator.ds.admission.admit(evaluator.ds.task.examples_of(prompts), answers=False)


def _from_pairs(task: Task, given: Any) -> Examples:
    pairs = list(given)
    if not pairs or not all(isinstance(x, tuple | list) and len(x) == 2 for x in pairs):
        raise UserError("Give a file, or a list of at least one (prompt, answer) pair.")
    return task.examples_of(*zip(*pairs, strict=True))
