"""Which examples a figure was measured on: their source, their number and a fingerprint."""

import dataclasses
import hashlib
import json
from collections.abc import Iterable
from typing import TYPE_CHECKING

from ..common.files import absolute, cache_folder
from ..data.conversations import transcript
from ..data.examples import Examples
from ..data.importing import user_input
from ..data.store import mixture

if TYPE_CHECKING:
    from ..data.batching.pipeline import CanvasDataset

type Example = tuple[str, ...]  # A prompt, and then its references.

JOINT = " + "  # Between the sources of a mixture.


@dataclasses.dataclass(frozen=True, kw_only=True)
class Provenance:
    """It stands in `details.json` and `sweep.json`.

    Attributes:
      source: a path, or the kind of data that was generated.
      part: which of the source's records, in words, if not all.
      fingerprint: equal for the same prompts and references in the same order, wherever they lie.
    """

    source: str = ""
    part: str = ""
    count: int
    fingerprint: str


def listed(examples: Examples) -> list[Example]:
    others = examples.other_answers or [()] * len(examples)
    return [
        (transcript(examples.turns(i)), answer, *others[i])
        for i, answer in enumerate(examples.answers)
    ]


def fingerprint(examples: Iterable[Example]) -> str:
    return hashlib.sha256(json.dumps(list(examples)).encode()).hexdigest()[:8]


def of(examples: Examples, ds: "CanvasDataset", file: str | None = None) -> Provenance:
    """Of examples that come from a user's `file`, or else from `ds`."""
    if not file:
        source, part = _source_of(ds)
    elif file == "-":
        source, part = "standard input", ""
    else:
        source, part = absolute(file), _split(file) if user_input.is_dataset(file) else ""
    mark = fingerprint(listed(examples))
    return Provenance(source=source, part=part, count=len(examples), fingerprint=mark)


def _source_of(ds: "CanvasDataset") -> tuple[str, str]:
    if ds.bagz_path:
        paths = [part.path for part in mixture.parse(ds.bagz_path)] or [str(ds.bagz_path)]
        source, part = JOINT.join(map(absolute, paths)), _split(paths[0], training=ds.training)
    else:
        folder = ds.source.paths[0].parent
        generated = str(folder).startswith(str(cache_folder()))
        source = f"generated {folder.name.partition('-')[0]}" if generated else absolute(folder)
        part = f"{_split(str(folder), training=ds.training)} of {ds.default_data!r}"
    if ds.slice_start or ds.slice_stop is not None:
        records = f"records {ds.slice_start or 0}:{'' if ds.slice_stop is None else ds.slice_stop}"
        part = ", ".join(filter(None, (part, records)))
    return source, part


def _split(dataset: str, *, training: bool = False) -> str:
    return "" if dataset.endswith(".bagz") else f"{'training' if training else 'evaluation'} split"
