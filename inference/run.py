"""`Run`: a trained model, as `diffcanvas.load` and every command after training use it."""

import functools
import itertools
import os
import threading
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from ..common.errors import UserError
from ..common.trees import describe
from ..data import registry
from ..data.examples import Examples
from ..data.importing import user_input
from ..data.task import Prompt, Task
from ..evaluation import tracing
from ..evaluation.predictor import Predictor
from ..model.backbone import Params
from ..model.likelihood import DRAWS, LogLikelihood
from ..training import compatibility
from ..training.cfg import changes, recorded
from ..training.weights.stored import Weights
from ..workdir.best import Ranking
from . import parts
from .asking.answerer import Answerer
from .asking.continuations import admit_pairs
from .asking.options import Options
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
        if (origin := source.published) and (ema or step not in (None, origin.step)):
            raise UserError(
                f"{origin.source} holds one set of weights, and no steps to choose from."
            )
        if runs_model and not source.workdir.run:
            recorded.check_base(source.as_given)
        self.parts, self.workdir = parts.build(source.config, source.workdir), source.workdir.path
        model, ds = self.parts.model, self.parts.train_ds
        if runs_model:
            compatibility.check_devices(model.pretrained, self.parts.allow_cpu)
        changes.check_usable(source.workdir, source.config, model, ds)
        compatibility.check(model, ds, self.parts.evals.values())
        self._stored = Weights(self.parts, source.workdir, source.workdir.run)
        self._answerers: dict[str, Answerer] = {}
        self._for_sampling: dict[tuple[bool, str | None, str | None], Params] = {}
        self._one_at_a_time = threading.RLock()

    def __repr__(self) -> str:
        place = self.source.published.source if self.source.published else str(self.workdir)
        return f"Run({place!r}, step={self.step}{', ema=True' if self.ema else ''})"

    @functools.cached_property
    def step(self) -> int:
        pretrained, workdir = self.parts.model.pretrained, self.source.workdir
        if self.source.published:
            return self.source.published.step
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

        def load() -> tuple[int, Params]:
            return self.step, self._params

        return Scoring(self.source, self._stored, load, run_id=self.identity, ema=self.ema)

    @as_a_guest()
    def generate(
        self,
        prompts: Sequence[Prompt],
        *,
        evaluator: str | None = None,
        max_tokens: int | None = None,
        temperature: float | None = None,
        top_p: float | None = None,
        stop: str | Sequence[str] = (),
        seed: int | None = None,
        skeleton: Sequence[str | int] | None = None,
        json_schema: Mapping[str, Any] | None = None,
    ) -> list[str]:
        """Returns an answer for each prompt. docs/asking.md explains the options."""
        options = Options(
            max_tokens=max_tokens,
            temperature=temperature,
            top_p=top_p,
            stop=stop,
            seed=seed,
            skeleton=skeleton,
            json_schema=json_schema,
        )
        answerer = self.answerer(evaluator)
        if isinstance(prompts, str | bytes | Mapping):
            raise UserError("Give a list of prompts, even for one: generate([prompt]).")
        if not (prompts := list(prompts)):
            return []
        questions = answerer.admit.prompts(prompts, options)
        with self._one_at_a_time:
            return [answer.text for answer in answerer.answer(questions)]

    @as_a_guest()
    def log_likelihood(
        self,
        contexts: Sequence[str],
        continuations: Sequence[str],
        *,
        kind: str | None = None,
        draws: int = DRAWS,
        seed: int = 0,
        evaluator: str | None = None,
    ) -> list[LogLikelihood]:
        """Returns each continuation's log-likelihood after its context, in nats.

        Both are plain text, with no chat template. Each float also has its `kind` and its
        `standard_error`. docs/likelihood.md has the method.

        Args:
          kind: "exact" by the encoder, which is the default, or "bound" by the denoiser.
          draws, seed: a bound takes at most so many noisy copies of each canvas.
          evaluator: gives the dtype, and any 8-bit weights.
        """
        answerer = self.answerer(evaluator)
        tokenizer, likelihoods = answerer.evaluator.ds.loaded_tokenizer, answerer.likelihoods
        kind = likelihoods.kind(kind, draws)
        spans = admit_pairs(tokenizer, contexts, continuations, likelihoods.longest)
        with self._one_at_a_time:
            return likelihoods.of(spans, kind, draws=draws, seed=seed)

    @as_a_guest()
    def trace(
        self, prompt: Prompt, *, evaluator: str | None = None, **options: Any
    ) -> list[tracing.Step]:
        """Returns each pass towards the answer of `generate`, whose options it takes."""
        answerer = self.answerer(evaluator)
        (question,) = answerer.admit.prompts([prompt], Options(**options))
        with self._one_at_a_time:
            answerer.make_room([question])
            passes = answerer.driver(1).trace(question.asked())
        return tracing.as_data(passes, answerer.evaluator.ds)

    def answerer(self, name: str | None = None, **changes: Any) -> Answerer:
        """Returns an evaluator's engine, which lives as long as the run. `changes` replace it."""
        evaluator = self.sampling(name)
        with self._one_at_a_time:
            if changes or evaluator.name not in self._answerers:
                evaluator = evaluator.replace(**changes)
                weights = functools.partial(self._weights_of, evaluator)
                self._answerers[evaluator.name] = Answerer(evaluator, weights)
            return self._answerers[evaluator.name]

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
        names, task = self.choose(names, for_examples=examples is not None)
        chunks, file = None, None
        if isinstance(examples, str | os.PathLike):
            chunks = read(file := os.fspath(examples), task)
        elif examples is not None and task.is_raw_text:
            raise UserError("Give a file of text. `log_likelihood` scores texts from Python.")
        elif examples is not None:
            chunks = [_from_pairs(task, examples)]
        return self.scoring.measure(self.scoring.admit(self.scoring.choose(names), chunks, file))

    def choose(self, names: Sequence[str] | None, *, for_examples: bool) -> tuple[list[str], Task]:
        """Returns the evaluators to score with, and the task that reads a user's examples.

        Only those that sample can score such examples, and by default the first one does.
        """
        if unknown := [name for name in names or () if name not in self.evaluators]:
            listed = ", ".join(self.evaluators)
            raise UserError(f"There is no evaluator {unknown[0]!r}; there are {listed}.")
        if (task := self.parts.train_ds.task).is_raw_text:
            return self._scoring_text(names, for_examples), task
        if for_examples:
            chosen = list(map(self.sampling, names)) if names else [self.sampling()]
            return [each.name for each in chosen], chosen[0].ds.task
        if not self.evaluators:
            raise UserError("The run has no evaluators.")
        self.check_has_data()
        return list(names or self.evaluators), self.parts.train_ds.task

    def _scoring_text(self, names: Sequence[str] | None, for_examples: bool) -> list[str]:
        """Raw text has no answers, so its samplers score nothing."""
        able = [
            name
            for name, node in (self.source.config.get("evals") or {}).items()
            if (parts.is_likelihood(node) if for_examples else name not in self.parts.evals)
        ]
        if not able or not set(names or ()) <= set(able):
            scored = f"Only {', '.join(able)} can score it. " if able else ""
            raise UserError(
                f"This model continues raw text, which has no answers for a sampler to match. "
                f"{scored}`diffcanvas lm-eval` has benchmarks for its samplers."
            )
        if not for_examples:
            self.check_has_data()
        return list(names or able)

    def check_has_data(self) -> None:
        ds = self.parts.eval_ds or self.parts.train_ds
        if (origin := self.source.published) and not ds.bagz_path:
            raise UserError(
                f"{origin.source} has no examples of its own. Give a file with --examples, or a "
                "dataset with --cfg.aux.data."
            )

    def sampling(self, name: str | None = None) -> Predictor:
        """Returns an evaluator that samples."""
        if not (found := self.parts.evals):
            raise UserError("The run has no evaluator that samples.")
        if (name := name or next(iter(found))) not in found:
            exists = name in self.evaluators
            fault = f"{name} samples no answers" if exists else f"No evaluator {name!r}"
            raise UserError(f"{fault}. Choose among: {', '.join(found)}.")
        return found[name]

    @property
    def identity(self) -> str:
        """Tells its weights from any other run's. An untuned model is known by its config."""
        workdir = self.source.workdir
        return (
            workdir.run_id if workdir.run else describe([self.parts.model, self.parts.warm_start])
        )

    def _weights_of(self, evaluator: Predictor) -> Params:
        """Evaluators share a merged copy."""
        key = evaluator.fuse_lora, evaluator.quantize, evaluator.dtype
        if key not in self._for_sampling:
            self._for_sampling[key] = evaluator.weights(self.weights)
        return self._for_sampling[key]

    @functools.cached_property
    def _params(self) -> Params:
        stored, base = self._stored, self.parts.model.pretrained
        if self.source.published and base:
            return self.source.published.weights(self.parts.weight_shapes, base)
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


def _from_pairs(task: Task, given: Any) -> Examples:
    pairs = list(given)
    if not pairs or not all(isinstance(x, tuple | list) and len(x) == 2 for x in pairs):
        raise UserError("Give a file, or a list of at least one (prompt, answer) pair.")
    return task.examples_of(*zip(*pairs, strict=True))
