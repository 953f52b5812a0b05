"""A backbone and an objective, as the Flax module that Kauldron trains."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import jax
from flax import linen as nn
from kauldron import kontext

from ..common.errors import UserError
from ..model.backbone import Backbone, Params
from ..model.checkpoints.pretrained import Pretrained
from ..model.lora import LoRA, attach
from ..model.objectives.denoising import Batch, Losses, Objective
from ..model.ops.projection import flatten

FROZEN = "frozen"
KEPT = "kept"


class DiffusionModel(nn.Module):
    """Its `params` are the trained weights alone: with a LoRA, the rest is the `frozen` collection.

    It returns the objective's losses by name, for `kd.losses.Value(values="preds.<name>")`.
    """

    backbone: Backbone
    objective: Objective
    pretrained: Pretrained | None = None
    lora: LoRA | None = None
    batch: kontext.Key = "batch"

    def __post_init__(self) -> None:
        if self.lora and not self.pretrained:
            raise UserError("A LoRA needs pretrained weights to adapt.")
        super().__post_init__()

    def __call__(self, batch: Batch) -> Losses:
        params = self.weights(self.variables["params"], self.variables)
        kept = self.get_variable(KEPT, "objective", ())
        losses, kept = self.objective(self.backbone, params, batch, self.make_rng("default"), kept)
        if jax.tree.leaves(kept):
            self.put_variable(KEPT, "objective", kept)
        return losses

    @nn.nowrap
    def weights(self, params: Any, collections: Mapping[str, Any]) -> Params:
        """What the backbone runs on."""
        return attach(jax.lax.stop_gradient(collections[FROZEN]), params) if self.lora else params

    @nn.nowrap
    def identity(self) -> dict[str, Any]:
        """The settings that give saved weights their meaning."""
        parts = {
            "backbone": self.backbone,
            "objective.noise": self.objective.noise,
            "pretrained": self.pretrained,
            "lora": self.lora,
        }
        settings: dict[str, Any] = {}
        for name, part in parts.items():
            settings[f"model.{name}"] = type(part).__name__
            fields = dataclasses.asdict(part) if dataclasses.is_dataclass(part) else {}  # type: ignore[arg-type]
            for path, value in flatten(fields).items():
                if path not in ("remat", "dtype"):
                    settings[f"model.{name}.{path.replace('/', '.')}"] = repr(value)
        return settings
