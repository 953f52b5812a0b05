"""What a training step and a sampler's pass need on each device, from shapes alone."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import jax

from ...evaluation.evaluator import Evaluator
from ...model.chips import Chip
from ...model.engine.costs import collective_bytes
from ...model.engine.prepared import Programs
from ...model.engine.programs import Program, prepare, require
from ...model.lora import attach
from ...model.placement import for_sampling
from ...model.sharding import moved_to
from ..module import FROZEN
from ..recipe import Recipe


@dataclasses.dataclass(frozen=True)
class Compiled:
    """One program. Bytes are per device, and FLOPs are those of all devices."""

    total_bytes: int
    argument_bytes: int
    flops: int
    collective_bytes: int
    text: str = dataclasses.field(repr=False)

    @classmethod
    def of(cls, program: Program) -> "Compiled":
        plan, text = require(prepare(program)), program.compiled.as_text() or ""
        return cls(plan.total_bytes, plan.argument_bytes, plan.flops, collective_bytes(text), text)

    def seconds_at_roofline(self, chip: Chip, devices: int) -> float:
        """Returns the time if every weight is read once, and nothing else takes any."""
        return chip.seconds_at_roofline(self.flops / devices, self.argument_bytes)


def train_step(recipe: Recipe, devices: Sequence[Any] | None = None) -> Compiled:
    """Compiles a step on the longest prompts, for `devices` or else for this process's."""
    program = recipe.trainstep.program(recipe.trainstep.batch_shapes, devices=devices)
    if not devices and jax.default_backend() == "cpu":
        # This program never runs, so its machine code need not be good. Its buffers are the same.
        program = dataclasses.replace(
            program, compiler_options={"xla_backend_optimization_level": 0}
        )
    return Compiled.of(program)


def sampler_pass(recipe: Recipe, slots: int, devices: Sequence[Any]) -> Compiled | None:
    """Compiles the engine's passes, as the first evaluator that samples would run them."""
    evaluator = next((e for e in recipe.evals.values() if isinstance(e, Evaluator)), None)
    if evaluator is None:
        return None
    decoder, (params, frozen) = evaluator.decoder(), recipe.trainstep.weight_shapes
    weights = attach(frozen[FROZEN], params) if frozen else params
    arrangement, weights = for_sampling(decoder.backbone, weights, recipe.mesh)
    weights, arrangement = moved_to(devices, weights), arrangement.moved_to(devices)
    longest = evaluator.ds.admission.prompt_limit
    return Compiled.of(Programs(decoder, weights, arrangement, slots, [longest]).run)


def bytes_per_device(shapes: Any) -> int:
    leaves = jax.tree.leaves(shapes)
    return sum(math.prod(x.sharding.shard_shape(x.shape)) * x.dtype.itemsize for x in leaves)
