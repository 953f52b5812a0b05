"""The Kauldron data pipeline that every task uses."""

import dataclasses
import functools
from collections.abc import Generator, Iterator, Sequence
from typing import Any

import grain
import jax
import numpy as np
from etils import enp
from kauldron import kd

from ...common.errors import UserError
from ...common.host_arrays import fixed_sample
from ...common.ranges import Seed, Whole, check_value
from ..store.mixture import MixedSource
from ..store.source import BagzSource, Rows, read_examples
from ..tokenizing.template import Prompt, Template
from . import shapes, survey
from . import transforms as transforms_lib
from .batcher import TrainingBatcher, follow_parent
from .canvases import Batch, Collator, pad
from .tokenized import TokenizedDataset

_SAMPLE_SHAPES = 2  # A few batches are not worth more compilations.


@dataclasses.dataclass(frozen=True, kw_only=True)
class CanvasDataset(TokenizedDataset, kd.data.Pipeline):
    """Yields batches of padded prompts and canvases. `TokenizedDataset` has its other fields.

    Training batch `i` depends only on the seed and `i`, and each process takes its own rows of it.
    A run therefore sees the same global batches with any number of workers or processes.

    Attributes:
      num_workers: the number of processes that build training batches. With 0, this process does.
      transforms: `kd.data` or Grain map transforms, applied to each example after padding.
      augment: apply the task's augmentation in training.
      bucket_prompts: pad a batch's prompts to a length bucket, not to `prompt_len`.
      batch_by_length: in training, batch examples of similar length together, in at most eight
        shapes that are chosen for the data.
    """

    num_workers: Whole = 0
    transforms: transforms_lib.Transforms = ()
    augment: bool = False
    bucket_prompts: bool = False
    batch_by_length: bool = False

    __hash__ = TokenizedDataset.__hash__

    def __post_init__(self) -> None:
        super().__post_init__()
        if isinstance(self.seed, int | float | str):  # It may also be a reference to the trainer's.
            check_value("CanvasDataset.seed", self.seed, Seed)
        transforms_lib.check(self.transforms)

    @functools.cached_property
    def element_spec(self) -> Any:
        """A batch's shapes and dtypes. In training, a dummy example avoids loading any data."""
        if not self.training:
            return super().element_spec
        sizes = {"prompt_len": self.prompt_len, "canvas_size": self.canvas_size}
        collator = Collator(**sizes, num_canvases=self.num_canvases or 1, eos=0, pad=0)  # type: ignore[arg-type]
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
        return -(-len(self.rows) // self.batch_size)

    @property
    def epoch_size(self) -> int:
        """How many rows of batches make one pass over the data."""
        return int(self.fits.sum()) if self.skip_long else len(self.sliced)

    def describe(self, steps: int) -> str:
        """Says how much data so many training steps will see."""
        lengths, records = self.lengths.take(self.fits), len(self.rows)
        drawn, tokens = steps * self.batch_size, np.zeros(len(self.source), np.int32)
        tokens[self.rows] = lengths.prompts + lengths.answers + 1
        means = [tokens[part].mean() for part in self.batcher.parts]
        seen = drawn * np.average(means, weights=self.batcher.weights or None)
        return (
            f"The training set has {records:,} records and {tokens.sum():,} tokens. {steps:,} "
            f"steps of {self.batch_size:,} will see {drawn:,} records and about {seen:,.0f} "
            f"tokens, which is {drawn / records:,.2f} epochs."
        )

    def training_batch(self, step: int) -> Batch:
        """Builds the batch of one step in this process, without workers."""
        return self.host_shard(self.batcher(step))

    def widest_batch(self) -> Batch:
        """Returns a batch in the largest of the shapes that `batch_by_length` chose."""
        collator = self.batcher.collator
        collator = dataclasses.replace(collator, shapes=collator.shapes[-1:])
        return self.host_shard(dataclasses.replace(self.batcher, collator=collator)(0))

    def batches_from(self, other: "CanvasDataset", examples: int, size: int) -> list[Batch]:
        """Batches a fixed random sample of `other`'s records like this training data.

        The sample leaves out the records that such a batch cannot hold.
        """
        lengths = survey.lengths(other.source, other.sliced, self.task, self.admission)
        fitting = np.flatnonzero(~self.admission.too_long(lengths.prompts, lengths.answers))
        if not len(fitting):
            raise UserError(f"All records of {other.source.name} are too long.")
        sample = fitting[fixed_sample(len(fitting), -(-examples // size) * size)]
        batcher = self._batcher_of(
            other.source, np.asarray(other.sliced)[sample], lengths.take(sample), _SAMPLE_SHAPES
        )
        batcher = dataclasses.replace(batcher, batch_size=size, seed=0, augment=False)
        return [self.host_shard(batcher(i)) for i in range(-(-len(sample) // size))]

    def training_batches(self, first_step: int) -> Generator[Batch]:
        batches = grain.MapDataset.range(first_step, 2**62).map(self.batcher)
        stream = batches.to_iter_dataset(grain.ReadOptions(num_threads=0, prefetch_buffer_size=0))
        if self.num_workers:
            options = grain.multiprocessing.MultiprocessingOptions(num_workers=self.num_workers)
            stream = stream.mp_prefetch(options, worker_init_fn=follow_parent)
            # Tokens are small enough for a pipe, and Grain leaks shared memory at every exit.
            by_pipe = grain.experimental.DatasetOptions(min_shm_size=2**62)
            stream = grain.experimental.WithOptionsIterDataset(stream, by_pipe)
        iterator = iter(stream)
        try:
            yield from map(self.host_shard, iterator)
        finally:
            iterator.close()

    @functools.cached_property
    def batcher(self) -> TrainingBatcher:
        source, rows, lengths = self.source, self.rows, self.lengths.take(self.fits)
        # An augmented example may outgrow every chosen shape, and then needs one of its own.
        most = shapes.MAX_SHAPES - 1 if self.augment else shapes.MAX_SHAPES
        batcher = self._batcher_of(source, rows, lengths, most)
        if isinstance(source, MixedSource):
            return dataclasses.replace(batcher, parts=source.split(rows), weights=source.weights)
        return batcher

    def _batcher_of(
        self, source: BagzSource | MixedSource, rows: Rows, lengths: survey.Lengths, most: int
    ) -> TrainingBatcher:
        """`most` limits the number of shapes."""
        collator, shape_of = self._collator(lengths), None
        if self.batch_by_length:
            # A transform or an augmentation may change the prompts.
            shares = lengths.shared.all() and not (self.transforms or self.augment)
            shared = len(self.shared_prefix) if shares else 0
            needs = shapes.Shape.of(*lengths[:2], self.canvas_size, collator.num_canvases)
            shape_of = np.zeros(len(source), np.uint8)
            chosen, shape_of[rows] = shapes.choose(needs, self.canvas_size, shared, most)
            collator = dataclasses.replace(
                collator, shapes=chosen, packs=not self.transforms, shared_prefix=shared
            )
        transform = functools.partial(transforms_lib.apply, self.transforms)
        return TrainingBatcher(
            source=source,
            parts=[rows],
            weights=(),
            task=self.task,
            admission=self.admission,
            collator=collator,
            shape_of=shape_of,
            batch_size=self.batch_size,
            seed=self.seed,
            augment=self.augment,
            transform=transform if self.transforms else None,
        )

    def _collator(self, lengths: survey.Lengths) -> Collator:
        longest = int(lengths.answers.max())
        return Collator(
            prompt_len=self.prompt_len,
            num_canvases=self.num_canvases or shapes.canvases_for(longest, self.canvas_size),
            canvas_size=self.canvas_size,
            eos=self.admission.replies.end,
            pad=self.loaded_tokenizer.pad,
            bucket_prompts=self.bucket_prompts,
        )

    def _transformed(self, batch: Batch, seed: Sequence[int]) -> Batch:
        return transforms_lib.apply(self.transforms, batch, seed) if self.transforms else batch

    def host_shard(self, batch: Batch | UserError) -> Batch:
        """Takes this process's rows of a global batch."""
        if isinstance(batch, UserError):
            raise batch
        size = len(jax.tree.leaves(batch)[0]) // jax.process_count()
        start = jax.process_index() * size
        return jax.tree.map(lambda rows: rows[start : start + size], batch)

    def _evaluation_batches(self) -> Iterator[Batch]:
        collator = self._collator(self.lengths.take(self.fits))
        plain = Template(self.loaded_tokenizer, Prompt("{text}", bos=False))
        for start in range(0, len(self.rows), self.batch_size):
            indices = self.rows[start : start + self.batch_size]
            part = self.admission.admit(read_examples(self.source, self.task, indices))
            batch = collator(part.prompts, part.answers)
            bare = (plain.encode_all(part.examples.inputs), part.answers)
            widths = (self.prompt_len, collator.num_canvases * self.canvas_size)
            for name, rows, width in zip(self.task.features, bare, widths, strict=True):
                batch[f"{name}_tokens"], real = pad(rows, width, collator.pad)
                batch[f"{name}_tokens_length"] = real.sum(1, dtype=np.int32)
            batch["example_mask"] = np.ones(len(part.examples), bool)
            batch = self._transformed(batch, [self.seed, start])
            yield self.host_shard(jax.tree.map(self._pad_to_batch_size, batch))

    def _pad_to_batch_size(self, rows: np.ndarray) -> np.ndarray:
        """Appends rows of zeros. Their zero masks and lengths mark them as empty."""
        return np.pad(rows, [(0, self.batch_size - len(rows))] + [(0, 0)] * (rows.ndim - 1))
