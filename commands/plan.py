"""`diffcanvas plan`."""

import argparse
import dataclasses
import json

from ..common.errors import UserError
from . import arguments


def add_arguments(parser: argparse.ArgumentParser) -> None:
    arguments.add_config(parser, required=True)
    parser.add_argument("--devices", type=arguments.positive, help="default: this machine's")
    parser.add_argument("--memory_gib", type=arguments.non_negative, help="of one device")
    parser.add_argument("--full_depth", action="store_true", help="compile every layer: slow")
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
    from ..training import configuration, sizing

    trainer = configuration.resolve_shapes(configuration.load(args.cfg, args.overrides))
    need = sizing.estimate(trainer, full_depth=args.full_depth)
    fit = {} if args.memory_gib is None else {"fits": need.total_bytes <= args.memory_gib * 2**30}
    if args.json:
        print(json.dumps(dataclasses.asdict(need) | fit))
        return
    sizes = (need.weights_bytes, need.optimizer_bytes, need.activation_bytes, need.total_bytes)
    print_table(
        f"GiB on each of {jax.device_count()} devices, at a global batch of "
        f"{trainer.train_ds.batch_size}, estimated by XLA's {need.backend} backend",
        ["weights", "optimizer", "activations", "total", "FLOPs a step"],
        [[*(f"{size / 2**30:.2f}" for size in sizes), f"{need.flops_per_step:.3g}"]],
    )
    if need.extrapolated:
        print(
            "Activations are extrapolated from the first {} and {} layers.".format(
                *sizing.SAMPLED_DEPTHS
            )
        )
    if fit:
        print(f"It {'fits' if fit['fits'] else 'does not fit'} in {args.memory_gib:g} GiB.")
