"""Where a figure comes from: the examples that it was measured on, and the hardware."""

import dataclasses
import platform

from ..common.storage.files import absolute, cache_folder
from ..common.trees import short_hash
from ..data.batching.tokenized import TokenizedDataset
from ..data.conversations import transcript
from ..data.examples import Examples
from ..data.importing import user_input
from ..data.store import mixture
from ..workdir.results import Example

JOINT = " + "  # Between the sources of a mixture.


@dataclasses.dataclass(frozen=True, kw_only=True)
class Provenance:
    """A set of examples, as `details.json` and `sweep.json` describe it.

    Attributes:
      source: a path, or the kind of data that was generated.
      part: which of the source's records, in words, if not all.
      total: how many records the source has, if the examples are only some of them.
      fingerprint: equal for the same prompts and references in the same order, wherever they lie.
    """

    source: str = ""
    part: str = ""
    count: int
    total: int | None = None
    fingerprint: str

    @property
    def size(self) -> str:
        """As in "256 of 1,000 examples"."""
        some = f"{self.count:,} of {self.total:,}" if self.total else f"{self.count:,}"
        return f"{some} {'example' if some == '1' else 'examples'}"


def listed(examples: Examples) -> list[Example]:
    others = examples.other_answers or [()] * len(examples)
    return [
        (transcript(examples.turns(i)), answer, *others[i])
        for i, answer in enumerate(examples.answers)
    ]


def hardware() -> str:
    import jax
    import joblib

    from ..model.chips import wants_plain_kernels

    kernels = ", plain kernels" if wants_plain_kernels() else ""
    if jax.default_backend() == "cpu":
        cores = joblib.cpu_count()  # Only those that `taskset`, Slurm or a container allows.
        return f"CPU ({platform.machine()}, {cores} {'core' if cores == 1 else 'cores'}){kernels}"
    return f"{jax.device_count()} × {jax.devices()[0].device_kind}{kernels}"


def of(examples: list[Example], ds: TokenizedDataset, file: str | None = None) -> Provenance:
    """Describes examples that come from a user's `file`, or else from `ds`."""
    total = None
    if not file:
        source, part = _source_of(ds)
        if (whole := sum(map(len, ds.source.sources))) > len(ds.sliced):
            total = whole
    elif file == "-":
        source, part = "standard input", ""
    else:
        source, part = absolute(file), _split(file) if user_input.is_dataset(file) else ""
    count, mark = len(examples), short_hash(examples)
    return Provenance(source=source, part=part, count=count, total=total, fingerprint=mark)


def _source_of(ds: TokenizedDataset) -> tuple[str, str]:
    if ds.bagz_path:
        paths = [part.path for part in mixture.parse(ds.bagz_path)] or [str(ds.bagz_path)]
        source, part = JOINT.join(map(absolute, paths)), _split(paths[0], training=ds.training)
    else:
        folder = ds.source.paths[0].parent
        generated = str(folder).startswith(str(cache_folder()))
        source = f"generated {folder.name.partition('-')[0]}" if generated else absolute(folder)
        part = f"{_split(str(folder), training=ds.training)} of {ds.default_data!r}"
    if any(map(ds.selection.splits, ds.source.sources)) and not part:
        part = "held-out records"
    if any(map(ds.selection.is_sample, ds.source.sources)):
        if len(ds.sliced) < sum(map(len, ds.source.sources)):
            part = ", ".join(filter(None, (part, "a random sample")))
    elif ds.slice_start or ds.slice_stop is not None:
        records = f"records {ds.slice_start or 0}:{'' if ds.slice_stop is None else ds.slice_stop}"
        part = ", ".join(filter(None, (part, records)))
    return source, part


def _split(dataset: str, *, training: bool = False) -> str:
    return "" if dataset.endswith(".bagz") else f"{'training' if training else 'evaluation'} split"
