"""A dataset's documents as tokens. They are tokenized once, into a file in the cache folder."""

import functools
from collections.abc import Iterator
from typing import Any

import numpy as np

from ...common.errors import UserError
from ...common.host_arrays import digest
from ...common.phases import Phase
from ...common.shapes import Int
from ...common.storage.files import cached_array, cached_file
from ..store.source import Rows, Source, scan
from ..task import Task
from ..tokenizing.tokenizer import Tokenizer
from . import parts

_BLOCK = 2**24


class Corpus:
    """Gives random access to the tokens of the records at `rows`. It pickles without them.

    In the file, each document ends with the largest number of the file's type.

    Attributes:
      lengths: each document's number of tokens.
    """

    def __init__(self, source: Source, rows: Rows, task: Task, tokenizer: Tokenizer) -> None:
        self._type = np.dtype("<u2" if len(tokenizer.pieces) < 2**16 else "<u4")
        end = np.array(np.iinfo(self._type).max, self._type)

        def records() -> Iterator[tuple[bool, Int[np.ndarray, "length"]]]:
            return parts.tokenized(parts.with_gaps(scan(source, task, rows), rows), tokenizer)

        def blocks() -> Iterator[bytes]:
            with Phase("tokenizing", len(rows), "records") as phase:
                for index, (is_first, tokens) in enumerate(phase.each(records())):
                    if is_first and index:
                        yield end.tobytes()
                    yield tokens.astype(self._type).tobytes()
            yield end.tobytes()

        def ends() -> Int[np.ndarray, "documents"]:
            starts = range(0, len(tokens := self._tokens), _BLOCK)
            return np.concatenate(
                [i + np.flatnonzero(tokens[i : i + _BLOCK] == end) for i in starts]
            )

        # The first record's tokens reveal a change that no name shows, such as another normaliser.
        which = repr(rows) if isinstance(rows, range) else digest([np.asarray(rows)])
        key = [source.content, which, tokenizer.fingerprint, digest([next(records())[1]])]
        self._path = cached_file("tokens", key, blocks)
        self._ends = cached_array("documents", key, ends)
        self.lengths = np.diff(self._ends, prepend=-1) - 1
        if len(self._tokens) != self._ends[-1] + 1:
            raise UserError(f"The cached tokens in {self._path} are damaged. Delete that file.")

    def tokens(self, document: int, start: int, stop: int) -> Int[np.ndarray, "length"]:
        """Returns a slice of a document, which may reach past its end."""
        end = self._ends[document]
        return self._tokens[end - self.lengths[document] : end][start:stop]

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_tokens"}

    @functools.cached_property
    def _tokens(self) -> Int[np.ndarray, "tokens"]:
        return np.memmap(self._path, self._type, "r")
