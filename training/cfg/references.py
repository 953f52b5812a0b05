"""Converts a config to `Settings` and back, without losing what its fields take from each other.

JSON holds only the value of a reference such as `cfg.ref.num_train_steps`. So each reference is
found by changing its source, and seeing which fields follow.
"""

import contextlib
import functools
import json
import os
from collections.abc import Collection, Iterator
from typing import Any

import ml_collections
from kauldron import konfig

from ...common.errors import UserError
from ...common.files import is_remote
from ...common.trees import Json, by_name, callable_name, differing, is_under, map_nodes
from ...data.store import mixture
from ...data.tokenizing.built_in import BUILT_IN
from ...workdir.record import Settings

# Fields that may hold a path, a Hub id or a built-in's name. A path may also be the first argument.
_PATH_FIELDS = ("bagz_path", "data", "checkpoint", "tokenizer", "source", "path")
_TAKE_A_PATH = ("Pretrained", "pretrained_config", "load_tokenizer", "make_sudoku_ds")
_PROBE = "<probe>"


def absolute(source: str) -> str:
    """Makes a local path absolute. A Hub id, a bucket or a built-in's name stays as it is."""
    if parts := mixture.parse(source):
        return ",".join(f"{absolute(path)}:{weight}" for path, weight in parts)
    # Bagz's `name@N.bagz` is not a file itself.
    probe = (os.path.dirname(source) or ".") if "@" in os.path.basename(source) else source
    local = not is_remote(source) and source not in BUILT_IN and os.path.exists(probe)
    return os.path.abspath(source) if local else source


def to_json(cfg: konfig.ConfigDict) -> Json:
    """Paths become absolute, so that the record works from any folder."""

    def with_absolute_paths(node: Json) -> Json:
        keys = (*_PATH_FIELDS, "0") if callable_name(node) in _TAKE_A_PATH else _PATH_FIELDS
        return node | {key: absolute(node[key]) for key in keys if isinstance(node.get(key), str)}

    try:
        return json.loads(cfg.to_json(), object_hook=with_absolute_paths)
    except (TypeError, ValueError) as error:
        raise UserError(f"Bad config: {error}") from None


def from_json(config: Json) -> konfig.ConfigDict:
    def with_tuples(node: Json) -> Json:
        return {key: tuple(x) if isinstance(x, list) else x for key, x in node.items()}

    return konfig.ConfigDict(map_nodes(with_tuples, config))


def to_settings(cfg: konfig.ConfigDict) -> Settings:
    """Finds the references to the fields that a later command is likely to override."""
    sources = [
        *(f"aux.{name}" for name in cfg.get("aux") or ()),
        "num_train_steps",
        "train_ds.batch_size",
        *(f"schedules.{name}" for name in cfg.get("schedules") or ()),
    ]
    config, links, derived = to_json(cfg), {}, {}
    before = by_name(json.loads(cfg.to_json()))
    for source in sources:
        parent, key = _locate(cfg, source)
        if key not in parent:
            continue
        value = parent[key]
        probe = 2 * value if type(value) in (int, float) and value else _PROBE
        try:
            with _temporarily(parent, key, probe):
                after = by_name(json.loads(cfg.to_json()))
        except Exception:  # The config computes with this field, in a way that fails on the probe.
            derived[source] = ["other fields"]
            continue
        changed = sorted(name for name in differing(before, after) if not is_under(name, [source]))
        if isinstance(value, konfig.ConfigDict):  # The probe has replaced a whole object.
            links[source] = [name for name in changed if after.get(name) == _PROBE]
        else:
            shared = (name for name in changed if name in before and name in after)
            links[source] = [n for n in shared if _follows(before[n], after[n], value, probe)]
        derived[source] = [name for name in changed if not is_under(name, links[source])]
    return Settings(config=config, links=_nonempty(links), derived=_nonempty(derived))


def from_settings(settings: Settings) -> konfig.ConfigDict:
    """Returns a config whose linked fields follow their sources again, as in its file."""
    cfg = from_json(settings.config)

    def follow(source: str, factor: float, kind: type) -> Any:
        parent, key = _locate(cfg, source)
        if factor == 1:
            return parent[key]
        return round(parent[key] * factor) if kind is int else parent[key] * factor

    flat = by_name(settings.config)
    for source, followers in settings.links.items():
        for name in followers:
            factor = 1 if flat.get(name) == flat.get(source) else flat[name] / flat[source]
            parent, key = _locate(cfg, name)
            parent[key] = konfig.ref_fn(follow, source, factor, type(flat.get(name)))
    return cfg


def check_derived(settings: Settings, config: Json, overridden: Collection[str]) -> None:
    """Refuses a change that would leave stale the fields which the config file computed from it."""
    changed = differing(by_name(settings.config), by_name(config))
    for source, followers in settings.derived.items():
        stale = [name for name in followers if not is_under(name, overridden)]
        if stale and any(is_under(name, [source]) for name in changed):
            raise UserError(
                f"The run's config file computed {', '.join(stale[:4])} from cfg.{source}, and the "
                "record cannot do that again. Override those too, or give `train` the file with "
                "--cfg."
            )


def _follows(old: Any, new: Any, value: Any, probe: Any) -> bool:
    """Whether a field is a copy or a multiple of a source that changed from `value` to `probe`."""
    if probe == _PROBE:
        return (old, new) == (value, _PROBE)
    return type(old) in (int, float) and new == 2 * old


def _locate(cfg: konfig.ConfigDict, name: str) -> tuple[Any, str]:
    *parents, key = name.split(".")
    return functools.reduce(lambda node, part: node.get(part) or {}, parents, cfg), key


@contextlib.contextmanager
def _temporarily(node: konfig.ConfigDict, key: str, value: Any) -> Iterator[None]:
    field = dict(node.items(preserve_field_references=True))[key]
    # Assigning to a field that is itself a reference erases its computation, so that is put back.
    state = dict(vars(field)) if isinstance(field, ml_collections.FieldReference) else None
    with node.ignore_type():
        try:
            node[key] = value
            yield
        finally:
            if state is None:
                node[key] = field
            else:
                vars(field).update(state)


def _nonempty(followers: dict[str, list[str]]) -> dict[str, list[str]]:
    return {source: names for source, names in followers.items() if names}
