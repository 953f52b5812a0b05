"""Scalars to Weights & Biases or Trackio, beside TensorBoard."""

import contextlib
import importlib
import importlib.util
from collections.abc import Iterator, Mapping
from typing import Any

import jax

from ...common.errors import UserError, first_line
from ...common.trees import by_name
from ...workdir.folder import Workdir

_SERVICES = ("wandb", "trackio")


class Tracker:
    """A connection to the service. It sends nothing outside `job`.

    Args:
      setting: `wandb` or `trackio`, which a colon and a project may follow. None is neither.
    """

    def __init__(self, setting: str | None) -> None:
        self.service, _, project = str(setting or "").partition(":")
        if setting and self.service not in _SERVICES:
            raise UserError(
                f"cfg.tracker must be wandb or trackio, as in wandb:PROJECT, not {setting!r}."
            )
        self.project = project or "diffcanvas"
        self._run: Any = None

    def check_installed(self) -> None:
        if self.service and not importlib.util.find_spec(self.service):
            raise UserError(
                f'cfg.tracker needs its extra: pip install ".[{self.service}]". Or pass '
                "--cfg.tracker= to go without."
            )

    @contextlib.contextmanager
    def job(self, workdir: Workdir, kind: str) -> Iterator[None]:
        """Sends scalars while it is open. A later job of the same run adds to the same curves.

        A `train` job and an `eval` job may overlap, so each kind has its own run in the service.
        """
        self.check_installed()
        if not self.service or jax.process_index() > 0:
            yield
            return
        suffix = "" if kind == "train" else f"-{kind}"
        config = by_name(workdir.record.config) if workdir.record else {}
        config = {name.replace("__", ""): x for name, x in config.items()}  # Trackio reserves it.
        try:
            self._run = self._start(workdir.path.name + suffix, workdir.run_id + suffix, config)
        except Exception as error:  # Each service has errors of its own.
            raise UserError(f"{self.service} did not start: {first_line(error)}") from None
        status = 1
        try:
            yield
            status = 0
        finally:
            run, self._run = self._run, None
            run.finish(**({"exit_code": status} if self.service == "wandb" else {}))

    def log(self, step: int, scalars: Mapping[str, float]) -> None:
        if self._run is None:
            return
        if self.service == "wandb":
            self._run.log({"train_step": step, **scalars})
        else:
            self._run.log(dict(scalars), step=step)

    def _start(self, name: str, run_id: str, config: dict[str, Any]) -> Any:
        service = importlib.import_module(self.service)
        shared = {"project": self.project, "config": config, "resume": "allow"}
        if self.service == "trackio":  # It knows a run by its name alone.
            return service.init(name=f"{name}-{run_id}", **shared)
        run = service.init(name=name, id=run_id, **shared)
        # Its own step may never go back, as ours does after a resume.
        run.define_metric("*", step_metric="train_step")
        return run
