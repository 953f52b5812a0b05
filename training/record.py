"""A workdir's record of its config, tokenizer and versions, so later commands need nothing else."""

import dataclasses
import importlib.metadata
import json
from typing import Any

from etils import epath

from ..common.files import reach, write_atomically
from ..common.versions import read_versioned
from . import migrations

FORMAT_VERSION = 2
NAME = "run.json"
_PACKAGES = ("diffcanvas", "jax", "flax", "kauldron", "grain", "gemma", "optax", "orbax-checkpoint")


@dataclasses.dataclass(frozen=True)
class Record:
    config: dict[str, Any]  # The Kauldron config, as JSON.
    links: dict[str, list[str]]  # For each field of `aux`, the fields that take its value.
    identity: dict[str, str]  # The settings that saved weights depend on.
    tokenizer: str  # A built-in's name, or a file in the workdir.
    special_tokens: dict[str, Any]  # For `Tokenizer.with_special`.
    prompt: dict[str, Any] | None = None  # The `Prompt` of the training data.
    revision: str | None = None  # The commit of a checkpoint from the Hub.
    too_long: dict[str, int] = dataclasses.field(default_factory=dict)  # Left out, by dataset.
    base_fingerprint: str | None = None  # Of a LoRA's frozen weights.
    warm_start: dict[str, Any] | None = None  # The `Origin` of its first weights.
    run_id: str = ""  # For a tracker.
    versions: dict[str, str] = dataclasses.field(
        default_factory=lambda: {name: importlib.metadata.version(name) for name in _PACKAGES}
    )
    format_version: int = FORMAT_VERSION  # That of the file, before any migration.

    @property
    def edition(self) -> int:
        return self.config.get("edition", 1)

    def write(self, workdir: epath.Path) -> None:
        fields = dataclasses.asdict(self) | {"format_version": FORMAT_VERSION}
        write_atomically(workdir / NAME, json.dumps(fields, indent=1))


def read(workdir: epath.PathLike) -> Record | None:
    path = reach(workdir) / NAME

    def parse(version: int, fields: dict[str, Any]) -> Record:
        if version == 1:
            fields = migrations.record_from_1(fields, path.parent)
        fields.setdefault("prompt", migrations.prompt_from(fields["config"]))
        return Record(**fields, format_version=version)

    return read_versioned(path, FORMAT_VERSION, parse) if path.exists() else None
