"""`diffcanvas plan`."""

import argparse
import dataclasses
import json
import math
from typing import Any

from ..common.errors import UserError
from . import arguments


def add_arguments(parser: argparse.ArgumentParser) -> None:
    arguments.add_config(parser, required=True)
    parser.add_argument("--devices", type=arguments.positive, help="default: this machine's")
    parser.add_argument("--memory_gib", type=float, help="of one device")
    parser.add_argument("--json", action="store_true")


def run(args: argparse.Namespace) -> None:
    import jax

    if args.devices and args.devices > 1:
        jax.config.update("jax_num_cpu_devices", args.devices)
    if args.devices not in (None, jax.device_count()):
        raise UserError(
            f"This machine has {jax.device_count()} {jax.default_backend()} devices. Set "
            f"JAX_PLATFORMS=cpu to plan for {args.devices} on the CPU backend."
        )
    from ..evaluation.terminal import print_table
    from ..model.programs import prepare, require
    from ..training import configuration

    step = configuration.resolve(configuration.load(args.cfg, args.overrides)).trainstep
    # This program never runs, so its machine code need not be good. Its buffers are the same.
    quick = {"xla_backend_optimization_level": 0} if jax.default_backend() == "cpu" else {}
    program = dataclasses.replace(step.program(step.batch_shapes), compiler_options=quick)
    plan = require(prepare(program))
    sizes = {
        "weights": _bytes_per_device(step.weight_shapes),
        "optimizer": _bytes_per_device(step.state_shapes.opt_state),
        "activation": plan.temporary_bytes + plan.output_bytes,
    }
    total = sum(sizes.values())
    summary: dict[str, Any] = {f"{name}_bytes": size for name, size in sizes.items()}
    summary |= {"flops_per_step": plan.flops, "backend": plan.binding.backend}
    if args.memory_gib is not None:
        summary["fits"] = total <= args.memory_gib * 2**30
    if args.json:
        print(json.dumps(summary))
        return
    print_table(
        f"GiB on each of {jax.device_count()} devices, at a global batch of "
        f"{plan.specialization.batch}, estimated by XLA's {plan.binding.backend} backend",
        ["weights", "optimizer", "activations", "total", "FLOPs a step"],
        [[*(f"{size / 2**30:.2f}" for size in (*sizes.values(), total)), f"{plan.flops:.3g}"]],
    )
    if "fits" in summary:
        print(f"It {'fits' if summary['fits'] else 'does not fit'} in {args.memory_gib:g} GiB.")


def _bytes_per_device(shapes: Any) -> int:
    import jax

    leaves = jax.tree.leaves(shapes)
    return sum(math.prod(x.sharding.shard_shape(x.shape)) * x.dtype.itemsize for x in leaves)
