"""Writes TensorBoard's events, and passes their scalars on to the tracker."""

import dataclasses
import functools
import tempfile
from collections.abc import Mapping
from typing import Any

import jax
from clu import metric_writers
from etils import epath
from kauldron import kd

from ...common.storage import files
from .tracking import Tracker

_ROOT = kd.utils.config_util.ROOT_CFG_REF


class _CopiedEvents(metric_writers.SummaryWriter):
    """Writes to a local folder, and copies that to a bucket at each flush.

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
class Writer(kd.train.KDMetricWriter):
    """Kauldron's writer. If it is moved out of the run's own folder, its tracker names say so."""

    root: epath.Path = _ROOT.workdir
    tracker: Tracker = _ROOT.tracker

    def write_scalars(self, step: int, scalars: Mapping[str, Any]) -> None:
        super().write_scalars(step, scalars)
        folder = epath.Path(self.workdir)
        prefix = self.collection if folder == self.root else f"{self.collection}/{folder.name}"
        with jax.transfer_guard("allow"):
            self.tracker.log(step, {f"{prefix}/{name}": float(x) for name, x in scalars.items()})

    @functools.cached_property
    def _tf_summary_writer(self) -> Any:
        """Kauldron offers no public way to choose the writer beneath."""
        if files.is_remote(self.workdir) and jax.process_index() == 0:
            return _CopiedEvents(epath.Path(self.workdir) / self.collection)
        return super()._tf_summary_writer
