"""The evaluator for raw text: how many nats the model needs for each byte of it."""

import dataclasses
import itertools
import math
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import jax
import numpy as np
from kauldron import kd
from kauldron.utils import config_util

from ..common.errors import UserError
from ..common.host_arrays import digest
from ..common.limits import MAX_INPUT_TOKENS
from ..common.ranges import Count, Integer, check_value
from ..common.shapes import Int
from ..common.trees import describe
from ..data.batching.pipeline import CanvasDataset
from ..data.documents import parts
from ..data.examples import Examples
from ..data.store.source import Rows, scan
from ..model.backbone import Params
from ..model.likelihood import Likelihoods, Span
from ..model.likelihood.spans import BOUND, EXACT
from .evaluator import AtEnd
from .predictor import likelihoods_of

_RANGES = {"window": Count, "max_bytes": Count | None, "seed": Integer}


class Text(NamedTuple):
    """Admitted text."""

    windows: list[Span]
    bytes: int
    keys: Int[np.ndarray, "records"]  # As `Task.prompt_keys` gives them.
    records: int  # How many records there were to choose from.

    @property
    def fingerprint(self) -> str:
        return digest(span.tokens for span in self.windows)


class Likelihood(kd.evals.EvaluatorBase):
    """Scores every token of some documents once, by the encoder and by the denoiser's bound.

    A document is cut into windows. Each follows the start token, as a sequence does in training.

    Attributes:
      ds: has the documents. The default is the trainer's `eval_ds`.
      window: the most tokens that are scored together.
      draws: the noisy copies of each canvas. The standard error falls with their square root.
      max_bytes: of a larger dataset, score a fixed random sample of records with so many bytes.
        None scores all. A file from `--examples` is always scored whole.
      dtype: the type of the arithmetic, in place of the backbone's.
    """

    ds: CanvasDataset = config_util.ROOT_CFG_REF.eval_ds
    run: kd.evals.RunStrategy = AtEnd()
    window: int = MAX_INPUT_TOKENS
    draws: int = 4
    max_bytes: int | None = 500_000
    dtype: str | None = None
    seed: int = config_util.ROOT_CFG_REF.seed

    def evaluate(self, state: kd.train.TrainState, step: int) -> dict[str, float]:
        """Kauldron's entry point. It scores the dataset, and logs the figures."""
        with jax.transfer_guard("allow"):
            params = self.base_cfg.model.weights(state.params, state.collections)
            metrics = self.measure(params, self.admit())
        self.log(step, metrics)
        return metrics

    def admit(self, examples: Iterable[Examples] | None = None) -> Text:
        """Tokenizes a user's documents, or else the dataset's."""
        for field, allowed in _RANGES.items():
            check_value(f"evals.{self.name}.{field}", getattr(self, field), allowed)
        if not (isinstance(self.ds, CanvasDataset) and self.ds.task.is_raw_text):
            raise UserError(f"{self.name} needs a dataset of documents, as in configs/pretrain.py.")
        if self.window > (limit := self.ds.admission.prompt_limit):
            raise UserError(f"evals.{self.name}.window is over the limit of {limit:,} tokens.")
        self._likelihoods({}).kind(None, self.draws)
        ds, tokenizer = self.ds, self.ds.loaded_tokenizer
        if examples is None:
            rows = self._sample()
            chunks = list(parts.with_gaps(scan(ds.source, ds.task, rows), rows))
        else:
            chunks = list(examples)
        windows = [
            Span(np.r_[tokenizer.start, tokens[i : i + self.window]].astype(np.int32), 1)
            for tokens in _documents(parts.tokenized(chunks, tokenizer))
            for i in range(0, len(tokens), self.window)
        ]
        if not windows:
            raise UserError(f"{self.name} has no text to score.")
        size = sum(len(text.encode()) for chunk in chunks for text in chunk.inputs)
        keys = np.concatenate(list(map(ds.task.prompt_keys, chunks)))
        return Text(windows, size, keys, len(ds.sliced) if examples is None else len(keys))

    def measure(
        self, params: Params, text: Text, trained: Int[np.ndarray, "records"] | None = None
    ) -> dict[str, float]:
        """`trained` has the keys of the records that the weights were trained on, if known."""
        likelihoods, metrics = self._likelihoods(params), dict[str, float]()
        tokens = sum(len(span.targets) for span in text.windows)
        for kind in likelihoods.kinds:
            options = {"draws": self.draws, "seed": self.seed}
            found = likelihoods.of(text.windows, kind, greedy=False, **options)
            nats, suffix = -math.fsum(found), {EXACT: "", BOUND: "_bound"}[kind]
            metrics[f"nats_per_byte{suffix}"] = nats / text.bytes
            if kind == BOUND:
                error = math.hypot(*(each.standard_error for each in found))
                metrics["nats_per_byte_bound_stderr"] = error / text.bytes
            metrics[f"token_perplexity{suffix}"] = math.exp(min(nats / tokens, 700))
        metrics |= {"bytes": text.bytes, "tokens": tokens}
        if len(text.keys) < text.records:
            metrics["share_of_records"] = len(text.keys) / text.records
        if trained is not None:
            metrics["trained_on"] = int(np.isin(text.keys, trained).sum())
        return metrics

    def settings(self) -> dict[str, str]:
        """Returns, as text, every setting that its figures depend on."""
        own = {name: getattr(self, name) for name in ("window", "draws", "seed")}
        own |= {"canvas_size": self.ds.canvas_size}
        own |= {"dtype": self.dtype or self.base_cfg.model.backbone.dtype}
        return {name: describe(value) for name, value in own.items()}

    def log(self, step: int, metrics: dict[str, float]) -> None:
        self.writer.write_scalars(step, {f"metrics/{k}": v for k, v in metrics.items()})
        self.writer.flush()

    def _likelihoods(self, params: Params) -> Likelihoods:
        backbone = self.base_cfg.model.backbone
        backbone = dataclasses.replace(backbone, dtype=self.dtype) if self.dtype else backbone
        return likelihoods_of(self.base_cfg, backbone, lambda: params, self.ds.canvas_size)

    def _sample(self) -> Rows:
        """Takes records in a fixed random order, until they have `max_bytes`."""
        ds = self.ds
        order = np.asarray(ds.sliced)[np.random.RandomState(0).permutation(len(ds.sliced))]
        sizes = (len(x.encode()) for chunk in scan(ds.source, ds.task, order) for x in chunk.inputs)
        totals = itertools.accumulate(sizes, initial=0)
        count = sum(1 for _ in itertools.takewhile((self.max_bytes or 2**63).__gt__, totals))
        return np.sort(order[:count])


def _documents(
    records: Iterable[tuple[bool, Int[np.ndarray, "length"]]],
) -> Iterator[Int[np.ndarray, "length"]]:
    held: list[np.ndarray] = []
    for is_first, tokens in records:
        if is_first and held:
            yield np.concatenate(held)
            held = []
        held.append(tokens)
    if held:
        yield np.concatenate(held)
