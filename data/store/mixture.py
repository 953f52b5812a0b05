"""Weighted mixtures of datasets."""

import bisect
import itertools
import os
import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from ...common.errors import UserError
from ...common.host_arrays import digest
from .source import BagzSource, EmptySplitError, Rows


class Part(NamedTuple):
    path: str  # Any path that `BagzSource` accepts.
    weight: str  # As the user typed it. It sets the sampling share, whatever the dataset's size.


def parse(name: Any) -> list[Part]:
    """Parses `PATH:WEIGHT,PATH:WEIGHT`. Returns [] if `name` is a single dataset."""
    if not re.search(r":[^/]*,|,.*:[^/]*$", name := str(name)) or os.path.exists(name):
        return []
    parts = []
    for text in name.split(","):
        path, _, weight = text.strip().rpartition(":")
        if not (path and re.fullmatch(r"\d+\.?\d*|\.\d+", weight) and float(weight)):
            raise UserError(
                f"{text!r} in the mixture {name} is not PATH:WEIGHT, with a weight over 0."
            )
        parts.append(Part(path, weight))
    return parts


class MixedSource:
    """Concatenates the records of several datasets. `choose` selects those of each one."""

    def __init__(
        self, mixture: Sequence[Part], split: str, choose: Callable[[BagzSource], Rows]
    ) -> None:
        sources = self.sources = list[BagzSource]()
        self.weights: list[float] = []
        for path, weight in mixture:
            try:
                sources.append(BagzSource(path, split))
                self.weights.append(float(weight))
            except EmptySplitError:
                if split == "train":
                    raise
        if not sources:
            raise EmptySplitError(f"No dataset of the mixture has an {split} split.")
        self.name = " + ".join(source.name for source in sources)
        self.paths = [path for source in sources for path in source.paths]
        self._parts = [(source, choose(source)) for source in sources]
        self._starts = [0, *itertools.accumulate(len(rows) for _, rows in self._parts)]

    def __len__(self) -> int:
        return self._starts[-1]

    def __getitem__(self, index: int) -> bytes:
        source, row = self._place(index)
        return source[row]

    def where(self, index: int) -> str:
        source, row = self._place(index)
        return source.where(row)

    @property
    def fingerprint(self) -> str:
        """The fingerprint and weight of each dataset."""
        parts = zip(self._parts, self.weights, strict=True)
        return ",".join(f"{source.fingerprint}:{weight:g}" for (source, _), weight in parts)

    @property
    def content(self) -> object:
        return [[source.content, digest([np.asarray(rows)])] for source, rows in self._parts]

    def split(self, rows: Rows) -> list[Rows]:
        """Splits sorted record indices into one sequence for each dataset."""
        edges = [bisect.bisect_left(rows, start) for start in self._starts]
        for (source, _), (start, stop) in zip(self._parts, itertools.pairwise(edges), strict=True):
            if start == stop:
                raise UserError(f"All records of {source.name} are too long.")
        return [rows[start:stop] for start, stop in itertools.pairwise(edges)]

    def _place(self, index: int) -> tuple[BagzSource, int]:
        part = bisect.bisect_right(self._starts, index) - 1
        source, rows = self._parts[part]
        return source, int(rows[index - self._starts[part]])


def interleave(weights: Sequence[float]) -> Any:
    """Maps each position in the training stream to (dataset, position in that dataset's stream)."""
    import grain

    def turns(part: int) -> Any:
        return grain.MapDataset.range(2**40).map(lambda count: (part, count))

    return grain.MapDataset.mix(list(map(turns, range(len(weights)))), list(weights))
