"""The accelerators that a cloud job can ask for, and the machines that carry them."""

import dataclasses
from collections.abc import Mapping

from ..common.errors import UserError
from ..model.chips import KERNELS, wants_plain_kernels

_TOPOLOGIES = {
    **{1: "1x1", 4: "2x2", 8: "2x4"},
    **{16: "4x4", 32: "4x8", 64: "8x8", 128: "8x16", 256: "16x16"},
}
_CHIPS_PER_SLICE_HOST = 4


@dataclasses.dataclass(frozen=True)
class _Kind:
    vertex_type: str | None  # None for a TPU, which its machine type alone identifies.
    gke_label: str
    machines: Mapping[int, str]  # Maps the number of chips on one host to the machine type.
    scarce: tuple[int, ...] = ()  # The counts that are not sold on demand.


def _sized(pattern: str, *counts: int, each: int = 1) -> dict[int, str]:
    return {count: pattern.format(count * each) for count in counts}


KINDS = {
    "t4": _Kind("NVIDIA_TESLA_T4", "nvidia-tesla-t4", _sized("n1-standard-16", 1, 2, 4)),
    "l4": _Kind("NVIDIA_L4", "nvidia-l4", _sized("g2-standard-{}", 1, 2, 4, 8, each=12)),
    "a100": _Kind("NVIDIA_TESLA_A100", "nvidia-tesla-a100", _sized("a2-highgpu-{}g", 1, 2, 4, 8)),
    "a100_80gb": _Kind(
        "NVIDIA_A100_80GB", "nvidia-a100-80gb", _sized("a2-ultragpu-{}g", 1, 2, 4, 8)
    ),
    "h100": _Kind(
        "NVIDIA_H100_80GB", "nvidia-h100-80gb", _sized("a3-highgpu-{}g", 1, 2, 4, 8), (1, 2, 4)
    ),
    "h200": _Kind("NVIDIA_H200_141GB", "nvidia-h200-141gb", _sized("a3-ultragpu-{}g", 8), (8,)),
    "tpu_v5e": _Kind(None, "tpu-v5-lite-podslice", _sized("ct5lp-hightpu-{}t", 1, 4, 8)),
    "tpu_v6e": _Kind(None, "tpu-v6e-slice", _sized("ct6e-standard-{}t", 1, 4, 8)),
}


@dataclasses.dataclass(frozen=True)
class Machine:
    """Describes one host to Vertex AI and to Kubernetes, and says how many hosts a job needs.

    Attributes:
      extra: the package extra to install, "cuda" or "tpu". It also names the Dockerfile.
      chips: the number of accelerators on all hosts together.
      scarce: whether the machine is sold only as Spot, Flex-start or a reservation.
    """

    extra: str
    vertex_spec: Mapping[str, str | int]
    node_selector: Mapping[str, str]
    limits: Mapping[str, str]
    chips: int = 0
    hosts: int = 1
    scarce: bool = False

    @property
    def environment(self) -> list[dict[str, str]]:
        """Names the platform, so that JAX fails instead of silently falling back to the CPU."""
        values = {"JAX_PLATFORMS": f"{self.extra},cpu"} if self.chips else {}
        if wants_plain_kernels():
            values[KERNELS] = "plain"
        return [{"name": name, "value": value} for name, value in values.items()]


def parse(accelerator: str | None) -> Machine:
    if accelerator is None:
        return Machine(
            "cuda", {"machine_type": "n1-standard-8"}, {}, {"cpu": "4", "memory": "16Gi"}
        )
    name, _, number = accelerator.lower().partition("=")
    if name not in KINDS:
        raise UserError(f"There is no accelerator {name!r} here; there are {', '.join(KINDS)}.")
    kind, count = KINDS[name], int(number) if number.isdecimal() else 0 if number else 1
    if count not in (counts := kind.machines if kind.vertex_type else _TOPOLOGIES):
        raise UserError(f"A job can have {', '.join(map(str, counts))} of {name}, not {number}.")
    if kind.vertex_type:
        return Machine(
            "cuda",
            {
                "machine_type": kind.machines[count],
                "accelerator_type": kind.vertex_type,
                "accelerator_count": count,
            },
            {"cloud.google.com/gke-accelerator": kind.gke_label},
            {"nvidia.com/gpu": str(count)},
            chips=count,
            scarce=count in kind.scarce,
        )
    each = count if count in kind.machines else _CHIPS_PER_SLICE_HOST
    return Machine(
        "tpu",
        {"machine_type": kind.machines[each], "tpu_topology": _TOPOLOGIES[count]},
        {
            "cloud.google.com/gke-tpu-accelerator": kind.gke_label,
            "cloud.google.com/gke-tpu-topology": _TOPOLOGIES[count],
        },
        {"google.com/tpu": str(each)},
        chips=count,
        hosts=count // each,
    )
