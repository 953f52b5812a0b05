"""What the trainer needs from an objective, and what Kauldron's losses and metrics can read."""

import dataclasses
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, Protocol

import jax
import jax.numpy as jnp
from jax import Array

from ...common.shapes import Bool, Float, Int, Key
from ..backbone import Backbone, Params
from ..noise import Noise

type Batch = Mapping[str, jax.Array]


@jax.tree_util.register_pytree_node_class
@dataclasses.dataclass(frozen=True, eq=False)
class Part(Mapping[str, jax.Array]):
    """Every `count`-th row of a step's batch, from row `index` on. It reads as a `Batch`.

    With microbatches an objective is called on each part, and its losses are averaged. To give
    exactly the unsplit step, it draws its noise for the `whole` batch with this `key`, `take`s its
    own rows of that, and divides by the whole batch's number of tokens, as `mean` does.
    """

    whole: Batch
    index: Int[Array, ""] | int = 0
    count: int = 1
    key: Any = None

    @classmethod
    def of(cls, batch: Batch, key: Key[Array, ""]) -> "Part":
        """From an objective's arguments. A batch that was not split is its own one part."""
        return batch if isinstance(batch, Part) else cls(batch, key=key)

    def take(self, tree: Any) -> Any:
        """Rows that lie `count` apart stay on their devices; neighbouring ones would not."""
        if self.count == 1:
            return tree
        return jax.tree.map(lambda x: x.reshape(-1, self.count, *x.shape[1:])[:, self.index], tree)

    def mean(self, values: Float[Array, "part *shape"], mask: Any) -> Float[Array, ""]:
        """`mask` is the whole batch's, and may hold weights in place of booleans."""
        total = jnp.where(own := self.take(mask), values * own, 0).sum()
        return self.count * total / jnp.maximum(mask.sum(), 1)

    def __getitem__(self, name: str) -> jax.Array:
        return self.take(self.whole[name])

    def __iter__(self) -> Iterator[str]:
        return iter(self.whole)

    def __len__(self) -> int:
        return len(self.whole)

    # To JAX it is its own rows, so that an objective can map over it as over any batch.
    def tree_flatten(self) -> tuple[tuple, tuple[str, ...]]:
        return tuple(self.values()), tuple(self)

    @classmethod
    def tree_unflatten(cls, names: tuple[str, ...], values: tuple) -> Batch:
        return dict(zip(names, values, strict=True))


class PerToken(NamedTuple):
    """One loss, position by position. Kauldron's metrics expect the last axis."""

    loss: Float[Array, "batch length 1"]  # The cross-entropy, unweighted.
    prediction: Int[Array, "batch length 1"]  # The likeliest token.
    target: Int[Array, "batch length 1"]
    mask: Bool[Array, "batch length 1"]  # The positions that the objective scores.

    @classmethod
    def of(cls, **fields: Any) -> "PerToken":
        """From arrays without the last axis."""
        return cls(**{name: jnp.asarray(x)[..., None] for name, x in fields.items()})


@jax.tree_util.register_pytree_node_class
class Losses(dict[str, Float[Array, ""]]):
    """Weighted scalars by name, whose sum is minimised. A plain `dict` will do as well.

    Attributes:
      tokens: by the same names, for those that are means over tokens. What nothing reads of it is
        compiled away.
    """

    def __init__(self, scalars: Any, tokens: Mapping[str, PerToken] | None = None) -> None:
        super().__init__(scalars)
        self.tokens = dict(tokens or {})

    # To JAX it is the scalars alone, so that a jitted objective computes no more than those.
    def tree_flatten(self) -> tuple[tuple, tuple[str, ...]]:
        return tuple(self.values()), tuple(self)

    @classmethod
    def tree_unflatten(cls, names: tuple[str, ...], values: tuple) -> "Losses":
        return cls(zip(names, values, strict=True))


class Objective(Protocol):
    """A frozen, hashable rule for training any backbone."""

    loss_names: ClassVar[tuple[str, ...]]
    """The keys of the losses that it returns."""

    trains_recurrence: ClassVar[bool] = False
    """If not, a backbone's `Recurrence` is only a loop: it carries no state, and has no doubt."""

    if TYPE_CHECKING:  # A real property would keep a dataclass from setting its field.

        @property
        def noise(self) -> Noise: ...

    def start(self, backbone: Backbone, batch: Batch) -> Any:
        """What is carried from one optimizer step to the next: a pytree, batch axis first."""
        return ()

    def __call__(
        self, backbone: Backbone, params: Params, batch: Batch, key: Key[Array, ""], carry: Any
    ) -> tuple[Mapping[str, Float[Array, ""]], Any]:
        """The losses, and the next carry."""


class Packing(NamedTuple):
    """Moves each row's prompt padding from before its canvases to the end of the row, and back."""

    lengths: Int[Array, "batch"]
    width: int  # Of the padded prompts.

    def pack(self, x: Any) -> Any:
        places = jnp.arange(x.shape[1])
        gap = self.width - self.lengths[:, None]
        return self._take(x, jnp.where(places < self.lengths[:, None], places, places + gap))

    def unpack(self, x: Any) -> Any:
        places = jnp.arange(x.shape[1])
        gap = self.width - self.lengths[:, None]
        return self._take(x, jnp.where(places < self.width, places, places - gap))

    def _take(self, x: Any, places: Int[Array, "batch length"]) -> Any:
        """Places past the end repeat the last. Nothing real attends to them, or scores them."""
        return jnp.take_along_axis(x, jnp.minimum(places, x.shape[1] - 1), 1)


def prompt_lengths(batch: Batch) -> Int[Array, "batch"]:
    """The pipeline always gives them. A batch made by hand may pad with zeros instead."""
    if "prompt_length" in batch:
        return jnp.asarray(batch["prompt_length"])
    return length_before_padding(batch["prompt"], 0)


def length_before_padding(tokens: Int[Array, "batch length"], pad: int) -> Int[Array, "batch"]:
    """For callers that give no lengths. It miscounts a row that really ends in `pad`."""
    return ((tokens != pad) * jnp.arange(1, tokens.shape[1] + 1)).max(1)
