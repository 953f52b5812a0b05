"""Which records of its files a dataset uses."""

import dataclasses
from collections.abc import Sequence

import numpy as np

from ...common.errors import UserError
from ...common.host_arrays import fixed_sample
from ..store.source import BagzSource, EmptySplitError, Rows
from ..task import Task
from . import survey


@dataclasses.dataclass(frozen=True, kw_only=True)
class Selection:
    """`TokenizedDataset` describes the fields."""

    training: bool
    slice_start: int | None
    slice_stop: int | None
    random_slice: bool | None
    split_files: Sequence[str]
    task: Task

    def __call__(self, source: BagzSource) -> Rows:
        rows = self._split(source)
        if self.is_sample(source):
            chosen: Rows = np.asarray(rows)[fixed_sample(len(rows), self.slice_stop)]
        else:
            chosen = rows[self.slice_start : self.slice_stop]
        if not len(chosen):
            raise UserError(
                f"The slice {self.slice_start}:{self.slice_stop} of {source.name}, which has "
                f"{len(rows)} records, is empty."
            )
        return chosen

    def is_sample(self, source: BagzSource) -> bool:
        if self.training or self.slice_start is not None or self.slice_stop is None:
            return False
        is_split = source.is_split or self.splits(source)
        return is_split if self.random_slice is None else self.random_slice

    def splits(self, source: BagzSource) -> bool:
        return bool(self.split_files) and source.fingerprint in self.split_files

    def _split(self, source: BagzSource) -> Rows:
        if source.is_split or not self.splits(source):
            return range(len(source))
        held_out = survey.held_out(source, range(len(source)), self.task)
        if not len(rows := np.flatnonzero(held_out != self.training)):
            raise EmptySplitError(
                f"{source.name} has too few records to hold out a tenth of them. Name "
                "another file to score with --cfg.eval_ds.bagz_path."
            )
        return rows
