"""What loading and export need to know about a kind of checkpoint."""

import dataclasses
import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from ...common.shapes import Float
from ...common.special_tokens import SpecialTokens
from ..networks.transformer.config import GemmaConfig
from ..networks.transformer.stack import Transformer
from ..objectives.masked import MaskedAnswer
from ..samplers import Sampler


class Packed(NamedTuple):
    first_rows: tuple[int, ...]  # For each name.
    rows: int  # Of the whole tensor.


@dataclasses.dataclass(frozen=True)
class Storage:
    """How one of our weights is stored in a checkpoint.

    Attributes:
      names: the stored tensors. If there are several, our weight stacks them along its first axis.
      axes: the stored axis that corresponds to each of our other axes.
      joined: the first of two adjacent axes that the file merges into one, such as heads and size.
      grid: the sizes of our first axes, if the tensors are stacked along more than one.
      packed: where the weight lies, if each name's tensor holds other weights too.
    """

    names: tuple[str, ...]
    axes: tuple[int, ...]
    joined: int | None = None
    grid: tuple[int, ...] | None = None
    packed: Packed | None = None

    @property
    def stack(self) -> tuple[int, ...]:
        """The sizes of the axes along which our weight stacks the tensors."""
        return self.grid or ((len(self.names),) if len(self.names) > 1 else ())

    @property
    def first_rows(self) -> tuple[int, ...]:
        return self.packed.first_rows if self.packed else (0,) * len(self.names)

    @property
    def row_axis(self) -> int:
        """Our axis along which a slice is a range of stored rows."""
        return len(self.stack) + self.axes.index(0)

    def split_shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        """The shape of our part of each stored tensor before any axes are joined."""
        return tuple(shape[len(self.stack) + axis] for axis in np.argsort(self.axes))

    def part_shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        split, at = self.split_shape(shape), self.joined
        if at is None:
            return split
        return (*split[:at], math.prod(split[at : at + 2]), *split[at + 2 :])

    def stored_shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        part = self.part_shape(shape)
        return (self.packed.rows, *part[1:]) if self.packed else part

    def to_stored(self, weight: Float[np.ndarray, "*ours"]) -> list[Float[np.ndarray, "*stored"]]:
        """Returns our part of each named tensor."""
        shape, back = self.part_shape(weight.shape), np.argsort(self.axes)
        parts = (weight[index] for index in np.ndindex(self.stack))
        return [np.ascontiguousarray(part.transpose(back)).reshape(shape) for part in parts]


type Naming = Callable[[str, int], Storage]
"""Maps a weight's path in `transformer/parameters.py`, and its rank, to its storage."""


@dataclasses.dataclass(frozen=True)
class Release:
    """A published checkpoint, known well enough to plan a job on it without a download."""

    backbone: Transformer
    dtype: str
    storage: Naming


@dataclasses.dataclass(frozen=True, kw_only=True)
class Family:
    """A kind of checkpoint. Any module in this folder registers one by defining `FAMILY`.

    Attributes:
      model_type: the `model_type` in the checkpoint's `config.json`.
      parse_config: builds the backbone from that file's fields, and takes its name for error
        messages. It refuses unsupported settings that would change the model's output. A
        `GemmaConfig` stands for a `Gemma` with that config.
      storage: the tensor names in Hub-format safetensors.
      special_tokens: the ids in the family's tokenizer, for a model that is used without it. None
        reads them from `config.json`, for families whose checkpoints differ in them.
      adjust_storage: adapts `storage` to a config, if the names depend on it.
      module_of: maps a stored name to its module's name in `transformers`, if they differ. A
        checkpoint may be stored under either.
      multimodal: the storage of other model types that hold this one as their `text_config`.
      orbax_storage: the tensor names in Orbax checkpoints, if the family is published as those.
      releases: the known checkpoints, by Hub id or URL.
      objective, sampler: how the family's own code fine-tunes and decodes, if its backbone is no
        `Gemma`. They are the defaults for its checkpoints.
    """

    model_type: str
    parse_config: Callable[[dict[str, Any], str], Transformer | GemmaConfig]
    storage: Naming
    special_tokens: SpecialTokens | None = None
    adjust_storage: Callable[[Naming, GemmaConfig], Naming] = lambda storage, config: storage
    module_of: Callable[[str], str] = str
    multimodal: Mapping[str, Naming] = dataclasses.field(default_factory=dict)
    orbax_storage: Naming | None = None
    releases: Mapping[str, Release] = dataclasses.field(default_factory=dict)
    objective: MaskedAnswer | None = None
    sampler: Sampler | None = None
