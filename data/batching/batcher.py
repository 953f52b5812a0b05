"""Builds training batches from records.

Data workers run only this module. They import Kauldron only if there are transforms.
"""

import dataclasses
import functools
import multiprocessing
import os
import signal
import threading
from collections.abc import Callable, Sequence

import numpy as np

from ...common.errors import UserError
from ...common.shapes import Int
from ..examples import Examples
from ..store.mixture import interleave
from ..store.source import Rows, Source, read_examples
from ..task import Task
from ..tokenizing.admission import Admission
from .canvases import Batch, Collator

type Texts = Sequence[Int[np.ndarray, "length"]]

_GROUPED_BATCHES = 1024
_FEW_BATCHES = 64  # So few leave no long gap. Stored runs resume in their plain shuffle's order.
_GOLDEN_RATIO = (1 + 5**0.5) / 2


@dataclasses.dataclass(kw_only=True, eq=False)
class TrainingBatcher:
    """Maps a training step to its global batch.

    `parts` holds the record indices to draw from, with one sequence for each dataset of a mixture.
    If `shape_of` gives the index of each record's shape, a batch's records mostly have the same.
    """

    source: Source
    task: Task
    admission: Admission
    parts: Sequence[Rows]
    weights: Sequence[float]
    collator: Collator
    shape_of: Int[np.ndarray, "records"] | None
    batch_size: int
    seed: int
    augment: bool
    transform: Callable[[Batch, Sequence[int]], Batch] | None  # Takes a batch and a seed.

    # These caches never change a result. With `init=False`, `dataclasses.replace` resets them.
    _epoch_orders: dict[int, tuple[int, Int[np.ndarray, "count"]]] = dataclasses.field(
        default_factory=dict, init=False, repr=False
    )  # For each dataset: its current epoch, and that epoch's permutation.
    _window: tuple[int, list[list[int]]] | None = dataclasses.field(
        default=None, init=False, repr=False
    )  # The first step of the latest window of grouped batches, and their record indices.

    def __call__(self, step: int) -> Batch | UserError:
        """Returns a `UserError` rather than raising it, as Grain would wrap it in a traceback."""
        try:
            admitted = self.admission.admit(self.examples(step))
            return self.collate(admitted.prompts, admitted.answers, step)
        except UserError as error:
            return error

    def examples(self, step: int) -> Examples:
        examples = read_examples(self.source, self.task, self._indices(step))
        if self.augment:
            rng = np.random.default_rng([self.seed, step])
            earlier, examples = examples.earlier, self.task.augment(examples, rng)
            if earlier and not examples.earlier:  # The task may ignore earlier turns.
                examples = dataclasses.replace(examples, earlier=earlier)
        return examples

    def collate(self, prompts: Texts, answers: Texts, step: int) -> Batch:
        batch = self.collator(prompts, answers)
        return self.transform(batch, [self.seed, step, 1]) if self.transform else batch

    def _indices(self, step: int) -> list[int]:
        if self.shape_of is None:
            return self._shuffled(step, 1)
        # Records are regrouped within a window of steps. No window reaches into the next epoch.
        records, size = sum(map(len, self.parts)), self.batch_size
        epoch = step * size // records
        start, stop = (-(-each * records // size) for each in (epoch, epoch + 1))
        first = step - (step - start) % _GROUPED_BATCHES
        if (window := self._window) is None or window[0] != first:
            indices = np.array(self._shuffled(first, min(_GROUPED_BATCHES, stop - first)))
            grouped = indices[self.shape_of[indices].argsort(stable=True)].reshape(-1, size)
            rng = np.random.default_rng([self.seed, first, 2])
            window = self._window = first, grouped[even_order(len(grouped), rng)].tolist()
        return window[1][step - first]

    def _shuffled(self, step: int, batches: int) -> list[int]:
        positions = range(step * self.batch_size, (step + batches) * self.batch_size)
        if len(self.parts) == 1:
            return [self._record(0, position) for position in positions]
        return [self._record(*self._mixture_schedule[position]) for position in positions]

    def _record(self, part: int, position: int) -> int:
        """Returns the record at a position in one dataset's stream. Each has its own epochs."""
        rows = self.parts[part]
        epoch, offset = divmod(position, len(rows))
        if part not in self._epoch_orders or self._epoch_orders[part][0] != epoch:
            self._epoch_orders[part] = epoch, epoch_order(len(rows), self.seed, epoch, part)
        return int(rows[self._epoch_orders[part][1].item(offset)])

    @functools.cached_property
    def _mixture_schedule(self) -> Sequence[tuple[int, int]]:
        return interleave(self.weights)


def epoch_order(count: int, seed: int, epoch: int, part: int = 0) -> Int[np.ndarray, "count"]:
    """Returns an epoch's permutation. Grain's shuffle would add about 50% to a record's cost."""
    entropy = [seed, epoch, count, part] if part else [seed, epoch, count]
    return np.random.default_rng(entropy).permutation(count)


def even_order(count: int, rng: np.random.Generator) -> Int[np.ndarray, "count"]:
    """Returns a permutation that spreads every run of neighbouring indices evenly.

    Records of one length are often of one kind. A plain shuffle of batches that are sorted by
    length would show the model some kinds in bursts, and others not at all for many steps.
    Multiples of the golden ratio, modulo 1, leave no such gaps.
    """
    if count <= _FEW_BATCHES:
        return rng.permutation(count)
    return np.argsort((rng.random() + _GOLDEN_RATIO * np.arange(count)) % 1)


def follow_parent(worker: int, workers: int) -> None:
    """Makes a worker exit when its parent does. It ignores SIGTERM, which the parent handles."""

    def wait() -> None:
        if parent := multiprocessing.parent_process():
            parent.join()
            os._exit(1)

    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    threading.Thread(target=wait, daemon=True).start()
