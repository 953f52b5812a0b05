"""The accelerators that we know by name: their published figures, and which kernels they take."""

import dataclasses
import enum
import os
import pathlib
import re

import jax

from ..common.errors import UserError

KERNELS = "DIFFCANVAS_KERNELS"  # The environment variable that can ask for the plain kernels.


class Kind(enum.Enum):
    """The class of a device, which is all that an op needs to pick its kernel."""

    CPU = "cpu"
    OLD_GPU = "old_gpu"  # Before Ampere, as a T4 is. It has neither bfloat16 nor cuDNN's attention.
    GPU = "gpu"
    HOPPER = "hopper"  # The GPUs that Mosaic's kernels are written for.
    TPU = "tpu"

    @classmethod
    def of(cls, device_kind: str) -> "Kind":
        if device_kind == "cpu":
            return cls.CPU
        if "TPU" in device_kind:
            return cls.TPU
        if re.search(r"NVIDIA G?H\d", device_kind):
            return cls.HOPPER
        return cls.GPU if _capability(device_kind) >= 8 else cls.OLD_GPU

    @property
    def is_gpu(self) -> bool:
        return self not in (Kind.CPU, Kind.TPU)


@dataclasses.dataclass(frozen=True)
class Chip:
    """One device, as its maker's data sheet gives it.

    Attributes:
      device_kind: JAX's name for it.
      memory_bytes: the total memory, of which the runtime reserves a little.
      flops: the peak FLOPs per second in dense bfloat16 matmuls, or float32 if it has none.
      bandwidth: the memory bandwidth, in bytes per second.
      capability: an NVIDIA GPU's compute capability.
    """

    device_kind: str
    memory_bytes: int
    flops: float
    bandwidth: float
    capability: float = 0.0

    def seconds_at_roofline(self, flops: float, bytes_read: float) -> float:
        """Returns the roofline bound on the time that one device needs for this work."""
        return max(flops / self.flops, bytes_read / self.bandwidth)


CHIPS = {
    "t4": Chip("Tesla T4", 15_360 * 2**20, 8.1e12, 0.32e12, 7.5),
    "l4": Chip("NVIDIA L4", 23_034 * 2**20, 121e12, 0.3e12, 8.9),
    "rtx4090": Chip("NVIDIA GeForce RTX 4090", 24_564 * 2**20, 165e12, 1.008e12, 8.9),
    "a100": Chip("NVIDIA A100-SXM4-40GB", 42_298_834_944, 312e12, 1.555e12, 8.0),
    "a100_80gb": Chip("NVIDIA A100-SXM4-80GB", 85_100_068_864, 312e12, 2.039e12, 8.0),
    "h100": Chip("NVIDIA H100 80GB HBM3", 84_942_979_072, 989e12, 3.352e12, 9.0),
    "h200": Chip("NVIDIA H200", 151_397_597_184, 989e12, 4.8e12, 9.0),
    "v5e": Chip("TPU v5 lite", 16 * 2**30, 197e12, 0.819e12),
    "v5p": Chip("TPU v5", 95 * 2**30, 459e12, 2.765e12),
    "v6e": Chip("TPU v6 lite", 32 * 2**30, 918e12, 1.64e12),
}


def fastest_dtype(device_kind: str) -> str:
    """Returns bfloat16 if the device has instructions for it. Emulated, it doubles a step's time.

    float16 is never chosen, since training in it would need a scaled loss.
    """
    if (kind := Kind.of(device_kind)) is not Kind.CPU:
        return "float32" if kind is Kind.OLD_GPU else "bfloat16"
    return "bfloat16" if {"avx512_bf16", "amx_bf16"} & _cpu_flags() else "float32"


def wants_plain_kernels() -> bool:
    if (choice := os.environ.get(KERNELS, "").lower()) not in ("", "auto", "plain"):
        raise UserError(f"{KERNELS} must be plain or auto, not {choice!r}.")
    return choice == "plain"


def _capability(device_kind: str) -> float:
    """Asks the table, and then this machine's devices. A GPU that is not NVIDIA's gives 0."""
    if known := [chip for chip in CHIPS.values() if chip.device_kind == device_kind]:
        return known[0].capability
    here = (each for each in jax.devices() if each.device_kind == device_kind)
    stated = str(getattr(next(here, None), "compute_capability", ""))
    return float(stated) if re.fullmatch(r"\d+\.\d+", stated) else 0.0


def _cpu_flags() -> set[str]:
    """Only Linux lists them."""
    listing = pathlib.Path("/proc/cpuinfo")
    return set(listing.read_text().split()) if listing.exists() else set()
