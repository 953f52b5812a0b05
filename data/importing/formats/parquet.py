"""Parquet."""

from collections.abc import Iterator
from typing import Any

from etils import epath

from ....common.errors import UserError
from ....common.limits import MAX_NESTING, check_expansion
from .rows import Format, Row, column_key, too_deep

_BATCH = 128  # Rows, each of which may hold a megabyte.


def read(path: str) -> Iterator[Row]:
    import pyarrow.parquet

    try:
        with epath.Path(path).open("rb") as file:
            # By default, PyArrow buffers a whole row group, which may be the whole file.
            table = pyarrow.parquet.ParquetFile(
                file, page_checksum_verification=True, pre_buffer=False, buffer_size=2**20
            )
            _check_limits(path, table)
            keys, number = list(map(column_key, table.schema_arrow.names)), 0
            for batch in table.iter_batches(_BATCH, use_threads=False):
                for values in zip(*(column.to_pylist() for column in batch.columns), strict=True):
                    number += 1
                    if any(value not in (None, "") for value in values):
                        yield Row(number, keys, list(map(_spelled, values)))
    except UserError:
        raise
    except (pyarrow.ArrowException, OSError, ValueError, OverflowError) as error:
        raise UserError(f"Cannot read {path} as Parquet: {str(error).strip()}") from None


def _check_limits(path: str, table: Any) -> None:
    size = sum(table.metadata.row_group(i).total_byte_size for i in range(table.num_row_groups))
    check_expansion(path, epath.Path(path).stat().length, size)
    kinds = table.schema_arrow.types
    for _ in range(MAX_NESTING - 1):
        kinds = [kind.field(i).type for kind in kinds for i in range(kind.num_fields)]
    if kinds:
        raise UserError(f"{path}: {too_deep()}.")


def _spelled(value: Any) -> Any:
    return str(value) if type(value) in (int, float) else value


# pandas suggests `.parquet.gzip` for a file that uses Parquet's internal compression.
FORMAT = Format(suffixes=(".parquet", ".parquet.gzip"), read=read)
