"""One evaluator's results over a group's seeds, taken together."""

import collections
import dataclasses
import functools
import math
import statistics
from collections.abc import Callable, Hashable, Iterable

import numpy as np

from ...workdir.results import with_ema
from ..scorers.scores import ends_of, is_rate
from .folders import BEST
from .runs import Evaluation, labelled
from .seeds import SeedGroup, gather, shared_settings
from .tables import Cell, metric, number, percent, without_intervals

_TIMINGS = ("_per_second", "_ms", "_seconds")


@dataclasses.dataclass(frozen=True, eq=False)
class Pooled:
    """One evaluator's figures over a group's seeds. With one seed, they are that run's own."""

    group: SeedGroup
    members: list[Evaluation]

    @property
    def first(self) -> Evaluation:
        """It stands for the others in all that they share, such as the sampler and the data."""
        return self.members[0]

    @property
    def name(self) -> str:
        return self.first.name

    @property
    def headline(self) -> str:
        return self.first.headline

    @property
    def count(self) -> int:
        return len(self.members)

    @property
    def model(self) -> str:
        return with_ema(self.group.name, self.first.ema)

    @property
    def label(self) -> str:
        return labelled(self.name, self.settings, self.group.varied)

    @property
    def style(self) -> int:
        return self.group.styles[self.group.style_key(self.first)]

    @property
    def steps(self) -> str:
        """The best step may be another for each seed."""
        low, high = (pick(each.step for each in self.members) for pick in (min, max))
        return f"{low:,}" if low == high else f"{low:,} to {high:,}"

    @property
    def machines(self) -> list[str]:
        return list(dict.fromkeys(each.result.details["hardware"] for each in self.members))

    @property
    def hardware(self) -> str:
        return " and ".join(self.machines)

    @functools.cached_property
    def settings(self) -> dict[str, str]:
        """Those that all of the seeds share."""
        own = self.first.settings.items()
        return {key: x for key, x in own if all(e.settings.get(key) == x for e in self.members)}

    def is_behind(self, others: Iterable["Pooled"]) -> bool:
        """Whether other seeds have been scored at a later step."""
        steps = (each.first.step for each in others if each.name == self.name)
        return self.first.run.choice != BEST and self.first.step < max(steps)

    def differences(self, other: "Pooled") -> list[str]:
        """The settings that both have, with different values."""
        return [key for key, x in self.settings.items() if other.settings.get(key, x) != x]

    @functools.cached_property
    def metrics(self) -> dict[str, float]:
        """The means. Over several seeds, an interval's ends are the lowest and highest value."""
        if self.count == 1:
            return self.first.metrics
        means = {}
        for name in without_intervals(self.first.metrics):
            if all(name in each.metrics for each in self.members):
                values = self._values(name)
                means[name] = statistics.mean(values)
                if ends_of(self.first.metrics, name):
                    means |= {f"{name}_low": min(values), f"{name}_high": max(values)}
        return means

    def spread(self, name: str) -> float | None:
        """The sample standard deviation over the seeds."""
        with np.errstate(invalid="ignore"):
            away = np.subtract(self._values(name), self.metrics[name])
        return math.sqrt(away @ away / (self.count - 1)) if self.count > 1 else None

    def is_rate(self, name: str) -> bool:
        return all(is_rate(each.metrics, name) for each in self.members)

    def cell(self, name: str, write: Callable[[float], str] = number) -> Cell:
        """One seed's figure has its 95% interval beneath, and a mean has its spread beside it."""
        if (spread := self.spread(name)) is None:
            return metric(self.metrics, name, write)
        mean = self.metrics[name]
        if self.is_mixed(name):
            return Cell("on mixed hardware")
        if self.is_rate(name):
            decimals = max(1, -math.floor(math.log10(100 * spread))) if spread > 1e-9 else 1
            return Cell(f"{percent(mean)} ± {100 * spread:.{decimals}f}")
        if not spread > 0:
            return Cell(write(mean))
        return Cell(f"{write(mean)} ± {number(spread) if spread >= 10 else f'{spread:.2g}'}")

    def is_mixed(self, name: str) -> bool:
        """Whether it is a timing from different machines, whose mean would be no machine's."""
        return name.endswith(_TIMINGS) and len(self.machines) > 1

    def _values(self, name: str) -> list[float]:
        return [math.nan if self.is_mixed(name) else x.metrics[name] for x in self.members]


def pool(group: SeedGroup, evaluations: Iterable[Evaluation]) -> list[Pooled]:
    """Joins those of different runs that have the same evaluator, settings and step.

    Evaluations with predictions must all be of one set.
    """

    def key(each: Evaluation) -> Hashable:
        step = BEST if each.run.choice == BEST else each.step
        data = None if each.name in each.result.sampled else each.dataset
        return each.name, each.headline, each.ema, step, data, *shared_settings(each).items()

    def fits(each: Evaluation, others: list[Evaluation]) -> bool:
        return all(each.run is not other.run for other in others)

    by_key = collections.defaultdict(list)
    for each in evaluations:
        by_key[key(each)].append(each)
    pooled = []
    for own in by_key.values():
        # If a run was scored again, its latest result joins the others' latest.
        found = [Pooled(group, some[::-1]) for some in gather(own[::-1], fits)[::-1]]
        pooled += sorted(found, key=lambda each: -each.count)
    return pooled
