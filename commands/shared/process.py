"""Settings of the whole process, which only a command may change."""

import argparse
import ctypes
import logging
import os
import platform
import sys
import warnings
from typing import Any, NoReturn

from ...common.errors import UserError, first_line
from ...inference.hosting import QUIET

_M_TRIM_THRESHOLD, _M_MMAP_MAX, _M_ARENA_MAX = -1, -4, -8


def quieten() -> None:
    """Hides the libraries' start-up notes and warnings, unless DIFFCANVAS_VERBOSE is set."""
    if os.environ.get("DIFFCANVAS_VERBOSE"):
        return
    for name, value in (QUIET | {"GRPC_VERBOSITY": "ERROR"}).items():
        os.environ.setdefault(name, value)
    warnings.simplefilter("ignore")
    logging.disable(logging.ERROR)
    sys.unraisablehook = _unless_late_write


def _unless_late_write(report: Any) -> None:
    """After a save fails, each of its other writes reports that Orbax has stopped listening."""
    if str(report.exc_value) != "Event loop is closed":
        sys.__unraisablehook__(report)


def keep_freed_memory() -> None:
    """Has glibc reuse large blocks. Call it before JAX starts its threads.

    On a CPU, XLA allocates its scratch space anew for every call. By default glibc gives it back
    to the kernel each time, and the page faults take as long as a small model's arithmetic.
    """
    if platform.libc_ver()[0] == "glibc":
        # A threshold of -1 means never. Any other is under 2 GiB, and a step may need more.
        for option, value in ((_M_MMAP_MAX, 0), (_M_TRIM_THRESHOLD, -1), (_M_ARENA_MAX, 1)):
            ctypes.CDLL(None).mallopt(option, value)


def start(args: argparse.Namespace) -> None:
    """Readies the process to run a model, and says on what."""
    idle = start_devices(args)
    import jax

    from ...model.doctor import idle_gpu

    device, count, processes = jax.devices()[0], jax.device_count(), jax.process_count()
    share = f"; this is process {jax.process_index()} of {processes}" if processes > 1 else ""
    print(f"Devices: {count} × {device.device_kind}{share}", file=sys.stderr)
    if idle and not idle_gpu.chosen_off():
        print(f"Warning: {idle}\nSet JAX_PLATFORMS=cpu if the CPU is meant.", file=sys.stderr)


def start_devices(args: argparse.Namespace) -> str | None:
    """Starts JAX. Returns why it does not use a GPU that is present, if that is so."""
    keep_freed_memory()
    import jax

    from ...common import compilation_cache
    from ...model.doctor import idle_gpu

    _join_cluster(args)
    compilation_cache.turn_on()
    try:
        return idle_gpu.explain(idle_gpu.start_jax())
    except (RuntimeError, AssertionError) as error:  # The second if it skipped every platform.
        raise UserError(
            f"JAX cannot start on {jax.config.jax_platforms or 'this machine'}: "
            f"{first_line(error)}\nCheck the driver, and that the cuda or tpu extra is installed."
        ) from None


def _join_cluster(args: argparse.Namespace) -> None:
    """Connects to the other processes, but only if the flags ask for that."""
    import jax

    explicit: list[Any] = [
        getattr(args, name, None) for name in ("coordinator", "num_processes", "process_id")
    ]
    if any(value is not None for value in explicit):
        address, count, index = explicit
        if None in explicit or not 0 <= index < count or ":" not in address:
            raise UserError(
                "Give all of --coordinator=HOST:PORT, --num_processes=N and --process_id=0..N-1."
            )
        loopback = address.startswith(("127.", "localhost:"))
        jax.distributed.initialize(
            address,
            count,
            index,
            cluster_detection_method="deactivate",
            coordinator_bind_address=address if loopback else None,
        )
    elif getattr(args, "distributed", False):
        try:
            jax.distributed.initialize()
        except ValueError as error:
            raise UserError(f"No cluster was found ({error}). Pass --coordinator.") from None


def fail(message: str, status: int = 1) -> NoReturn:
    print(message, file=sys.stderr, flush=True)
    if "jax" in sys.modules and sys.modules["jax"].distributed.is_initialized():
        os._exit(status)  # A normal exit would wait for processes that are waiting for this one.
    sys.exit(status)
