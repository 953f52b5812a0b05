"""The shape, type and placement of every weight, found without making or reading any."""

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
from kauldron.utils import sharding_utils  # Unlike `kd`, this does not import TensorFlow.

from ...common.errors import UserError
from ...common.trees import flatten, nest
from ...model.backbone import Params
from ...model.checkpoints.pretrained import in_8_bits
from ...model.networks.transformer import draft_mlp
from ...model.placement import logical_axes
from ...model.sharding import Mesh, replicated
from ..module import FROZEN, DiffusionModel


@dataclasses.dataclass(frozen=True, eq=False)
class WeightShapes:
    """`sharding.params` says which weights are split, and the mesh along which axes."""

    model: DiffusionModel
    mesh: Mesh
    sharding: sharding_utils.ShardingStrategy

    @functools.cached_property
    def trained(self) -> Params:
        if not (lora := self.model.lora):
            return jax.tree.map(lambda x: x.update(dtype=jnp.float32), self.stored)
        return self._like_params(functools.partial(lora.init, self.model.backbone))

    @functools.cached_property
    def frozen(self) -> dict[str, Params]:
        """The `frozen` collection, if there is one. `sharding.collections` may place it."""
        if not (lora := self.model.lora):
            return {}
        base = self.as_collection(FROZEN, self.stored)
        return {FROZEN: in_8_bits(base) if lora.base_dtype else base}

    def as_collection(self, name: str, shapes: Any) -> Any:
        rule = self.sharding.collections
        if isinstance(rule, Mapping):
            return sharded(shapes, rule.get(name), "collections")
        return sharded({name: shapes}, rule, "collections")[name]

    def initial(self, seed: int) -> Params:
        """Makes the trained weights of step 0 on their devices."""
        model = self.model
        if model.pretrained and not model.lora:
            return nest(flatten(model.pretrained.load(self.trained)) | self.new_draft_mlp(seed))
        backbone = model.backbone
        init = functools.partial(model.lora.init, backbone) if model.lora else backbone.init
        return jax.jit(lambda: init(jax.random.key(seed)), out_shardings=shardings(self.trained))()

    def new_draft_mlp(self, seed: int) -> dict[str, jax.Array]:
        """Makes the weights of an untrained `draft_mlp`, if the backbone has one."""
        own = {path: x for path, x in flatten(self.trained).items() if draft_mlp.owns(path)}
        make = jax.jit(
            lambda: draft_mlp.initial(own, jax.random.key(seed)), out_shardings=shardings(own)
        )
        return make() if own else {}

    @functools.cached_property
    def stored(self) -> Params:
        """The backbone's weights, in the types that a pretrained checkpoint has them in."""
        backbone, pretrained = self.model.backbone, self.model.pretrained
        shapes = self._like_params(backbone.init)
        shapes = flatten(pretrained.describe(shapes) if pretrained else shapes)
        for path, x in shapes.items():
            by_mesh = self.mesh.in_training(logical_axes(backbone, path, x.ndim), x.shape)
            if by_mesh and not x.sharding.is_fully_replicated:
                shapes[path] = x.update(sharding=by_mesh)
        return nest(shapes)

    def _like_params(self, init: Any) -> Params:
        shapes = jax.eval_shape(lambda: init(jax.random.key(0)))
        return sharded(placed(shapes, replicated()), self.sharding.params, "params")


def sharded(shapes: Any, rule: Any, field: str) -> Any:
    """Places arrays as `rule`, which is `cfg.sharding.<field>`, says wherever it is not None."""
    try:
        shapes = sharding_utils.sharding.with_sharding_constraint(shapes, rule)
        for leaf in jax.tree.leaves(shapes):
            leaf.sharding.check_compatible_aval(leaf.shape)
            leaf.sharding.shard_shape(leaf.shape)
    except (ValueError, IndexError) as error:
        raise UserError(f"cfg.sharding.{field} does not fit its arrays: {error}") from None
    return shapes


def placed(shapes: Any, sharding: Any) -> Any:
    return jax.tree.map(lambda x: x.update(sharding=sharding, weak_type=False), shapes)


def shardings(shapes: Any) -> Any:
    return jax.tree.map(lambda x: x.sharding, shapes)
