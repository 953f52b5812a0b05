"""Reads one device's shard of a weight from the stored tensors that hold it."""

import functools
import itertools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from ..families.family import Storage
from .tensors import Tensors


def shard_reader(
    tensors: Tensors, storage: Storage, shape: tuple[int, ...], dtype: Any
) -> Callable[[Any], np.ndarray]:
    """Returns a function from a shard's slices to its values. It reads a few MiB at a time."""
    axes = [*range(len(storage.stack)), storage.row_axis]  # These select tensors, and their rows.

    @functools.cache  # Devices that hold other columns of the same rows share one read of them.
    def read_ranges(*ranges: range) -> np.ndarray:
        sizes = dict(enumerate(shape)) | dict(zip(axes, map(len, ranges), strict=True))
        out = _aligned_empty(list(sizes.values()), dtype)
        _fill(tensors, storage, storage.split_shape(shape), ranges, out)
        return out

    def read(index: tuple[slice, ...]) -> np.ndarray:
        ranges = (range(shape[axis])[index[axis]] for axis in axes)
        rest = (slice(None) if axis in axes else each for axis, each in enumerate(index))
        return read_ranges(*ranges)[*rest]

    return read


def _fill(
    tensors: Tensors,
    storage: Storage,
    split: tuple[int, ...],
    ranges: tuple[range, ...],
    out: np.ndarray,
) -> None:
    *stacked, rows = ranges
    numbers = np.arange(len(storage.names)).reshape(storage.stack)
    places = zip(itertools.product(*stacked), np.ndindex(out.shape[: len(stacked)]), strict=True)
    for in_weight, in_shard in places:
        name, first = storage.names[numbers[in_weight]], storage.first_rows[numbers[in_weight]]
        # A view of our array in the stored order of axes, so that no second copy is made.
        target = out[in_shard].transpose(np.argsort(storage.axes))
        if storage.joined == 0:  # A few heads, each of which spans many stored rows.
            for row, head in zip(rows, target, strict=True):
                tensors.fill(name, first + row * split[1], head)
        else:
            tensors.fill(name, first + rows.start, target)


def _aligned_empty(shape: list[int], dtype: Any) -> np.ndarray:
    """Allocates on a 64-byte boundary, so that JAX on a CPU adopts the buffer without a copy."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    raw = np.empty(size + 64, np.uint8)
    return raw[-raw.ctypes.data % 64 :][:size].view(dtype).reshape(shape)
