"""Makes Kauldron's `TrainState` from a run's weights."""

import jax.numpy as jnp
from kauldron import kd

from ...common.phases import Phase
from ...evaluation.session import Session
from ...model.backbone import Params
from ..step.train_step import TrainStep, join_frozen
from ..warm_start import Origin
from .stored import Weights


def for_training(
    trainstep: TrainStep, weights: Weights, step: int | None, origin: Origin | None
) -> kd.train.TrainState:
    """Returns the whole state of a saved step or, for None, that of a new run."""
    frozen = weights.base.collections
    with Phase("loading the weights"):
        if step is not None:
            state = weights.checkpoints.restore_state(step, trainstep.saved_shapes)
            return join_frozen(state, frozen)
        params = (
            origin.weights(trainstep.weight_shapes, trainstep.rng_streams.seed) if origin else None
        )
        return trainstep.init(params=params, frozen=frozen)


def for_session(
    trainstep: TrainStep,
    weights: Weights,
    step: int,
    session: Session,
    params: Params | None = None,
) -> kd.train.TrainState:
    """Returns as much of a step's state as a session's evaluators read."""
    params, opt_state = params or weights.params(step, ema=session.ema), None
    if session.needs_optimizer and weights.is_saved(step):
        shapes = trainstep.state_shapes.opt_state
        opt_state = weights.checkpoints.restore(step, "opt_state", shapes)
    elif session.needs_optimizer:
        opt_state = trainstep.initial_opt_state(params)
    frozen = weights.base.collections
    return kd.train.TrainState(
        step=jnp.int32(step), params=params, collections=frozen, opt_state=opt_state
    )
