"""Kauldron's training step, as a prepared program over a state that is placed from its shapes."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import NamedSharding, PartitionSpec
from kauldron import kd
from kauldron.utils import config_util

from ..common.errors import UserError
from ..model.engine.programs import Executor, Program, Specialization, prepare, require, shapes_of
from ..model.sharding import device_mesh
from .module import FROZEN, KEPT, DiffusionModel


def split_frozen(state: kd.train.TrainState) -> tuple[kd.train.TrainState, dict[str, Any]]:
    collections = dict(state.collections)
    frozen = {FROZEN: collections.pop(FROZEN)} if FROZEN in collections else {}
    return state.replace(collections=collections), frozen


def join_frozen(state: kd.train.TrainState, frozen: dict[str, Any]) -> kd.train.TrainState:
    return state.replace(collections={**state.collections, **frozen})


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class TrainStep(kd.train.TrainStep):
    """Pretrained weights go straight to their devices, and are never first made at random."""

    model: DiffusionModel = config_util.ROOT_CFG_REF.model
    train_ds: Any = config_util.ROOT_CFG_REF.train_ds

    @functools.cached_property
    def batch_shapes(self) -> dict[str, jax.ShapeDtypeStruct]:
        size, devices = self.train_ds.batch_size, jax.device_count()
        if size % devices:
            raise UserError(
                f"The batch size {size} is global and does not divide over {devices} devices. "
                "Set --cfg.train_ds.batch_size to a multiple."
            )
        return {
            name: jax.ShapeDtypeStruct((size, *s.shape[1:]), s.dtype, sharding=self.sharding.batch)
            for name, s in self.train_ds.element_spec.items()
        }

    @functools.cached_property
    def weight_shapes(self) -> tuple[Any, dict[str, Any]]:
        """The trained weights, and the `frozen` collection if there is one, with placements."""
        model, key = self.model, jax.random.key(0)

        def placed(init: Any) -> Any:
            shapes = _placed(jax.eval_shape(init, key), _replicated())
            return kd.sharding.with_sharding_constraint(shapes, self.sharding.params)

        base = placed(model.backbone.init)
        if model.pretrained:
            base = model.pretrained.describe(base)
        if model.lora:
            return placed(functools.partial(model.lora.init, model.backbone)), {FROZEN: base}
        return jax.tree.map(lambda x: x.update(dtype=jnp.float32), base), {}

    @functools.cached_property
    def state_shapes(self) -> kd.train.TrainState:
        params, collections = self.weight_shapes
        kept = jax.eval_shape(self._kept)
        by_path = dict(jax.tree.leaves_with_path(params))

        def like_its_weight(path: tuple, leaf: jax.ShapeDtypeStruct) -> jax.ShapeDtypeStruct:
            owners = (by_path.get(path[i:]) for i in range(len(path)))
            twins = [owner for owner in owners if owner is not None and owner.shape == leaf.shape]
            return leaf.update(sharding=twins[0].sharding if twins else _replicated())

        optimizer = jax.eval_shape(self.optimizer.init, params)
        return kd.train.TrainState(
            step=jax.ShapeDtypeStruct((), jnp.int32, sharding=_replicated()),
            params=params,
            collections=collections | _placed(kept, self.sharding.batch),
            opt_state=jax.tree.map_with_path(like_its_weight, optimizer),
        )

    def initial_params(self, *, placeholder: bool = False) -> Any:
        """The trained weights at step 0, or zeros that a checkpoint is about to replace."""
        model, shapes = self.model, self.weight_shapes[0]
        if model.pretrained and not model.lora and not placeholder:
            return model.pretrained.load(shapes)
        init = (
            functools.partial(model.lora.init, model.backbone)
            if model.lora
            else model.backbone.init
        )

        def make() -> Any:
            if placeholder:
                return jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), shapes)
            return init(jax.random.key(self.rng_streams.seed))

        return jax.jit(make, out_shardings=_shardings(shapes))()

    def frozen_weights(self) -> dict[str, Any]:
        pretrained, shapes = self.model.pretrained, self.weight_shapes[1]
        return {FROZEN: pretrained.load(shapes[FROZEN])} if pretrained and shapes else {}

    def init(self, elem_spec: Any = None, *, skip_transforms: bool = False, **_: Any) -> Any:
        def complete(params: Any) -> kd.train.TrainState:
            optimizer = self.optimizer.init(params)
            return kd.train.TrainState(
                step=jnp.int32(0), params=params, collections=self._kept(), opt_state=optimizer
            )

        shardings = _shardings(split_frozen(self.state_shapes)[0])
        frozen, params = self.frozen_weights(), self.initial_params(placeholder=skip_transforms)
        state = jax.jit(complete, out_shardings=shardings, donate_argnums=0)(params)
        state = join_frozen(state, frozen)
        return state if skip_transforms else self.init_transform.transform(state)

    def program(self, batch: dict[str, jax.ShapeDtypeStruct]) -> Program:
        """Takes the state, the frozen weights and a batch. The frozen weights are only read."""

        def step(state: kd.train.TrainState, frozen: dict[str, Any], batch: Any) -> tuple[Any, Any]:
            with jax.sharding.use_abstract_mesh(device_mesh().abstract_mesh):
                state, context = self._step(join_frozen(state, frozen), batch)
            aux = context.get_aux_state(
                return_losses=True, return_metrics=True, return_summaries=True
            )
            return split_frozen(state)[0], aux.replace(error=None)

        (state, frozen), canvas = split_frozen(self.state_shapes), self.train_ds.canvas_size
        size, bucket = batch["prompt"].shape
        return Program(
            jax.jit(step, out_shardings=(_shardings(state), _replicated()), donate_argnums=0),
            (state, frozen, batch),
            repr(self.model.backbone),
            Specialization(size, bucket, canvas, self.model.backbone.dtype),
        )

    def step(self, state: kd.train.TrainState, batch: Any, **_: Any) -> tuple[Any, Any]:
        """Always returns the losses: Kauldron would compile once for each choice of outputs."""
        state, frozen = split_frozen(state)
        if (bucket := batch["prompt"].shape[1]) not in self._executors:
            with jax.transfer_guard("allow"):
                program = self.program(shapes_of(batch))
                self._executors[bucket] = Executor(require(prepare(program)), program)
        state, aux = self._executors[bucket](state, frozen, batch)
        return join_frozen(state, frozen), aux

    @functools.cached_property
    def _executors(self) -> dict[int, Executor]:
        return {}

    def _kept(self) -> dict[str, Any]:
        batch = jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), self.batch_shapes)
        kept = self.model.objective.start(self.model.backbone, batch)
        return {KEPT: {"objective": kept}} if jax.tree.leaves(kept) else {}


def _replicated() -> NamedSharding:
    return NamedSharding(device_mesh(), PartitionSpec())


def _placed(shapes: Any, sharding: Any) -> Any:
    return jax.tree.map(lambda x: x.update(sharding=sharding, weak_type=False), shapes)


def _shardings(shapes: Any) -> Any:
    return jax.tree.map(lambda x: x.sharding, shapes)
