"""Encodes prompts of any length with the few lengths that have a program."""

import collections
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from ...common.host_arrays import continues
from ..backbone import Cache, Params
from .messages import Unpadded, padded
from .prepared import Executors


class Prefill:
    """Splits a prompt into pieces, and pads each to a bucket.

    Args:
      buckets: the lengths that pieces are padded to.
      longest: the longest prompt. By default, the prefix and the largest bucket.
      shared_prefix: tokens that begin most prompts, such as a system turn. They are encoded once.

    Attributes:
      padded: the most cache entries that any prompt's pieces cover.
    """

    def __init__(
        self, buckets: Iterable[int], longest: int | None, shared_prefix: Sequence[int]
    ) -> None:
        self._buckets, self._prefix = sorted(buckets), np.array(shared_prefix, np.int32)
        self.longest = longest or len(self._prefix) + self._buckets[-1]
        self._is_whole = not len(self._prefix) and self.longest <= self._buckets[-1]
        self.padded = max(
            start + sum(self._sizes(length))
            for start in {0, len(self._prefix)}
            for length in range(self.longest - start + 1)
        )

    def programs(self) -> list[tuple[Any, ...]]:
        """Names those that it needs, with their sizes."""
        if self._is_whole:
            return [("prefill", size) for size in self._buckets]
        return [("empty_cache",), ("copy_cache",), *(("extend", size) for size in self._buckets)]

    def encode_prefix(self, executors: Executors, params: Params) -> None:
        if len(self._prefix):
            cache = executors("empty_cache")()
            for piece in self._pieces(self._prefix):
                cache = self.encode(executors, params, piece, cache)
            self._prefix_cache = cache

    def begin(
        self, executors: Executors, prompt: Unpadded
    ) -> tuple[Cache | None, collections.deque[Any]]:
        """Returns a cache to start from, if any, and the pieces to encode after it."""
        if len(self._prefix) and continues(prompt, self._prefix):
            cache = executors("copy_cache")(self._prefix_cache)  # `extend` overwrites its argument.
            return cache, self._pieces(prompt[len(self._prefix) :])
        return None if self._is_whole else executors("empty_cache")(), self._pieces(prompt)

    def encode(self, executors: Executors, params: Any, piece: Any, cache: Cache | None) -> Cache:
        tokens, count = piece
        if cache is None:
            return executors("prefill", tokens.shape[1])(params, tokens, count)
        return executors("extend", tokens.shape[1])(params, tokens, count, cache)

    def _pieces(self, tokens: Unpadded) -> collections.deque[Any]:
        sizes = self._sizes(len(tokens))
        return collections.deque(
            map(padded, np.split(tokens, np.cumsum(sizes[:-1], dtype=int)), sizes)
        )

    def _sizes(self, length: int) -> list[int]:
        """Takes the smallest bucket that holds the rest, unless most of it would be padding."""
        sizes: list[int] = []
        while True:
            fitting = next((n for n in self._buckets if n >= length), None)
            if fitting and (self._is_whole or fitting == self._buckets[0] or fitting <= 2 * length):
                return [*sizes, fitting]
            sizes.append(max(n for n in self._buckets if n < length))
            length -= sizes[-1]
