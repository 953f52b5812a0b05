"""The bytes and the lines of a user's file, which may be compressed."""

import bz2
import contextlib
import functools
import gzip
import io
import lzma
import re
import sys
import zipfile
import zlib
from collections.abc import Callable, Iterator
from typing import Any

from etils import epath

from ....common.errors import UserError
from ....common.files import reach
from ....common.limits import MAX_RECORD_BYTES, TooLongError, check_expansion

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

_OPENERS: dict[str, Any] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open, ".zst": zstd.open}
_BROKEN = (OSError, EOFError, zlib.error, lzma.LZMAError, zipfile.BadZipFile, zstd.ZstdError)
_COMPRESSED = re.compile(r"\.(gz|bz2|xz|zst|zip)$")


def plain_name(path: str) -> str:
    """Returns the path in lower case, without a compression suffix such as `.gz`."""
    return _COMPRESSED.sub("", str(path).lower())


def require_file(path: str) -> None:
    if path != "-" and not reach(path).exists():
        raise UserError(f"The file {path} is missing.")


def read_pieces(path: str) -> Iterator[str]:
    """Yields lines with their endings, splitting very long ones. Invalid UTF-8 is escaped."""
    with unpacked(path) as stream:
        text = io.TextIOWrapper(stream, "utf-8-sig", "surrogateescape", newline="")
        yield from iter(functools.partial(text.readline, MAX_RECORD_BYTES + 1), "")


def whole_lines(path: str, pieces: Iterator[str], before: int = 0) -> Iterator[str]:
    for number, line in enumerate(pieces, before + 1):
        if "\0" in line:
            raise UserError(
                f"{path}, line {number}: this is not UTF-8 text. Save it as UTF-8 CSV or "
                "text, or give a compressed file its usual suffix."
            )
        if len(line) > MAX_RECORD_BYTES:
            raise TooLongError(
                f"{path}, line {number}: the line is over the limit of "
                f"{MAX_RECORD_BYTES:,} characters."
            )
        yield line


@contextlib.contextmanager
def unpacked(path: str) -> Iterator[Any]:
    """Opens a file as a stream of decompressed bytes. The path `-` means standard input."""
    require_file(path)
    if path == "-":
        yield sys.stdin.buffer
        return
    suffix = epath.Path(path).suffix.lower()
    try:
        with epath.Path(path).open("rb") as raw:
            if suffix in _OPENERS:
                yield _decompressed(path, raw, _OPENERS[suffix])
            else:
                yield _only_member(path, raw) if suffix == ".zip" else raw
    except _BROKEN as error:
        raise UserError(f"Cannot read {path}: {error}") from None


def peek_at_input(size: int) -> bytes:
    """Returns the start of standard input without consuming it."""
    old = sys.stdin  # Keep a reference: if it were garbage-collected, it would close its buffer.
    head = io.BytesIO(old.buffer.read(size))
    joined = _Stream(lambda count: head.read(count) or old.buffer.read(count))
    sys.stdin = io.TextIOWrapper(io.BufferedReader(joined))
    return head.getvalue()


class _Stream(io.RawIOBase):
    """Wraps a `read` function as a stream, and counts the bytes that were read."""

    def __init__(self, read: Callable[[int], bytes]) -> None:
        self._read, self.count = read, 0

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        data = self._read(len(buffer))
        buffer[: len(data)] = data
        self.count += len(data)
        return len(data)


def _decompressed(path: str, raw: Any, opener: Any) -> Any:
    # Small reads keep `packed.count` close to the number of bytes that were really decompressed.
    packed = _Stream(lambda size: raw.read(min(size, 4096)))
    inner = opener(packed)

    def read(size: int) -> bytes:
        check_expansion(path, packed.count, given.count)
        return inner.read(size)

    return io.BufferedReader(given := _Stream(read), 2**16)


def _only_member(path: str, raw: Any) -> Any:
    try:
        archive = zipfile.ZipFile(raw)
        members = [m for m in archive.infolist() if not re.search(r"/$|^__MACOSX/", m.filename)]
        if len(members) == 1:
            check_expansion(path, members[0].compress_size, members[0].file_size)
            return archive.open(members[0])
    except (RuntimeError, UnicodeDecodeError) as error:  # Such as a password, or another method.
        raise zipfile.BadZipFile(error) from None
    raise UserError(f"{path} holds {len(members)} files. Unpack it and name those to read.")
