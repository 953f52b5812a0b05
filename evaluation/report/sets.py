"""Evaluations by the examples that they scored. Only figures within one set compare."""

import collections
import dataclasses
from collections.abc import Sequence

from ..provenance import JOINT, Provenance
from .runs import Evaluation, Run, short_names


@dataclasses.dataclass(frozen=True, eq=False)
class Group:
    """One run's trained or averaged weights on one set.

    Attributes:
      history: at every evaluated step.
      evaluations: at the latest of those.
    """

    history: list[Evaluation]
    evaluations: list[Evaluation]

    @property
    def first(self) -> Evaluation:
        return self.evaluations[0]


@dataclasses.dataclass(frozen=True, eq=False)
class ExampleSet:
    label: str
    sources: list[str]  # In full. The same examples may lie in several places.
    groups: list[Group]


def group_by_set(runs: Sequence[Run]) -> list[ExampleSet]:
    by_set = collections.defaultdict(list)
    for run in runs:
        # In the order of their latest results, so the closing evaluation's set comes first.
        for evaluation in sorted(run.evaluations, key=lambda each: -each.step):
            by_set[evaluation.data.fingerprint].append(evaluation)
    names = short_names(
        {path for each in by_set.values() for e in each for path in e.data.source.split(JOINT)}
    )
    return [
        ExampleSet(
            label=label(each[0].data, names),
            sources=list(dict.fromkeys(in_full(e.data) for e in each)),
            groups=_groups(each),
        )
        for each in by_set.values()
    ]


def label(data: Provenance, names: dict[str, str]) -> str:
    source = JOINT.join(names.get(path, path) for path in data.source.split(JOINT))
    return f"{source} · {data.count:,} example{'s' * (data.count != 1)} · #{data.fingerprint}"


def in_full(data: Provenance) -> str:
    return f"{data.source} ({data.part})" if data.part else data.source


def _groups(latest_first: Sequence[Evaluation]) -> list[Group]:
    by_model = collections.defaultdict[str, dict[object, Evaluation]](dict)
    for each in latest_first:
        # An evaluation that was repeated with the same result stands once, with its latest timing.
        by_model[each.model][each.step, each.label, each.metrics[each.headline]] = each
    groups = []
    for found in by_model.values():
        history = sorted(found.values(), key=lambda each: each.step)
        groups.append(Group(history, [each for each in history if each.step == history[-1].step]))
    return groups
