"""A job on Google Kubernetes Engine."""

import re
import signal
from typing import Any

from xmanager import xm_local

from ..common.errors import UserError
from .clouds import Cloud

_LABELS = {"spot": "cloud.google.com/gke-spot", "flex_start": "cloud.google.com/gke-flex-start"}
# A pod that lost its node, or saved and exited on SIGTERM, does not count towards `backoffLimit`.
_IGNORED_FAILURES = [
    {"action": "Ignore", "onPodConditions": [{"type": "DisruptionTarget", "status": "True"}]},
    {"action": "Ignore", "onExitCodes": {"operator": "In", "values": [128 + signal.SIGTERM]}},
]


class Kubernetes(Cloud):
    Spec = xm_local.Kubernetes.Spec
    without_capacity = "it waits for a node pool that has one"

    def check(self) -> None:
        if self.reservation and not re.fullmatch(r"[a-z][-a-z0-9]{0,62}", self.reservation):
            raise UserError("GKE needs a reservation's own name, with no project or zone.")

    def specs(self, name: str, image: str, args: list[str]) -> list[dict[str, Any]]:
        hosts, metadata = self.machine.hosts, {"name": name, "labels": {"app": "diffcanvas"}}
        pod = self._pod(image, args)
        spec = {
            "backoffLimit": 3 * hosts,  # One fault ends the pods of all hosts.
            "podFailurePolicy": {"rules": _IGNORED_FAILURES},
            "template": {"spec": pod},
        }
        job = {"apiVersion": "batch/v1", "kind": "Job", "metadata": metadata, "spec": spec}
        if hosts == 1:
            return [job]
        # GKE gives the pods of an indexed job in a subdomain their TPU_WORKER_ID and
        # TPU_WORKER_HOSTNAMES, which JAX reads. A headless service makes those names resolve.
        pod["subdomain"] = name
        spec |= {"completionMode": "Indexed", "completions": hosts, "parallelism": hosts}
        names = {
            "clusterIP": "None",
            "publishNotReadyAddresses": True,
            "selector": {"job-name": name},
        }
        return [{"apiVersion": "v1", "kind": "Service", "metadata": metadata, "spec": names}, job]

    def submit(self, spec: Any) -> None:
        import kubernetes

        api = kubernetes.config.new_client_from_config()
        if spec["kind"] == "Service":
            kubernetes.client.CoreV1Api(api).create_namespaced_service("default", body=spec)
        else:
            kubernetes.client.BatchV1Api(api).create_namespaced_job(namespace="default", body=spec)

    def _pod(self, image: str, args: list[str]) -> dict[str, Any]:
        container = {
            "name": "diffcanvas",
            "image": image,
            "args": [arg.replace("$", "$$") for arg in args],  # Kubernetes would expand $(NAME).
            "env": self.machine.environment,
            "resources": {"limits": dict(self.machine.limits)},
            "volumeMounts": [{"name": "shm", "mountPath": "/dev/shm"}],
        }
        capacity = {_LABELS[self.capacity]: "true"} if self.capacity in _LABELS else {}
        reserved = {"cloud.google.com/reservation-name": self.reservation}
        return {
            "containers": [container],
            "nodeSelector": {
                **self.machine.node_selector,
                **(reserved if self.reservation else capacity),
            },
            "tolerations": [{"key": label, "operator": "Exists"} for label in capacity],
            "restartPolicy": "Never",
            "terminationGracePeriodSeconds": 600,  # Time to save on SIGTERM.
            # The default 64 MB of shared memory is too little for NCCL and for Grain's workers.
            "volumes": [{"name": "shm", "emptyDir": {"medium": "Memory"}}],
        }
