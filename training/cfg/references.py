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
from ...common.storage.files import is_remote
from ...common.trees import Json, by_name, callable_name, differing, is_under, map_nodes
from ...data.store import mixture
from ...data.tokenizing.built_in import BUILT_IN
from ...workdir.record import Settings

# Fields that may hold a path, a Hub id or a built-in's name. A path may also be the first argument.
_PATH_FIELDS = ("bagz_path", "data", "scored", "checkpoint", "tokenizer", "source", "path")
_TAKE_A_PATH = (
    *("Pretrained", "pretrained_config", "pretrained_backbone"),
    *("load_tokenizer", "make_sudoku_ds"),
)
_DATA = "train_ds.bagz_path"
_PROBE = "<probe>"
# A number is probed with these factors. The far ones reveal a cap or a floor in a formula.
_SCALES: dict[type, list[Any]] = {int: [2, 2**10], float: [2, 2**10, 2**-10]}


@konfig.ref_fn
def choose(condition: Any, if_set: Any, otherwise: Any) -> Any:
    """An `if` that is decided after the flags have been applied."""
    return if_set if condition else otherwise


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
        *("num_train_steps", "train_ds.batch_size", _DATA),
        *(f"schedules.{name}" for name in cfg.get("schedules") or ()),
    ]
    config, links, derived = to_json(cfg), {}, {}
    before = by_name(json.loads(cfg.to_json()))
    for source in sources:
        links[source], derived[source] = _followers(cfg, before, source)
    data = by_name(config).get(_DATA)
    if data and links.get("aux.data") == derived.get("aux.data") == []:
        # An override of the dataset's own field has cut this reference. It can still move the data.
        config["aux"]["data"], links["aux.data"] = data, [_DATA, *links[_DATA]]
    return Settings(config=config, links=_nonempty(links), derived=_nonempty(derived))


def from_settings(settings: Settings) -> konfig.ConfigDict:
    """Returns a config whose linked fields follow their sources again, as in its file."""
    cfg, recorded = from_json(settings.config), by_name(settings.config)

    def follow(source: str, name: str) -> Any:
        parent, key = _locate(cfg, source)
        now, then, own = parent[key], recorded.get(source), recorded.get(name)
        if own == then:
            return now
        if now == then:  # The two may differ because only one is known to be a path.
            return own
        if isinstance(own, int | float) and isinstance(then, int | float):
            return round(now * own / then) if isinstance(own, int) else now * own / then
        return now

    for source, followers in settings.links.items():
        for name in followers:
            parent, key = _locate(cfg, name)
            parent[key] = konfig.ref_fn(follow, source, name)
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


def _followers(cfg: konfig.ConfigDict, before: Json, source: str) -> tuple[list[str], list[str]]:
    """Returns the fields that copy or scale a source, and those that depend on it in other ways.

    Args:
      before: the config's fields by name, without any probe.
    """
    parent, key = _locate(cfg, source)
    if key not in parent:
        return [], []
    value = parent[key]
    if source == "aux.checkpoint" and isinstance(value, str) and value:
        # A run's checkpoint can only move. A probe would also undo what its family has chosen.
        return sorted(name for name, x in before.items() if x == value and name != source), []
    scales = _SCALES[type(value)] if type(value) in _SCALES and value else [None]
    changed, follows = set[str](), []
    for scale in scales:
        try:
            with _temporarily(parent, key, scale * value if scale else _PROBE):
                after = by_name(json.loads(cfg.to_json()))
        except Exception:  # The config computes with this field, in a way that fails on the probe.
            return [], ["other fields"]
        changed |= {name for name in differing(before, after) if not is_under(name, [source])}
        if scale:
            numbers = (name for name, x in before.items() if type(x) in _SCALES)
            follows.append({name for name in numbers if after.get(name) == scale * before[name]})
        else:  # The probe may have replaced a whole object, whose own name is no field in `before`.
            names = after if isinstance(value, konfig.ConfigDict) else before
            follows.append({name for name in names if after.get(name) == _PROBE})
    linked = sorted(changed.intersection(*follows))
    return linked, sorted(name for name in changed if not is_under(name, linked))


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
