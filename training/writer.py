"""Training figures, for TensorBoard, a tracker and the report."""

import contextlib
import dataclasses
import functools
import math
import tempfile
from collections.abc import Mapping
from typing import Any

import jax
from clu import metric_writers
from etils import epath
from kauldron.train import metric_writer
from kauldron.utils import config_util

from ..common import files
from ..evaluation.results import CURVES, STEP_SECONDS, read_curves
from .checkpointer import not_finite


class _CopiedEvents(metric_writers.SummaryWriter):
    """Writes here, and copies to a bucket at each flush.

    TensorFlow would use a client of its own, with other credentials, retries and errors.
    """

    def __init__(self, folder: epath.Path) -> None:
        self._folder, self._local = folder, tempfile.TemporaryDirectory()
        super().__init__(self._local.name)

    def flush(self) -> None:
        super().flush()
        for path in epath.Path(self._local.name).iterdir():
            files.write_atomically(self._folder / path.name, path.read_bytes())


@dataclasses.dataclass(frozen=True, eq=True, kw_only=True)
class Writer(metric_writer.KDMetricWriter):
    """Adds the input pipeline's figures, and stops a run whose loss is not finite."""

    train_ds: Any = config_util.ROOT_CFG_REF.train_ds
    tracker: Any = config_util.ROOT_CFG_REF.tracker

    def write_step_metrics(self, *, step: int, aux: Any, timer: Any = None, **options: Any) -> None:
        # Writing, perhaps to a bucket, is no part of the next step's time.
        with timer.pause() if timer else contextlib.nullcontext():
            losses = aux.compute(flatten=True).loss_values if self.collection == "train" else {}
            if not all(map(math.isfinite, losses.values())):
                raise not_finite("loss is", step, self.workdir)
            super().write_step_metrics(step=step, aux=aux, timer=timer, **options)

    def write_scalars(self, step: int, scalars: Mapping[str, Any]) -> None:
        if self.collection == "train":
            with jax.transfer_guard("allow"):
                scalars = {name: float(x) for name, x in scalars.items()}
            if STEP_SECONDS in scalars:
                scalars |= self._input_figures(step, scalars[STEP_SECONDS])
            # After a resume, steps past the checkpoint happen again.
            self._curves[:] = [row for row in self._curves if row["step"] < step]
            self._curves.append({"step": step, **scalars})
            files.write_lines(epath.Path(self.workdir) / CURVES, self._curves)
        super().write_scalars(step, scalars)
        with jax.transfer_guard("allow"):
            self.tracker.log(step, {f"{self.collection}/{k}": float(x) for k, x in scalars.items()})

    def write_param_overview(self, step: int, params: Any) -> None:
        """Skipped, like the next: each would trace or compile another program."""

    def write_context_structure(self, step: int, trainer: Any) -> None:
        pass

    def _input_figures(self, step: int, step_seconds: float) -> dict[str, float]:
        """Over the steps' own time since the previous call: no save or evaluation counts.

        The first call has compilation in it, and gives nothing.
        """
        progress = self.train_ds.progress
        self._marks.append((step, progress.tokens * jax.process_count(), progress.waited))
        del self._marks[:-2]
        if step <= self._marks[0][0]:  # The first call, or a trainer that has started again.
            return {}
        steps, tokens, waited = (new - old for old, new in zip(*self._marks, strict=True))
        return {
            "perf_stats/tokens_per_step": tokens / steps,
            "perf_stats/tokens_per_second": tokens / steps / step_seconds,
            "perf_stats/input_wait_share": waited / steps / step_seconds,
        }

    @functools.cached_property
    def _tf_summary_writer(self) -> Any:
        if files.is_remote(self.workdir) and jax.process_index() == 0:
            return _CopiedEvents(epath.Path(self.workdir) / self.collection)
        return super()._tf_summary_writer

    @functools.cached_property
    def _marks(self) -> list[tuple[float, ...]]:
        return []

    @functools.cached_property
    def _curves(self) -> list[dict[str, float]]:
        return read_curves(self.workdir)
