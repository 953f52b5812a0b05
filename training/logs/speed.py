"""Measures training's speed over the steps' own time, without saves, evaluations or logging."""

from collections.abc import Sequence
from typing import cast

import jax
from kauldron import kd

from ...data.batching.canvases import Batch
from ...model.objectives.policy_gradient import REPLAY, Replay
from ...workdir.logs import Row

_HOURS = "total_training_time_hours"


class Speed:
    """Adds tokens and the wait for input to Kauldron's timer.

    Args:
      curves: the rows that earlier jobs logged, whose total time this job adds to.
    """

    def __init__(self, batch_size: int, curves: Sequence[Row]) -> None:
        self._timer = kd.utils.chrono.Chrono(name="train", batch_size=batch_size)
        self.pause, self.finish_step = self._timer.pause, self._timer.finish_step
        self._earlier_hours = curves[-1].get(f"perf_stats/{_HOURS}", 0.0) if curves else 0.0
        self._steps, self._tokens, self._waited, self._is_first = 0, 0, 0.0, True
        self._timer.start_loop()

    def add_batch(self, batch: Batch, waited: float) -> None:
        """`batch` holds this process's rows."""
        real = int(batch["prompt_length"].sum() + batch["canvas_mask"].sum())
        if REPLAY in batch:
            real += int(cast(Replay, batch[REPLAY]).scored.sum())
        self._steps += 1
        self._tokens += real * jax.process_count()
        self._waited += waited

    def take(self) -> dict[str, float]:
        """Returns the figures since the last call. The first has no tokens, as it warms up."""
        figures = self._timer.flush_metrics()
        figures[_HOURS] += self._earlier_hours
        if not self._is_first:
            seconds = self._steps * figures["train/avg_time_sec"]
            figures["tokens_per_step"] = self._tokens / self._steps
            figures["tokens_per_second"] = self._tokens / seconds
            figures["input_wait_share"] = self._waited / seconds
        self._steps, self._tokens, self._waited, self._is_first = 0, 0, 0.0, False
        return {f"perf_stats/{name}": value for name, value in figures.items()}
