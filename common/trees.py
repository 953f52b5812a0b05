"""Nested dictionaries, such as weights and configs in JSON, addressed by path."""

import hashlib
import json
import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any

type Json = dict[str, Any]


def flatten(tree: Mapping[str, Any]) -> dict[str, Any]:
    """Turns `{"a": {"b": x}}` into `{"a/b": x}`."""
    flat: dict[str, Any] = {}
    for name, value in tree.items():
        if isinstance(value, Mapping):
            flat |= {f"{name}/{path}": leaf for path, leaf in flatten(value).items()}
        else:
            flat[name] = value
    return flat


def nest(flat: Mapping[str, Any]) -> dict[str, Any]:
    tree: dict[str, Any] = {}
    for path, value in flat.items():
        *parents, name = path.split("/")
        node = tree
        for parent in parents:
            node = node.setdefault(parent, {})
        node[name] = value
    return tree


def by_name(config: Json) -> dict[str, Any]:
    """Flattens a config under dotted names, without the ids by which konfig ties shared objects."""
    flat = {path.replace("/", "."): value for path, value in flatten(config).items()}
    return {name: value for name, value in flat.items() if not name.endswith("__id__")}


def is_under(name: str, fields: Iterable[str]) -> bool:
    """Whether a dotted name is one of `fields`, or lies inside one."""
    return any(name == field or name.startswith(f"{field}.") for field in fields)


def differing(old: Mapping[str, Any], new: Mapping[str, Any]) -> set[str]:
    """Returns the names that have different values, or that only one side has."""
    shared = old.keys() & new.keys()
    return {name for name in shared if old[name] != new[name]} | (old.keys() ^ new.keys())


def map_nodes(change: Callable[[Json], Any], config: Json) -> Json:
    """Copies a config, and applies `change` to each of its dicts, the innermost first."""
    return json.loads(json.dumps(config), object_hook=change)


def callable_name(node: Any) -> str:
    """Returns `Gemma` for the config node `model.Gemma(...)`, and "" if it is no call."""
    qualname = node.get("__qualname__", "") if isinstance(node, Mapping) else ""
    return qualname.replace(":", ".").rpartition(".")[2]


def short_hash(value: Any) -> str:
    """Returns eight hex digits that identify a JSON value."""
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:8]


def describe(setting: Any) -> str:
    """Returns a `repr` that is the same in every process, and shows a plain object's attributes."""
    text = repr(setting)
    if type(setting).__repr__ is object.__repr__:
        text += repr(getattr(setting, "__dict__", ""))
    return re.sub(r" at 0x\w+", "", text)


def brief(text: str) -> str:
    """Shortens a long setting, such as a verifier with its layout, and adds a hash of the whole."""
    return text if len(text) <= 60 else f"{text[:30]}… {short_hash(text)}"
