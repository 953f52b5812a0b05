"""A training step that takes its batch in parts, one after another, and equals the unsplit step."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import optax
from kauldron import kd

from ...model.objectives.objective import Part
from ..module import CARRY


def step(
    trainstep: kd.train.TrainStep, state: kd.train.TrainState, batch: Any, count: int
) -> tuple[kd.train.TrainState, kd.train.Context]:
    """Replaces Kauldron's `_step`. Metrics and summaries still see the whole batch."""
    whole, indices = (
        kd.train.Context.from_state_and_batch(state=state, batch=batch),
        jnp.arange(count),
    )

    def forward(params: Any, index: Any) -> kd.train.Context:
        part = Part(batch, index, count)
        own = {name: part.take(x) if name == CARRY else x for name, x in state.collections.items()}
        return kd.train.forward_with_loss(
            whole.replace(params=params, batch=part, collections=own),
            model=trainstep.model,
            losses=trainstep.aux.losses,
            rngs=trainstep.rng_streams.train_rngs(state.step),
            is_training=True,
        )[1]

    def states_of(context: kd.train.Context) -> list[Any]:
        return jax.tree.leaves(context.loss_states, is_leaf=kd.metrics.State.isinstance)

    # A Kauldron loss with a mask is a mean over the tokens that count, and parts have unequal
    # numbers of those. They are counted first. The network is compiled out of this pass, unless a
    # mask depends on it.
    sizes = jax.lax.map(
        lambda i: [getattr(each, "count", 1.0) for each in states_of(forward(state.params, i))],
        indices,
    )

    def share_of_loss(params: Any, index: Any) -> tuple[Any, Any]:
        context = forward(params, index)
        loss = sum(
            each.compute() * size[index] / jnp.maximum(size.sum(), 1e-30)
            for each, size in zip(states_of(context), sizes, strict=True)
        )
        carry = context.collections.get(CARRY)
        return loss, (loss, context.loss_states, (context.preds, context.interms, carry))

    def add_part(grads: Any, index: Any) -> tuple[Any, Any]:
        more, outputs = jax.grad(share_of_loss, has_aux=True)(state.params, index)
        return optax.tree.add(grads, more), outputs

    zeros = optax.tree.zeros_like(state.params)
    grads, (losses, loss_states, outputs) = jax.lax.scan(add_part, zeros, indices)
    preds, interms, carry = jax.tree.map(_rejoin, outputs)
    collections = dict(state.collections) | ({} if carry is None else {CARRY: carry})

    updates, opt_state = trainstep.optimizer.update(grads, state.opt_state, state.params)
    after = state.replace(
        step=state.step + 1,
        params=optax.apply_updates(state.params, updates),
        opt_state=opt_state,
        collections=collections,
    )
    context = whole.replace(
        preds=preds,
        interms=interms,
        collections=collections,
        loss_total=losses.sum(),
        loss_states=jax.tree.map(
            functools.partial(_merge, count), loss_states, is_leaf=kd.metrics.State.isinstance
        ),
        grads=grads,
        updates=updates,
    )
    return after, trainstep.aux.update_context(context)


def _rejoin(parts: jax.Array) -> jax.Array:
    """Scalars are averaged, and rows go back to their places in the batch."""
    return parts.mean() if parts.ndim == 1 else parts.swapaxes(0, 1).reshape(-1, *parts.shape[2:])


def _merge(count: int, states: Any) -> Any:
    each = (jax.tree.map(lambda x, i=i: x[i], states) for i in range(count))
    return functools.reduce(lambda a, b: a.merge(b), each)
