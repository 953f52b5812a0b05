"""The base class of our Vertex AI and Kubernetes executors, which write their own job specs.

XManager's own executors put an H100 on an `n1` machine, and know no TPU after v3. They give a
Kubernetes TPU job no resource limit or node selector. They also turn a job group into the worker
pools of a single Vertex job, which ends when its first pool does.
"""

import abc
from collections.abc import Sequence
from typing import Any, ClassVar

import attr
from xmanager import xm
from xmanager.xm_local import registry

from ..common.errors import UserError, first_line
from .machines import Machine

NEEDS_CAPACITY = "--capacity=spot, --capacity=flex_start or --reservation=NAME"


@attr.s(auto_attribs=True)
class Cloud(xm.Executor):
    """An executor for one cloud. Its constructor refuses settings that the cloud would reject.

    Attributes:
      capacity: `on_demand`, `spot`, `flex_start`, or None for whatever the cloud's executor picks.
    """

    without_capacity: ClassVar[str]  # What happens to a job for which `lacks_capacity` is true.

    machine: Machine
    region: str
    capacity: str | None = None
    reservation: str | None = None

    def __attrs_post_init__(self) -> None:
        if self.machine.scarce and self.capacity == "on_demand":
            kind = self.machine.vertex_spec["machine_type"]
            raise UserError(f"{kind} is not sold on demand. Pass {NEEDS_CAPACITY}.")
        self.check()
        registry.register(type(self), launch=self.launch)

    @classmethod
    async def launch(cls, local_experiment_unit: Any, job_group: xm.JobGroup) -> Sequence[Any]:
        for job in xm.job_operators.flatten_jobs(job_group):
            name = f"diffcanvas-{local_experiment_unit.get_full_job_name(job.name)}".replace(
                "_", "-"
            )
            for spec in job.executor.specs(name, job.executable.image_path, job.args.to_list(str)):
                try:
                    job.executor.submit(spec)
                except Exception as error:  # Credentials, transport and API have no common base.
                    cause = getattr(error, "body", None) or first_line(error)
                    raise UserError(
                        f"Submitting {name} failed: {cause!s:.600}\nAny job that is listed above "
                        "was submitted, and goes on."
                    ) from None
            print(f"Submitted {name}.")
        return []

    @property
    def lacks_capacity(self) -> bool:
        return self.machine.scarce and not (self.capacity or self.reservation)

    @abc.abstractmethod
    def check(self) -> None: ...

    @abc.abstractmethod
    def specs(self, name: str, image: str, args: list[str]) -> list[dict[str, Any]]:
        """Returns the API objects that make up one job, in the order in which to submit them."""

    @abc.abstractmethod
    def submit(self, spec: dict[str, Any]) -> None: ...
