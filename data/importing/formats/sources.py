"""Expands a name into files. It may name a file, a folder, a glob or a dataset on the Hub."""

import atexit
import glob
import os
import re
import shutil
import sys
import tempfile
from pathlib import Path

import fsspec

from ....common.errors import UserError
from ....common.phases import say
from ....common.storage import files, hub
from . import format_of
from .rows import listed
from .streams import plain_name

_TEXT = (".csv", ".tsv", ".json", ".jsonl", ".ndjson", ".txt")
_NOT_DATA = re.compile(r"(readme|licen[cs]e|dataset_infos?|dataset_dict|state|manifest)\.\w+")
_NO_DOCUMENT = re.compile(r"(readme|licen[cs]e)(\.\w+)?|(dataset_\w+|state|manifest)\.json")


def expand(name: str, *, any_suffix: bool = False) -> list[str]:
    """Returns the files, sorted by name. A folder is searched recursively, without hidden files."""
    if name == "-" or Path(name).is_fifo():
        return [_spooled(name)]
    on_hub = name.startswith("hf://")
    local = _download(name) if on_hub else name
    if (path := files.reach(local)).is_dir():
        found = _matches(f"{glob.escape(local.rstrip('/'))}/**")
        found = [x for x in found if any_suffix or plain_name(x).endswith(_TEXT) or format_of(x)]
        not_data = _NO_DOCUMENT if any_suffix else _NOT_DATA
        about = {x for x in found if not_data.fullmatch(plain_name(os.path.basename(x)))}
        found = [x for x in found if x not in about]
        if about and any_suffix:
            names = listed([x.removeprefix(local).lstrip("/") for x in sorted(about)])
            say(f"Left out of {name}, as describing the data: {names}. Name a file to keep it.")
    elif path.exists() or not (on_hub or re.search(r"[*?[]", name)):
        return [local]
    else:
        found = _matches(local)
    if not found:
        raise UserError(f"{name} has no files of examples. docs/files.md lists the formats.")
    return found


def _matches(pattern: str) -> list[str]:
    if not files.is_remote(pattern):
        return sorted(filter(os.path.isfile, glob.glob(pattern, recursive=True)))
    system, inner = fsspec.url_to_fs(pattern)
    found = system.glob(inner, detail=True).items()
    shown = (name for name, about in found if about["type"] == "file" and "/." not in name)
    return sorted(f"{pattern.partition('://')[0]}://{name}" for name in shown)


def _download(name: str) -> str:
    """Downloads an `hf://` path and returns the corresponding path in the Hub's local cache."""
    import huggingface_hub

    try:
        uri = huggingface_hub.parse_hf_uri(name)
    except ValueError as error:
        raise UserError(f"{error} Write hf://datasets/OWNER/NAME[@REVISION]/PATH.") from None
    inner = uri.path_in_repo.rstrip("/")
    patterns = [inner, inner.replace("**/", ""), f"{inner}/*"] if inner else ["*"]
    return f"{hub.download(hub.at_revision(uri.id, uri.revision), patterns, 'dataset')}/{inner}"


def _spooled(name: str) -> str:
    """Copies a pipe into the temporary folder, since a file is read more than once."""
    atexit.register(shutil.rmtree, folder := tempfile.mkdtemp())
    path = os.path.join(folder, "standard input" if name == "-" else os.path.basename(name))
    with open(path, "wb") as copy, sys.stdin.buffer if name == "-" else open(name, "rb") as pipe:
        shutil.copyfileobj(pipe, copy)
    return path
