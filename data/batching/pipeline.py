"""The Kauldron data pipeline that every task uses."""

import dataclasses
import functools
import sys
from collections.abc import Generator, Iterable, Iterator, Mapping, Sequence
from typing import Any

import grain
import jax
import numpy as np
from etils import enp, epath
from kauldron import kd

from ...common.errors import UserError
from ...common.ranges import Count, Integer, Seed, Whole, check_fields, check_value
from ..examples import Examples
from ..store import mixture
from ..store.mixture import MixedSource
from ..store.source import BagzSource, scan
from ..task import Task
from ..tokenizing import chat
from ..tokenizing.admission import Admission, Admitted
from ..tokenizing.loading import load_tokenizer
from ..tokenizing.template import Prompt
from ..tokenizing.tokenizer import Tokenizer
from . import transforms as transforms_lib
from .batcher import TrainingBatcher, follow_parent
from .canvases import Batch, Collator, pad

_MIN_SHARED_PREFIX = 16


@dataclasses.dataclass(frozen=True, kw_only=True)
class CanvasDataset(kd.data.Pipeline):
    """Reads Bagz records and yields batches of padded prompts and canvases. Files open lazily.

    Training batch `i` depends only on the seed and `i`, and each process takes its own rows of it.
    A run therefore sees the same global batches with any number of workers or processes.

    Attributes:
      bagz_path: a path that `BagzSource` accepts, or a mixture, `PATH:WEIGHT,PATH:WEIGHT`. For a
        folder, `training` selects the `train` or the `eval` split.
      training: if True, shuffle and repeat. If False, make one ordered pass and pad the last batch.
      batch_size: the global batch size. When sampling, it is the engine's number of slots.
      prompt_len: the longest prompt, in tokens. Prompts over 1,024 are refused in any case, so a
        larger value only adds padding.
      num_canvases, canvas_size: an answer may have up to `num_canvases * canvas_size` tokens.
      slice_start, slice_stop: use only `records[start:stop]`. A mixture slices each dataset.
      prompt_template: the prompt, with `{text}` where a record's input goes. If it is None, the
        input is the user's turn in the tokenizer's chat template.
      system_prompt: the chat template's system turn, if any.
      num_workers: the number of processes that build training batches. With 0, this process does.
      tokenizer: anything that `load_tokenizer` accepts.
      special_tokens: overrides the tokenizer's own, as in `{"bos": None, "mask": "<unused0>"}`.
      task: the `Task` that names the records' features, and checks and augments the examples.
      transforms: `kd.data` or Grain map transforms, applied to each example after padding.
      skip_long: skip and list the records that are too long. By default they raise an error.
      augment: apply the task's augmentation in training.
      bucket_prompts: pad a batch's prompts to a length bucket, not to `prompt_len`.
      batch_by_length: in training, batch examples of similar length together. Each batch gets only
        the prompt width and the number of canvases that it needs.
      default_data: used when there is no `bagz_path`. Its `make()` returns a dataset folder.
    """

    bagz_path: epath.PathLike | None
    training: bool
    batch_size: Count
    prompt_len: Count
    num_canvases: Count
    canvas_size: Count
    slice_start: Integer | None = None
    slice_stop: Integer | None = None
    prompt_template: str | Prompt | None = "{text}"
    system_prompt: str = ""
    num_workers: Whole = 0
    tokenizer: Any = "bytes"
    special_tokens: Mapping[str, Any] | None = None
    task: Task = dataclasses.field(default_factory=Task)
    transforms: transforms_lib.Transforms = ()
    skip_long: bool = False
    augment: bool = False
    bucket_prompts: bool = False
    default_data: Any = None
    batch_by_length: bool = False

    def __post_init__(self) -> None:
        check_fields(self)
        if isinstance(self.seed, int | float | str):  # It may also be a reference to the trainer's.
            check_value("CanvasDataset.seed", self.seed, Seed)
        if not isinstance(self.special_tokens or {}, Mapping):
            raise UserError(f"special_tokens must be a dict, not {self.special_tokens!r}.")
        for name, kind in (("prompt_template", str | Prompt | None), ("system_prompt", str)):
            if not isinstance(getattr(self, name), kind):
                raise UserError(f"{name} must be text, not {getattr(self, name)!r}.")
        transforms_lib.check(self.transforms)

    def __hash__(self) -> int:
        """Lets equal datasets share tokenized examples. It omits fields that may be unhashable."""
        return hash((self.training, self.batch_size))

    @functools.cached_property
    def loaded_tokenizer(self) -> Tokenizer:
        return load_tokenizer(self.tokenizer, self.special_tokens)

    @functools.cached_property
    def prompt(self) -> Prompt:
        if not (given := self.prompt_template):
            return chat.prompt_for(self.loaded_tokenizer, self.system_prompt)
        return given if isinstance(given, Prompt) else Prompt(given)

    @functools.cached_property
    def admission(self) -> Admission:
        return Admission(
            self.loaded_tokenizer,
            self.prompt,
            prompt_len=self.prompt_len,
            answer_len=self.num_canvases * self.canvas_size,
        )

    @property
    def shared_prefix(self) -> tuple[int, ...]:
        """The template's tokens before the input, or () if they are too few to encode only once."""
        tokens = self.admission.prompt_template.shared_prefix
        return tokens if len(tokens) >= _MIN_SHARED_PREFIX else ()

    @functools.cached_property
    def source(self) -> BagzSource | MixedSource:
        if not self.bagz_path and not self.default_data:
            raise UserError(
                "This config has no data of its own. Run `diffcanvas convert FILE --out=DIR` and "
                "pass --cfg.aux.data=DIR."
            )
        path = self.bagz_path or self.default_data.make()
        split = "train" if self.training else "eval"
        if parts := mixture.parse(path):
            return MixedSource(parts, split, slice(self.slice_start, self.slice_stop))
        return BagzSource(path, split)

    @property
    def sliced(self) -> range:
        if isinstance(self.source, MixedSource):
            return range(len(self.source))
        return self.source.sliced(slice(self.slice_start, self.slice_stop))

    @property
    def too_long(self) -> int:
        """The number of records that `skip_long` leaves out."""
        if not self.skip_long:
            return 0
        return len(self.sliced) - len(self._rows) if self.training else self._admitted.too_long

    def scan(self) -> Iterator[Examples]:
        """Yields every record of the slice in order, as chunks of examples."""
        return scan(self.source, self.task, self.sliced)

    def request(self, examples: Examples | Iterable[Examples] | None = None) -> Admitted:
        """Tokenizes and length-checks all of `examples` up front. The default is this dataset."""
        if examples is None:
            return self._admitted
        admitted = self.admission.admit(examples, _report_skip if self.skip_long else None)
        _report_skipped(len(admitted.examples) + admitted.too_long, len(admitted.examples))
        return admitted

    def answer_tokens(self) -> tuple[int, ...]:
        """Returns the tokens that an answer can contain, with stop tokens, or () if unknown."""
        encoded = map(self.admission.plain_template.encode, self.task.answer_samples())
        tokens = {int(token) for sample in encoded for token in sample}
        return tuple(sorted(tokens | set(self.loaded_tokenizer.stop_tokens))) if tokens else ()

    @functools.cached_property
    def element_spec(self) -> Any:
        """A batch's shapes and dtypes. In training, a dummy example avoids loading any data."""
        if not self.training:
            return super().element_spec
        collator = Collator(**self._sizes, eos=0, pad=0)
        batch = self._transformed(collator([np.zeros(1, np.int32)], [np.zeros(0, np.int32)]), [0])
        return jax.tree.map(
            lambda x: enp.ArraySpec((self.host_batch_size, *x.shape[1:]), x.dtype), batch
        )

    def __iter__(self) -> Any:
        self._assert_root_cfg_resolved()
        return self.training_batches(0) if self.training else self._evaluation_batches()

    def __len__(self) -> int:
        if self.training:
            raise TypeError("A training dataset has no end.")
        return -(-len(self._rows) // self.batch_size)

    def training_batch(self, step: int) -> Batch:
        """Builds the batch of one step in this process, without workers."""
        return self._host_shard(self._batcher(step))

    def batches_from(self, other: "CanvasDataset", examples: int, size: int) -> list[Batch]:
        """Draws a fixed sample of `other`'s records, and batches it like this training data."""
        rows: Any = other.sliced
        if other.skip_long:
            rows = np.delete(rows, other.request().left_out)
        if not len(rows):
            raise UserError(f"{other.source.name} has no records")
        draw = {"batch_size": size, "seed": 0, "augment": False, **other._records(rows)}
        batcher = dataclasses.replace(self._batcher, **draw)
        return [self._host_shard(batcher(i)) for i in range(-(-min(examples, len(rows)) // size))]

    def training_batches(self, first_step: int) -> Generator[Batch]:
        batches = grain.MapDataset.range(first_step, 2**62).map(self._batcher)
        stream = batches.to_iter_dataset(grain.ReadOptions(num_threads=0, prefetch_buffer_size=0))
        if self.num_workers:
            options = grain.multiprocessing.MultiprocessingOptions(num_workers=self.num_workers)
            stream = stream.mp_prefetch(options, worker_init_fn=follow_parent)
            # Tokens are small enough for a pipe, and Grain leaks shared memory at every exit.
            by_pipe = grain.experimental.DatasetOptions(min_shm_size=2**62)
            stream = grain.experimental.WithOptionsIterDataset(stream, by_pipe)
        iterator = iter(stream)
        try:
            yield from map(self._host_shard, iterator)
        finally:
            iterator.close()

    @functools.cached_property
    def _admitted(self) -> Admitted:
        return self.request(self.scan())

    @functools.cached_property
    def _batcher(self) -> TrainingBatcher:
        transform = functools.partial(transforms_lib.apply, self.transforms)
        return TrainingBatcher(
            **self._records(self._rows),
            task=self.task,
            admission=self.admission,
            collator=self._collator,
            batch_size=self.batch_size,
            seed=self.seed,
            augment=self.augment,
            transform=transform if self.transforms else None,
        )

    def _records(self, rows: Sequence[int]) -> dict[str, Any]:
        """Returns the `TrainingBatcher` fields that make it draw from `rows`."""
        source = self.source
        parts = source.split(rows) if isinstance(source, MixedSource) else [rows]
        return {"source": source, "parts": parts, "weights": getattr(source, "weights", ())}

    @property
    def _collator(self) -> Collator:
        special = self.loaded_tokenizer.special_ids
        tight = self.batch_by_length and self.training
        return Collator(
            **self._sizes,
            eos=special.eos,
            pad=special.pad,
            bucket_prompts=self.bucket_prompts,
            tight=tight,
            # A transform may change the prompts, so they may no longer share the prefix.
            shared_prefix=self.shared_prefix if tight and not self.transforms else (),
        )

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
    def _sizes(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in ("prompt_len", "num_canvases", "canvas_size")}

    def _transformed(self, batch: Batch, seed: Sequence[int]) -> Batch:
        return transforms_lib.apply(self.transforms, batch, seed) if self.transforms else batch

    def _host_shard(self, batch: Batch | UserError) -> Batch:
        if isinstance(batch, UserError):
            raise batch
        size = len(jax.tree.leaves(batch)[0]) // jax.process_count()
        start = jax.process_index() * size
        return jax.tree.map(lambda rows: rows[start : start + size], batch)

    def _evaluation_batches(self) -> Iterator[Batch]:
        whole, collator = self.request(), self._collator
        for start in range(0, len(whole.examples), self.batch_size):
            part = whole.take(range(len(whole.examples))[start : start + self.batch_size])
            batch = collator(part.prompts, part.answers)
            bare = (self.admission.plain_template.encode_all(part.examples.inputs), part.answers)
            widths = (self.prompt_len, self.admission.answer_limit)
            for name, rows, width in zip(self.task.features, bare, widths, strict=True):
                batch[f"{name}_tokens"], real = pad(rows, width, collator.pad)
                batch[f"{name}_tokens_length"] = real.sum(1, dtype=np.int32)
            batch["example_mask"] = np.ones(len(part.examples), bool)
            batch = self._transformed(batch, [self.seed, start])
            yield self._host_shard(jax.tree.map(self._pad_to_batch_size, batch))

    def _pad_to_batch_size(self, rows: np.ndarray) -> np.ndarray:
        """Appends rows of zeros. Their zero masks and lengths mark them as empty."""
        return np.pad(rows, [(0, self.batch_size - len(rows))] + [(0, 0)] * (rows.ndim - 1))


def _report_skip(message: str) -> None:
    print(f"Skipped {message.partition(' Input is refused')[0]}", file=sys.stderr)


def _report_skipped(total: int, kept: int) -> None:
    if not kept:
        raise UserError(f"All {total} records are too long.")
    if kept < total:
        print(f"Skipped {total - kept} of {total} records as too long.", file=sys.stderr)
