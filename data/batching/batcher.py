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
from ..store.mixture import interleave
from ..store.source import Source, read_examples
from ..task import Task
from ..tokenizing.admission import Admission
from .canvases import Batch, Collator

_SORTED_BATCHES = 64


@dataclasses.dataclass(kw_only=True, eq=False)
class TrainingBatcher:
    """Maps a training step to its global batch.

    `parts` holds the record indices to draw from, with one sequence for each dataset of a mixture.
    """

    source: Source
    task: Task
    admission: Admission
    parts: Sequence[Sequence[int]]
    weights: Sequence[float]
    collator: Collator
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
    )  # The first step of the latest window of length-sorted batches, and their record indices.

    def __call__(self, step: int) -> Batch | UserError:
        """Returns a `UserError` rather than raising it, as Grain would wrap it in a traceback."""
        try:
            examples = read_examples(self.source, self.task, self._indices(step))
            if self.augment:
                rng = np.random.default_rng([self.seed, step])
                earlier, examples = examples.earlier, self.task.augment(examples, rng)
                if earlier and not examples.earlier:  # The task may ignore earlier turns.
                    examples = dataclasses.replace(examples, earlier=earlier)
            admitted = self.admission.admit(examples)
            batch = self.collator(admitted.prompts, admitted.answers)
            return self.transform(batch, [self.seed, step, 1]) if self.transform else batch
        except UserError as error:
            return error

    def _indices(self, step: int) -> list[int]:
        if not self.collator.tight:
            return self._shuffled(step, 1)
        count = max(1, min(_SORTED_BATCHES, sum(map(len, self.parts)) // self.batch_size))
        first = step - step % count
        if (window := self._window) is None or window[0] != first:
            window = self._window = first, self._by_length(first, count)
        return window[1][step % count]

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

    def _by_length(self, step: int, batches: int) -> list[list[int]]:
        """Regroups the records of several batches by length, and shuffles the new batches."""
        indices = self._shuffled(step, batches)
        encoded = self.admission.admit(read_examples(self.source, self.task, indices))
        pairs = zip(encoded.prompts, encoded.answers, strict=True)
        sizes = [self.collator.sizes(len(prompt), len(answer)) for prompt, answer in pairs]
        order = sorted(range(len(indices)), key=sizes.__getitem__)
        grouped = np.array(indices)[order].reshape(batches, -1)
        return np.random.default_rng([self.seed, step, 2]).permutation(grouped).tolist()

    @functools.cached_property
    def _mixture_schedule(self) -> Sequence[tuple[int, int]]:
        return interleave(self.weights)


def epoch_order(count: int, seed: int, epoch: int, part: int = 0) -> Int[np.ndarray, "count"]:
    """Returns an epoch's permutation. Grain's shuffle would add about 50% to a record's cost."""
    entropy = [seed, epoch, count, part] if part else [seed, epoch, count]
    return np.random.default_rng(entropy).permutation(count)


def follow_parent(worker: int, workers: int) -> None:
    """Makes a worker exit when its parent does. It ignores SIGTERM, which the parent handles."""

    def wait() -> None:
        if parent := multiprocessing.parent_process():
            parent.join()
            os._exit(1)

    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    threading.Thread(target=wait, daemon=True).start()
