"""Describes accelerators that this machine lacks, so that programs can be compiled for them."""

import dataclasses
import importlib.util
import math
import os
import re
from typing import Any

from ..common.errors import UserError
from .chips import CHIPS, Chip, Kind

# The fields of XLA's `GpuDeviceInfoProto` that differ, by compute capability. Where two cards share
# one, these are the larger card's. They steer the choice of tiles, and hardly affect memory.
_GENERATIONS = {
    7.5: """core_count: 40 fpus_per_core: 64 clock_rate_ghz: 1.59 l2_cache_size: 4194304
        shared_memory_per_core: 65536 shared_memory_per_block_optin: 65536
        threads_per_core_limit: 1024 cuda_compute_capability { major: 7 minor: 5 }""",
    8.0: """core_count: 108 fpus_per_core: 64 clock_rate_ghz: 1.41 l2_cache_size: 41943040
        shared_memory_per_core: 167936 shared_memory_per_block_optin: 166912
        threads_per_core_limit: 2048 cuda_compute_capability { major: 8 }""",
    8.9: """core_count: 128 fpus_per_core: 128 clock_rate_ghz: 2.52 l2_cache_size: 75497472
        shared_memory_per_core: 102400 shared_memory_per_block_optin: 101376
        threads_per_core_limit: 1536 cuda_compute_capability { major: 8 minor: 9 }""",
    9.0: """core_count: 132 fpus_per_core: 128 clock_rate_ghz: 1.98 l2_cache_size: 52428800
        shared_memory_per_core: 233472 shared_memory_per_block_optin: 232448
        threads_per_core_limit: 2048
        cuda_compute_capability { major: 9 feature_extension: ACCELERATED_FEATURES }""",
}
_GPU = """gpu_device_info {{
  {generation}
  device_memory_size: {chip.memory_bytes} memory_bandwidth: {chip.bandwidth:.0f}
  threads_per_warp: 32 threads_per_block_limit: 1024
  shared_memory_per_block: 49152 registers_per_block_limit: 65536 registers_per_core_limit: 65536
  block_dim_limit_x: 2147483647 block_dim_limit_y: 65535 block_dim_limit_z: 65535
}}
platform_name: "CUDA" device_description_str: "{chip.device_kind}"
dnn_version_info {{ major: 9 minor: 10 }}"""
_GPUS_ON_A_HOST = 8


@dataclasses.dataclass(frozen=True)
class Target:
    """The hardware to compile for, such as `h100:8` or the TPU slice `v6e:2x4`."""

    name: str
    chip: Chip
    shape: tuple[int, ...]

    @classmethod
    def parse(cls, text: str) -> "Target":
        found = re.fullmatch(r"(\w+):([1-9]\d{0,3}(?:x[1-9]\d{0,3}){0,2})", text.strip().lower())
        if not found or found[1] not in CHIPS:
            raise UserError(
                f"Cannot read --target={text}. Give a chip and a number of GPUs or a TPU slice's "
                f"shape, such as h100:8 or v6e:2x4. The chips are {', '.join(CHIPS)}."
            )
        target = cls(found[0], CHIPS[found[1]], tuple(map(int, found[2].split("x"))))
        if target.is_tpu != (len(target.shape) > 1):
            example = "a slice's shape, such as 2x4" if target.is_tpu else "a number, such as 8"
            raise UserError(f"In --target={text}, {found[1]} needs {example}.")
        if target.count > 1024:
            raise UserError(f"--target={text} has {target.count} devices, and the limit is 1024.")
        if not target.is_tpu and target.count > _GPUS_ON_A_HOST and target.count % _GPUS_ON_A_HOST:
            raise UserError(f"--target={text} needs whole hosts of {_GPUS_ON_A_HOST} GPUs.")
        return target

    @property
    def is_tpu(self) -> bool:
        return Kind.of(self.chip.device_kind) is Kind.TPU

    @property
    def count(self) -> int:
        return math.prod(self.shape)

    def require_compiler(self) -> None:
        extra, modules = (
            ("tpu", ["libtpu"]) if self.is_tpu else ("cuda", ["jax_plugins", "tokamax"])
        )
        if not all(map(importlib.util.find_spec, modules)):
            raise UserError(
                f"--target={self.name} needs that chip's compiler, which runs on any Linux host. "
                f'In the project\'s folder, install it with: pip install ".[{extra}]"'
            )

    def devices(self) -> list[Any]:
        """Returns stand-in devices, which a program can be compiled for but cannot run on."""
        from jax.experimental import topologies

        if self.is_tpu:
            # libtpu would ask the cloud's metadata server which machine this is.
            os.environ.update(
                TPU_SKIP_MDS_QUERY="1",
                TPU_ACCELERATOR_TYPE="v6e-8",
                TPU_WORKER_HOSTNAMES="localhost",
            )
            try:
                return topologies.get_topology_desc(self.name, "tpu").devices
            except (RuntimeError, ValueError) as error:
                cause = str(error).partition("\n")[0]
                raise UserError(f"The TPU compiler refuses {self.name}: {cause}") from None
        hosts = -(-self.count // _GPUS_ON_A_HOST)
        return topologies.get_topology_desc(
            self.name,
            "cuda",
            target_config=_GPU.format(
                generation=_GENERATIONS[self.chip.capability], chip=self.chip
            ),
            topology=f"1x{hosts}x{self.count // hosts}",
        ).devices
