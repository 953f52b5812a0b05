"""Data parallelism over sharded weights, on a mesh with one axis."""

from collections.abc import Callable
from typing import Any

import jax
from jax.sharding import NamedSharding, PartitionSpec

AXIS = "devices"


def device_mesh() -> jax.sharding.Mesh:
    return jax.sharding.Mesh(jax.devices(), (AXIS,))


def replicated() -> NamedSharding:
    return NamedSharding(device_mesh(), PartitionSpec())


def by_example(fn: Callable[..., Any], weights: Any, *batched: Any) -> Any:
    """`fn(weights, *batched)`, where each device gathers the weights and takes its own examples.

    Left to itself, the compiler would gather every device's tokens to sort them by expert.
    """
    devices = jax.sharding.get_abstract_mesh().shape.get(AXIS, 1)
    if devices == 1 or len(jax.tree.leaves(batched)[0]) % devices:
        return fn(weights, *batched)
    in_specs = (PartitionSpec(), *[PartitionSpec(AXIS)] * len(batched))
    mapped = jax.shard_map(fn, in_specs=in_specs, out_specs=PartitionSpec(AXIS), check_vma=False)
    return mapped(weights, *batched)
