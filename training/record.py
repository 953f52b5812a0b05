"""A workdir's record of its config, tokenizer and versions, so later commands need nothing else."""

import dataclasses
import importlib.metadata
import json
from typing import Any

from etils import epath

from ..common.errors import UserError
from ..common.files import write_atomically
from ..model.ops.projection import flatten

FORMAT_VERSION = 1
NAME = "run.json"
_PACKAGES = ("diffcanvas", "jax", "flax", "kauldron", "grain", "gemma", "optax", "orbax-checkpoint")
# Changing these on resume does not change what is learnt, or is the way to extend a run.
_HARMLESS = ("workdir", "aux", "eval", "xm_job", "checkpointer", "log_", "sharding", "stop_after")


@dataclasses.dataclass(frozen=True)
class Record:
    config: dict[str, Any]  # The Kauldron config, as JSON.
    links: dict[str, list[str]]  # For each field of `aux`, the fields that take its value.
    identity: dict[str, str]  # The settings that saved weights depend on.
    tokenizer: str  # A built-in's name, or a file in the workdir.
    versions: dict[str, str] = dataclasses.field(
        default_factory=lambda: {name: importlib.metadata.version(name) for name in _PACKAGES}
    )

    def write(self, workdir: epath.Path) -> None:
        fields = {"format_version": FORMAT_VERSION} | dataclasses.asdict(self)
        write_atomically(workdir / NAME, json.dumps(fields, indent=1))

    def check_resumable(self, identity: dict[str, str], workdir: epath.Path) -> None:
        if changed := _changes(self.identity, identity, self.identity.keys() & identity.keys()):
            raise UserError(
                f"{workdir} holds a run of another model or tokenizer:\n{changed}\n"
                "Undo the change, or choose a new --cfg.workdir."
            )

    def changed_settings(self, config: dict[str, Any]) -> str:
        old, new = settings(self.config), settings(config)
        extended = (old["num_train_steps"], new["num_train_steps"])
        names = {
            name
            for name in old.keys() | new.keys()
            if not name.startswith(_HARMLESS)
            and not name.endswith("num_workers")
            and not ("steps" in name and (old.get(name), new.get(name)) == extended)
        }
        return _changes(old, new, names)


def read(workdir: epath.PathLike) -> Record | None:
    path = epath.Path(workdir) / NAME
    if not path.exists():
        return None
    try:
        fields = json.loads(path.read_bytes())
        if (version := fields.pop("format_version")) == FORMAT_VERSION:
            return Record(**fields)
    except (ValueError, KeyError, TypeError) as error:
        raise UserError(f"{path} is damaged ({error!r}).") from None
    raise UserError(f"{path} has format version {version}; upgrade diffcanvas to read it.")


def settings(config: dict[str, Any]) -> dict[str, Any]:
    """A config's JSON by dotted field name."""
    flat = {path.replace("/", "."): value for path, value in flatten(config).items()}
    return {name: value for name, value in flat.items() if not name.endswith("__id__")}


def aux_links(cfg: Any) -> dict[str, list[str]]:
    """JSON keeps no references, so each is found by changing its source and seeing what follows."""
    links = {}
    for name, value in list(cfg.get("aux", {}).items()):
        with cfg.aux.ignore_type():
            cfg.aux[name] = marker = f"<aux.{name}>"
            try:
                found = settings(json.loads(cfg.to_json()))
                links[name] = [path for path, x in found.items() if x == marker]
            except (TypeError, ValueError):  # The config computes with this field.
                pass
            finally:
                cfg.aux[name] = value
    return links


def _changes(old: dict[str, Any], new: dict[str, Any], names: set[str]) -> str:
    return "\n".join(
        f"  {name}: {old.get(name, 'unset')!s:.60} -> {new.get(name, 'unset')!s:.60}"
        for name in sorted(names)
        if old.get(name) != new.get(name)
    )
