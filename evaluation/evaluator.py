"""The evaluator that configs name: a `Predictor` that Kauldron's trainer can run and log."""

import dataclasses
import html

import jax
import numpy as np
from kauldron import kd
from kauldron.utils import config_util

from ..common.limits import MAX_ANSWER_TOKENS
from ..common.shapes import Int
from ..common.trees import brief, describe
from ..data.batching.pipeline import CanvasDataset
from ..data.tokenizing.admission import Admitted
from ..model.backbone import Params
from ..model.engine.requests import Completion
from ..workdir.progress import Progress
from . import provenance, sampling, throughput, tracing
from .predictor import Predictor
from .publishing import Outcome
from .scorers.scores import printable

_SAMPLES = 4


@dataclasses.dataclass(frozen=True)
class AtEnd(kd.evals.RunStrategy):
    """Evaluates only after the last checkpoint is saved, and never during training."""

    def should_eval_in_train(self, step: int) -> bool:
        return False


class Evaluator(kd.evals.EvaluatorBase, Predictor):
    """Samples an answer for every record, and scores each once. `Predictor` has its other fields.

    Attributes:
      run: `kd.evals.EveryNSteps(n)` also evaluates during training.
    """

    ds: CanvasDataset = config_util.ROOT_CFG_REF.eval_ds
    run: kd.evals.RunStrategy = AtEnd()

    def evaluate(self, state: kd.train.TrainState, step: int) -> Outcome:
        """Kauldron's entry point. It scores the dataset, and logs the figures."""
        with jax.transfer_guard("allow"):
            params = self.base_cfg.model.weights(state.params, state.collections)
            outcome = self.measure(params, self.ds.request(), trace=False)
        self.log(step, outcome)
        return outcome

    def measure(
        self,
        params: Params,
        request: Admitted,
        *,
        trace: bool,
        file: str | None = None,
        progress: Progress | None = None,
        trained: Int[np.ndarray, "prompts"] | None = None,
    ) -> Outcome:
        """Samples and scores.

        Args:
          trace: also record each pass of a right answer and of a wrong one.
          file: the source of the examples, if it is not `ds`.
          progress: has the answers that an interrupted call finished, and keeps those of this one.
          trained: the keys of the prompts that the weights were trained on, if they are known.
        """
        driver = self.driver(params, request)
        scores = self.score(driver, request, progress)
        examples = provenance.listed(request.examples)
        if trained is not None:
            seen = np.isin(self.ds.task.prompt_keys(request.examples), trained)
            scores.metrics["trained_on"] = int(seen.sum())
        traces = [
            {"row": row} | tracing.stored(self.passes(driver, request.prompts[row]))
            for row in (tracing.instructive(scores.rows) if trace else ())
        ]
        steps = int(getattr(self.sampler, "steps", 0))
        return Outcome(
            name=self.name,
            metrics=scores.metrics,
            sampler=describe(self.sampler),
            rows=scores.rows,
            examples=examples,
            traces=traces,
            setup={
                "data": dataclasses.asdict(provenance.of(examples, self.ds, file)),
                "budget": steps if 0 < steps < MAX_ANSWER_TOKENS else None,
                "settings": {name: brief(text) for name, text in self.settings().items()},
            },
        )

    def settings(self) -> dict[str, str]:
        """Returns, as text, every setting that its figures depend on."""
        inherited = {field.name for field in dataclasses.fields(kd.evals.EvaluatorBase)}
        unset = (x for x in ("temperature", "top_p", "quantize") if getattr(self, x) is None)
        apart = {*inherited, *unset, "sampler", "ds"}
        if not self.approximate_cache:
            apart.add("approximate_cache")
        own = (field.name for field in dataclasses.fields(self) if field.name not in apart)
        values = {name: getattr(self, name) for name in own}
        values["max_tokens"] = self.answer_limit
        values |= {n: getattr(self.ds, n) for n in ("batch_size", "num_canvases", "canvas_size")}
        values["dtype"] = self.dtype or self.base_cfg.model.backbone.dtype
        return self.sampler_settings() | {name: describe(x) for name, x in values.items()}

    def metric_names(self) -> set[str]:
        """Finds the names of its metrics without a model, by scoring empty answers."""
        request = self.ds.request()
        done = [Completion(i, 0.0, steps=1, end=1.0) for i in range(len(request.prompts))]
        scores = self.judge(request, done)
        if self.samples > 1:
            scores = sampling.combine([scores] * self.samples, self.scorer)
        return {*scores.metrics, "unfinished", *throughput.measure(done)}

    def log(self, step: int, outcome: Outcome) -> None:
        """Writes the metrics and a few answers to TensorBoard."""
        wrong = [i for i, row in enumerate(outcome.rows) if not row["correct"]]
        right = [i for i, row in enumerate(outcome.rows) if row["correct"]]
        picked = [*wrong[: _SAMPLES - 1 if right else _SAMPLES], *right][:_SAMPLES]
        self.writer.write_scalars(step, {f"metrics/{k}": v for k, v in outcome.metrics.items()})
        shown = "\n\n".join(self._labelled(outcome, index) for index in picked)
        self.writer.write_texts(step, {"samples": f"<pre>{html.escape(shown)}</pre>"})
        if (picture := self.scorer.picture([outcome.rows[i] for i in picked])) is not None:
            self.writer.write_images(step, {"grids": picture})
        self.writer.flush()

    def _labelled(self, outcome: Outcome, index: int) -> str:
        row, (prompt, *references) = outcome.rows[index], outcome.examples[index]
        lines = [
            f"Row {index + 1}: {'right' if row['correct'] else 'wrong'}",
            f"Prompt: {printable(prompt)}",
            *(f"Reference: {printable(each)}" for each in references),
        ]
        prediction = self.scorer.show(row).rstrip("\n")
        gap = "\n" if "\n" in prediction else " "  # A grid needs lines of its own.
        return "\n".join([*lines, f"Prediction:{gap}{prediction}"])
