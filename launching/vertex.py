"""A job on Vertex AI."""

import re
from typing import Any

from xmanager import xm_local

from ..common.errors import UserError
from .clouds import Cloud

_BOOT_DISK_GB = 500  # The 26B checkpoint is downloaded to it.
_STRATEGIES = {"on_demand": "STANDARD", "spot": "SPOT", "flex_start": "FLEX_START"}


class Vertex(Cloud):
    Spec = xm_local.Vertex.Spec
    without_capacity = "it waits for Flex-start"

    def check(self) -> None:
        if self.machine.hosts > 1:
            raise UserError("A TPU slice of several hosts needs --executor=kubernetes.")
        whole = rf"projects/[^/]+/zones/{re.escape(self.region)}-[a-z]/reservations/.+"
        if self.reservation and not re.fullmatch(whole, self.reservation):
            raise UserError(
                "Vertex needs a reservation's whole name, with a zone of the --region: "
                f"projects/PROJECT/zones/{self.region}-a/reservations/NAME."
            )

    def specs(self, name: str, image: str, args: list[str]) -> list[dict[str, Any]]:
        machine: dict[str, Any] = dict(self.machine.vertex_spec)
        if self.reservation:
            machine["reservation_affinity"] = {
                "reservation_affinity_type": "SPECIFIC_RESERVATION",
                "key": "compute.googleapis.com/reservation-name",
                "values": [self.reservation],
            }
        pool = {
            "machine_spec": machine,
            "replica_count": 1,
            "disk_spec": {"boot_disk_size_gb": _BOOT_DISK_GB},
            "container_spec": {"image_uri": image, "args": args, "env": self.machine.environment},
        }
        capacity = "flex_start" if self.lacks_capacity else self.capacity or "on_demand"
        scheduling = {
            "strategy": _STRATEGIES[capacity],
            "restart_job_on_worker_restart": True,  # Rerunning the command resumes the run.
        }
        job = {"worker_pool_specs": [pool], "scheduling": scheduling}
        return [{"display_name": name, "job_spec": job}]

    def submit(self, spec: dict[str, Any]) -> None:
        from google.cloud import aiplatform_v1
        from xmanager.cloud import auth

        options = {"api_endpoint": f"{self.region}-aiplatform.googleapis.com"}
        aiplatform_v1.JobServiceClient(client_options=options).create_custom_job(
            parent=f"projects/{auth.get_project_name()}/locations/{self.region}",
            custom_job=aiplatform_v1.CustomJob(spec),
        )
