"""Train and evaluate block text-diffusion models."""

import os
import warnings
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .inference.run import Run

__all__ = ["load"]

_USED = ("allow_cpu", "checkpointer", "eval_ds", "evals", "seed", "train_losses", "train_metrics")


def load(
    workdir: str | os.PathLike[str],
    step: int | str | None = None,
    *,
    ema: bool = False,
    overrides: Mapping[str, Any] | None = None,
) -> "Run":
    """Loads a model, which has `generate`, `log_likelihood`, `evaluate` and `trace`.

    Args:
      workdir: a run's folder, an export, or a supported checkpoint's folder or Hub id.
      step: a saved step, or "best". By default, the latest.
      ema: take the average of the weights that the optimizer kept.
      overrides: config fields, as in `{"evals.margin.sampler.steps": 8}`.
    """
    from .inference.hosting import as_a_guest

    with as_a_guest():  # The imports take seconds, which no other use of the package should pay.
        from .common import compilation_cache
        from .inference.run import Run
        from .inference.source import Source
        from .model.doctor import idle_gpu

        compilation_cache.turn_on()
        if (idle := idle_gpu.explain(idle_gpu.start_jax())) and not idle_gpu.chosen_off():
            warnings.warn(idle, stacklevel=2)
        flags = {field: str(value) for field, value in (overrides or {}).items()}
        run = Run(Source(None, flags, os.fspath(workdir)), step, ema=ema)
        for warning in run.source.without_effect(_USED):
            warnings.warn(warning, stacklevel=2)
        run.weights  # noqa: B018  A damaged checkpoint is refused here, and not at the first use.
        return run
