"""`diffcanvas plan`."""

import argparse
import json
import os
import pathlib
from typing import Any

from ..common.errors import UserError
from ..common.phases import Phase
from ..inference.hosting import importing_the_trainer
from .shared import arguments

_GIB = 2**30
_JAX_GPU_SHARE = 0.75  # Of a GPU's memory, unless XLA_PYTHON_CLIENT_MEM_FRACTION is set.


def add_arguments(parser: argparse.ArgumentParser) -> None:
    arguments.add_config(parser, required=True)
    where = parser.add_mutually_exclusive_group()
    where.add_argument("--target", help="such as t4:1, rtx4090:1, h100:8 or v6e:2x4")
    where.add_argument("--devices", type=arguments.positive, help="of this machine's backend")
    parser.add_argument(
        "--memory_gib", type=arguments.non_negative, help="of one device; default: the target's"
    )
    parser.add_argument(
        "--slots", type=arguments.positive, help="of a target's sampler; default: the evaluator's"
    )
    parser.add_argument("--dump", metavar="DIR", help="write the optimised programs there")
    parser.add_argument("--json", action="store_true")


def run(args: argparse.Namespace) -> None:
    if args.slots and not args.target:
        raise UserError("--slots needs --target: without one, no evaluator is planned.")
    target = _choose_devices(args)
    import jax

    from ..model.backbone import abilities_of
    from ..training.cfg import files

    cfg = files.load(args.cfg, args.overrides)
    with importing_the_trainer():
        from ..training.cfg import building
        from ..training.step import sizing

    trainer = building.for_planning(cfg, target and target.chip.device_kind)
    optimizer = sizing.bytes_per_device(trainer.trainstep.state_shapes.opt_state)
    weights = sizing.bytes_per_device([trainer.weight_shapes.trained, trainer.weight_shapes.frozen])
    if args.dump:  # Before the minutes of compiling, in case it cannot be made.
        pathlib.Path(args.dump).mkdir(parents=True, exist_ok=True)
    devices = target and target.devices()
    with Phase("compiling the sampler"):
        is_sampled = target or trainer.reinforcement
        sampler = sizing.sampling(trainer, args.slots, devices) if is_sampled else None
    with Phase("compiling a training step"):
        step = sizing.train_step(trainer, devices)
    for name, program in (("train_step", step), ("sampler_pass", sampler and sampler.one_pass)):
        if args.dump and program:
            (pathlib.Path(args.dump) / f"{name}.txt").write_text(program.text)

    plan: dict[str, Any] = {
        "weights_bytes": weights,
        "optimizer_bytes": optimizer,
        "activation_bytes": max(0, step.total_bytes - weights - optimizer),
        "total_bytes": step.total_bytes,
        "flops_per_step": step.flops,
        "collective_bytes": step.collective_bytes,
        "backend": devices[0].platform if target else jax.default_backend(),
    }
    if target:
        layers = abilities_of(trainer.model.backbone).layers
        plan |= {"target": target.name, "layers_compiled": layers}
        plan["sampler"] = None
    if sampler:
        plan["sampler"] = {
            "slots": sampler.slots,
            "total_bytes": sampler.total_bytes,
            "pass_bytes": sampler.one_pass.total_bytes,
            "prefill_bytes": sampler.prefill_bytes,
            "original_bytes": sampler.original_bytes,
            "flops": sampler.one_pass.flops,
            "collective_bytes": sampler.one_pass.collective_bytes,
            "seconds_at_roofline": target
            and sampler.one_pass.seconds_at_roofline(target.chip, target.count),
        }
    if trainer.reinforcement:
        plan["attempts"] = trainer.train_ds.batch_size * trainer.reinforcement.group
    most = max(step.total_bytes, sampler.total_bytes if sampler else 0)
    memory = target and target.chip.memory_bytes
    if (memory := memory if args.memory_gib is None else args.memory_gib * _GIB) is not None:
        plan["fits"] = most <= memory
    if args.json:
        print(json.dumps(plan))
        return
    _print(plan, jax.device_count(), trainer.train_ds.batch_size)
    if memory is not None:
        print(f"It {'fits' if plan['fits'] else 'does not fit'} in {memory / _GIB:.4g} GiB.")
    if target and not target.is_tpu and _JAX_GPU_SHARE * memory < most <= memory:
        print("That is more than JAX takes by default: set XLA_PYTHON_CLIENT_MEM_FRACTION=0.95.")


def _choose_devices(args: argparse.Namespace) -> Any:
    """For a target, as many CPU devices stand in for its own until the programs are compiled."""
    import jax

    from ..model.targets import Target

    target = Target.parse(args.target) if args.target is not None else None
    if target:
        target.require_compiler()
        os.environ["HF_HUB_OFFLINE"] = "1"
        jax.config.update("jax_platforms", "cpu")
    count = target.count if target else args.devices
    if count and (count > 1 or target):
        jax.config.update("jax_num_cpu_devices", count)
    if count not in (None, jax.device_count()):
        raise UserError(
            f"This machine has {jax.device_count()} {jax.default_backend()} devices. Set "
            f"JAX_PLATFORMS=cpu to plan for {count} on the CPU backend."
        )
    return target


def _print(plan: dict[str, Any], devices: int, batch_size: int) -> None:
    from ..evaluation.terminal import print_table

    def gib(figures: dict[str, Any], *names: str) -> list[str]:
        return [f"{figures[f'{name}_bytes'] / _GIB:.2f}" for name in names]

    compiler = plan.get("target") or f"XLA's {plan['backend']} backend"
    parts = ("weights", "optimizer", "activation", "total", "collective")
    work = f"{batch_size} examples"
    if "attempts" in plan:
        work += f" and a replay of {plan['attempts']} attempts"
    print_table(
        f"A training step of {work}, compiled for {compiler}: GiB on each of {devices} devices",
        ["weights", "optimizer", "activations", "total", "between devices", "FLOPs"],
        [[*gib(plan, *parts), f"{plan['flops_per_step']:.3g}"]],
    )
    if sampler := plan.get("sampler"):
        seconds = sampler["seconds_at_roofline"]
        figures = [f"{sampler['flops']:.3g}", f"{seconds * 1e3:.3g}" if seconds else ""]
        kept = "the trainer's state" if "attempts" in plan else "the originals of fused weights"
        parts = ("pass", "prefill", "original", "total", "collective")
        print_table(
            f"A sampler's pass. The total adds {kept} to the larger program",
            ["canvases", *parts[:-1], "between devices", "FLOPs", "ms at the roofline"],
            [[str(sampler["slots"]), *gib(sampler, *parts), *figures]],
        )
