"""Lets a config take the parts that come with a LLaDA, Dream, SDAR or LLaDA2 checkpoint."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable
from typing import Any

from kauldron import konfig

from ...common.errors import UserError
from ...common.storage.files import is_remote
from ...common.storage.hub import is_hub_id
from ...common.trees import Json
from ...model import families
from ...model.checkpoints.pretrained import Pretrained
from ...model.families.family import Family
from ...model.networks.transformer.masked import usual_canvas_size
from ...model.objectives.masked import MaskedBlocks


@dataclasses.dataclass(frozen=True)
class ByFamily:
    """Each method returns a reference, which is decided after the flags have been applied.

    Its value is `otherwise` for a checkpoint whose family has no objective and sampler of its own,
    and if there is no checkpoint.

    Attributes:
      checkpoint: a reference to the checkpoint's folder or Hub id.
    """

    checkpoint: Any

    def choose(self, own: Any, *, otherwise: Any) -> Any:
        return self._pick(lambda family: own, otherwise)

    def canvas_size(self, *, otherwise: int) -> Any:
        return konfig.ref_fn(_canvas_size, self.checkpoint, otherwise)

    def backbone(self, ds: Any, *, otherwise: Any, **settings: Any) -> Any:
        """`ds` refers to the training data, whose canvas is a block-causal model's block."""

        def own(family: Family) -> Json:
            node = _call("pretrained_backbone", source=self.checkpoint, **settings)
            in_blocks = isinstance(family.objective, MaskedBlocks)
            return node | {"block_length": ds.canvas_size} if in_blocks else node

        return self._pick(own, otherwise)

    def objective(self, ds: Any, *, otherwise: Any) -> Any:
        return self._pick(lambda x: objective_node(x, ds.canvas_size, ds.num_canvases), otherwise)

    def batch_by_length(self) -> Any:
        """Only a block-causal model can leave out the canvases that an answer does not use."""
        return self._pick(lambda family: isinstance(family.objective, MaskedBlocks), False)

    def evals(self, scorer: Any, *, otherwise: Any) -> Any:
        def own(family: Family) -> Json:
            kind = {"__qualname__": "diffcanvas.evaluation:Evaluator"}
            return {"diffusion": kind | {"sampler": as_node(family.sampler), "scorer": scorer}}

        return self._pick(own, otherwise)

    def _pick(self, own: Callable[[Family], Any], otherwise: Any) -> Any:
        """Every option is made once, so that a flag's change to the chosen one lasts."""
        options = {each.model_type: own(each) for each in families.known() if each.sampler}
        options["otherwise"] = otherwise
        made = {k: konfig.ConfigDict(x) if isinstance(x, dict) else x for k, x in options.items()}
        return konfig.ref_fn(_chosen, self.checkpoint, **made)


def objective_node(family: Family, canvas_size: Any, num_canvases: Any) -> Json:
    if isinstance(family.objective, MaskedBlocks):
        return as_node(family.objective) | {"canvas_size": canvas_size}
    return as_node(family.objective) | {"num_canvases": num_canvases}


def as_node(part: Any) -> Json:
    """Writes one of `diffcanvas.model`'s dataclasses as a config, with all of its fields."""
    fields = {k: as_node(x) if dataclasses.is_dataclass(x) else x for k, x in vars(part).items()}
    return _call(type(part).__name__, **fields)


def _call(name: str, **fields: Any) -> Json:
    return {"__qualname__": f"diffcanvas.model:{name}", **fields}


def _chosen(checkpoint: Any, **options: Any) -> Any:
    found = _masked(checkpoint)
    return options[found.family.model_type if found else "otherwise"]


def _canvas_size(checkpoint: Any, otherwise: int) -> int:
    found = _masked(checkpoint)
    return usual_canvas_size(found.stated_backbone) if found else otherwise


def _masked(source: Any) -> Pretrained | None:
    if not (isinstance(source, str) and source):
        return None
    return _open_once(source) if is_hub_id(source) or is_remote(source) else _open(source)


def _open(source: str) -> Pretrained | None:
    with contextlib.suppress(UserError):  # Building the model reports it.
        if (checkpoint := Pretrained(source)).family.sampler:
            return checkpoint
    return None


_open_once = functools.cache(_open)  # A reference is evaluated again at each read.
