"""Runs several evaluators on one step's weights: ours, which sample, and any of Kauldron's."""

import dataclasses
import functools
import itertools
import re
from collections.abc import Callable, Iterable, Iterator

import jax
import numpy as np
from etils import epath
from kauldron import kd
from kauldron.train.metric_writer import NoopWriter

from ..common.errors import UserError
from ..common.host_arrays import digest
from ..common.phases import Phase
from ..common.trees import describe, short_hash
from ..data.batching.pipeline import CanvasDataset
from ..data.examples import Examples
from ..data.tokenizing.admission import Admitted
from ..model.sharding import check_divides
from ..workdir import results
from ..workdir.folder import SIDE_EVENTS, Workdir
from ..workdir.progress import Progress
from . import provenance, trade_off
from .evaluator import Evaluator
from .likelihood import Likelihood, Text
from .mistakes import explaining_checks, explaining_keys
from .publishing import Outcome, publish

type AnyEvaluator = kd.evals.EvaluatorBase


class Session:
    """Creating a session admits all of its input, and needs no weights. It can then score any step.

    Args:
      run_id: identifies the run whose weights it will score.
      examples, file: a user's own examples in place of each evaluator's dataset, and their source.
      ema: whether the weights will be an average.
      trained_prompts: returns the keys of the prompts that they were trained on, if it can.

    Attributes:
      requests: the admitted examples of each evaluator that samples, by its name.
      keys: for each evaluator, a hash of all that its figures depend on, apart from the step.
    """

    def __init__(
        self,
        evaluators: Iterable[AnyEvaluator],
        run_id: str = "",
        examples: Iterable[Examples] | None = None,
        file: str | None = None,
        *,
        ema: bool = False,
        trained_prompts: Callable[[], np.ndarray | None] = lambda: None,
    ) -> None:
        # Those that sample come first, so that one of them heads the result.
        self.evaluators = sorted(evaluators, key=lambda each: not isinstance(each, Evaluator))
        self.file, self.ema, self._trained_prompts = file, ema, functools.cache(trained_prompts)
        self.requests: dict[str, Admitted] = {}
        self._texts: dict[str, Text] = {}
        self.keys: dict[str, str] = {}
        self._writing_to: dict[tuple[str, epath.Path | None], AnyEvaluator] = {}
        admitted: dict[CanvasDataset, tuple[Admitted, str]] = {}  # Evaluators may share a dataset.
        for each in self.evaluators:
            if isinstance(each, Evaluator):
                each.decoder()  # Refuses a sampler that does not suit the model.
                if each.ds not in admitted:
                    examples, own = (None, None) if examples is None else itertools.tee(examples)
                    request = each.ds.request(own)
                    listed = short_hash(provenance.listed(request.examples))
                    admitted[each.ds] = request, listed + digest(request.prompts)
                self.requests[each.name], data = admitted[each.ds]
                settings = each.settings()
            elif isinstance(each, Likelihood):
                examples, own = (None, None) if examples is None else itertools.tee(examples)
                self._texts[each.name] = each.admit(own)
                data, settings = self._texts[each.name].fingerprint, each.settings()
            else:
                data, settings = _admit_batches(each), _settings_of(each)
            self.keys[each.name] = short_hash([run_id, ema, each.name, data, settings])

    @property
    def needs_optimizer(self) -> bool:
        """Kauldron evaluates an average of the weights through a transform that reads its state."""
        transforms = (
            getattr(e, "init_transform", None) for e in self.evaluators if not e.discard_opt
        )
        return any(t and not isinstance(t, kd.ckpts.NoopTransform) for t in transforms)

    def measure(
        self, state: kd.train.TrainState, step: int, home: Workdir | None, *, redo: bool = False
    ) -> list[Outcome]:
        """Scores a step, and logs it to TensorBoard in `home`. Without a home it writes nothing.

        Args:
          redo: see `Workdir.claim_events`.
        """
        outcomes = []
        for index, each in enumerate(self.evaluators):
            events = None
            if home and jax.process_index() == 0:
                homes, key = self._event_homes(home, each.name, step), self.keys[each.name]
                events = home.claim_events(homes, each.name, key, step, redo=redo)
            each = self._with_writer(each, events)
            with Phase(f"evaluating {each.name}"):
                outcomes.append(self._outcome(each, state, step, home, trace=index == 0))
        _add_aup(outcomes)
        return outcomes

    def run(
        self,
        state: kd.train.TrainState,
        step: int,
        workdir: Workdir,
        out: Workdir | None = None,
        *,
        redo: bool = False,
    ) -> list[Outcome]:
        """Scores a step, and writes the result into `out` or else the workdir."""
        outcomes = self.measure(state, step, out or workdir, redo=redo)
        weights = self.evaluators[0].base_cfg.model.weights(state.params, state.collections)
        details = {
            "step": step,
            "dataset": self._dataset,
            "ema": self.ema,
            "key": self._result_key,
            "parameters": sum(leaf.size for leaf in jax.tree.leaves(weights)),
            # Away from its workdir, a result still compares with others by its settings.
            "run": workdir.run.for_report() if out and workdir.run else None,
        }
        if jax.process_index() == 0:
            if out:
                out.make_room(step, self._result_key)
            publish(
                outcomes, details, out.path if out else self._folder(workdir, step), out or workdir
            )
        for name in self.requests:
            self._progress(out or workdir, step, name).delete()
        return outcomes

    def has_scored(self, workdir: Workdir, step: int) -> bool:
        return (self._folder(workdir, step) / results.METRICS).exists()

    def _outcome(
        self,
        evaluator: AnyEvaluator,
        state: kd.train.TrainState,
        step: int,
        home: Workdir | None,
        *,
        trace: bool,
    ) -> Outcome:
        if not isinstance(evaluator, Evaluator | Likelihood):
            with explaining_keys(), explaining_checks():
                figures = _figures(evaluator.evaluate(state, step))
            return Outcome(name=evaluator.name, metrics=figures)
        weights = evaluator.base_cfg.model.weights(state.params, state.collections)
        trained = self._trained_prompts() if step else None
        if isinstance(evaluator, Likelihood):
            figures = evaluator.measure(weights, self._texts[evaluator.name], trained)
            evaluator.log(step, figures)
            return Outcome(name=evaluator.name, metrics=figures, settings=evaluator.settings())
        outcome = evaluator.measure(
            weights,
            self.requests[evaluator.name],
            trace=trace and home is not None,
            file=self.file,
            progress=self._progress(home, step, evaluator.name) if home else None,
            trained=trained,
        )
        evaluator.log(step, outcome)
        return outcome

    @property
    def _dataset(self) -> str:
        return re.sub(r"[^\w.-]", "_", epath.Path(self.file).name) if self.file else "eval"

    @property
    def _label(self) -> str:
        return f"{self._dataset}-ema" if self.ema else self._dataset

    @property
    def _machine(self) -> list[str]:
        """A result includes throughput, which also depends on the hardware and the mesh."""
        return [provenance.hardware(), describe(self.evaluators[0].base_cfg.mesh)]

    @property
    def _result_key(self) -> str:
        return short_hash([self.keys, *self._machine])

    def _progress(self, home: Workdir, step: int, name: str) -> Progress:
        key = short_hash([self.keys[name], *self._machine])
        return home.progress(step, key, is_writer=jax.process_index() == 0)

    def _folder(self, workdir: Workdir, step: int) -> epath.Path:
        return workdir.result_folder(step, f"{self._label}-{self._result_key}")

    def _event_homes(self, home: Workdir, name: str, step: int) -> Iterator[epath.Path]:
        if not (self.file or self.ema):
            yield home.path
        yield (side := home.path / SIDE_EVENTS / f"{self._label}-{self.keys[name]}")
        yield side.with_name(f"{side.name}-step_{step}")

    def _with_writer(self, evaluator: AnyEvaluator, events: epath.Path | None) -> AnyEvaluator:
        """Copies are kept, since each opens its own event file, and Kauldron's compile anew."""
        if events == evaluator.writer.workdir:
            return evaluator
        if (key := (evaluator.name, events)) not in self._writing_to:
            writer = (
                dataclasses.replace(evaluator.writer, workdir=events) if events else NoopWriter()
            )
            self._writing_to[key] = evaluator.replace(writer=writer)
        return self._writing_to[key]


