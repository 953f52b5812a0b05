"""Kauldron's training step, as a prepared program over a state that is placed from its shapes."""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental import checkify
from kauldron import kd

from ...common.errors import UserError
from ...common.phases import Phase
from ...data.batching.pipeline import CanvasDataset
from ...evaluation.mistakes import explaining_keys
from ...model.planning.programs import (
    Executor,
    Program,
    Specialization,
    prepare,
    require,
    shapes_of,
)
from ...model.sharding import Mesh, check_divides, for_training, moved_to, replicated
from ..module import CARRY, FROZEN, DiffusionModel
from ..weights.placed_shapes import WeightShapes, placed, sharded, shardings
from . import microbatches

_ROOT = kd.utils.config_util.ROOT_CFG_REF


def split_frozen(state: kd.train.TrainState) -> tuple[kd.train.TrainState, dict[str, Any]]:
    collections = dict(state.collections)
    frozen = {FROZEN: collections.pop(FROZEN)} if FROZEN in collections else {}
    return state.replace(collections=collections), frozen


def join_frozen(state: kd.train.TrainState, frozen: dict[str, Any]) -> kd.train.TrainState:
    return state.replace(collections={**state.collections, **frozen})


class Outputs(NamedTuple):
    """What a step computes beyond its losses. Each choice is a program of its own."""

    metrics: bool = True
    summaries: bool = True
    checks: frozenset = frozenset()  # Checkify's error categories.


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class TrainStep(kd.train.TrainStep):
    """Pretrained weights go straight to their devices, and are never first made at random."""

    model: DiffusionModel = _ROOT.model
    train_ds: CanvasDataset = _ROOT.train_ds
    mesh: Mesh = _ROOT.mesh
    microbatches: int = _ROOT.microbatches

    @functools.cached_property
    def batch_shapes(self) -> Any:
        size = self.train_ds.batch_size

        def of_all_processes(spec: Any) -> jax.ShapeDtypeStruct:
            dtype = jax.dtypes.canonicalize_dtype(spec.dtype)
            return jax.ShapeDtypeStruct((size, *spec.shape[1:]), dtype)

        shapes = jax.tree.map(of_all_processes, self.train_ds.element_spec)
        return placed(shapes, self.sharding.batch)

    @functools.cached_property
    def weight_shapes(self) -> WeightShapes:
        return WeightShapes(self.model, self.mesh, self.sharding)

    @functools.cached_property
    def state_shapes(self) -> kd.train.TrainState:
        check_divides(self.train_ds.batch_size, "train_ds.batch_size", self.microbatches)
        params = self.weight_shapes.trained
        by_path = dict(jax.tree.leaves_with_path(params))

        def like_its_weight(path: tuple, leaf: jax.ShapeDtypeStruct) -> jax.ShapeDtypeStruct:
            # Optax keeps a weight's moments under a path that ends in the weight's own.
            owners = (by_path.get(path[i:]) for i in range(len(path)))
            twins = [owner for owner in owners if owner is not None and owner.shape == leaf.shape]
            return leaf.update(sharding=twins[0].sharding if twins else replicated())

        moments = jax.eval_shape(self.optimizer.init, params)
        moments = jax.tree.map_with_path(like_its_weight, moments)
        return kd.train.TrainState(
            step=jax.ShapeDtypeStruct((), jnp.int32, sharding=replicated()),
            params=params,
            collections=self._collections,
            opt_state=sharded(moments, self.sharding.opt_state, "opt_state"),
        )

    @property
    def saved_shapes(self) -> kd.train.TrainState:
        """The part of the state that a checkpoint holds."""
        return split_frozen(self.state_shapes)[0]

    def init(
        self,
        elem_spec: Any = None,
        *,
        model_method: str | None = None,
        skip_transforms: bool = False,
        skip_optimizer: bool = False,
        params: Any = None,
        frozen: dict[str, Any] | None = None,
    ) -> kd.train.TrainState:
        """Makes the state of step 0. As in Kauldron, the optimizer starts from transformed weights.

        Args:
          params: the weights of a warm start. `init_transform.transform` leaves them alone.
          frozen: the `frozen` collection, if the caller has already loaded it.
        """
        if model_method not in (None, "__call__"):
            raise UserError(f"A DiffusionModel has no model_method {model_method!r} to initialise.")
        whole = shardings(self.state_shapes)

        def transformed(transform: Any, state: kd.train.TrainState) -> kd.train.TrainState:
            if skip_transforms or isinstance(self.init_transform, kd.ckpts.NoopTransform):
                return state
            after = transform(state)
            before, now = (jax.tree.leaves(s.collections.get(FROZEN)) for s in (state, after))
            if any(a is not b for a, b in zip(before, now, strict=True)):
                raise UserError(
                    "init_transform changed the frozen weights. Those are not saved, so the change "
                    "would be lost: make it in the checkpoint that they come from."
                )
            # A transform may hand back arrays from anywhere, and the program takes only these.
            wanted = whole.replace(opt_state=None) if state.opt_state is None else whole
            moved = jax.device_put(split_frozen(after)[0], split_frozen(wanted)[0])
            return join_frozen(moved, split_frozen(state)[1])

        carry_shardings = split_frozen(whole)[0].collections
        step, carry = jax.jit(
            lambda: (jnp.int32(0), self._first_carry()),
            out_shardings=(whole.step, carry_shardings),
        )()
        if frozen is None:
            pretrained, shapes = self.model.pretrained, self.weight_shapes.frozen
            frozen = {FROZEN: pretrained.load(shapes[FROZEN])} if pretrained and shapes else {}
        seed = self.rng_streams.seed
        state = kd.train.TrainState(
            step=step,
            params=self.weight_shapes.initial(seed) if params is None else params,
            collections=carry | frozen,
            opt_state=None,
        )
        if params is None:
            state = transformed(self.init_transform.transform, state)
        if not skip_optimizer:
            state = state.replace(opt_state=self.initial_opt_state(state.params))
        return transformed(self.init_transform.transform_after_optimizer, state)

    def initial_opt_state(self, params: Any) -> Any:
        # A step donates both, so an optimizer that stores the weights needs its own copy of them.
        return jax.jit(
            lambda params: jax.tree.map(jnp.copy, self.optimizer.init(params)),
            out_shardings=shardings(self.state_shapes.opt_state),
        )(params)

    def program(
        self, batch: Any, outputs: Outputs | None = None, devices: Sequence[Any] | None = None
    ) -> Program:
        """Returns a step that takes the state, the frozen weights and a batch.

        Args:
          devices: the ones to compile for, in place of this process's.
        """
        metrics, summaries, checks = outputs or Outputs()

        def step(state: kd.train.TrainState, frozen: dict[str, Any], batch: Any) -> tuple[Any, Any]:
            state, error = join_frozen(state, frozen), None
            with self.sharding.set_global_mesh():
                if checks:
                    error, (state, context) = checkify.checkify(self._step, checks)(state, batch)
                else:
                    state, context = self._step(state, batch)
            aux = context.get_aux_state(
                return_losses=True, return_metrics=metrics, return_summaries=summaries
            )
            aux = aux.replace(error=error)
            if not devices:
                aux = kd.sharding.with_sharding_constraint(aux, self.sharding.aux)
            return split_frozen(state)[0], aux

        shapes, arrangement = (*split_frozen(self.state_shapes), batch), for_training()
        if devices:
            shapes, arrangement = moved_to(devices, shapes), arrangement.moved_to(devices)
        size, bucket = batch["prompt"].shape
        return Program(
            jax.jit(step, out_shardings=(shardings(shapes[0]), None), donate_argnums=0),
            shapes,
            repr(self.model.backbone),
            Specialization(size, bucket, self.train_ds.canvas_size, self.model.backbone.dtype),
            arrangement,
        )

    def executor(self, batch: Any, outputs: Outputs) -> Executor:
        """Compiles a step on first use: one for each shape of batch and choice of outputs."""
        outputs = Outputs(
            outputs.metrics and bool(self.aux.metrics),
            outputs.summaries and bool(self.aux.summaries),
            frozenset(outputs.checks),
        )
        key = (tuple(x.shape for x in jax.tree.leaves(batch)), outputs)
        if key not in self._executors:
            with jax.transfer_guard("allow"), explaining_keys(), Phase("compiling a step"):
                program = self.program(shapes_of(batch), outputs)
                self._executors[key] = Executor(require(prepare(program)), program)
        return self._executors[key]

    def step(
        self,
        state: kd.train.TrainState,
        batch: Any,
        *,
        return_losses: bool = True,
        return_metrics: bool = True,
        return_summaries: bool = True,
        checkify_error_categories: frozenset = frozenset(),
    ) -> tuple[kd.train.TrainState, Any]:
        """The losses cost nothing, so it returns them at every step and saves a compilation."""
        outputs = Outputs(return_metrics, return_summaries, checkify_error_categories)
        state, frozen = split_frozen(state)
        state, aux = self.executor(batch, outputs)(state, frozen, batch)
        return join_frozen(state, frozen), aux

    @functools.cached_property
    def _executors(self) -> dict[Any, Executor]:
        return {}

    def _step(self, state: kd.train.TrainState, batch: Any) -> tuple[kd.train.TrainState, Any]:
        if self.microbatches == 1:
            return super()._step(state, batch)
        return microbatches.step(self, state, batch, self.microbatches)

    def _first_carry(self) -> dict[str, Any]:
        batch = jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), self.batch_shapes)
        carry = self.model.objective.start(self.model.backbone, batch)
        return {CARRY: {"objective": carry}} if jax.tree.leaves(carry) else {}

    @functools.cached_property
    def _collections(self) -> dict[str, Any]:
        shapes, rule = self.weight_shapes, self.sharding.collections
        carry = placed(jax.eval_shape(self._first_carry), self.sharding.batch)
        found = shapes.frozen | {name: shapes.as_collection(name, x) for name, x in carry.items()}
        if isinstance(rule, Mapping) and (unknown := rule.keys() - found.keys()):
            raise UserError(f"cfg.sharding.collections names {min(unknown)!r}, which is not one.")
        return found
