"""A backbone and an objective, as the Flax module that Kauldron trains."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import jax
from flax import linen as nn
from kauldron import kontext
from kauldron.utils.train_property import train_property

from ..common.errors import UserError
from ..model.backbone import Backbone, Params
from ..model.checkpoints.pretrained import Pretrained
from ..model.lora import LoRA, attach
from ..model.objectives import policy_gradient
from ..model.objectives.objective import Batch, Objective, Part
from ..model.sharding import current, for_training

# Collections, by their names in checkpoints.
FROZEN = "frozen"
CARRY = "kept"


class DiffusionModel(nn.Module):
    """Its `params` are the trained weights. With a LoRA, the others are the `frozen` collection.

    `preds.<name>` is one of the objective's losses, and `preds.tokens.<name>` its `PerToken`.

    Attributes:
      backbone, objective: the network, and what training it minimises.
      pretrained: the weights to start from.
      lora: train only these adapters, and leave the pretrained weights frozen.
      replays: add the loss of reinforcement learning. A trainer sets this.
    """

    backbone: Backbone
    objective: Objective
    pretrained: Pretrained | None = None
    lora: LoRA | None = None
    replays: bool = False
    batch: kontext.Key = "batch"

    is_training = train_property()

    def __post_init__(self) -> None:
        if self.lora and not self.pretrained:
            raise UserError("A LoRA needs pretrained weights to adapt.")
        super().__post_init__()

    def __call__(self, batch: Batch) -> dict[str, Any]:
        params = self.weights(self.variables["params"], self.variables)
        attempts, batch = Part.of(batch, None), _without(batch, policy_gradient.REPLAY)
        # Training's carry holds training's examples, which must not stand in for an evaluator's.
        carried = self.has_variable(CARRY, "objective") and not self._evaluating()
        carry: Any
        if carried:
            carry = self.get_variable(CARRY, "objective")
        else:
            carry = self.objective.start(self.backbone, batch)
        key = self.make_rng("default")
        if isinstance(batch, Part):  # An objective that knows nothing of parts gets a key for each.
            batch, key = dataclasses.replace(batch, key=key), jax.random.fold_in(key, batch.index)
        # Kauldron's own evaluators trace this outside any arrangement.
        with (current() if not current().mesh.empty else for_training()).tracing():
            losses, carry = self.objective(self.backbone, params, batch, key, carry)
            more = policy_gradient.losses(self.backbone, params, attempts) if self.replays else {}
        if carried:
            self.put_variable(CARRY, "objective", carry)
        return {**losses, **more, "tokens": getattr(losses, "tokens", {})}

    @nn.nowrap
    def _evaluating(self) -> bool:
        try:
            return not self.is_training
        except ValueError:  # A bare `apply`, outside Kauldron.
            return False

    @nn.nowrap
    def weights(self, params: Any, collections: Mapping[str, Any]) -> Params:
        """Returns what the backbone runs on: `params`, attached to the frozen weights if any."""
        return attach(jax.lax.stop_gradient(collections[FROZEN]), params) if self.lora else params


def _without(batch: Batch, field: str) -> Batch:
    if isinstance(batch, Part):
        return dataclasses.replace(batch, whole=_without(batch.whole, field))
    return {name: x for name, x in batch.items() if name != field}
