"""Evaluations by the examples that they scored. Only figures within one set compare."""

import collections
import dataclasses
import itertools
from collections.abc import Sequence

from ..provenance import JOINT, Provenance
from .folders import short_names
from .pooled import Pooled, pool
from .runs import Evaluation
from .seeds import SeedGroup


@dataclasses.dataclass(frozen=True, eq=False)
class Model:
    """The trained or the averaged weights of a run, or of its seeds, on one set.

    Attributes:
      history: at every evaluated step.
      evaluations: each evaluator's at the latest step that it scored.
    """

    history: list[Pooled]
    evaluations: list[Pooled]

    @property
    def leading(self) -> Pooled:
        return self.evaluations[0]

    @property
    def current(self) -> list[Pooled]:
        """Leaves out a seed that is behind the others. A test of it would be one of the step."""
        return [each for each in self.evaluations if not each.is_behind(self.evaluations)]


@dataclasses.dataclass(frozen=True, eq=False)
class ExampleSet:
    label: str
    sources: list[str]  # In full. The same examples may lie in several places.
    models: list[Model]

    @property
    def evaluations(self) -> list[Pooled]:
        return [each for model in self.models for each in model.evaluations]


def group_by_set(seeded: Sequence[SeedGroup]) -> list[ExampleSet]:
    by_set = collections.defaultdict(list)
    for run in (run for group in seeded for run in group.runs):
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
            models=_models(seeded, set(each)),
        )
        for each in by_set.values()
    ]


def label(data: Provenance, names: dict[str, str]) -> str:
    source = JOINT.join(names.get(path, path) for path in data.source.split(JOINT))
    return f"{source} · {data.size} · #{data.fingerprint}"


def in_full(data: Provenance) -> str:
    return f"{data.source} ({data.part})" if data.part else data.source


def _models(seeded: Sequence[SeedGroup], members: set[Evaluation]) -> list[Model]:
    models = []
    for group, ema in itertools.product(seeded, (False, True)):
        history, latest = list[Evaluation](), list[Evaluation]()
        for run in group.runs:
            own = (each for each in run.evaluations if each in members and each.ema == ema)
            # An evaluation that was repeated with the same result stands once.
            once = {(e.step, e.label, repr(e.metrics[e.headline])): e for e in own}.values()
            last = {each.name: each.step for each in sorted(once, key=lambda each: each.step)}
            history += once
            latest += [each for each in once if each.step == last[each.name]]
        if pooled := pool(group, latest):
            in_order = sorted(pooled, key=lambda each: each.is_behind(pooled))
            models.append(Model(pool(group, history), in_order))
    return models
