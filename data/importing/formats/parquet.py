"""Parquet, with the two types that the `datasets` library adds: JSON and class labels."""

import json
from collections.abc import Iterator
from typing import Any

from ....common.limits import check_expansion
from . import streams
from .json_rows import check_nesting, parse_json
from .rows import Format, Row, column_key

_BATCH = 128  # Rows, each of which may hold a megabyte.


def read(path: str) -> Iterator[Row]:
    import pyarrow.parquet

    with streams.seekable(path) as file:
        # By default, PyArrow buffers a whole row group, which may be the whole file.
        options = {"page_checksum_verification": True, "pre_buffer": False, "buffer_size": 2**20}
        table = pyarrow.parquet.ParquetFile(file, **options)
        groups = map(table.metadata.row_group, range(table.num_row_groups))
        check_expansion(path, file.seek(0, 2), sum(each.total_byte_size for each in groups))
        schema, batches = table.schema_arrow, table.iter_batches(_BATCH, use_threads=False)
        about = json.loads((schema.metadata or {}).get(b"huggingface", "{}")).get("info", {})
        kinds = pyarrow.struct(schema), about.get("features")
        keys = list(map(column_key, schema.names))
        for number, row in enumerate((row for each in batches for row in each.to_pylist()), 1):
            if any(value not in (None, "") for value in row.values()):
                yield Row(number, keys, list(_decoded(check_nesting(row), *kinds).values()))


def _decoded(value: Any, kind: Any, feature: Any) -> Any:
    """`kind` is the value's Arrow type, and `feature` what `datasets` says of it."""
    if isinstance(value, str):
        return parse_json(value) if getattr(kind, "extension_name", "") == "arrow.json" else value
    feature = (feature[0] if isinstance(feature, list) else feature) or {}
    own = feature["feature"] if "_type" in feature and "feature" in feature else feature
    if isinstance(value, dict):
        return {k: _decoded(x, kind[k].type, own.get(k)) for k, x in value.items()}
    if isinstance(value, list) and hasattr(kind, "value_type"):
        return [_decoded(x, kind.value_type, own) for x in value]
    if type(value) is int and feature.get("_type") == "ClassLabel":  # -1 is an unlabelled row.
        return feature["names"][value] if 0 <= value < len(feature["names"]) else None
    return None if value != value else value  # NaN.


# pandas suggests `.parquet.gzip` for a file that uses Parquet's internal compression.
FORMAT = Format(suffixes=(".parquet", ".parquet.gzip"), read=read)
