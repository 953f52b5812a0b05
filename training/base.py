"""The checkpoint beneath a LoRA. A workdir does not hold it, and knows it by a fingerprint."""

import ast
import contextlib
import dataclasses
import json
import os
from typing import Any

from ..common.errors import CheckpointError, UserError
from ..model.backbone import Params
from ..model.checkpoints.fingerprint import Fingerprint
from ..model.checkpoints.pretrained import Pretrained
from . import settings
from .messages import say
from .record import Record

SOURCE = "model.pretrained.source"


def source_of(run: Record) -> str | None:
    """Of a run with a LoRA."""
    if run.identity.get("model.lora", "NoneType") == "NoneType" or SOURCE not in run.identity:
        return None
    return settings.absolute(ast.literal_eval(run.identity[SOURCE]))


def is_gone(source: str) -> bool:
    """Of a recorded source, whose folders are absolute."""
    return os.path.isabs(source) and not os.path.isdir(source)


def moved(run: Record, source: str) -> Record:
    """As if the run had always read its base from `source`. Only `load` can tell if that holds."""
    old, new = source_of(run), settings.absolute(source)
    if old in (None, new):
        return run

    def replaced(node: dict[str, Any]) -> dict[str, Any]:
        return {key: new if value == old else value for key, value in node.items()}

    config = json.loads(json.dumps(run.config), object_hook=replaced)
    identity = run.identity | {SOURCE: repr(new)}
    return dataclasses.replace(run, config=config, identity=identity, revision=None)


def following(run: Record, model: Any) -> Record:
    return moved(run, model.pretrained.source) if model.lora else run


def load(pretrained: Pretrained, described: Params, run: Record | None) -> tuple[Params, str]:
    """The weights and their fingerprint, which must be the one that `run` was trained on."""
    expected, old = (run.base_fingerprint, source_of(run)) if run else (None, None)
    if run and old and not expected and old != settings.absolute(pretrained.source):
        with contextlib.suppress(CheckpointError):
            expected = load(Pretrained(old, run.revision), described, None)[1]
        if not expected:
            say(
                f"Warning: this run recorded no fingerprint of its base, and {old} cannot be read. "
                f"Only the config and shapes of {pretrained.source} are checked."
            )
    fingerprint = Fingerprint()
    weights = pretrained.load(described, fingerprint.add)
    if expected not in (None, found := fingerprint.hexdigest()):
        raise UserError(
            f"{pretrained.source} has other weights than the checkpoint that this LoRA was trained "
            f"on, which was at {old}. Give that one's place with --cfg.aux.checkpoint."
        )
    return weights, found
