"""Stored tensors, read by name and row range: safetensors shards and Orbax checkpoints."""

from __future__ import annotations

import abc
import dataclasses
import json
import math
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

import jax.numpy as jnp
import numpy as np

from ...common.errors import CheckpointError

if TYPE_CHECKING:
    from etils import epath

WHOLE_READ_LIMIT = 8 * 2**20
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
    """Opening one checks its files against its index, and reads no weights."""

    folder: epath.Path
    index: dict[str, Tensor]

    def info(self, name: str) -> Tensor:
        if name not in self.index:
            raise CheckpointError(f"{self.folder} lacks the weight {name}.")
        return self.index[name]

    def read(self, name: str, start: int = 0, stop: int | None = None) -> np.ndarray:
        """Rows `start` to `stop`, bit for bit. All of a tensor over 8 MiB is refused."""
        tensor = self.info(name)
        stop = tensor.rows if stop is None else stop
        if not 0 <= start <= stop <= tensor.rows:
            raise CheckpointError(
                f"Rows {start}:{stop} are out of bounds for {name}, which has {tensor.rows}."
            )
        size = tensor.rows * tensor.row_bytes
        if stop - start == tensor.rows > 1 and size > WHOLE_READ_LIMIT:
            raise CheckpointError(f"{name} has {size:,} bytes, over 8 MiB: read it in row ranges.")
        return self._read(name, start, stop).reshape(stop - start, *tensor.shape[1:])

    def read_rows(self, name: str, rows: Sequence[int]) -> np.ndarray:
        """Any rows, such as the embeddings of the tokens that a task uses."""
        return np.concatenate([self.read(name, 0, 0)] + [self.read(name, r, r + 1) for r in rows])

    def blocks(self, name: str, start: int, stop: int) -> Iterator[np.ndarray]:
        """Rows `start` to `stop`, in pieces of at most 8 MiB or one row."""
        step = max(1, WHOLE_READ_LIMIT // max(1, self.info(name).row_bytes))
        for first in range(start, stop, step):
            yield self.read(name, first, min(first + step, stop))

    @abc.abstractmethod
    def _read(self, name: str, start: int, stop: int) -> np.ndarray: ...


class Safetensors(Tensors):
    """Reads by offset. The library's reader maps whole shards, which doubles resident memory."""

    def __init__(self, folder: epath.PathLike) -> None:
        self.folder = as_path(folder)
        self.index = {}
        self._places: dict[str, tuple[epath.Path, int]] = {}
        if not (self.folder / INDEX).exists():
            self._open_shard(self.folder / "model.safetensors")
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
        with path.open("rb") as file:
            length = int.from_bytes(file.read(8), "little")
            try:
                header = json.loads(file.read(min(length, _HEADER_LIMIT)))
            except ValueError:
                raise CheckpointError(
                    f"The shard {path} is short or has a broken header."
                ) from None
        header.pop("__metadata__", None)
        for name, entry in header.items():
            if entry["dtype"] not in _DTYPES:
                raise CheckpointError(
                    f"{name} in {path} has the unsupported type {entry['dtype']}."
                )
            tensor = Tensor(tuple(entry["shape"]), jnp.dtype(_DTYPES[entry["dtype"]]))
            first, last = (8 + length + offset for offset in entry["data_offsets"])
            if last > size:
                raise CheckpointError(
                    f"The shard {path} is short: it has {size:,} bytes and {name} ends at {last:,}."
                )
            if last - first != tensor.rows * tensor.row_bytes:
                raise CheckpointError(f"The bytes of {name} in {path} do not match its shape.")
            self.index[name], self._places[name] = tensor, (path, first)
        return set(header)

    def _read(self, name: str, start: int, stop: int) -> np.ndarray:
        tensor, (path, offset) = self.index[name], self._places[name]
        with path.open("rb") as file:
            file.seek(offset + start * tensor.row_bytes)
            data: Any = file.read((stop - start) * tensor.row_bytes)
        return np.frombuffer(data, tensor.dtype)


class Orbax(Tensors):
    """Names are paths without `transformer/` in front or `/w` behind: releases differ in both."""

    def __init__(self, folder: epath.PathLike) -> None:
        import tensorstore  # Orbax's own restore reads whole arrays.

        self.folder = as_path(folder)
        metadata = read_json(self.folder / "_METADATA")
        url = str(self.folder) if "://" in str(self.folder) else f"file://{self.folder.resolve()}"
        ocdbt = metadata.get("use_ocdbt", (self.folder / "manifest.ocdbt").exists())
        context = tensorstore.Context()
        self._stores = {}
        for entry in metadata["tree_metadata"].values():
            if entry["value_metadata"].get("skip_deserialize"):  # An empty node.
                continue
            keys = [str(part["key"]) for part in entry["key_metadata"]]
            stored = ".".join(keys)
            spec = {
                "driver": "zarr3" if metadata.get("use_zarr3") else "zarr",
                "kvstore": {"driver": "ocdbt", "base": f"{url}/", "path": stored}
                if ocdbt
                else f"{url}/{stored}",
                "fill_missing_data_reads": not metadata.get("store_array_data_equal_to_fill_value"),
            }
            name = "/".join(keys).removeprefix("transformer/").removesuffix("/w")
            self._stores[name] = self._wait(name, tensorstore.open(spec, context=context))
        self.index = {
            name: Tensor(tuple(store.shape), store.dtype.numpy_dtype)
            for name, store in self._stores.items()
        }

    def _read(self, name: str, start: int, stop: int) -> np.ndarray:
        store = self._stores[name]
        return self._wait(name, (store[start:stop] if store.shape else store).read())

    def _wait(self, name: str, future: Any) -> Any:
        try:
            return future.result()
        except ValueError as error:
            cause = str(error).partition(" [")[0]
            raise CheckpointError(f"Cannot read {name} from {self.folder}: {cause}") from None


def as_path(place: epath.PathLike) -> epath.Path:
    from etils import epath  # Only here, so that a model with no checkpoint needs JAX alone.

    return epath.Path(place)


def read_json(path: epath.Path) -> dict[str, Any]:
    try:
        return json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise CheckpointError(f"Cannot read {path}: {error}") from None
