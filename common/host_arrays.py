"""Arrays on the host: comparing their beginnings, hashing them, and sampling from them."""

import hashlib
from collections.abc import Iterable, Sequence

import numpy as np

from .shapes import Int


def continues(tokens: Int[np.ndarray, "length"], prefix: Sequence[int] | np.ndarray) -> bool:
    """Whether `tokens` are `prefix` followed by at least one more token."""
    return len(tokens) > len(prefix) and np.array_equal(tokens[: len(prefix)], prefix)


def digest(arrays: Iterable[np.ndarray]) -> str:
    """Returns a hash of the arrays' shapes and bytes."""
    sha = hashlib.sha256()
    for array in arrays:
        sha.update(repr(array.shape).encode() + array.tobytes())
    return sha.hexdigest()


def remixed(keys: Int[np.ndarray, "keys"]) -> Int[np.ndarray, "keys"]:
    """Maps `uint64` hashes one to one, so that a choice by size is unrelated to an earlier one."""
    return keys * np.uint64(0x9E3779B97F4A7C15)


def fixed_sample(total: int, count: int | None) -> Int[np.ndarray, "count"]:
    """Returns a random sample of `range(total)`, in order. It is the same in every process."""
    # NumPy promises that this generator's numbers never change.
    return np.sort(np.random.RandomState(0).permutation(total)[:count])
