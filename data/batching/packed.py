"""The Kauldron data pipeline for raw text."""

import dataclasses
import functools
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
from etils import enp

from ...common.errors import UserError
from ...common.limits import MAX_INPUT_TOKENS
from ...common.ranges import Count
from ..documents.corpus import Corpus
from ..documents.packing import Packer, blank_batch
from . import survey
from . import transforms as transforms_lib
from .canvases import Batch
from .pipeline import CanvasDataset

_FOR_PAIRS = ("augment", "bucket_prompts", "batch_by_length")


@dataclasses.dataclass(frozen=True, kw_only=True)
class PackedDataset(CanvasDataset):
    """Yields documents packed into full sequences. `documents/packing.py` describes a batch.

    `CanvasDataset` has its other fields. `prompt_len` and `num_canvases` limit only what a sampler
    reads and writes.

    Attributes:
      sequence_len: the tokens in a row. It is a multiple of `canvas_size`.
    """

    sequence_len: Count

    __hash__ = CanvasDataset.__hash__

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.task.is_raw_text:
            raise UserError("A PackedDataset needs task=documents.Documents().")
        if field := next((name for name in _FOR_PAIRS if getattr(self, name)), None):
            raise UserError(f"{field} is for prompts and responses, and not for a PackedDataset.")
        if self.sequence_len > MAX_INPUT_TOKENS:
            raise UserError(
                f"sequence_len is {self.sequence_len:,}, over the limit of {MAX_INPUT_TOKENS:,} "
                "tokens for a model's input."
            )
        if self.sequence_len % self.canvas_size:
            raise UserError(
                f"canvas_size ({self.canvas_size}) must divide sequence_len ({self.sequence_len})."
            )

    @functools.cached_property
    def element_spec(self) -> Any:
        batch = self._transformed(blank_batch(1, self.sequence_len, self.canvas_size), [0])
        return jax.tree.map(
            lambda x: enp.ArraySpec((self.host_batch_size, *x.shape[1:]), x.dtype), batch
        )

    @functools.cached_property
    def lengths(self) -> survey.Lengths:
        """A record has neither a prompt nor an answer, so none is too long."""
        return survey.Lengths(*np.zeros((4, len(self.sliced)), np.int32))

    @property
    def epoch_size(self) -> int:
        return sum(self.batcher.sequences)

    @functools.cached_property
    def batcher(self) -> Packer:  # type: ignore[override]
        tokenizer = self.loaded_tokenizer
        transform = functools.partial(transforms_lib.apply, self.transforms)
        return Packer(
            corpora=[
                Corpus(x, self.selection(x), self.task, tokenizer) for x in self.source.sources
            ],
            weights=getattr(self.source, "weights", ()),
            sequence_len=self.sequence_len,
            canvas_size=self.canvas_size,
            batch_size=self.batch_size,
            start=tokenizer.start,
            eos=tokenizer.eos,
            seed=self.seed,
            transform=transform if self.transforms else None,
        )

    def __len__(self) -> int:
        if self.training:
            raise TypeError("A training dataset has no end.")
        return -(-self.epoch_size // self.batch_size)

    def batches_from(self, other: CanvasDataset, examples: int, size: int) -> list[Batch]:
        if not isinstance(other, PackedDataset):
            raise UserError("cfg.eval_ds is no PackedDataset.")
        sizes: Any = {name: getattr(self, name) for name in ("sequence_len", "canvas_size")}
        packer = dataclasses.replace(other.batcher, **sizes, batch_size=size, seed=0)
        packer.transform = self.batcher.transform
        count = min(examples, sum(packer.sequences))
        return [self.host_shard(packer(i)) for i in range(-(-count // size))]

    def describe(self, steps: int) -> str:
        corpora, drawn = self.batcher.corpora, steps * self.batch_size
        documents = sum(len(each.lengths) for each in corpora)
        tokens = sum(int(each.lengths.sum()) for each in corpora)
        return (
            f"The training set has {tokens:,} tokens in {documents:,} "
            f"{'document' if documents == 1 else 'documents'}. {steps:,} steps of "
            f"{self.batch_size:,} will see {drawn:,} sequences of {self.sequence_len:,} tokens, "
            f"which is {drawn / self.epoch_size:,.2f} epochs."
        )

    def _evaluation_batches(self) -> Iterator[Batch]:
        """The last batch is filled from the next epoch. `Likelihood` scores each token once."""
        return map(self.training_batch, range(len(self)))
