"""Parquet."""

from collections.abc import Iterator
from typing import Any

from etils import epath

from ...common.errors import UserError
from .rows import Format, Row, column_key

_BATCH = 1024


def read(path: str) -> Iterator[Row]:
    import pyarrow.parquet

    try:
        with epath.Path(path).open("rb") as file:
            table = pyarrow.parquet.ParquetFile(file, page_checksum_verification=True)
            keys, number = list(map(column_key, table.schema_arrow.names)), 0
            for batch in table.iter_batches(_BATCH):
                for values in zip(*(column.to_pylist() for column in batch.columns), strict=True):
                    number += 1
                    if any(value not in (None, "") for value in values):
                        yield Row(number, keys, list(map(_spelled, values)))
    except (pyarrow.ArrowException, OSError, UnicodeDecodeError) as error:
        raise UserError(f"Cannot read {path} as Parquet: {str(error).strip()}") from None


def _spelled(value: Any) -> Any:
    return str(value) if type(value) in (int, float) else value


FORMAT = Format(suffixes=(".parquet",), read=read)
