"""The encoder's log-probability of each token, in one pass over all that the spans have.

Spans often begin alike: the choices of one question, or questions after the same examples. So they
are merged into prefix trees, and each row of a batch holds one tree.
"""

import collections
import itertools
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from ...common.shapes import Int
from ..backbone import abilities_of
from .passes import Passes
from .spans import Span, TokenScores

_NARROW, _USUAL = 64, 256  # The widths of a row. A longer span doubles the second.
_OPEN_TREES = 8  # A span may join any of the last few trees, which fills their gaps.


class Tree:
    """Token sequences with their common prefixes stored once. They must be added in sorted order.

    The nodes then lie in depth-first order: the descendants of node `i` are those up to `ends[i]`.

    Attributes:
      depths: each node's position in its sequences.
      paths: the nodes of each sequence, by its key.
    """

    def __init__(self, width: int) -> None:
        self.tokens, self.depths = np.zeros((2, width), np.int32)
        self.ends, self.size = np.arange(1, width + 1, dtype=np.int32), 0
        self.paths: dict[int, Int[np.ndarray, "length"]] = {}
        self._last = np.zeros(0, int)

    def shared(self, tokens: Int[np.ndarray, "length"]) -> int:
        """Returns how many of these tokens the tree has already."""
        last = self.tokens[self._last[: len(tokens)]]
        return int(np.argmin(np.r_[last == tokens[: len(last)], False]))

    def has_room(self, tokens: Int[np.ndarray, "length"]) -> bool:
        return self.size + len(tokens) - self.shared(tokens) <= len(self.tokens)

    def add(self, key: int, tokens: Int[np.ndarray, "length"]) -> None:
        shared = self.shared(tokens)
        new = self.size + np.arange(len(tokens) - shared)
        path = self.paths[key] = self._last = np.r_[self._last[:shared], new]
        self.size += len(new)
        self.tokens[path], self.depths[path], self.ends[path] = tokens, range(len(path)), self.size


def trees_of(
    sequences: Mapping[int, Int[np.ndarray, "length"]], width: int, *, merge: bool = True
) -> list[Tree]:
    trees: list[Tree] = []
    for key in sorted(sequences, key=lambda key: sequences[key].astype(">u4").tobytes()):
        tokens = sequences[key]
        roomy = [tree for tree in trees[-_OPEN_TREES:] if merge and tree.has_room(tokens)]
        if not roomy:
            trees += (roomy := [Tree(width)])
        max(roomy, key=lambda tree: tree.shared(tokens)).add(key, tokens)
    return trees


def token_scores(
    passes: Passes, spans: Sequence[Span], ranks: int
) -> Iterator[tuple[int, TokenScores]]:
    """Yields each span's index and scores, in any order. Every span needs a target."""
    merge = abilities_of(passes.backbone).takes_masks
    narrowest = _NARROW if sum(len(span.tokens) for span in spans) <= _USUAL // 2 else _USUAL
    by_width = collections.defaultdict[int, dict[int, np.ndarray]](dict)
    for index, span in enumerate(spans):
        inputs = span.tokens[:-1]
        width = max(narrowest if merge else _NARROW, 1 << (len(inputs) - 1).bit_length())
        by_width[width][index] = inputs
    for width, sequences in by_width.items():
        trees = trees_of(sequences, width, merge=merge)
        for some in itertools.batched(trees, size := passes.rows(width, len(trees))):
            batch = [*some, *[Tree(width)] * (size - len(some))]
            tokens, depths, ends = np.stack([(x.tokens, x.depths, x.ends) for x in batch], 1)
            if merge:
                hidden = passes.encode_trees(tokens, depths, ends)
            else:
                hidden = passes.encode(tokens, np.array([tree.size for tree in batch], np.int32))[0]
            places = {
                index: row * width + path[spans[index].given - 1 :]
                for row, tree in enumerate(some)
                for index, path in tree.paths.items()
            }
            targets = np.concatenate([spans[index].targets for index in places])
            scores = passes.score(hidden, np.concatenate([*places.values()]), targets, ranks)
            edges = itertools.pairwise(itertools.accumulate(map(len, places.values()), initial=0))
            yield from zip(places, (scores.take(slice(*edge)) for edge in edges), strict=True)
