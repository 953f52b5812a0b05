"""What loading and export need to know about a kind of checkpoint."""

import dataclasses
import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from ...common.shapes import Float
from ...common.special_tokens import SpecialTokens
from ..networks.transformer.config import GemmaConfig


@dataclasses.dataclass(frozen=True)
class Storage:
    """How one of our weights lies in a checkpoint.

    Attributes:
      names: the stored tensors. Several are stacked along a first axis of ours.
      axes: which stored axis each of our other axes is.
      joined: the first of two neighbouring stored axes that the file has as one, such as heads and
        their size.
    """

    names: tuple[str, ...]
    axes: tuple[int, ...]
    joined: int | None = None

    @property
    def stacked(self) -> bool:
        return len(self.names) > 1

    @property
    def row_axis(self) -> int:
        """Our axis along which a slice is a range of stored rows."""
        return self.stacked + self.axes.index(0)

    def split_shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        """The shape of each stored tensor before any axes are joined."""
        return tuple(shape[self.stacked + axis] for axis in np.argsort(self.axes))

    def stored_shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        split, at = self.split_shape(shape), self.joined
        return (
            split if at is None else (*split[:at], math.prod(split[at : at + 2]), *split[at + 2 :])
        )

    def to_stored(
        self, weight: Float[np.ndarray, "*ours"]
    ) -> dict[str, Float[np.ndarray, "*stored"]]:
        shape, back = self.stored_shape(weight.shape), np.argsort(self.axes)
        return {
            name: np.ascontiguousarray(part.transpose(back)).reshape(shape)
            for name, part in zip(self.names, weight if self.stacked else [weight], strict=True)
        }


type Naming = Callable[[str, int], Storage]
"""From a weight's path in `transformer/parameters.py`, and its number of axes."""


@dataclasses.dataclass(frozen=True)
class Release:
    """A published checkpoint, known well enough to plan a job on it without a download."""

    config: GemmaConfig
    dtype: str
    storage: Naming


@dataclasses.dataclass(frozen=True, kw_only=True)
class Family:
    """A module in this folder that sets `FAMILY` to one of these is found without more ado.

    Attributes:
      model_type: as in the checkpoint's `config.json`.
      parse_config: from that file's fields, and its name for messages. It refuses what would change
        the arithmetic and is not built here.
      storage: for safetensors in the Hub's format.
      special_tokens: those of the family's own tokenizer, for a model that is used without it.
        If its checkpoints differ in them, they are read from `config.json`.
      adjust_storage: if the names depend on the config.
      module_of: from a stored name to that of its module in `transformers`, if they differ.
      multimodal: the storage of other model types, which hold this one as their `text_config`.
      orbax_storage: for Orbax checkpoints, if the family is published as those.
      releases: by Hub id or address.
    """

    model_type: str
    parse_config: Callable[[dict[str, Any], str], GemmaConfig]
    storage: Naming
    special_tokens: SpecialTokens | None = None
    adjust_storage: Callable[[Naming, GemmaConfig], Naming] = lambda storage, config: storage
    module_of: Callable[[str], str] = str
    multimodal: Mapping[str, Naming] = dataclasses.field(default_factory=dict)
    orbax_storage: Naming | None = None
    releases: Mapping[str, Release] = dataclasses.field(default_factory=dict)
