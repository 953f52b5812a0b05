"""Compiles a program from shapes alone, as a separate step from running it."""

import contextlib
import dataclasses
import functools
from collections.abc import Mapping
from typing import Any

import jax

from ...common.errors import UserError
from ..chips import Kind
from ..sharding import Arrangement
from .costs import matmul_flops


@dataclasses.dataclass(frozen=True)
class Binding:
    """Where, and for which model, a plan was made."""

    jax_version: str
    backend: str
    device_kind: str
    mesh: tuple[int, ...]
    model: str

    @classmethod
    def here(cls, model: str) -> "Binding":
        kind = jax.devices()[0].device_kind
        return cls(jax.__version__, jax.default_backend(), kind, (jax.device_count(),), model)


@dataclasses.dataclass(frozen=True)
class Specialization:
    batch: int
    prompt_bucket: int
    canvas: int
    dtype: str
    sampler: str | None = None


@dataclasses.dataclass(frozen=True)
class Plan:
    """A compiled program's cost. Bytes are per device, and FLOPs are those of `matmul_flops`."""

    binding: Binding
    specialization: Specialization
    flops: int
    argument_bytes: int
    output_bytes: int  # Excludes outputs that reuse a donated argument.
    temporary_bytes: int

    @property
    def total_bytes(self) -> int:
        return self.argument_bytes + self.output_bytes + self.temporary_bytes


@dataclasses.dataclass(frozen=True)
class Unsupported:
    """Why this backend cannot run a program."""

    binding: Binding
    specialization: Specialization
    reason: str


class PlanMismatchError(ValueError):
    pass


@dataclasses.dataclass(frozen=True, eq=False)
class Program:
    """A jitted function and the shapes of its arguments. It holds no arrays."""

    function: Any
    shapes: tuple[Any, ...]
    model: str
    specialization: Specialization
    arrangement: Arrangement | None = None
    compiler_options: Mapping[str, Any] | None = None

    @functools.cached_property
    def traced(self) -> jax.stages.Traced:
        with self._tracing():
            return self.function.trace(*self.shapes)

    @functools.cached_property
    def compiled(self) -> jax.stages.Compiled:
        with self._tracing():
            lowered = self.traced.lower()
        return lowered.compile(dict(self.compiler_options or {}))

    def flops(self) -> int:
        """Counts FLOPs on a trace with the CPU's kernels, since the others hide their matmuls."""
        if self.arrangement and self.arrangement.kind is not Kind.CPU:
            portable = dataclasses.replace(self.arrangement, kernels=Kind.CPU)
            return dataclasses.replace(self, arrangement=portable).flops()
        return matmul_flops(self.traced.jaxpr.jaxpr)

    def _tracing(self) -> contextlib.AbstractContextManager[None]:
        return self.arrangement.tracing() if self.arrangement else contextlib.nullcontext()


def prepare(program: Program) -> Plan | Unsupported:
    binding = Binding.here(program.model)
    try:
        memory: Any = program.compiled.memory_analysis()
    except (NotImplementedError, jax.errors.JaxRuntimeError) as error:
        return Unsupported(binding, program.specialization, str(error).partition("\n")[0])
    return Plan(
        binding,
        program.specialization,
        flops=program.flops(),
        argument_bytes=memory.argument_size_in_bytes,
        output_bytes=memory.output_size_in_bytes - memory.alias_size_in_bytes,
        temporary_bytes=memory.temp_size_in_bytes,
    )


def require(plan: Plan | Unsupported) -> Plan:
    if isinstance(plan, Unsupported):
        raise UserError(f"The {plan.binding.backend} backend cannot run this model: {plan.reason}")
    return plan


class Executor:
    """Runs a plan. It never compiles after it is made: other shapes are an error."""

    def __init__(self, plan: Plan, program: Program) -> None:
        _expect("binding", plan.binding, Binding.here(program.model))
        _expect("specialization", plan.specialization, program.specialization)
        self.plan, self.program = plan, program
        self._compiled = program.compiled

    def __call__(self, *args: Any) -> Any:
        try:
            return self._compiled(*args)
        except TypeError:
            expected, actual = _describe(self.program.shapes), _describe(args)
            for path in expected | actual:
                _expect(f"argument {path}", expected.get(path), actual.get(path))
            raise


def _expect(what: str, expected: Any, actual: Any) -> None:
    if expected != actual:
        raise PlanMismatchError(f"Wrong {what} for this plan: expected {expected}, got {actual}.")


def _describe(tree: Any) -> dict[str, str]:
    return {
        jax.tree_util.keystr(path): f"{leaf.dtype}{list(leaf.shape)}"
        for path, leaf in jax.tree.leaves_with_path(tree)
    }


def shapes_of(tree: Any) -> Any:
    return jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=x.sharding), tree)
