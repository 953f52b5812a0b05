"""Stored tensors, read by name and row range, and the safetensors shards that hold them."""

from __future__ import annotations

import abc
import concurrent.futures
import dataclasses
import itertools
import json
import math
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import jax.numpy as jnp
import numpy as np

from ...common.errors import CheckpointError

if TYPE_CHECKING:
    from etils import epath

WHOLE_READ_LIMIT = 8 * 2**20
_IN_FLIGHT = 64 * 2**20  # The bytes that are fetched or decoded at once.
INDEX = "model.safetensors.index.json"
_HEADER_LIMIT = 100 * 2**20
_DTYPES = {"F32": "float32", "BF16": "bfloat16", "F16": "float16", "F64": "float64", "I64": "int64"}


@dataclasses.dataclass(frozen=True)
class Tensor:
    shape: tuple[int, ...]
    dtype: np.dtype

    @property
    def rows(self) -> int:
        return self.shape[0] if self.shape else 1

    @property
    def row_bytes(self) -> int:
        return math.prod(self.shape[1:]) * self.dtype.itemsize


class Tensors(abc.ABC):
    """A set of stored tensors. Opening it checks the files against the index, and reads no data."""

    folder: epath.Path
    index: dict[str, Tensor]

    def info(self, name: str) -> Tensor:
        if name not in self.index:
            raise CheckpointError(f"{self.folder} lacks the weight {name}.")
        return self.index[name]

    def read(self, name: str, start: int = 0, stop: int | None = None) -> np.ndarray:
        """Reads rows `start:stop` exactly. It refuses to read all of a tensor over 8 MiB."""
        tensor = self.info(name)
        stop = tensor.rows if stop is None else stop
        self._check_rows(name, start, stop)
        size = tensor.rows * tensor.row_bytes
        if stop - start == tensor.rows > 1 and size > WHOLE_READ_LIMIT:
            raise CheckpointError(f"{name} has {size:,} bytes, over 8 MiB: read it in row ranges.")
        rows = np.empty((stop - start, *tensor.shape[1:]), tensor.dtype)
        self.fill(name, start, rows)
        return rows

    def read_rows(self, name: str, rows: Sequence[int]) -> np.ndarray:
        """Reads arbitrary rows, such as the embeddings of the tokens that a task uses."""
        return np.concatenate([self.read(name, 0, 0)] + [self.read(name, r, r + 1) for r in rows])

    def are_equal(self, name: str, other: str) -> bool:
        """Compares two tensors' values, a few MiB at a time."""
        if (shape := self.info(name).shape) != self.info(other).shape:
            return False
        for start, stop in self._pieces(name, 0, shape[0]):
            pieces = np.empty((2, stop - start, *shape[1:]), np.float32)
            self.fill(name, start, pieces[0])
            self.fill(other, start, pieces[1])
            if not np.array_equal(*pieces):
                return False
        return True

    def fill(self, name: str, start: int, target: np.ndarray) -> None:
        """Copies the rows from `start` on into `target`, a few pieces at a time.

        Args:
          target: may be a transposed view, have another dtype, or split a stored axis in two.
        """

        def copy(span: tuple[int, int]) -> None:
            self._copy(name, span[0], target[span[0] - start : span[1] - start])

        size = self._rows_in_a_piece(name) * self.info(name).row_bytes
        in_parallel(copy, self._pieces(name, start, start + len(target)), size)

    def _pieces(self, name: str, start: int, stop: int) -> list[tuple[int, int]]:
        self._check_rows(name, start, stop)
        step = self._rows_in_a_piece(name)
        edges = [start, *range(start + step - start % step, stop, step), stop]
        return list(itertools.pairwise(edges)) if stop > start else []

    def _check_rows(self, name: str, start: int, stop: int) -> None:
        if not 0 <= start <= stop <= (rows := self.info(name).rows):
            raise CheckpointError(
                f"Rows {start}:{stop} are out of bounds for {name}, which has {rows}."
            )

    def _rows_in_a_piece(self, name: str) -> int:
        """Returns the number of rows that fit in 8 MiB. A format may need larger pieces."""
        return max(1, WHOLE_READ_LIMIT // max(1, self.info(name).row_bytes))

    @abc.abstractmethod
    def _copy(self, name: str, start: int, target: np.ndarray) -> None:
        """Copies one piece, from row `start` on, into `target`."""


def in_parallel[T](action: Callable[[T], None], pieces: Sequence[T], piece_bytes: int) -> None:
    """Runs `action` in threads, since serial requests use a fraction of a bucket's bandwidth."""
    workers = min(len(pieces), 8, _IN_FLIGHT // max(1, piece_bytes))
    if workers < 2:
        for piece in pieces:
            action(piece)
        return
    with concurrent.futures.ThreadPoolExecutor(workers) as pool:
        list(pool.map(action, pieces))


class Safetensors(Tensors):
    """Reads by offset. The library's reader maps whole shards, which doubles resident memory."""

    def __init__(self, folder: epath.PathLike) -> None:
        self.folder = as_path(folder)
        self.index = {}
        self._places: dict[str, tuple[epath.Path, int]] = {}
        # As in `transformers`, one file wins over an index, which an earlier save may have left.
        if (single := self.folder / "model.safetensors").exists() or not (
            self.folder / INDEX
        ).exists():
            self._open_shard(single)
            return
        listed = read_json(self.folder / INDEX).get("weight_map", {})
        for shard in sorted(set(listed.values())):
            found = self._open_shard(self.folder / shard)
            expected = {name for name, owner in listed.items() if owner == shard}
            if found != expected:
                raise CheckpointError(
                    f"{self.folder / shard} holds {len(found)} tensors and the index lists "
                    f"{len(expected)} for it; they disagree on {min(found ^ expected)}."
                )

    def _open_shard(self, path: epath.Path) -> set[str]:
        if not path.exists():
            raise CheckpointError(f"The shard {path} is missing.")
        if not (size := path.stat().length):
            raise CheckpointError(f"The shard {path} is empty.")
        length = int.from_bytes(_files().read_range(path, 0, 8), "little")
        try:
            header = json.loads(_files().read_range(path, 8, min(length, _HEADER_LIMIT)))
            return self._add_tensors(path, header, 8 + length, size)
        except CheckpointError:
            raise
        except (ValueError, TypeError, KeyError, AttributeError, RecursionError):
            raise CheckpointError(f"The shard {path} is short or has a broken header.") from None

    def _add_tensors(self, path: epath.Path, header: Any, start: int, size: int) -> set[str]:
        header.pop("__metadata__", None)
        for name, entry in header.items():
            if entry["dtype"] not in _DTYPES:
                raise CheckpointError(
                    f"{name} in {path} has the unsupported type {entry['dtype']}."
                )
            tensor = Tensor(tuple(entry["shape"]), jnp.dtype(_DTYPES[entry["dtype"]]))
            first, last = (start + offset for offset in entry["data_offsets"])
            if last > size:
                raise CheckpointError(
                    f"The shard {path} is short: it has {size:,} bytes and {name} ends at {last:,}."
                )
            if last - first != tensor.rows * tensor.row_bytes:
                raise CheckpointError(f"The bytes of {name} in {path} do not match its shape.")
            self.index[name], self._places[name] = tensor, (path, first)
        return set(header)

    def _copy(self, name: str, start: int, target: np.ndarray) -> None:
        tensor, (path, offset) = self.index[name], self._places[name]
        first, size = offset + start * tensor.row_bytes, len(target) * tensor.row_bytes
        data = _files().read_range(path, first, size)
        target[...] = np.frombuffer(data, tensor.dtype).reshape(target.shape)


def as_path(place: epath.PathLike) -> epath.Path:
    return _files().reach(place)


def _files() -> Any:
    from ...common.storage import (
        files,
    )  # Only here, so that a model with no checkpoint needs JAX alone.

    return files


def read_json(path: epath.Path) -> dict[str, Any]:
    try:
        return json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        raise CheckpointError(f"Cannot read {path}: {error}") from None
