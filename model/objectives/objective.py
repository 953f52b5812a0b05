"""What the trainer needs from an objective, and what Kauldron's losses and metrics can read."""

import dataclasses
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, Protocol

import jax
import jax.numpy as jnp
from jax import Array

from ...common.ranges import check_fields
from ...common.shapes import Bool, Float, Int, Key
from ..backbone import Backbone, Params
from ..noise import Noise

type Batch = Mapping[str, jax.Array]


@jax.tree_util.register_pytree_node_class
@dataclasses.dataclass(frozen=True, eq=False)
class Part(Mapping[str, jax.Array]):
    """A microbatch: the rows `index::count` of a step's batch. It can be used as a `Batch`.

    The trainer calls an objective on each part, and averages the losses. To match the unsplit step
    exactly, an objective draws noise for the `whole` batch from `key`, and selects its own rows
    with `take`. It then normalises by the whole batch's number of tokens, as `mean` does.
    """

    whole: Batch
    index: Int[Array, ""] | int = 0
    count: int = 1
    key: Any = None

    @classmethod
    def of(cls, batch: Batch, key: Key[Array, ""] | None) -> "Part":
        """Wraps an objective's arguments. A batch that was not split becomes a single part."""
        return batch if isinstance(batch, Part) else cls(batch, key=key)

    def take(self, tree: Any) -> Any:
        """Selects this part's rows. They are strided so that they stay on their devices."""
        if self.count == 1:
            return tree

        def rows(x: jax.Array) -> jax.Array:
            return x.reshape(len(x) // self.count, self.count, *x.shape[1:])[:, self.index]

        return jax.tree.map(rows, tree)

    def mean(self, values: Float[Array, "part *shape"], mask: Any) -> Float[Array, ""]:
        """Averages `values` under the whole batch's `mask`, which holds booleans or weights."""
        total = jnp.where(own := self.take(mask), values * own, 0).sum()
        return self.count * total / jnp.maximum(mask.sum(), 1)

    def __getitem__(self, name: str) -> jax.Array:
        return self.take(self.whole[name])

    def __iter__(self) -> Iterator[str]:
        return iter(self.whole)

    def __len__(self) -> int:
        return len(self.whole)

    # As a pytree, a part is only its own rows, so an objective can map over it like any batch.
    def tree_flatten(self) -> tuple[tuple, tuple[str, ...]]:
        return tuple(self.values()), tuple(self)

    @classmethod
    def tree_unflatten(cls, names: tuple[str, ...], values: tuple) -> Batch:
        return dict(zip(names, values, strict=True))


class PerToken(NamedTuple):
    """One loss at every position. Kauldron's metrics expect the trailing axis of size 1."""

    loss: Float[Array, "batch length 1"]  # The cross-entropy, unweighted.
    prediction: Int[Array, "batch length 1"]  # The likeliest token.
    target: Int[Array, "batch length 1"]
    mask: Bool[Array, "batch length 1"]  # The positions that the objective scores.

    @classmethod
    def of(cls, **fields: Any) -> "PerToken":
        """Adds the trailing axis to each array."""
        return cls(**{name: jnp.asarray(x)[..., None] for name, x in fields.items()})


@jax.tree_util.register_pytree_node_class
class Losses(dict[str, Float[Array, ""]]):
    """The weighted scalar losses by name. Their sum is minimised. A plain `dict` also works.

    Attributes:
      tokens: the per-token values of the losses that are means over tokens, under the same names.
        XLA removes whatever no metric reads.
    """

    def __init__(self, scalars: Any, tokens: Mapping[str, PerToken] | None = None) -> None:
        super().__init__(scalars)
        self.tokens = dict(tokens or {})

    # As a pytree, this is only the scalars, so a jitted objective computes nothing else.
    def tree_flatten(self) -> tuple[tuple, tuple[str, ...]]:
        return tuple(self.values()), tuple(self)

    @classmethod
    def tree_unflatten(cls, names: tuple[str, ...], values: tuple) -> "Losses":
        return cls(zip(names, values, strict=True))


class Objective(Protocol):
    """A frozen, hashable rule for training a backbone. It refuses one that it cannot train."""

    loss_names: ClassVar[tuple[str, ...]]
    """The keys of the losses that it returns."""

    trains_recurrence: ClassVar[bool] = False
    """If False, a trainer refuses a `Recurrence` with `carry` or `doubt`: neither is trained."""

    reads_documents: ClassVar[bool] = False
    """If True, it takes the batches of a `PackedDataset`, and no others."""

    if TYPE_CHECKING:  # A real property would keep a dataclass from setting its field.

        @property
        def noise(self) -> Noise: ...

    def __post_init__(self) -> None:
        check_fields(self)

    def start(self, backbone: Backbone, batch: Batch) -> Any:
        """Returns the first carry: a batch-first pytree that is passed between optimizer steps."""
        return ()

    def __call__(
        self, backbone: Backbone, params: Params, batch: Batch, key: Key[Array, ""], carry: Any
    ) -> tuple[Mapping[str, Float[Array, ""]], Any]:
        """Returns the losses and the next carry."""


class Packing(NamedTuple):
    """Moves each row's prompt padding from before its canvases to the end of the row, and back."""

    lengths: Int[Array, "batch"]
    width: int  # The length that the prompts are padded to.

    def pack(self, x: Any) -> Any:
        places = jnp.arange(x.shape[1])
        gap = self.width - self.lengths[:, None]
        return self._take(x, jnp.where(places < self.lengths[:, None], places, places + gap))

    def unpack(self, x: Any) -> Any:
        places = jnp.arange(x.shape[1])
        gap = self.width - self.lengths[:, None]
        return self._take(x, jnp.where(places < self.width, places, places - gap))

    def _take(self, x: Any, places: Int[Array, "batch length"]) -> Any:
        """Indices past the end repeat the last token. Those copies are never attended or scored."""
        return jnp.take_along_axis(x, jnp.minimum(places, x.shape[1] - 1), 1)


def prompt_lengths(batch: Batch) -> Int[Array, "batch"]:
    """Reads `prompt_length`, which the pipeline always sets. Without it, zeros count as padding."""
    if "prompt_length" in batch:
        return jnp.asarray(batch["prompt_length"])
    return length_before_padding(batch["prompt"], 0)


def length_before_padding(tokens: Int[Array, "batch length"], pad: int) -> Int[Array, "batch"]:
    """Infers lengths from trailing padding. It miscounts a row that really ends in `pad`."""
    return ((tokens != pad) * jnp.arange(1, tokens.shape[1] + 1)).max(1)
