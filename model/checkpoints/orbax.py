"""The tensors of an Orbax checkpoint, through TensorStore. Orbax's own restore reads them whole.

An array is stored in compressed chunks, and reading any part of one decodes all of it. So each read
here follows the chunks' edges, and no chunk is fetched or decoded twice.
"""

import itertools
import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from ...common.errors import CheckpointError, first_line
from .tensors import Tensor, Tensors, as_path, in_parallel, read_json

if TYPE_CHECKING:
    from etils import epath

# Caches the index of every array's chunks, which each read would otherwise fetch again.
_CACHE = {"cache_pool": {"total_bytes_limit": 64 * 2**20}}


class Orbax(Tensors):
    """Reads an Orbax checkpoint. Names drop `transformer/` and `/w`, in which releases differ."""

    def __init__(self, folder: "epath.PathLike") -> None:
        import tensorstore

        self.folder = as_path(folder)
        metadata = read_json(self.folder / "_METADATA")
        url = str(self.folder) if "://" in str(self.folder) else f"file://{self.folder.resolve()}"
        spec: Any = f"{url}/"
        if metadata.get("use_ocdbt", (self.folder / "manifest.ocdbt").exists()):
            spec = {"driver": "ocdbt", "base": spec, **_CACHE}
        root, futures = self._wait("its index", tensorstore.KvStore.open(spec)), {}
        array = {
            "driver": "zarr3" if metadata.get("use_zarr3") else "zarr",
            "fill_missing_data_reads": not metadata.get("store_array_data_equal_to_fill_value"),
        }
        for entry in metadata["tree_metadata"].values():
            if entry["value_metadata"].get("skip_deserialize"):  # An empty node.
                continue
            keys = [str(part["key"]) for part in entry["key_metadata"]]
            name = "/".join(keys).removeprefix("transformer/").removesuffix("/w")
            futures[name] = tensorstore.open(array, kvstore=root / f"{'.'.join(keys)}/", read=True)
        self._stores = {name: self._wait(name, future) for name, future in futures.items()}
        self.index = {
            name: Tensor(tuple(store.shape), store.dtype.numpy_dtype)
            for name, store in self._stores.items()
        }

    def read_rows(self, name: str, rows: Sequence[int]) -> np.ndarray:
        if not self.info(name).shape:
            return super().read_rows(name, rows)
        for row in rows:
            self._check_rows(name, row, row + 1)
        picked, tensor = np.array(rows, int), self.index[name]
        found = np.empty((len(picked), *tensor.shape[1:]), tensor.dtype)
        bands = picked // self._chunk(name)[0]
        for band in np.unique(bands):
            part = np.empty_like(found[bands == band])
            self._copy_by_chunk(name, picked[bands == band], part)
            found[bands == band] = part
        return found

    def _rows_in_a_piece(self, name: str) -> int:
        height = self._chunk(name)[0]
        return height * max(1, super()._rows_in_a_piece(name) // height)

    def _copy(self, name: str, start: int, target: np.ndarray) -> None:
        store, rows = self._stores[name], slice(start, start + len(target))
        if store.shape and target.shape[1:] == store.shape[1:]:
            self._copy_by_chunk(name, rows, target)
        else:
            whole = store[rows] if store.shape else store
            target[...] = self._wait(name, whole.read()).reshape(target.shape)

    def _copy_by_chunk(self, name: str, rows: Any, target: np.ndarray) -> None:
        """Reads chunk by chunk. A single read would hold every chunk that these rows cross."""
        store, chunk = self._stores[name], self._chunk(name)
        spans = [
            [slice(first, min(first + step, size)) for first in range(0, size, step)]
            for size, step in zip(store.shape[1:], chunk[1:], strict=True)
        ]

        def copy(columns: tuple[slice, ...]) -> None:
            target[:, *columns] = self._wait(name, store[rows, *columns].read())

        size = math.prod(chunk) * self.index[name].dtype.itemsize
        in_parallel(copy, list(itertools.product(*spans)), size)

    def _chunk(self, name: str) -> tuple[int, ...]:
        return self._stores[name].chunk_layout.read_chunk.shape or (1,)

    def _wait(self, name: str, future: Any) -> Any:
        try:
            return future.result()
        except ValueError as error:
            raise CheckpointError(
                f"Cannot read {name} from {self.folder}: {first_line(error)}"
            ) from None
