"""The answers that an evaluation has finished so far. They outlive an interruption."""

import contextlib
import os
import time
import uuid
from collections.abc import Generator, Iterable

from etils import epath

from ..common.storage.files import is_remote, matching, write_lines
from .logs import Row, read_rows

_SECONDS, _BUCKET_SECONDS = 1, 30  # Between two saves. A bucket takes much longer over each.


class Progress:
    """A folder with a file for each save, since a file in a bucket cannot be appended to."""

    def __init__(self, folder: epath.Path, *, is_writer: bool) -> None:
        self._folder, self._is_writer = folder, is_writer

    def read(self) -> list[Row]:
        paths = sorted(matching(self._folder, "*.jsonl"))
        return [row for path in paths for row in read_rows(path)]

    def saving(self, rows: Iterable[Row]) -> Generator[Row]:
        """Passes the rows on, and saves them now and then, and when they end or raise."""
        interval = _BUCKET_SECONDS if is_remote(self._folder) else _SECONDS
        waiting, due = [], time.monotonic() + interval
        try:
            for row in rows:
                waiting.append(row)
                if time.monotonic() > due:
                    self._save(waiting)
                    waiting, due = [], time.monotonic() + interval
                yield row
        finally:
            self._save(waiting)

    def delete(self) -> None:
        """Also deletes its parents `unfinished`, `step_N` and `eval`, if that leaves them empty."""
        if self._is_writer and self._folder.exists():
            self._folder.rmtree()
            for folder in () if is_remote(self._folder) else self._folder.parents[:3]:
                with contextlib.suppress(OSError):
                    os.rmdir(folder)

    def _save(self, rows: list[Row]) -> None:
        if rows and self._is_writer:
            write_lines(self._folder / f"{uuid.uuid4().hex}.jsonl", rows)
