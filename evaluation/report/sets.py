"""Evaluations by the examples that they scored. Only figures within one set compare."""

import collections
import dataclasses
import itertools
from collections.abc import Sequence

from ..provenance import JOINT, Provenance
from .runs import Evaluation, Run, short_names


@dataclasses.dataclass(frozen=True, eq=False)
class Group:
    """One run's trained or averaged weights on one set.

    Attributes:
      history: at every evaluated step.
      evaluations: each evaluator's at the latest step that it scored.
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
        # By their latest results, and then by age, so the closing evaluation's set comes first.
        ages = {id(result): index for index, result in enumerate(run.results)}
        for each in sorted(run.evaluations, key=lambda e: (-e.step, ages[id(e.result)])):
            by_set[each.data.fingerprint].append(each)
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
    return f"{source} · {data.size} · #{data.fingerprint}"


def in_full(data: Provenance) -> str:
    return f"{data.source} ({data.part})" if data.part else data.source


def _groups(evaluations: Sequence[Evaluation]) -> list[Group]:
    members, groups = set(evaluations), []
    for run, ema in itertools.product(dict.fromkeys(e.run for e in evaluations), (False, True)):
        own = (each for each in run.evaluations if each in members and each.ema == ema)
        # An evaluation that was repeated with the same result stands once.
        history = list({(e.step, e.label, e.metrics[e.headline]): e for e in own}.values())
        latest = {each.name: each.step for each in sorted(history, key=lambda each: each.step)}
        if history:
            groups.append(Group(history, [e for e in history if e.step == latest[e.name]]))
    return groups
