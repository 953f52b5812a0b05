"""Averages training's losses and metrics over the logging interval."""

from collections.abc import Mapping

import jax
from kauldron import kd

from ...workdir.checkpoints import Sums

_WAITING = 64  # Steps whose figures stay on the device. To fetch each at once would stall it.


class IntervalMeans:
    """A checkpoint holds the `sums`, so that a resumed run logs what an unbroken one would."""

    def __init__(self, sums: Sums) -> None:
        self.sums = sums
        self._waiting: list[kd.train.AuxiliariesState] = []

    def add(self, aux: kd.train.AuxiliariesState) -> None:
        self._waiting.append(aux.replace(summary_states={}, error=None))
        if len(self._waiting) >= _WAITING:
            self.wait()

    def wait(self) -> None:
        """Waits for the device, and brings `sums` up to date."""
        for aux in jax.device_get(self._waiting):
            computed = aux.compute(flatten=True)
            self.add_figures(computed.loss_values | computed.metric_values)
        self._waiting.clear()

    def add_figures(self, figures: Mapping[str, float]) -> None:
        for name, value in figures.items():
            total, count = self.sums.get(name, (0.0, 0))
            self.sums[name] = [total + float(value), count + 1]

    def take(self) -> dict[str, float]:
        """Returns the means, and begins the next interval."""
        self.wait()
        sums, self.sums = self.sums, {}
        return {name: total / count for name, (total, count) in sums.items()}
