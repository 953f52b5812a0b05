"""Train and evaluate block text-diffusion models."""

import os
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .training.run import Run

__all__ = ["load"]


def load(
    workdir: str | os.PathLike[str],
    step: int | str | None = None,
    *,
    ema: bool = False,
    overrides: Mapping[str, Any] | None = None,
) -> "Run":
    """A trained model, to `generate`, `evaluate` and `trace` with.

    Args:
      workdir: of a run, on disk or in a bucket.
      step: a saved step, or "best". By default, the latest.
      ema: take the average of the weights that the optimizer kept.
      overrides: config fields, as in `{"evals.margin.sampler.steps": 8}`.
    """
    from .common.hosting import as_a_guest

    with as_a_guest():  # The imports take seconds, which no other use of the package should pay.
        from .training.run import Run

        return Run(workdir, step, ema=ema, overrides=overrides)
