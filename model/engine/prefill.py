"""Encodes prompts of any length with the few lengths that have a program."""

from collections.abc import Iterable, Iterator, Sequence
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
      reuses_prompt: a prompt that equals the one before it is not encoded again.

    Attributes:
      padded: the most cache entries that any prompt's pieces cover.
    """

    def __init__(
        self,
        buckets: Iterable[int],
        longest: int | None,
        shared_prefix: Sequence[int],
        reuses_prompt: bool = False,
    ) -> None:
        self._reuses_prompt = reuses_prompt
        self._buckets, self._prefix = sorted(buckets), np.array(shared_prefix, np.int32)
        self.longest = longest or len(self._prefix) + self._buckets[-1]
        self._is_whole = not len(self._prefix) and self.longest <= self._buckets[-1]
        self.padded = max(
            start + sum(self._sizes(length))
            for start in {0, len(self._prefix)}
            for length in range(self.longest - start + 1)
        )
        self.forget()

    def programs(self) -> list[tuple[Any, ...]]:
        """Names those that it needs, with their sizes."""
        if self._is_whole:
            return [("prefill", size) for size in self._buckets]
        return [("empty_cache",), *(("extend", size) for size in self._buckets)]

    def forget(self) -> None:
        # By the length of the prefix that they hold. Each prompt overwrites the entries after that.
        self._caches: dict[int, Cache] = {}
        self._last: tuple[Unpadded, Cache] | None = None

    def encode_prefix(self, executors: Executors, params: Params) -> None:
        """Call it when the weights change. A prompt that is being read goes on with the old."""
        self.forget()
        if len(self._prefix):
            list(self._encode(executors, params, self._prefix))
            self._caches[len(self._prefix)] = self._caches.pop(0)

    def read(
        self, executors: Executors, params: Params, prompt: Unpadded
    ) -> Iterator[Cache | None]:
        """Encodes a piece at each turn. The last yields a cache, valid until the next call."""
        if self._last and np.array_equal(prompt, self._last[0]):
            yield self._last[1]
            return
        self._last = None
        for cache in self._encode(executors, params, prompt):
            if cache and self._reuses_prompt:
                self._last = prompt, cache
            yield cache

    def _encode(
        self, executors: Executors, params: Params, prompt: Unpadded
    ) -> Iterator[Cache | None]:
        start = len(self._prefix) if continues(prompt, self._prefix) else 0
        caches, pieces = self._caches, self._pieces(prompt[start:])
        if self._is_whole:
            yield executors("prefill", pieces[0][0].shape[1])(params, *pieces[0])
            return
        cache: Any = caches.get(start) or executors("empty_cache")()
        cache = cache._replace(length=np.array([start], np.int32))
        for number, (tokens, count) in enumerate(pieces, 1):
            extend = executors("extend", tokens.shape[1])
            cache = caches[start] = extend(params, tokens, count, cache)
            yield cache if number == len(pieces) else None

    def _pieces(self, tokens: Unpadded) -> list[Any]:
        sizes = self._sizes(len(tokens))
        return list(map(padded, np.split(tokens, np.cumsum(sizes[:-1], dtype=int)), sizes))

    def _sizes(self, length: int) -> list[int]:
        """Takes the smallest bucket that holds the rest, unless most of it would be padding."""
        sizes: list[int] = []
        while True:
            fitting = next((n for n in self._buckets if n >= length), None)
            if fitting and (self._is_whole or fitting == self._buckets[0] or fitting <= 2 * length):
                return [*sizes, fitting]
            sizes.append(max(n for n in self._buckets if n < length))
            length -= sizes[-1]
