"""Packs documents into full sequences. A batch follows from its step alone.

The unit is a canvas. A document takes as many as hold its tokens and an EOS, and more EOS tokens
fill the last one, as they do when a model writes. Each epoch joins the documents in a new order
into a ring, and cuts that into sequences from a random canvas on. It then shuffles the sequences.

Grain's own packers keep state between batches, so their batches would depend on the number of
workers, and a resume would have to save that state.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from ...common.errors import UserError
from ...common.shapes import Int
from ..store.mixture import interleave
from .corpus import Corpus

type Batch = dict[str, np.ndarray]


class _Epoch(NamedTuple):
    number: int
    documents: Int[np.ndarray, "documents"]  # In the order of the ring.
    ends: Int[np.ndarray, "documents"]  # Where each ends in the ring, in canvases.
    starts: Int[np.ndarray, "sequences"]  # Where each sequence starts, in the order of training.


@dataclasses.dataclass(kw_only=True, eq=False)
class Packer:
    """Maps a training step to its global batch.

    Attributes:
      corpora, weights: the datasets of a mixture, and their shares of the sequences.
      start, eos: the tokens before and after a document.
    """

    corpora: Sequence[Corpus]
    weights: Sequence[float] = ()
    sequence_len: int
    canvas_size: int
    batch_size: int
    start: int
    eos: int
    seed: int
    transform: Callable[[Batch, Sequence[int]], Batch] | None = None  # Takes a batch and a seed.
    _epochs: dict[int, _Epoch] = dataclasses.field(default_factory=dict, init=False, repr=False)

    @functools.cached_property
    def sequences(self) -> list[int]:
        """How many an epoch of each dataset has. The last one may overlap the first."""
        size = self.sequence_len // self.canvas_size
        return [-(-int(self._canvases(each).sum()) // size) for each in self.corpora]

    def __call__(self, step: int) -> Batch | UserError:
        """Returns a `UserError` rather than raising it, as Grain would wrap it in a traceback."""
        batch = blank_batch(self.batch_size, self.sequence_len, self.canvas_size)
        batch["prompt"][:], batch["canvas"][:] = self.start, self.eos
        for row in range(self.batch_size):
            position = step * self.batch_size + row
            part, position = self._schedule[position] if self.corpora[1:] else (0, position)
            self._fill({name: x[row] for name, x in batch.items()}, part, position)
        try:
            return self.transform(batch, [self.seed, step, 1]) if self.transform else batch
        except UserError as error:
            return error

    def _fill(self, row: Batch, part: int, position: int) -> None:
        number, index = divmod(position, self.sequences[part])
        corpus, epoch, size = self.corpora[part], self._epoch(part, number), self.canvas_size
        place, filled = int(epoch.starts[index]), 0
        while filled < self.sequence_len:
            turn = int(epoch.ends.searchsorted(place := place % epoch.ends[-1], "right"))
            document, before = epoch.documents[turn], epoch.ends[turn - 1] if turn else 0
            width = min((epoch.ends[turn] - place) * size, self.sequence_len - filled)
            tokens = corpus.tokens(document, offset := (place - before) * size, offset + width)
            row["canvas"][filled : filled + len(tokens), 0] = tokens
            row["text_mask"][filled + len(tokens) + 1 : filled + width] = False
            row["document"][filled + width :] += 1
            place, filled = place + width // size, filled + width

    def _epoch(self, part: int, number: int) -> _Epoch:
        if part not in self._epochs or self._epochs[part].number != number:
            rng, corpus = np.random.default_rng([self.seed, number, part]), self.corpora[part]
            documents = rng.permutation(len(corpus.lengths))
            ends = self._canvases(corpus)[documents].cumsum()
            starts = rng.permutation(self.sequences[part]) * (self.sequence_len // self.canvas_size)
            self._epochs[part] = _Epoch(number, documents, ends, starts + rng.integers(ends[-1]))
        return self._epochs[part]

    def _canvases(self, corpus: Corpus) -> Int[np.ndarray, "documents"]:
        return corpus.lengths // self.canvas_size + 1

    @functools.cached_property
    def _schedule(self) -> Sequence[tuple[int, int]]:
        return interleave(self.weights)


def blank_batch(rows: int, length: int, canvas_size: int) -> Batch:
    """In a `CanvasDataset`'s terms, a sequence is the answer to a prompt of the start token."""
    return {
        "prompt": np.zeros((rows, 1), np.int32),
        "prompt_length": np.ones(rows, np.int32),
        "canvas": np.zeros((rows, length, 1), np.int32),
        "canvas_id": np.tile(np.arange(length, dtype=np.int32) // canvas_size, (rows, 1)),
        "canvas_mask": np.ones((rows, length), bool),
        "document": np.zeros((rows, length), np.int32),  # Counted from 0 in each row.
        "text_mask": np.ones((rows, length), bool),  # False at the fill after a document's EOS.
    }
