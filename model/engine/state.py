"""The arrays that the engine keeps on the device, and those that it exchanges with the host."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from ...common.shapes import Bool, Float, Int
from ..backbone import Cache, State

OWN_TEMPERATURE = -1.0  # The request leaves the temperature to the sampler.

type Seeds = Int[Array, "slots 2"]  # Raw key data, which the host can make without the device.
type Allowed = Int[Array, "slots positions words"]  # Masks of tokens; see `ops/draw.py`.


class Settings(NamedTuple):
    """What each request asks for. These are data, so no value needs a program of its own."""

    temperature: Float[Array, "slots"]
    top_p: Float[Array, "slots"]
    limit: Int[Array, "slots"]
    stops: Bool[Array, "slots"]  # Whether a stop token ends the answer.
    end: Int[Array, "slots"]  # The length of the prompt and of the longest answer together.


class Seen(NamedTuple):
    """What the model believed in the last pass. Only a trace reads it."""

    tokens: Int[Array, "slots canvas ranks"]
    probs: Float[Array, "slots canvas ranks"]
    doubt: Float[Array, "slots"]

    @classmethod
    def nothing(cls, *shape: int) -> "Seen":
        no_doubt = jnp.full(shape[0], -jnp.inf, jnp.float32)
        return cls(jnp.zeros(shape, jnp.int32), jnp.zeros(shape, jnp.float32), no_doubt)


class Slots(NamedTuple):
    """Every array has the slot as its first axis."""

    active: Bool[Array, "slots"]  # Whether the canvas is still being denoised.
    step: Int[Array, "slots"]
    key: Seeds
    settings: Settings
    known: Int[Array, "slots canvas"]  # Given by a layout or a guide, and else `UNKNOWN`.
    canvas: Int[Array, "slots canvas"]  # The input to the next pass.
    answer: Int[Array, "slots canvas"]  # What would be committed now.
    written: Int[Array, "slots"]  # How many tokens of `answer` count.
    cache: Cache
    state: State  # The backbone's.
    memory: Any  # The sampler's.
    seen: Seen


def one_slot(slots: Slots, index: Int[Array, ""]) -> Slots:
    return jax.tree.map(lambda x: jax.lax.dynamic_slice_in_dim(x, index, 1), slots)


def with_slot(slots: Slots, index: Int[Array, ""], one: Slots) -> Slots:
    """If the cache of `one` is shorter, stale entries stay after it."""
    return jax.tree.map(
        lambda x, new: jax.lax.dynamic_update_slice_in_dim(x, new, index, 0), slots, one
    )


class Opening(NamedTuple):
    """What a slot needs, beside its cache, to begin an answer."""

    prompt: Int[Array, "slots prompt"]
    key: Seeds
    settings: Settings
    allowed: Allowed | None  # For a first token that comes from the prompt's pass.


class Guidance(NamedTuple):
    """What the guides ask of the next pass; see `steering.py`. Only `guided` rows are read."""

    guided: Bool[Array, "slots"]
    restart: Bool[Array, "slots"]  # Begin the canvas again.
    written: Int[Array, "slots"]  # Token by token, the answer is cut to this length.
    known: Int[Array, "slots positions"]
    canvas: Int[Array, "slots positions"]  # `UNKNOWN` leaves a position as it is.
    allowed: Allowed


class Orders(NamedTuple):
    """What the host changes before a pass."""

    drop: Bool[Array, "slots"]  # The request has ended, or was cancelled.
    turning: Bool[Array, "slots"]  # See `Decoder.turn`.
    key: Seeds  # For the canvases that turning slots begin.
    guidance: Guidance | None


class Status(NamedTuple):
    """What the host reads after a pass. It travels as one array, so that one transfer is enough."""

    active: bool
    step: int
    answer: list[int]
    canvas: list[int]

    @staticmethod
    def packed(slots: Slots) -> Int[Array, "slots fields"]:
        written = jnp.minimum(slots.written, slots.answer.shape[1])
        size = jnp.full_like(written, slots.canvas.shape[1])
        return jnp.column_stack(
            [slots.active, slots.step, written, size, slots.canvas, slots.answer]
        )

    @classmethod
    def unpacked(cls, row: Any) -> "Status":
        active, step, written, size = row[:4].tolist()
        return cls(bool(active), step, row[4 + size :][:written].tolist(), row[4:][:size].tolist())
