"""Turns a user's file of prompts into a cached dataset, so that a job can take the file itself."""

import dataclasses
import hashlib
import re
from collections.abc import Iterator, Mapping

import numpy as np

from ...common.errors import UserError
from ...common.phases import Phase
from ..examples import Examples
from ..importing import user_input
from ..importing.formats.sources import expand
from ..task import Task
from . import mixture
from .generated import cached
from .writer import split_keys

_HELD_OUT_SHARE, _MOST_HELD_OUT = 0.1, 500


def as_dataset(path: str, task: Task, columns: Mapping[str, str]) -> str:
    """Returns a dataset's own path, or for a file a folder whose name is a hash of its examples.

    The `eval` split has the rows that the file marks as held out, or else a tenth of the prompts.
    """
    named = {field: str(column) for field, column in columns.items() if column}
    if mixture.parse(path) or user_input.is_dataset(path):
        if named:
            raise UserError(f"--cfg.aux.{min(named)} needs a file, and {path} is a dataset.")
        return path
    task = dataclasses.replace(task, **named)  # type: ignore[arg-type]
    digest, keys, is_marked = hashlib.sha256(repr(task.features).encode()), [], False
    with Phase("reading the prompts"):
        for chunk in _read(path, task):
            digest.update(repr(dataclasses.replace(chunk, where=str, usage=None)).encode())
            keys.append(split_keys(task, chunk))
            is_marked = is_marked or any(chunk.held_out)
    distinct = np.unique(np.concatenate([np.zeros(0, np.uint64), *keys]))
    if len(distinct) < 2:
        raise UserError(f"{path} needs at least two prompts: one to train on, and one to score.")
    first_trained = distinct[int(np.clip(_HELD_OUT_SHARE * len(distinct), 1, _MOST_HELD_OUT))]

    def chunks() -> Iterator[Examples]:
        for chunk in _read(path, task):
            held_out = (split_keys(task, chunk) < first_trained).tolist()
            yield chunk if is_marked else dataclasses.replace(chunk, held_out=held_out)

    return cached(f"prompts-1-{digest.hexdigest()[:32]}", task, chunks, eval_fraction=0)


def _read(path: str, task: Task) -> Iterator[Examples]:
    try:
        for file in expand(path):
            yield from task.read(file, need_answers=task.needs_references)
    except UserError as error:  # A reader's advice names the flags of `convert`.
        raise UserError(
            re.sub("--(?=(prompt|response)_column)", "--cfg.aux.", str(error))
        ) from None
