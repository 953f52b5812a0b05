"""What a training step and a sampler need on each device, from shapes alone."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import jax

from ...evaluation.evaluator import Evaluator
from ...evaluation.predictor import Predictor
from ...model.chips import Chip
from ...model.engine.prepared import Programs
from ...model.lora import attached_shapes
from ...model.objectives.policy_gradient import REPLAY
from ...model.placement import for_sampling
from ...model.planning.costs import collective_bytes
from ...model.planning.programs import Program, prepare, require
from ...model.sampling_weights import fused_shapes, quantized_shapes
from ...model.sharding import moved_to
from ..module import FROZEN
from ..recipe import Recipe
from ..rl.batches import Batches
from ..weights.placed_shapes import placed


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


@dataclasses.dataclass(frozen=True)
class Sampling:
    """Bytes are per device.

    Attributes:
      prefill_bytes: all that is in use while the longest prompt is encoded, weights included.
      original_bytes: the weights that `fuse_lora` or `quantize` copies. The run keeps both.
        In reinforcement learning, also the optimizer's state and the weights that sampling moves.
    """

    slots: int
    one_pass: Compiled
    prefill_bytes: int
    original_bytes: int

    @property
    def total_bytes(self) -> int:
        return max(self.one_pass.total_bytes, self.prefill_bytes) + self.original_bytes


def train_step(recipe: Recipe, devices: Sequence[Any] | None = None) -> Compiled:
    """Compiles a step on the longest prompts, for `devices` or else for this process's."""
    batch = recipe.trainstep.batch_shapes
    if recipe.reinforcement:
        replay = Batches(recipe, recipe.reinforcement).sizes().blank()
        shapes = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), replay)
        batch = batch | {REPLAY: placed(shapes, recipe.sharding.batch)}
    program = recipe.trainstep.program(batch, devices=devices)
    if not devices and jax.default_backend() == "cpu":
        # This program never runs, so its machine code need not be good. Its buffers are the same.
        program = dataclasses.replace(
            program, compiler_options={"xla_backend_optimization_level": 0}
        )
    return Compiled.of(program)


def sampling(recipe: Recipe, slots: int | None, devices: Sequence[Any] | None) -> Sampling | None:
    """Compiles the engine, as reinforcement learning or else the first evaluator would run it."""
    evaluator: Predictor | None
    if recipe.reinforcement:
        rl = Batches(recipe, recipe.reinforcement)
        evaluator, decoder = rl.predictor, rl.decoder
    elif evaluator := next((e for e in recipe.evals.values() if isinstance(e, Evaluator)), None):
        decoder = evaluator.decoder()
    else:
        return None
    shapes, originals = recipe.weight_shapes, list[Any]()
    weights = (
        attached_shapes(shapes.frozen[FROZEN], shapes.trained) if shapes.frozen else shapes.trained
    )
    if evaluator.quantize:
        weights, originals = quantized_shapes(
            weights, decoder.backbone.input_axes, evaluator.quantize
        )
    elif evaluator.fuse_lora:
        weights, originals = fused_shapes(weights, decoder.backbone.dtype)
    arrangement, weights = for_sampling(decoder.backbone, held := weights, recipe.mesh)
    if recipe.reinforcement:  # It samples beside the trainer's state, and may need its own copy.
        pairs = zip(jax.tree.leaves(held), jax.tree.leaves(weights), strict=True)
        originals.append(recipe.trainstep.state_shapes.opt_state)
        originals += [old for old, new in pairs if not _is_same(old, new)]
    if devices:
        weights, arrangement = moved_to(devices, weights), arrangement.moved_to(devices)
    longest, slots = evaluator.ds.admission.prompt_limit, slots or evaluator.ds.batch_size
    programs = Programs(decoder, weights, arrangement, longest, longest)
    # The slots stay in memory while another prompt is encoded.
    prefill = Compiled.of(programs.prefill(longest)).total_bytes
    prefill += bytes_per_device(programs.slots(slots))
    return Sampling(slots, Compiled.of(programs.run(slots)), prefill, bytes_per_device(originals))


def _is_same(old: jax.ShapeDtypeStruct, new: jax.ShapeDtypeStruct) -> bool:
    return old.dtype == new.dtype and old.sharding.is_equivalent_to(new.sharding, old.ndim)


def bytes_per_device(shapes: Any) -> int:
    leaves = jax.tree.leaves(shapes)
    return sum(math.prod(x.sharding.shard_shape(x.shape)) * x.dtype.itemsize for x in leaves)
