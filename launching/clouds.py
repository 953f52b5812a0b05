"""XManager executors for Vertex AI and Kubernetes that write their own job specs.

XManager's put an H100 on an `n1` machine, know no TPU after v3, give a Kubernetes TPU job no limit
or node selector, and make a group's jobs the worker pools of one Vertex job, which ends with its
first.
"""

import abc
from collections.abc import Sequence
from typing import Any

import attr
from xmanager import xm, xm_local
from xmanager.xm_local import registry

from .machines import Machine

_BOOT_DISK_GB = 500  # The 26B checkpoint is downloaded to it.


@attr.s(auto_attribs=True)
class Cloud(xm.Executor):
    machine: Machine
    region: str

    def __attrs_post_init__(self) -> None:
        registry.register(type(self), launch=self.launch)

    @classmethod
    async def launch(cls, local_experiment_unit: Any, job_group: xm.JobGroup) -> Sequence[Any]:
        for job in xm.job_operators.flatten_jobs(job_group):
            name = f"diffcanvas-{local_experiment_unit.get_full_job_name(job.name)}".replace(
                "_", "-"
            )
            spec = job.executor.job_spec(name, job.executable.image_path, job.args.to_list(str))
            job.executor.submit(spec)
            print(f"Submitted {name}.")
        return []

    @abc.abstractmethod
    def job_spec(self, name: str, image: str, args: list[str]) -> dict[str, Any]: ...

    @abc.abstractmethod
    def submit(self, spec: dict[str, Any]) -> None: ...


class Vertex(Cloud):
    Spec = xm_local.Vertex.Spec

    def job_spec(self, name: str, image: str, args: list[str]) -> dict[str, Any]:
        pool = {
            "machine_spec": dict(self.machine.vertex_spec),
            "replica_count": 1,
            "disk_spec": {"boot_disk_size_gb": _BOOT_DISK_GB},
            "container_spec": {"image_uri": image, "args": args},
        }
        return {"display_name": name, "job_spec": {"worker_pool_specs": [pool]}}

    def submit(self, spec: dict[str, Any]) -> None:
        from google.cloud import aiplatform_v1
        from xmanager.cloud import auth

        options = {"api_endpoint": f"{self.region}-aiplatform.googleapis.com"}
        aiplatform_v1.JobServiceClient(client_options=options).create_custom_job(
            parent=f"projects/{auth.get_project_name()}/locations/{self.region}",
            custom_job=aiplatform_v1.CustomJob(spec),
        )


class Kubernetes(Cloud):
    Spec = xm_local.Kubernetes.Spec

    def job_spec(self, name: str, image: str, args: list[str]) -> dict[str, Any]:
        container = {
            "name": "diffcanvas",
            "image": image,
            "args": [arg.replace("$", "$$") for arg in args],  # Or $(NAME) would be expanded.
            "resources": {"limits": dict(self.machine.limits)},
        }
        pod = {
            "containers": [container],
            "nodeSelector": dict(self.machine.node_selector),
            "restartPolicy": "Never",
            "terminationGracePeriodSeconds": 600,  # Time to save on SIGTERM.
        }
        return {
            "apiVersion": "batch/v1",
            "kind": "Job",
            "metadata": {"name": name},
            "spec": {"backoffLimit": 3, "template": {"spec": pod}},  # A new pod resumes.
        }

    def submit(self, spec: dict[str, Any]) -> None:
        import kubernetes

        client = kubernetes.client.BatchV1Api(kubernetes.config.new_client_from_config())
        client.create_namespaced_job(namespace="default", body=spec)  # type: ignore[arg-type]
