"""The lines of a user's file, which may be compressed."""

import bz2
import contextlib
import gzip
import io
import lzma
import re
import sys
import zipfile
import zlib
from collections.abc import Iterator
from typing import Any

from etils import epath

from ...common.errors import UserError
from ...common.files import reach
from ...common.limits import MAX_RECORD_BYTES, TooLongError

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

_OPENERS: dict[str, Any] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open, ".zst": zstd.open}
_BROKEN = (OSError, EOFError, zlib.error, lzma.LZMAError, zipfile.BadZipFile, zstd.ZstdError)


def require_file(path: str) -> None:
    if path != "-" and not reach(path).exists():
        raise UserError(f"The file {path} is missing.")


def read_lines(path: str) -> Iterator[str]:
    """Lines with their endings; `-` is standard input. Bytes that are not UTF-8 are escaped."""
    require_file(path)
    try:
        with _open(path) as stream:
            text = io.TextIOWrapper(stream, "utf-8-sig", "surrogateescape", newline="")
            for number, line in enumerate(iter(lambda: text.readline(MAX_RECORD_BYTES + 1), ""), 1):
                if len(line) > MAX_RECORD_BYTES:
                    raise TooLongError(
                        f"{path}, line {number}: the line is over the limit of "
                        f"{MAX_RECORD_BYTES:,} characters."
                    )
                if "\0" in line:
                    raise UserError(
                        f"{path}, line {number}: this is not UTF-8 text. Save it as UTF-8 CSV or "
                        "text, or give a compressed file its usual suffix."
                    )
                yield line
    except _BROKEN as error:
        raise UserError(f"Cannot read {path}: {error}") from None


@contextlib.contextmanager
def _open(path: str) -> Iterator[Any]:
    if path == "-":
        yield sys.stdin.buffer
        return
    suffix = epath.Path(path).suffix.lower()
    with epath.Path(path).open("rb") as raw:
        if suffix != ".zip":
            yield _OPENERS[suffix](raw) if suffix in _OPENERS else raw
            return
        archive = zipfile.ZipFile(raw)  # type: ignore[call-overload]
        members = [n for n in archive.namelist() if not re.search(r"/$|^__MACOSX/", n)]
        if len(members) != 1:
            raise UserError(f"{path} holds {len(members)} files. Unpack it and name those to read.")
        yield archive.open(members[0])
