"""A config as plain data, to record it and to compare it with another."""

import json
import os
from collections.abc import Iterable, Mapping
from typing import Any

from kauldron import konfig

from ..common.files import is_remote
from ..common.trees import by_name
from ..data.store import mixture
from ..data.tokenizing.built_in import BUILT_IN

# Fields that may hold a path, a Hub id or a built-in's name. A path may also be the first argument.
_SOURCES = ("bagz_path", "data", "checkpoint", "tokenizer", "source", "path")
_TAKE_A_SOURCE = ("Pretrained", "pretrained_config", "load_tokenizer", "make_sudoku_ds")


def absolute(source: str) -> str:
    """A local path as it can be opened from any folder. Anything else stays as it is."""
    if parts := mixture.parse(source):
        return ",".join(f"{absolute(path)}:{weight}" for path, weight in parts)
    # Bagz's `name@N.bagz` is not a file itself.
    probe = (os.path.dirname(source) or ".") if "@" in os.path.basename(source) else source
    local = not is_remote(source) and source not in BUILT_IN and os.path.exists(probe)
    return os.path.abspath(source) if local else source


def to_json(cfg: Any) -> dict[str, Any]:
    """With absolute paths, wherever they came from: the file, a flag or `kauldron.main`."""

    def visit(node: dict[str, Any]) -> dict[str, Any]:
        first = ["0"] if str(node.get("__qualname__")).endswith(_TAKE_A_SOURCE) else []
        sources = (key for key in (*_SOURCES, *first) if isinstance(node.get(key), str))
        return node | {key: absolute(node[key]) for key in sources}

    return json.loads(cfg.to_json(), object_hook=visit)


def from_json(config: Any) -> Any:
    """Without the ids that tie equal parts together, so that an override changes just one."""

    def untied(node: Any) -> Any:
        if isinstance(node, dict):
            return {key: untied(value) for key, value in node.items() if key != "__id__"}
        return tuple(map(untied, node)) if isinstance(node, list) else node

    return konfig.ConfigDict(untied(config))


def differing(old: Mapping[str, Any], new: Mapping[str, Any]) -> set[str]:
    """A name that only one side has differs too."""
    shared = old.keys() & new.keys()
    return {name for name in shared if old[name] != new[name]} | (old.keys() ^ new.keys())


def describe_changes(old: Mapping[str, Any], new: Mapping[str, Any], names: Iterable[str]) -> str:
    return "\n".join(
        f"  {name}: {old.get(name, 'unset')!s:.60} -> {new.get(name, 'unset')!s:.60}"
        for name in sorted(names)
    )


def aux_links(cfg: Any) -> dict[str, list[str]]:
    """JSON keeps no references, so each is found by changing its source and seeing what follows."""
    links = {}
    for name, value in list(cfg.get("aux", {}).items()):
        with cfg.aux.ignore_type():
            cfg.aux[name] = marker = f"<aux.{name}>"
            try:
                found = by_name(json.loads(cfg.to_json()))
                links[name] = [path for path, x in found.items() if x == marker]
            except (TypeError, ValueError):  # The config computes with this field.
                pass
            finally:
                cfg.aux[name] = value
    return links
