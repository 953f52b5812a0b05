"""Passes over all the records of a dataset. The cache folder keeps what they find."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from ...common.host_arrays import continues, digest, remixed
from ...common.phases import Phase
from ...common.shapes import Bool, Int
from ...common.storage.files import cached_array
from ...common.trees import Json
from ..examples import Examples
from ..store.source import Rows, Source, scan
from ..store.writer import split_keys
from ..task import Task
from ..tokenizing.admission import Admission

# By the name of each pass's folder in the cache.
_PHASES = {"admit": "checking the data", "index": "listing its prompts", "split": "splitting it"}


class Lengths(NamedTuple):
    """Each record's numbers of tokens."""

    prompts: Int[np.ndarray, "records"]
    answers: Int[np.ndarray, "records"]
    shared: Int[np.ndarray, "records"]  # 1 if the prompt begins with the template's shared prefix.
    thoughts: Int[np.ndarray, "records"]  # 1 if the record has a thought.

    def take(self, rows: np.ndarray) -> "Lengths":
        return Lengths(*(column[rows] for column in self))


def lengths(source: Source, rows: Rows, task: Task, admission: Admission) -> Lengths:
    """Checks and tokenizes every record."""
    template = admission.prompt_template
    prefix, tokenizer = template.shared_prefix, template.tokenizer

    def measure(examples: Examples) -> np.ndarray:
        encoded = admission.encode(examples)
        columns = (
            list(map(len, encoded.prompts)),
            list(map(len, encoded.answers)),
            [bool(prefix) and continues(prompt, prefix) for prompt in encoded.prompts],
            list(map(bool, examples.thoughts or [""] * len(examples))),
        )
        return np.array(columns, np.int32).T

    # The first records' tokens reveal a change that no name shows, such as another normaliser.
    first = admission.encode(next(scan(source, task, rows)))
    settings: Json = vars(template.prompt) | {"date": "", "chat": tokenizer.chat_template}
    key = [tokenizer.fingerprint, settings, digest([*first.prompts, *first.answers])]
    return Lengths(*_of_each("admit", source, rows, task, measure, key).T)


def prompt_keys(source: Source, rows: Rows, task: Task) -> Int[np.ndarray, "records"]:
    return _of_each("index", source, rows, task, task.prompt_keys)


def held_out(source: Source, rows: Rows, task: Task) -> Bool[np.ndarray, "records"]:
    """Marks a tenth of the records. `convert` may have split by these keys, so they are mixed."""
    keys = _of_each("split", source, rows, task, lambda chunk: split_keys(task, chunk))
    return remixed(keys) < 2**64 // 10


def _of_each(
    name: str,
    source: Source,
    rows: Rows,
    task: Task,
    measure: Callable[[Examples], np.ndarray],
    key: Any = None,
) -> np.ndarray:
    def compute() -> np.ndarray:
        parts = []
        with Phase(_PHASES[name], len(rows), "records") as phase:
            for chunk in scan(source, task, rows):
                parts.append(measure(chunk))
                phase.advance(len(chunk))
        return np.concatenate(parts)

    which = repr(rows) if isinstance(rows, range) else digest([np.asarray(rows)])
    return cached_array(name, [source.content, which, repr(task), key], compute)
