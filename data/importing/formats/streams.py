"""The bytes and the lines of a user's file, which may be compressed."""

import contextlib
import io
import json
import re
import tempfile
import zipfile
from collections.abc import Callable, Iterator
from typing import Any

import fsspec

from ....common.errors import UserError, first_line
from ....common.limits import check_expansion
from ....common.storage.files import reach
from .rows import File

NOT_UTF_8 = "the text is not UTF-8. Name its encoding, such as --encoding=cp1252 for Excel's CSV"


def plain_name(path: str) -> str:
    """Returns the path in lower case, without a compression suffix such as `.gz`."""
    return re.sub(r"\.(gz|bz2|xz|zst|zip)$", "", str(path).lower())


def read_lines(file: File) -> Iterator[str]:
    """Yields lines with their endings, splitting very long ones. Invalid bytes are escaped."""
    with _unpacked(file.path) as (stream, limited):
        text = _decoded(file, stream, newline="")
        yield from limited(lambda: text.readline(file.longest_row + 1))


def read_blocks(file: File) -> Iterator[str]:
    """Yields the text in blocks, with every line ending as `\\n`. Invalid bytes are escaped."""
    with _unpacked(file.path) as (stream, limited):
        text = _decoded(file, stream, newline=None)
        yield from limited(lambda: text.read(2**16))


def _decoded(file: File, stream: Any, newline: str | None) -> io.TextIOWrapper:
    encoding = file.encoding or json.detect_encoding(stream.peek(4)[:4])  # By its BOM.
    return io.TextIOWrapper(stream, encoding, "surrogateescape", newline=newline)


def whole_lines(file: File, pieces: Iterator[str]) -> Iterator[str]:
    path = file.path
    for number, line in enumerate(pieces, 1):
        if "\0" in line:
            raise UserError(f"{path}, line {number}: text has no NUL. Is the suffix right?")
        if len(line) > file.longest_row:
            limit = f"the line is over the limit of {file.longest_row:,} characters"
            raise UserError(f"{path}, line {number}: {limit}.")
        yield line


@contextlib.contextmanager
def seekable(path: str) -> Iterator[Any]:
    """Opens a file's bytes for random access. An error in the block counts as a damaged file."""
    with _unpacked(path) as (stream, limited), tempfile.TemporaryFile() as copy:
        if plain_name(path) != path.lower():
            copy.writelines(limited(lambda: stream.read(2**20)))
            (stream := copy).seek(0)
        yield stream


@contextlib.contextmanager
def _unpacked(path: str) -> Iterator[tuple[Any, Callable[[Callable[[], Any]], Iterator[Any]]]]:
    """Yields the decompressed stream, and a loop that reads it within the limit on expansion."""

    def limited(read: Callable[[], Any]) -> Iterator[Any]:
        size = 0
        while piece := read():
            if (size := size + len(piece)) % 2**20 < len(piece):  # Once a megabyte.
                check_expansion(path, raw.tell(), size)
            yield piece

    if not reach(path).exists():
        raise UserError(f"The file {path} is missing.")
    try:
        with reach(path).open("rb") as raw:
            kind, options = fsspec.utils.infer_compression(path), {}
            if kind == "zip":  # fsspec would take the first of several files.
                names = [x for x in zipfile.ZipFile(raw).namelist() if not re.search("/$|^__", x)]
                if len(names) != 1:
                    raise UserError(f"{path} holds {len(names)} files. Unpack it and name those.")
                options = {"filename": names[0]}
            unpack = fsspec.compression.compr[kind if plain_name(path) != path.lower() else None]
            yield io.BufferedReader(unpack(raw, mode="rb", **options)), limited
    except Exception as error:  # Each library that unpacks or parses a file has its own errors.
        if isinstance(error, UserError) and path in str(error):
            raise
        raise UserError(f"Cannot read {path}: {first_line(error)}") from None
