"""The parts of a config that answer prompts, built without Kauldron's trainer."""

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any

from kauldron.utils.sharding_utils import ShardingStrategy

from ..common.errors import UserError
from ..common.ranges import Seed, check_fields
from ..common.trees import Json, callable_name
from ..data.batching.tokenized import TokenizedDataset
from ..evaluation.predictor import Predictor
from ..model.backbone import Params
from ..model.sharding import Mesh
from ..training import compatibility
from ..training.cfg import recorded, references, stand_ins
from ..training.module import DiffusionModel
from ..training.weights.placed_shapes import WeightShapes
from ..workdir.folder import Workdir

_KINDS = {"model": DiffusionModel, "train_ds": TokenizedDataset, "mesh": Mesh, "allow_cpu": bool}


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class Parts:
    """Some of the fields of a `Recipe`. `evals` has only the evaluators that sample."""

    model: DiffusionModel
    train_ds: TokenizedDataset
    eval_ds: TokenizedDataset | None = None
    evals: Mapping[str, Predictor] = dataclasses.field(default_factory=dict)
    mesh: Mesh = dataclasses.field(default_factory=Mesh)
    sharding: ShardingStrategy = dataclasses.field(default_factory=ShardingStrategy)
    seed: Seed = 0
    workdir: Any = None
    warm_start: str | None = None
    allow_cpu: bool = False

    writer = None  # A user's subclass of `Evaluator` asks for the trainer's.

    def __post_init__(self) -> None:
        check_fields(self)
        for name, kind in _KINDS.items():
            if not isinstance(value := getattr(self, name), kind):
                raise UserError(f"cfg.{name} must be a {kind.__name__}, not {value!r:.80}.")
        model = compatibility.with_special_tokens(self.model, self.train_ds)
        object.__setattr__(self, "model", model)
        named = {n: x.replace(name=n) for n, x in self.evals.items() if isinstance(x, Predictor)}
        root: Any = self
        object.__setattr__(
            self, "evals", {n: x.update_from_root_cfg(root) for n, x in named.items()}
        )

    @functools.cached_property
    def weight_shapes(self) -> WeightShapes:
        return WeightShapes(self.model, self.mesh, self.sharding)

    def initial_params(self) -> Params:
        return self.weight_shapes.initial(self.seed)


def build(config: Json, workdir: Workdir) -> Parts:
    """Resolves those parts of a config, with what they inherit from the run in `workdir`."""
    if "model" not in config or "train_ds" not in config:
        raise UserError("get_config() must return a diffcanvas.training.Trainer().")
    light = stand_ins.replace(recorded.with_inherited(config, workdir))
    fields = {f.name: light[f.name] for f in dataclasses.fields(Parts) if f.name in light}
    evals = light.get("evals") or {}
    if wrong := [name for name, node in evals.items() if not isinstance(node, dict)]:
        raise UserError(f"cfg.evals.{wrong[0]} must be an evaluator, not {evals[wrong[0]]!r}.")
    fields["evals"] = {name: node for name, node in evals.items() if _may_sample(node)}
    return recorded.resolve(references.from_json(fields | {"__qualname__": f"{__name__}:Parts"}))


def is_likelihood(node: Json) -> bool:
    return callable_name(node) == "Likelihood"


def _may_sample(node: Json) -> bool:
    """To build one that does not would import the trainer for nothing."""
    return not (is_likelihood(node) or str(node.get("__qualname__")).startswith("kauldron"))
