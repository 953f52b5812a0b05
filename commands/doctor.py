"""`diffcanvas doctor`."""

import argparse
import collections
import platform
from typing import Any

from ..common.errors import UserError
from ..common.phases import Phase
from .shared import process


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """It has none."""


def run(args: argparse.Namespace) -> None:
    idle = process.start_devices(args)
    import jax

    from ..model.doctor import idle_gpu, kernels

    print(f"Python {platform.python_version()}, JAX {jax.__version__}, {platform.platform()}")
    for kind, count in collections.Counter(each.device_kind for each in jax.devices()).items():
        print(f"Devices: {count} × {kind}{_details(jax.devices()[0])}")
    if idle:
        print(idle)
    cache = jax.config.jax_enable_compilation_cache and jax.config.jax_compilation_cache_dir
    print(f"Compilation cache: {cache or 'off'}", flush=True)
    with Phase("checking the kernels"):
        passed = kernels.report(lambda line: print(line, flush=True))
    if not passed:
        raise UserError("A kernel failed its check.")
    if idle and not idle_gpu.chosen_off():
        raise UserError("A GPU is not in use.")


def _details(device: Any) -> str:
    details = []
    if capability := getattr(device, "compute_capability", None):
        details.append(f", compute capability {capability}")
    if memory := (device.memory_stats() or {}).get("bytes_limit"):
        details.append(f", {memory / 2**30:.1f} GiB for JAX")
    return "".join(details)
