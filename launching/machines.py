"""The accelerators that a cloud job can ask for, and the machines that carry them."""

import dataclasses
from collections.abc import Mapping

from ..common.errors import UserError

_TOPOLOGIES = {1: "1x1", 4: "2x2", 8: "2x4"}


@dataclasses.dataclass(frozen=True)
class _Kind:
    vertex_type: str | None  # A TPU is named by its machine alone.
    gke_label: str
    machines: Mapping[int, str]  # Vertex's, by count.


def _sized(pattern: str, *counts: int, each: int = 1) -> dict[int, str]:
    return {count: pattern.format(count * each) for count in counts}


_KINDS = {
    "t4": _Kind("NVIDIA_TESLA_T4", "nvidia-tesla-t4", _sized("n1-standard-16", 1, 2, 4)),
    "l4": _Kind("NVIDIA_L4", "nvidia-l4", _sized("g2-standard-{}", 1, 2, 4, 8, each=12)),
    "a100": _Kind("NVIDIA_TESLA_A100", "nvidia-tesla-a100", _sized("a2-highgpu-{}g", 1, 2, 4, 8)),
    "a100_80gb": _Kind(
        "NVIDIA_A100_80GB", "nvidia-a100-80gb", _sized("a2-ultragpu-{}g", 1, 2, 4, 8)
    ),
    "h100": _Kind("NVIDIA_H100_80GB", "nvidia-h100-80gb", _sized("a3-highgpu-{}g", 1, 2, 4, 8)),
    "h200": _Kind("NVIDIA_H200_141GB", "nvidia-h200-141gb", _sized("a3-ultragpu-{}g", 8)),
    "tpu_v5e": _Kind(None, "tpu-v5-lite-podslice", _sized("ct5lp-hightpu-{}t", *_TOPOLOGIES)),
    "tpu_v6e": _Kind(None, "tpu-v6e-slice", _sized("ct6e-standard-{}t", *_TOPOLOGIES)),
}


@dataclasses.dataclass(frozen=True)
class Machine:
    """One host, as each cloud is told of it."""

    extra: str  # Of this package, and the name of its Dockerfile.
    vertex_spec: Mapping[str, str | int]
    node_selector: Mapping[str, str]
    limits: Mapping[str, str]


def parse(accelerator: str | None) -> Machine:
    if accelerator is None:
        return Machine(
            "cuda", {"machine_type": "n1-standard-8"}, {}, {"cpu": "4", "memory": "16Gi"}
        )
    name, _, number = accelerator.lower().partition("=")
    if name not in _KINDS:
        raise UserError(f"There is no accelerator {name!r} here; there are {', '.join(_KINDS)}.")
    kind, count = _KINDS[name], int(number) if number.isdecimal() else 0 if number else 1
    if count not in kind.machines:
        raise UserError(
            f"One host has {' or '.join(map(str, kind.machines))} of {name}, and XManager starts "
            "one host for a job. For more, run `train.py --distributed` on each (docs/scaling.md)."
        )
    machine = {"machine_type": kind.machines[count]}
    if kind.vertex_type:
        return Machine(
            "cuda",
            {**machine, "accelerator_type": kind.vertex_type, "accelerator_count": count},
            {"cloud.google.com/gke-accelerator": kind.gke_label},
            {"nvidia.com/gpu": str(count)},
        )
    selector = {
        "cloud.google.com/gke-tpu-accelerator": kind.gke_label,
        "cloud.google.com/gke-tpu-topology": _TOPOLOGIES[count],
    }
    spec = machine | {"tpu_topology": _TOPOLOGIES[count]}
    return Machine("tpu", spec, selector, {"google.com/tpu": str(count)})