def _add_aup(outcomes: list[Outcome]) -> None:
    """Gives each curve's first evaluator its `aup`, and the best accuracy that this is based on."""
    scored = (
        trade_off.Scored(
            x, x.metrics, x.setup["settings"] | {"data": x.setup["data"]["fingerprint"]}
        )
        for x in outcomes
        if x.sampler
    )
    for curve in trade_off.curves(scored):
        points = [each.metrics for each in curve]
        best = max(map(trade_off.accuracy, points))
        curve[0].key.metrics.update(aup=trade_off.aup(points, best), aup_best_accuracy=best)


def _figures(found: object) -> dict[str, float]:
    """Takes the numbers from what a Kauldron evaluator's `evaluate` returns."""
    if not isinstance(found, kd.train.AuxiliariesState):
        return {}
    computed = found.compute(flatten=True)
    figures = computed.loss_values | computed.metric_values
    return {name: float(x) for name, x in figures.items() if np.ndim(x) == 0}


def _settings_of(evaluator: AnyEvaluator) -> dict[str, str]:
    apart = ("run", "writer", "base_cfg", "ds", "model")
    names = (f.name for f in dataclasses.fields(evaluator) if f.repr and f.name not in apart)
    trainer = evaluator.base_cfg
    shared = {"seed": trainer.seed, "dtype": trainer.model.backbone.dtype}
    return {n: describe(x) for n, x in (shared | {n: getattr(evaluator, n) for n in names}).items()}


def _admit_batches(evaluator: AnyEvaluator) -> str:
    """Checks the dataset of a Kauldron evaluator, and returns text that identifies its batches."""
    ds, name = getattr(evaluator, "ds", None), f"evals.{evaluator.name}"
    if not isinstance(ds, CanvasDataset):
        return digest(jax.tree.leaves(ds)) if isinstance(ds, tuple) else describe(ds)
    if isinstance(evaluator, kd.evals.Evaluator):
        if (ds.training or evaluator.cache) and not evaluator.num_batches:
            raise UserError(f"{name} needs num_batches, to read a training set or to cache.")
        check_divides(ds.batch_size, "eval_ds.batch_size")
        if ds.num_canvases != evaluator.base_cfg.train_ds.num_canvases:
            raise UserError(f"The dataset of {name} and the objective disagree on num_canvases.")
    sizes = (ds.batch_size, ds.prompt_len, ds.canvas_size, digest([np.asarray(ds.rows)]))
    return describe((ds.source.fingerprint, sizes, ds.prompt.template, ds.transforms, ds.seed))
