"""Records to batches. A worker process runs only this, and imports Kauldron only for transforms."""

import dataclasses
import functools
import multiprocessing
import os
import signal
import threading
from collections.abc import Callable, Sequence

import numpy as np

from ..common.errors import UserError
from ..common.shapes import Int
from . import records
from .canvases import Batch, Collator
from .source import BagzSource
from .task import Examples, Task
from .tokenizing.admission import Admission

_SORTED_BATCHES = 64


def read_examples(source: BagzSource, task: Task, indices: Sequence[int]) -> Examples:
    inputs, answers = [], []
    for index in indices:
        record = source[index]
        try:
            text, answer = records.parse(record, task.features)
        except UserError as error:
            raise UserError(f"{source.where(index)}: {error}.") from None
        inputs.append(text)
        answers.append(answer)
    examples = Examples(inputs, answers, lambda i: source.where(indices[i]))
    task.check(examples)
    return examples


@dataclasses.dataclass(frozen=True, kw_only=True)
class TrainingBatcher:
    source: BagzSource
    task: Task
    admission: Admission
    rows: Sequence[int]
    collator: Collator
    batch_size: int
    seed: int
    augment: bool
    transform: Callable[[Batch, Sequence[int]], Batch] | None  # Takes a seed too.

    def __call__(self, step: int) -> Batch | UserError:
        """Returns a refusal: raised in a worker, it would arrive wrapped in a traceback."""
        try:
            examples = read_examples(self.source, self.task, self._indices(step))
            if self.augment:
                rng = np.random.default_rng([self.seed, step])
                examples = self.task.augment(examples, rng)
            admitted = self.admission.admit(examples)
            batch = self.collator(admitted.prompts, admitted.answers)
            return self.transform(batch, [self.seed, step, 1]) if self.transform else batch
        except UserError as error:
            return error

    def _indices(self, step: int) -> list[int]:
        if not self.collator.tight:
            return self._shuffled(step, 1)
        count = max(1, min(_SORTED_BATCHES, len(self.rows) // self.batch_size))
        first = step - step % count
        if first not in self._sorted:
            self._sorted.clear()
            self._sorted[first] = self._by_length(first, count)
        return self._sorted[first][step % count]

    def _shuffled(self, step: int, batches: int) -> list[int]:
        count, first = len(self.rows), step * self.batch_size
        return [
            int(self.rows[epoch_order(count, self.seed, i // count).item(i % count)])
            for i in range(first, first + batches * self.batch_size)
        ]

    def _by_length(self, step: int, batches: int) -> list[list[int]]:
        """Those batches' records, regrouped into batches of like size, which come in any order."""
        indices = self._shuffled(step, batches)
        encoded = self.admission.encode(read_examples(self.source, self.task, indices))
        pairs = zip(encoded.prompts, encoded.answers, strict=True)
        sizes = [self.collator.sizes(len(prompt), len(answer)) for prompt, answer in pairs]
        order = sorted(range(len(indices)), key=sizes.__getitem__)
        grouped = np.array(indices)[order].reshape(batches, -1)
        return np.random.default_rng([self.seed, step, 2]).permutation(grouped).tolist()

    @functools.cached_property
    def _sorted(self) -> dict[int, list[list[int]]]:
        return {}


@functools.lru_cache(maxsize=1)
def epoch_order(count: int, seed: int, epoch: int) -> Int[np.ndarray, "count"]:
    """Grain's own shuffle takes half as long for each record as all the rest of this module."""
    return np.random.default_rng([seed, epoch, count]).permutation(count)


def follow_parent(worker: int, workers: int) -> None:
    """A worker ends when its job does, however that ends, and leaves stopping to the job."""

    def wait() -> None:
        if parent := multiprocessing.parent_process():
            parent.join()
            os._exit(1)

    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    threading.Thread(target=wait, daemon=True).start()
