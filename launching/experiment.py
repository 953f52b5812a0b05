"""An XManager experiment. Each sweep point is a work unit with its training and eval jobs."""

import asyncio
import atexit
import dataclasses
import json
import shlex
import signal
import sys
from collections.abc import Iterator
from typing import Any

from absl import flags
from xmanager import xm, xm_local
from xmanager.xm_local import executables, execution

from ..common.errors import UserError
from ..evaluation import report
from ..workdir.folder import Workdir
from . import clouds, gke, image, machines, vertex
from .points import Point

_CLOUDS = {"vertex": vertex.Vertex, "kubernetes": gke.Kubernetes}
_LOCAL_ENV = {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"}  # Two jobs may share one GPU.


@dataclasses.dataclass(frozen=True, kw_only=True)
class Launch:
    points: list[Point]
    executor: str
    accelerator: str | None
    eval_accelerator: str | None
    image: str | None
    region: str
    capacity: str | None = None
    reservation: str | None = None

    def __post_init__(self) -> None:
        of_clouds = (self.eval_accelerator, self.image, self.capacity, self.reservation)
        if self.executor == "local" and any(of_clouds):
            raise UserError(
                "A local launch uses this machine; drop --accelerator, --image, --capacity and "
                "--reservation."
            )

    def describe(self) -> str:
        lines = []
        for number, point in enumerate(self.points, 1):
            lines.append(f"Work unit {number}: {point.workdir}")
            for job in point.commands:
                args = self._args(point, job)
                lines.append(f"  {job}: diffcanvas {shlex.join(args)}")
                if cloud := self._cloud(job):
                    name = self.image or f"<built from docker/{cloud.machine.extra}.Dockerfile>"
                    lines += [f"    {json.dumps(spec)}" for spec in cloud.specs(job, name, args)]
        return "\n".join(lines)

    def notes(self) -> Iterator[str]:
        """Yields warnings about capacity. It also refuses a bad machine before any job starts."""
        for job in self.points[0].commands:
            if (cloud := self._cloud(job)) and cloud.lacks_capacity:
                yield (
                    f"The {job} job's machine is not sold on demand, so "
                    f"{cloud.without_capacity}. To choose, pass {clouds.NEEDS_CAPACITY}."
                )

    def fault(self) -> str | None:
        """Returns why training would fail to start, so that no such job waits in a queue."""
        chips = cloud.machine.chips if (cloud := self._cloud("train")) else 0
        for point in self.points if chips else ():
            if (point.batch_size or 0) % (parts := chips * point.microbatches):
                return (
                    f"The batch size {point.batch_size} is global and does not divide over {chips} "
                    f"chips. Set --cfg.train_ds.batch_size to a multiple of {parts}."
                )
        return None

    def start(self) -> None:
        """Runs local points one at a time, and prints their table. Cloud jobs are submitted."""
        if fault := self.fault():
            raise UserError(fault)
        if not flags.FLAGS.is_parsed():
            flags.FLAGS.mark_as_parsed()  # XManager reads its own flags' defaults.
        previous = signal.signal(signal.SIGTERM, lambda *_: sys.exit(128 + signal.SIGTERM))
        # XManager stops its local jobs when this process exits. It announces that even for jobs
        # that have ended, so its hook is dropped once all have succeeded.
        stop_jobs = execution._terminate_local_jobs
        atexit.unregister(stop_jobs)
        atexit.register(stop_jobs)
        try:
            asyncio.run(self._run())
        finally:
            signal.signal(signal.SIGTERM, previous)
        atexit.unregister(stop_jobs)
        self._sum_up([point.workdir for point in self.points])

    def _sum_up(self, workdirs: list[str]) -> None:
        print(f"Compare: diffcanvas report {shlex.join(workdirs)}")
        if self.executor == "local" and any(Workdir(each).results() for each in workdirs):
            report.print_table(workdirs)

    async def _run(self) -> None:
        failed = []
        async with xm_local.create_experiment(experiment_title="diffcanvas") as experiment:
            programs = {job: self._package(experiment, job) for job in self.points[0].commands}
            for point in self.points:
                jobs = {
                    job: xm.Job(
                        programs[job],
                        self._cloud(job) or xm_local.Local(experimental_stream_output=False),
                        args=self._args(point, job),
                    )
                    for job in point.commands
                }
                unit = await experiment.add(xm.JobGroup(**jobs))
                try:
                    await unit.wait_until_complete()
                except xm.ExperimentUnitFailedError:
                    failed.append(point.workdir)
            if failed:  # Inside the block, since on a normal exit XManager would raise again.
                if good := [x.workdir for x in self.points if x.workdir not in failed]:
                    self._sum_up(good)
                raise UserError(f"A job failed in {', '.join(failed)}; its message is above.")

    def _args(self, point: Point, job: str) -> list[str]:
        several_hosts = (cloud := self._cloud(job)) and cloud.machine.hosts > 1
        return point.commands[job] + (["--distributed"] if several_hosts else [])

    def _cloud(self, job: str) -> clouds.Cloud | None:
        if self.executor == "local":
            return None
        machine = machines.parse(self.accelerator if job == "train" else self.eval_accelerator)
        kind: Any = _CLOUDS[self.executor]
        return kind(machine, self.region, self.capacity, self.reservation)

    def _package(self, experiment: Any, job: str) -> xm.Executable:
        if (cloud := self._cloud(job)) is None:
            # XManager starts a shell and stops only that shell. `exec` replaces it with the job.
            args = xm.SequentialArgs.from_collection([sys.executable, "-m", "diffcanvas.cli"])
            return executables.LocalBinary(name=job, command="exec", args=args, env_vars=_LOCAL_ENV)
        if self.image:
            return executables.GoogleContainerRegistryImage(name=job, image_path=self.image)
        trackers = sorted({point.tracker for point in self.points if point.tracker})
        with image.staged(cloud.machine.extra, trackers) as folder:
            source = xm.Dockerfile(path=str(folder), dockerfile=str(folder / "Dockerfile"))
            return experiment.package([xm.Packageable(source, cloud.Spec())])[0]
