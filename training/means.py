"""Training's losses and metrics as means over the logging interval. Kauldron logs one batch's."""

import json
from typing import Any

import jax
import numpy as np
from kauldron import kd
from kauldron.losses.base import AllReduceMean

NAME = "interval.json"  # In a checkpoint, so that a resumed run logs what an unbroken one would.
_WAITING = 64  # Steps whose figures stay on the device. To fetch each at once would stall it.


class IntervalMeans:
    """Stands in for a `TrainStep` in Kauldron's loop.

    Args:
      saved: what `dumps` gave at the checkpoint that the loop starts from.
    """

    def __init__(self, trainstep: kd.train.TrainStep, saved: str | None) -> None:
        self.init, self._step = trainstep.init, trainstep.step
        self._totals: dict[str, list[float]] = json.loads(saved or "{}")  # A sum, and its terms.
        self._waiting: list[kd.train.AuxiliariesState] = []
        self.wait = False  # Whether a step returns only when the device has done it.

    def step(
        self, state: Any, batch: Any, *, return_losses: bool, return_metrics: bool, **options: Any
    ) -> tuple[Any, Any]:
        """The loop asks for losses exactly when it will log."""
        state, aux = self._step(state, batch, return_losses=True, return_metrics=True, **options)
        self._waiting.append(aux.replace(summary_states={}, error=None))
        if return_losses:
            losses, metrics = jax.tree.map_with_path(self._mean, self._add_waiting())
            aux = aux.replace(loss_states=losses, metric_states=metrics)
            self._totals.clear()
        elif self.wait or len(self._waiting) >= _WAITING:
            self._add_waiting()
        return state, aux

    def dumps(self) -> str:
        self._add_waiting()
        return json.dumps(self._totals)

    def _add_waiting(self) -> Any:
        """Returns the last step's losses and metrics."""
        figures = None
        for aux in jax.device_get(self._waiting):
            computed = aux.compute(flatten=False)
            losses = {name: computed.loss_values[name] for name in aux.loss_states}  # No total.
            figures = losses, computed.metric_values
            for path, value in jax.tree.leaves_with_path(figures):
                total, count = self._totals.get(name := jax.tree_util.keystr(path), (0.0, 0))
                self._totals[name] = [total + float(value), count + 1]
        self._waiting.clear()
        return figures

    def _mean(self, path: Any, _: Any) -> AllReduceMean:
        return AllReduceMean(*np.array(self._totals[jax.tree_util.keystr(path)], np.float32))
