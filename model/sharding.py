"""How weights and examples are sharded, and the context in which a program is traced.

There are two arrangements. Training is fully sharded data parallelism (FSDP): each device takes its
own examples, and gathers a block's weights only while it needs them. A sampler's pass has too few
tokens to pay for those gathers, so sampling uses tensor and expert parallelism. The weights stay in
place, each device runs its own heads and experts on every token, and the results are summed.
"""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

from ..common.errors import UserError
from ..common.ranges import Count, check_fields
from .chips import Kind, wants_plain_kernels

AXIS = "devices"  # Kauldron's one axis, over all devices.
DATA, MODEL = "data", "model"
VOCAB_BLOCK = 32  # The readout works on blocks of this many rows, and none may span two devices.

type LogicalAxes = tuple[str | None, ...]
"""For each axis of a weight: `embed`, `heads`, `hidden`, `experts`, `vocab`, or None."""


def device_mesh() -> jax.sharding.Mesh:
    return jax.sharding.Mesh(jax.devices(), (AXIS,))


def replicated() -> NamedSharding:
    return NamedSharding(device_mesh(), PartitionSpec())


@dataclasses.dataclass(frozen=True, kw_only=True)
class Mesh:
    """A `data` by `model` grid of devices, and the mesh axis that shards each logical axis.

    Training shards the weights over both mesh axes. Sampling keeps one replica in each of the
    `data` rows, and shards it along those of `heads`, `hidden`, `experts` and `vocab` that map to
    "model".

    Attributes:
      data: the size of the `data` axis. The `model` axis has size `device_count / data`.
      embed, heads, hidden, experts, vocab: the mesh axis to shard over: "data", "model" or "none".
    """

    data: Count = 1
    embed: str = DATA
    heads: str = MODEL
    hidden: str = MODEL
    experts: str = MODEL
    vocab: str = MODEL

    def __post_init__(self) -> None:
        check_fields(self)
        for name in ("embed", "heads", "hidden", "experts", "vocab"):
            if (side := getattr(self, name)) not in (DATA, MODEL, "none", "None", None):
                raise UserError(f"Mesh.{name} must be {DATA}, {MODEL} or none, not {side!r}.")

    def grid(self) -> jax.sharding.Mesh:
        devices = jax.devices()
        if len(devices) % self.data:
            raise UserError(
                f"A mesh with data={self.data} does not divide {len(devices)} devices. Set "
                "--cfg.mesh.data to a divisor."
            )
        return jax.sharding.Mesh(np.reshape(devices, (self.data, -1)), (DATA, MODEL))

    def in_training(self, axes: LogicalAxes, shape: tuple[int, ...]) -> NamedSharding | None:
        """Returns a weight's sharding, or None if its axes cannot spread it over all devices."""
        grid = self.grid()
        unused = {side: count for side, count in grid.shape.items() if count > 1}
        spec = []
        for axis, size in zip(axes, shape, strict=True):
            side = axis and getattr(self, axis)
            spec.append(side if side in unused and size % unused[side] == 0 else None)
            unused.pop(spec[-1], None)
        return None if unused else NamedSharding(grid, PartitionSpec(*spec))

    def in_sampling(self) -> "Arrangement":
        grid = self.grid()
        axes = ("heads", "hidden", "experts", "vocab") if grid.shape[MODEL] > 1 else ()
        return Arrangement(grid, frozenset(a for a in axes if getattr(self, a) == MODEL), True)


