"""The accelerators that we know by name: their published figures, and which kernels they take."""

import dataclasses
import enum
import re


class Kind(enum.Enum):
    """The class of a device, which is all that an op needs to pick its kernel."""

    CPU = "cpu"
    GPU = "gpu"
    HOPPER = "hopper"  # The GPUs that Mosaic's kernels are written for.
    TPU = "tpu"

    @classmethod
    def of(cls, device_kind: str) -> "Kind":
        if re.search(r"NVIDIA G?H\d", device_kind):
            return cls.HOPPER
        return cls.CPU if device_kind == "cpu" else cls.TPU if "TPU" in device_kind else cls.GPU


@dataclasses.dataclass(frozen=True)
class Chip:
    """One device, as its maker's data sheet gives it.

    Attributes:
      device_kind: JAX's name for it.
      memory_bytes: the total memory, of which the runtime reserves a little.
      flops: the peak FLOPs per second in dense bfloat16 matmuls.
      bandwidth: the memory bandwidth, in bytes per second.
    """

    device_kind: str
    memory_bytes: int
    flops: float
    bandwidth: float

    def seconds_at_roofline(self, flops: float, bytes_read: float) -> float:
        """Returns the roofline bound on the time that one device needs for this work."""
        return max(flops / self.flops, bytes_read / self.bandwidth)


CHIPS = {
    "a100": Chip("NVIDIA A100-SXM4-40GB", 42_298_834_944, 312e12, 1.555e12),
    "a100_80gb": Chip("NVIDIA A100-SXM4-80GB", 85_100_068_864, 312e12, 2.039e12),
    "h100": Chip("NVIDIA H100 80GB HBM3", 84_942_979_072, 989e12, 3.352e12),
    "h200": Chip("NVIDIA H200", 151_397_597_184, 989e12, 4.8e12),
    "v5e": Chip("TPU v5 lite", 16 * 2**30, 197e12, 0.819e12),
    "v5p": Chip("TPU v5", 95 * 2**30, 459e12, 2.765e12),
    "v6e": Chip("TPU v6 lite", 32 * 2**30, 918e12, 1.64e12),
}
