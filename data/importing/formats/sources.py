"""Expands a name into files. It may name a file, a folder, a glob or a dataset on the Hub."""

import glob
import os
import re

import fsspec

from ....common import files, hub
from ....common.errors import UserError
from . import format_of
from .streams import plain_name

_HUB = re.compile(r"hf://datasets/([^/]+/[^/]+)/?(.*)")
_TEXT = (".csv", ".tsv", ".json", ".jsonl", ".ndjson", ".txt")
_NOT_DATA = re.compile(r"(readme|licen[cs]e|dataset_infos?|dataset_dict|state|manifest)\.\w+")


def expand(name: str) -> list[str]:
    """Returns the files, sorted by name. A folder is searched recursively, without hidden files."""
    if name == "-":
        return [name]
    on_hub = name.startswith("hf://")
    local = _download(name) if on_hub else name
    if (path := files.reach(local)).is_dir():
        pattern = f"{glob.escape(local.rstrip('/'))}/**"
        found = list(filter(_is_data, _matches(pattern)))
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


def _is_data(path: str) -> bool:
    name = plain_name(os.path.basename(path))
    return not _NOT_DATA.fullmatch(name) and (name.endswith(_TEXT) or bool(format_of(path)))


def _download(name: str) -> str:
    """Downloads an `hf://` path and returns the corresponding path in the Hub's local cache."""
    if not (parts := _HUB.fullmatch(name)):
        raise UserError(f"{name} must have the form hf://datasets/OWNER/NAME[@REVISION]/PATH.")
    inner = parts[2].rstrip("/")
    patterns = [inner, inner.replace("**/", ""), f"{inner}/*"] if inner else ["*"]
    return os.path.join(hub.download(parts[1], patterns, kind="dataset"), inner)
