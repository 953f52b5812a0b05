"""What a training step needs on each device, from shapes alone."""

import dataclasses
import math
from typing import Any

import jax

from ..model.engine.programs import matmul_flops, prepare, require
from ..model.networks.transformer.gemma import Gemma
from .trainer import Trainer

SAMPLED_DEPTHS = (2, 8)  # Six apart: Gemma repeats five local layers and a global one.


@dataclasses.dataclass(frozen=True)
class Estimate:
    weights_bytes: int
    optimizer_bytes: int
    activation_bytes: int  # Gradients included.
    flops_per_step: int
    backend: str
    extrapolated: bool  # Whether the activations come from two shallower models.

    @property
    def total_bytes(self) -> int:
        return self.weights_bytes + self.optimizer_bytes + self.activation_bytes


def estimate(trainer: Trainer, *, full_depth: bool = False) -> Estimate:
    """Compiling 30 layers takes many minutes, so a deep model's activations are extrapolated."""
    step, backbone = trainer.trainstep, trainer.model.backbone
    depth = len(backbone.config.attention_types) if isinstance(backbone, Gemma) else 0
    few, more = SAMPLED_DEPTHS
    if extrapolated := depth > more and not full_depth:
        low, high = (_activation_bytes(_first_layers(trainer, count)) for count in (few, more))
        activations = high + max(0, high - low) * (depth - more) // (more - few)
    else:
        activations = _activation_bytes(trainer)
    return Estimate(
        weights_bytes=_bytes_per_device(step.weight_shapes),
        optimizer_bytes=_bytes_per_device(step.state_shapes.opt_state),
        activation_bytes=activations,
        flops_per_step=matmul_flops(step.program(step.batch_shapes).traced.jaxpr.jaxpr),
        backend=jax.default_backend(),
        extrapolated=extrapolated,
    )


def _activation_bytes(trainer: Trainer) -> int:
    # This program never runs, so its machine code need not be good. Its buffers are the same.
    quick = {"xla_backend_optimization_level": 0} if jax.default_backend() == "cpu" else {}
    program = trainer.trainstep.program(trainer.trainstep.batch_shapes)
    plan = require(prepare(dataclasses.replace(program, compiler_options=quick)))
    return plan.temporary_bytes + plan.output_bytes


def _first_layers(trainer: Trainer, count: int) -> Trainer:
    gemma: Any = trainer.model.backbone
    config = dataclasses.replace(gemma.config, attention_types=gemma.config.attention_types[:count])
    backbone = dataclasses.replace(gemma, config=config)
    return trainer.replace(model=trainer.model.clone(backbone=backbone))


def _bytes_per_device(shapes: Any) -> int:
    leaves = jax.tree.leaves(shapes)
    return sum(math.prod(x.sharding.shard_shape(x.shape)) * x.dtype.itemsize for x in leaves)
