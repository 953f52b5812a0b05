"""The Kauldron dataset of every task."""

import dataclasses
import functools
import sys
import time
from collections.abc import Iterator, Sequence
from typing import Any

import grain
import jax
import numpy as np
import orbax.checkpoint as ocp
from etils import enp, epath
from kauldron import kd
from kauldron.data import iterators

from ..common.errors import UserError
from .batcher import TrainingBatcher, follow_parent, read_examples
from .canvases import Batch, batch_shapes, make_batch, pad
from .source import BagzSource
from .task import Examples, Task, concatenate
from .tokenizing.admission import Admission, Admitted
from .tokenizing.tokenizers import Tokenizer, load_tokenizer

_SCAN_CHUNK = 1024


@dataclasses.dataclass
class Progress:
    """The real tokens that this process has trained on, and its seconds spent waiting for them."""

    tokens: int = 0
    waited: float = 0.0


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class CanvasDataset(kd.data.Pipeline):
    """Bagz records as padded canvases. Nothing is opened until it is needed.

    Training batch `i` depends on the seed and `i` alone, and each process takes its rows of it. So
    a run sees the same global batches with any number of workers or processes.

    Attributes:
      bagz_path: see `BagzSource`. A folder gives its `train` or `eval` split, by `training`.
      training: shuffle and repeat. Otherwise, one pass in order, whose last batch is padded.
      tokenizer: see `load_tokenizer`.
      skip_long: leave out records that are too long, and list them, rather than stop.
      augment: apply the task's augmentation in training.
      bucket_prompts: pad a training batch's prompts to a length bucket, not to `prompt_len`.
      default_data: has a `make()` that returns a folder, for when there is no `bagz_path`.
    """

    bagz_path: epath.PathLike | None
    training: bool
    batch_size: int
    prompt_len: int
    num_canvases: int
    canvas_size: int
    slice_start: int | None = None
    slice_stop: int | None = None
    prompt_template: str = "{text}"
    num_workers: int = 0
    tokenizer: Any = "bytes"
    task: Task = dataclasses.field(default_factory=Task)
    skip_long: bool = False
    augment: bool = False
    bucket_prompts: bool = False
    default_data: Any = None

    def __post_init__(self) -> None:
        for name in ("batch_size", "prompt_len", "num_canvases", "canvas_size"):
            if getattr(self, name) < 1:
                raise UserError(f"{name} must be at least 1, not {getattr(self, name)}.")

    @functools.cached_property
    def progress(self) -> Progress:
        return Progress()

    @functools.cached_property
    def loaded_tokenizer(self) -> Tokenizer:
        return load_tokenizer(self.tokenizer)

    @functools.cached_property
    def admission(self) -> Admission:
        return Admission(
            self.loaded_tokenizer,
            self.prompt_template,
            prompt_len=self.prompt_len,
            answer_len=self.num_canvases * self.canvas_size,
        )

    @functools.cached_property
    def source(self) -> BagzSource:
        if not self.bagz_path and not self.default_data:
            raise UserError(
                "This config has no data of its own. Run `diffcanvas convert FILE --out=DIR` and "
                "pass --cfg.aux.data=DIR."
            )
        path = self.bagz_path or self.default_data.make()
        return BagzSource(path, "train" if self.training else "eval")

    @property
    def sliced(self) -> range:
        if not (rows := range(len(self.source))[self.slice_start : self.slice_stop]):
            raise UserError(
                f"The slice {self.slice_start}:{self.slice_stop} of {self.source.name}, which has "
                f"{len(self.source)} records, is empty."
            )
        return rows

    def scan(self) -> Iterator[Examples]:
        """Every record of the slice, in order and in chunks."""
        rows = self.sliced
        for start in range(0, len(rows), _SCAN_CHUNK):
            yield read_examples(self.source, self.task, rows[start : start + _SCAN_CHUNK])

    def request(self, examples: Examples | None = None) -> Admitted:
        """Admits all of `examples`, or of this dataset, before any of it can run."""
        examples = concatenate(list(self.scan())) if examples is None else examples
        admitted = self.admission.admit(examples, _report_skip if self.skip_long else None)
        _report_skipped(len(examples), len(admitted.examples))
        return admitted

    def answer_tokens(self) -> tuple[int, ...]:
        """Those that an answer can contain, with the stop tokens, if the task lists them."""
        encoded = map(self.admission.plain_template.encode, self.task.answer_samples())
        tokens = {int(token) for sample in encoded for token in sample}
        return tuple(sorted(tokens | set(self.loaded_tokenizer.stop_tokens))) if tokens else ()

    @functools.cached_property
    def element_spec(self) -> dict[str, enp.ArraySpec]:
        if not self.training:
            return super().element_spec
        shapes = batch_shapes(self.host_batch_size, **self._shape)
        return {name: enp.ArraySpec(*spec) for name, spec in shapes.items()}

    def __iter__(self) -> Any:
        self._assert_root_cfg_resolved()
        return TrainingIterator(source=self) if self.training else self._evaluation_batches()

    def __len__(self) -> int:
        if self.training:
            raise TypeError("A training dataset has no end.")
        return -(-len(self._rows) // self.batch_size)

    def training_batches(self, first_step: int) -> Iterator[Batch]:
        batcher = TrainingBatcher(
            source=self.source,
            task=self.task,
            admission=self.admission,
            rows=self._rows,
            shape=self._shape | {"eos": self.loaded_tokenizer.eos},
            batch_size=self.batch_size,
            seed=self.seed,
            augment=self.augment,
            bucket_prompts=self.bucket_prompts,
        )
        batches = grain.MapDataset.range(first_step, 2**62).map(batcher)
        stream = batches.to_iter_dataset(grain.ReadOptions(num_threads=0, prefetch_buffer_size=0))
        if self.num_workers:
            options = grain.multiprocessing.MultiprocessingOptions(num_workers=self.num_workers)
            stream = stream.mp_prefetch(options, worker_init_fn=follow_parent)
        iterator = iter(stream)
        try:
            for batch in iterator:
                if isinstance(batch, UserError):
                    raise batch
                yield self._own_rows(batch)
        finally:
            iterator.close()

    @functools.cached_property
    def _rows(self) -> Sequence[int]:
        if not self.skip_long:
            return self.sliced
        fits = []
        for chunk in self.scan():
            refused = self.admission.refusals(self.admission.encode(chunk))
            for error in refused.values():
                _report_skip(str(error))
            fits.append(~np.isin(np.arange(len(chunk)), list(refused)))
        rows: Any = self.sliced.start + np.flatnonzero(np.concatenate(fits))
        _report_skipped(len(self.sliced), len(rows))
        return rows

    @property
    def _shape(self) -> dict[str, int]:
        return {name: getattr(self, name) for name in ("prompt_len", "num_canvases", "canvas_size")}

    def _own_rows(self, batch: Batch) -> Batch:
        start = jax.process_index() * self.host_batch_size
        return {name: rows[start : start + self.host_batch_size] for name, rows in batch.items()}

    def _evaluation_batches(self) -> Iterator[Batch]:
        whole = self.request()
        input_name, answer_name = self.task.features
        for start in range(0, len(whole.examples), self.batch_size):
            rows = range(len(whole.examples))[start : start + self.batch_size]
            part = whole.take(rows)
            batch = make_batch(part, **self._shape, eos=self.loaded_tokenizer.eos)
            inputs = [self.admission.plain_template.encode(text) for text in part.examples.inputs]
            batch[f"{input_name}_tokens"] = pad(inputs, self.prompt_len)[0]
            batch[f"{answer_name}_tokens"] = pad(part.answers, self.admission.answer_limit)[0]
            batch["example_mask"] = np.ones(len(rows), bool)
            filler = [(0, self.batch_size - len(rows))]
            yield self._own_rows(
                {name: np.pad(x, filler + [(0, 0)] * (x.ndim - 1)) for name, x in batch.items()}
            )


def _report_skip(message: str) -> None:
    print(f"Skipped {message.partition(' Input is refused')[0]}", file=sys.stderr)


def _report_skipped(total: int, kept: int) -> None:
    if not kept:
        raise UserError(f"All {total} records are too long.")
    if kept < total:
        print(f"Skipped {total - kept} of {total} records as too long.", file=sys.stderr)


@dataclasses.dataclass(frozen=True, kw_only=True)
class TrainingIterator(iterators.Iterator):
    """Its checkpoint is one number. Grain's own would tie a run to its number of workers."""

    source: CanvasDataset
    position: dict[str, int] = dataclasses.field(default_factory=lambda: {"step": 0})

    def __next__(self) -> Batch:
        progress, began = self.source.progress, time.perf_counter()
        batch = next(self._batches)
        self.position["step"] += 1
        progress.tokens += int(np.count_nonzero(batch["prompt"]) + batch["canvas_mask"].sum())
        progress.waited += time.perf_counter() - began
        return batch

    @functools.cached_property
    def _batches(self) -> Iterator[Batch]:
        return self.source.training_batches(self.position["step"])

    def __kd_ocp_handlers__(self) -> ocp.CheckpointHandler:
        return ocp.JsonCheckpointHandler()

    def __kd_ocp_save_args__(self) -> ocp.args.CheckpointArgs:
        return ocp.args.JsonSave(dict(self.position))

    def __kd_ocp_restore_args__(self) -> ocp.args.CheckpointArgs:
        return ocp.args.JsonRestore()

    def __kd_ocp_restore_post__(self, value: dict[str, int]) -> "TrainingIterator":
        return TrainingIterator(source=self.source, position=value)
