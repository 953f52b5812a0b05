"""What the objectives, the samplers and the engine need from a network."""

import abc
import dataclasses
from collections.abc import Callable
from typing import Any, Literal, NamedTuple, Protocol

import jax
import jax.numpy as jnp
from jax import Array

from ..common.shapes import Bool, Float, Int, Key
from ..layout import Layout
from .ops.readout import Readout
from .sharding import LogicalAxes

type Params = dict[str, Any]
type State = Any
"""A pytree, batch axis first, that a backbone carries from one denoising step to the next."""

UNKNOWN = -1
IDLE = -1
BOS_ONLY = 1  # The length of a cache that hides the prompt from the denoiser.


class Cache(NamedTuple):
    """What the encoder has read. Entries from `length` on are never attended to.

    A `length` of `IDLE` marks a row whose result nobody reads, so a backbone may skip its work.
    """

    length: Int[Array, "batch"]
    layers: Any  # A pytree of [batch, capacity, ...].


class Denoised(NamedTuple):
    hidden: Float[Array, "batch canvas embed"]  # For the readout.
    state: State
    doubt: Float[Array, "batch"]  # The logit that the canvas is a dead end; -inf if not modelled.


class Backbone(Protocol):
    """A frozen, hashable description of a network. Its weights are passed to every call.

    One that can do more than this says so by subclassing `Capable`.
    """

    @property
    def vocab_size(self) -> int: ...

    @property
    def dtype(self) -> str: ...

    @property
    def layout(self) -> Layout | None: ...

    def init(self, key: Key[Array, ""]) -> Params: ...

    def input_axes(self, path: str) -> tuple[int, ...]:
        """The axes, from the end, that a weight contracts; empty if it is not a projection."""

    def encode(
        self,
        params: Params,
        tokens: Int[Array, "batch length"],
        count: Int[Array, "batch"],
        cache: Cache | None = None,
    ) -> tuple[Float[Array, "batch length embed"], Cache]:
        """Reads the first `count` tokens of each row, after those in `cache` if there is one."""

    def start(self, batch: int, canvas_size: int) -> State:
        """The state before a canvas's first step."""

    def denoise(
        self, params: Params, canvas: Int[Array, "batch canvas"], cache: Cache, state: State
    ) -> Denoised:
        """One pass over a noisy canvas."""

    def feed_back(self, state: State, expected: Float[Array, "batch canvas embed"]) -> State:
        """Adds a step's prediction, as its expected row of the readout table, to the state."""

    def readout(self, params: Params) -> Readout: ...


@dataclasses.dataclass(frozen=True, kw_only=True)
class Abilities:
    """What a backbone has beyond the `Backbone` protocol. The defaults promise nothing.

    Attributes:
      clean_attention: how clean text attends to itself. Only a "causal" encoder predicts the next
        token. The other two need the methods of `BlockCausal` and of `Bidirectional`.
      block_length: the size of a block-causal model's blocks.
      mask_token: its own mask, which takes the place of the tokenizer's.
      joint_passes: one pass can both encode and denoise, as in `Gemma.denoise_next`. That saves the
        engine a pass for each canvas, and `BlockDiffusion` and `Elbo` need it.
      takes_masks: it has `Gemma.encode_with_mask`, so a likelihood encodes a shared context once.
      logical_axes: names the axes of a weight, given its path and rank. Sharded weights then stay
        in place while it samples. It must compute as `sharding.current()` says, and cache
        `[batch, length, heads, size]`.
      recurrence, positions: its `Recurrence` and its `LearnedPositions`.
      layers: its depth, which `plan` reports.
    """

    clean_attention: Literal["causal", "block_causal", "full"] = "causal"
    block_length: int | None = None
    mask_token: int | None = None
    joint_passes: bool = False
    takes_masks: bool = False
    logical_axes: Callable[[str, int], LogicalAxes] | None = None
    recurrence: Any = None
    positions: Any = None
    layers: int | None = None

    @property
    def is_causal(self) -> bool:
        return self.clean_attention == "causal"


class Capable(abc.ABC):
    """A backbone that declares its `Abilities`."""

    @property
    @abc.abstractmethod
    def abilities(self) -> Abilities: ...


def abilities_of(backbone: Backbone) -> Abilities:
    return backbone.abilities if isinstance(backbone, Capable) else Abilities()


def widened(cache: Cache, capacity: int) -> Cache:
    """Pads the cache to hold `capacity` tokens in all."""

    def pad(x: Any) -> Any:
        return jnp.pad(x, [(0, 0), (0, capacity - x.shape[1])] + [(0, 0)] * (x.ndim - 2))

    return cache._replace(layers=jax.tree.map(pad, cache.layers))


def by_row[T](condition: Bool[Array, "batch"], then: T, otherwise: T) -> T:
    """Takes each row from one of two batch-first pytrees."""
    return jax.tree.map(lambda a, b: jax.vmap(jnp.where)(condition, a, b), then, otherwise)


def reads_prompt_from_cache(backbone: Backbone) -> bool:
    """Whether a cache of length `BOS_ONLY` hides the prompt. A layout copies it to the canvas."""
    return abilities_of(backbone).is_causal and not backbone.layout


def known_tokens(
    layout: Layout | None, prompt: Int[Array, "batch prompt"], canvas_size: int
) -> Int[Array, "batch canvas"]:
    """The tokens that the prompt gives away, and `UNKNOWN` elsewhere."""
    if layout is None:
        return jnp.full((len(prompt), canvas_size), UNKNOWN, jnp.int32)
    mirrored = prompt[:, layout.prompt_start : layout.prompt_start + layout.size]
    return jnp.where(jnp.isin(mirrored, jnp.array(layout.answer_tokens)), mirrored, UNKNOWN)


def pin(
    canvas: Int[Array, "*batch canvas"], known: Int[Array, "*batch canvas"]
) -> Int[Array, "*batch canvas"]:
    """Writes the known tokens over a canvas."""
    return jnp.where(known == UNKNOWN, canvas, known)
