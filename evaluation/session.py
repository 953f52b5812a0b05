"""Several evaluators on a saved step: ours, which sample, and any of Kauldron's."""

import itertools
from collections.abc import Iterable
from typing import Any

import numpy as np
from kauldron import kd
from kauldron.train import metric_writer

from ..common.errors import UserError
from ..data.batching.pipeline import CanvasDataset
from ..data.examples import Examples
from ..data.tokenizing.admission import Admitted
from ..model.sharding import check_divides
from .evaluator import Evaluator, describe
from .mistakes import explaining_checks, explaining_keys
from .publishing import Outcome, dataset_name, publish

type Figures = dict[str, dict[str, float]]  # By evaluator and metric.


class Session:
    """Making one admits all of the input, and needs no weights. It can then score any step.

    Args:
      examples, file: a user's own, in chunks, in place of each evaluator's dataset; their source.
    """

    def __init__(
        self,
        evaluators: Iterable[kd.evals.EvaluatorBase],
        examples: Iterable[Examples] | None = None,
        file: str | None = None,
    ) -> None:
        self.file = file
        self.requests: list[tuple[Evaluator, Admitted]] = []
        self.others: list[Any] = []  # Those that do not sample.
        admitted: dict[CanvasDataset, Admitted] = {}  # Evaluators may share a dataset.
        for evaluator in evaluators:
            if not isinstance(evaluator, Evaluator):
                self.others.append(evaluator)
                if isinstance(evaluator, kd.evals.Evaluator):
                    _admit_batches(evaluator)
                continue
            evaluator.decoder()  # Refuses a sampler that does not suit the model.
            if evaluator.ds not in admitted:
                examples, own = (None, None) if examples is None else itertools.tee(examples)
                admitted[evaluator.ds] = evaluator.ds.request(own)
            self.requests.append((evaluator, admitted[evaluator.ds]))

    @property
    def needs_optimizer(self) -> bool:
        """Kauldron's way to evaluate an average of the weights is a transform that reads it."""
        transforms = (getattr(e, "init_transform", None) for e in self.others if not e.discard_opt)
        return any(t and not isinstance(t, kd.ckpts.NoopTransform) for t in transforms)

    def run(
        self, state: kd.train.TrainState, step: int, out: str | None = None, *, ema: bool = False
    ) -> Figures:
        """Scores, logs and publishes. `ema` says that the state's weights are an average."""
        params = self._weights(state)
        label = "/".join(filter(None, (dataset_name(self.file), "ema" * ema))) or None
        outcomes = [
            evaluator.measure(params, admitted, step, label, trace=index == 0, file=self.file)
            for index, (evaluator, admitted) in enumerate(self.requests)
        ]
        # Theirs would write over the curves of the trained weights.
        others = [e.replace(writer=metric_writer.NoopWriter()) if ema else e for e in self.others]
        outcomes += [_measure(evaluator, state, step) for evaluator in others]
        publish(outcomes, params, step, self._trainer.workdir, file=self.file, out=out, ema=ema)
        return {outcome.name: outcome.metrics for outcome in outcomes}

    def figures(self, state: kd.train.TrainState, step: int) -> Figures:
        """Only scores."""
        params = self._weights(state)
        ours = {e.name: e.score(e.engine(params, x), x).metrics for e, x in self.requests}
        return ours | {other.name: _measure(other, state, step).metrics for other in self.others}

    @property
    def _trainer(self) -> Any:
        return [*(evaluator for evaluator, _ in self.requests), *self.others][0].base_cfg

    def _weights(self, state: kd.train.TrainState) -> Any:
        return self._trainer.model.weights(state.params, state.collections)


def figures_of(found: Any) -> dict[str, float]:
    """The numbers in what an evaluator's `evaluate` returns."""
    if isinstance(found, Outcome):
        return found.metrics
    if not isinstance(found, kd.train.AuxiliariesState):
        return {}
    computed = found.compute(flatten=True)
    figures = computed.loss_values | computed.metric_values
    return {name: float(x) for name, x in figures.items() if np.ndim(x) == 0}


def _admit_batches(evaluator: kd.evals.Evaluator) -> None:
    ds, name = evaluator.ds, f"evals.{evaluator.name}"
    if not isinstance(ds, CanvasDataset):
        return
    if (ds.training or evaluator.cache) and not evaluator.num_batches:
        raise UserError(f"{name} needs num_batches, to read a training set or to cache.")
    check_divides(ds.batch_size, "eval_ds.batch_size")
    if ds.num_canvases != evaluator.base_cfg.train_ds.num_canvases:
        raise UserError(f"The dataset of {name} and the objective disagree on num_canvases.")
    if not ds.training:  # A training set is admitted a batch at a time.
        ds.request()


def _measure(evaluator: Any, state: kd.train.TrainState, step: int) -> Outcome:
    """One of Kauldron's, which writes to TensorBoard by itself."""
    with explaining_keys(), explaining_checks():
        figures = figures_of(evaluator.evaluate(state, step))
    names = ("name", "losses", "metrics", "num_batches", "ds", "init_transform")
    return Outcome(
        name=evaluator.name,
        metrics=figures,
        settings=describe([getattr(evaluator, name, None) for name in names]),
    )
