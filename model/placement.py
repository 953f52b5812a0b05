"""Shards weights for sampling, according to the logical axes that their backbone names."""

from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import NamedSharding, PartitionSpec

from ..common.trees import flatten, nest
from .backbone import Backbone, Params, abilities_of
from .ops.projection import part_specs, shape_of
from .sharding import Arrangement, LogicalAxes, Mesh


def logical_axes(backbone: Backbone, path: str, ndim: int) -> LogicalAxes:
    """Returns a weight's logical axes, which are all None if the backbone names none."""
    named = abilities_of(backbone).logical_axes
    return named(path, ndim) if named else (None,) * ndim


def weight_specs(arrangement: Arrangement, backbone: Backbone, params: Params) -> Params:
    """Returns a `PartitionSpec` for each array of a whole model's or one block's `params`."""

    def specs(path: str, weight: Any) -> Any:
        shape = shape_of(weight)
        spec = arrangement.spec(logical_axes(backbone, path, len(shape)), shape)
        return part_specs(weight, spec, backbone.input_axes(path))

    return nest({path: specs(path, weight) for path, weight in flatten(params).items()})


def weight_shardings(arrangement: Arrangement, backbone: Backbone, params: Params) -> Params:
    specs = weight_specs(arrangement, backbone, params)
    return jax.tree.map(lambda spec: NamedSharding(arrangement.mesh, spec), specs)


def for_sampling(backbone: Backbone, params: Params, mesh: Mesh) -> tuple[Arrangement, Params]:
    """Chooses an arrangement for sampling, and returns it with the weights' sharded shapes.

    Sharded weights stay sharded. If none is sharded, the model is small, so the batch is sharded.
    """

    def is_split(x: Any) -> bool:
        sharding = getattr(x, "sharding", None)
        return isinstance(sharding, NamedSharding) and not sharding.is_fully_replicated

    if abilities_of(backbone).logical_axes and any(map(is_split, jax.tree.leaves(params))):
        arrangement = mesh.in_sampling()
        shardings = weight_shardings(arrangement, backbone, params)
    else:
        arrangement = Arrangement(mesh.grid(), sampling=True)
        whole = NamedSharding(arrangement.mesh, PartitionSpec())
        shardings = jax.tree.map(lambda x: x.sharding if is_split(x) else whole, params)
    shapes = flatten(
        jax.tree.map(
            lambda x, s: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=s), params, shardings
        )
    )
    for path, leaf in shapes.items():
        # Trained experts are float32, and every pass would cast all of them again.
        if is_wide_expert(backbone, path, leaf):
            shapes[path] = leaf.update(dtype=backbone.dtype)
    return arrangement, nest(shapes)


def is_wide_expert(backbone: Backbone, path: str, weight: Any) -> bool:
    """Whether `weight` is a plain array of experts, stored wider than the compute dtype."""
    return (
        hasattr(weight, "dtype")
        and "experts" in logical_axes(backbone, path, weight.ndim)
        and weight.dtype.itemsize > jnp.dtype(backbone.dtype).itemsize
    )


def place(params: Params, shapes: Params) -> Params:
    """Casts and shards `params` to match `shapes`. An array that already matches is not moved."""
    return jax.tree.map(
        lambda x, to: jax.device_put(x.astype(to.dtype), to.sharding), params, shapes
    )