@dataclasses.dataclass(frozen=True)
class Arrangement:
    """The devices and sharding to trace for. Ops consult `current()`, never the local backend.

    Attributes:
      mesh: the devices, which this machine need not have.
      in_place: the logical axes that stay sharded along `model`.
      sampling: if True, no gradient is taken, and rows of the batch may be idle.
      kernels: overrides the kernels that the devices would use, to count FLOPs or to interpret
        them.
      plain: use only kernels that XLA compiles from plain JAX.
    """

    mesh: jax.sharding.Mesh | jax.sharding.AbstractMesh
    in_place: frozenset[str] = frozenset()
    sampling: bool = False
    kernels: Kind | None = None
    plain: bool = dataclasses.field(default_factory=wants_plain_kernels)

    @property
    def kind(self) -> Kind:
        device = self.mesh.abstract_mesh.abstract_device
        return self.kernels or Kind.of(device.device_kind if device else "cpu")

    @property
    def absent_device(self) -> Any:
        """The first device if the mesh is only a compilation target, and otherwise None."""
        if isinstance(self.mesh, jax.sharding.Mesh):
            first = self.mesh.devices.flat[0]
            return None if first in jax.devices() else first

    @contextlib.contextmanager
    def tracing(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            stack.enter_context(jax.sharding.use_abstract_mesh(self.mesh.abstract_mesh))
            stack.enter_context(_current(self))
            if self.absent_device:  # tokamax picks its kernels for the default device.
                stack.enter_context(jax.default_device(self.absent_device))
            yield

    def moved_to(self, devices: Sequence[Any]) -> "Arrangement":
        return dataclasses.replace(self, mesh=_mesh_on(self.mesh, devices))

    def splits(self, axis: str | None, size: int) -> bool:
        """Whether each device holds only a part of a logical axis of this size."""
        unit = VOCAB_BLOCK if axis == "vocab" else 1
        return axis in self.in_place and size % (unit * self.mesh.shape[MODEL]) == 0

    def spec(self, axes: LogicalAxes, shape: tuple[int, ...]) -> PartitionSpec:
        pairs = zip(axes, shape, strict=True)
        return PartitionSpec(*(MODEL if self.splits(*pair) else None for pair in pairs))

    @property
    def example_ways(self) -> int:
        """The number of shards that a batch is split into."""
        return self.mesh.shape[DATA] if self.in_place else max(1, self.mesh.size)

    def examples(self, count: int) -> PartitionSpec:
        """Returns the spec of a batch-first array. A batch that does not divide is replicated."""
        sides = DATA if self.in_place else self.mesh.axis_names
        return PartitionSpec(None if count % self.example_ways else sides)

    def keys(self, count: int, heads: int) -> PartitionSpec:
        """Returns the spec of a KV cache of shape `[batch, length, heads, size]`."""
        return PartitionSpec(*self.examples(count), None, *self.spec(("heads",), (heads,)))

    def on_each_device(self, fn: Callable[..., Any], in_specs: Any, out_specs: Any) -> Any:
        """Wraps `fn` in `shard_map`, since XLA cannot partition a custom kernel by itself."""
        if self.mesh.size <= 1:
            return fn
        return jax.shard_map(fn, in_specs=in_specs, out_specs=out_specs, check_vma=False)


_current = jax.make_user_context(None)  # Unlike a global, it is part of the key of jit's cache.


def for_training() -> Arrangement:
    return Arrangement(device_mesh())


def current() -> Arrangement:
    return _current.value or Arrangement(jax.sharding.get_abstract_mesh())


def _mesh_on(mesh: Any, devices: Sequence[Any]) -> jax.sharding.Mesh:
    others = dict(zip(jax.devices(), devices, strict=True))
    return jax.sharding.Mesh(np.vectorize(others.get, [object])(mesh.devices), mesh.axis_names)


def moved_to(devices: Sequence[Any], tree: Any) -> Any:
    """Moves a tree of shardings or sharded shapes from `jax.devices()` onto `devices`."""

    def move(x: Any) -> Any:
        if isinstance(x, NamedSharding):
            return NamedSharding(_mesh_on(x.mesh, devices), x.spec)
        return x.update(sharding=move(x.sharding))

    return jax.tree.map(move, tree)


def check_divides(batch_size: int, setting: str, microbatches: int = 1) -> None:
    devices = jax.device_count()
    if batch_size % (devices * microbatches):
        parts = f"{microbatches} microbatches on each of " if microbatches > 1 else ""
        raise UserError(
            f"The batch size {batch_size} is global and does not divide over {parts}{devices} "
            f"devices. Set --cfg.{setting} to a multiple of {devices * microbatches}."
        )


def by_example(fn: Callable[..., Any], weights: Any, *batched: Any) -> Any:
    """Computes `fn(weights, *batched)` with the weights gathered and the batch sharded.

    Left to itself, the compiler would gather every device's tokens to sort them by expert.
    """
    spec = current().examples(len(jax.tree.leaves(batched)[0]))
    in_specs = (PartitionSpec(), *[spec] * len(batched))
    return current().on_each_device(fn, in_specs, spec)(weights, *batched)
