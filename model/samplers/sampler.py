"""What a sampler sees and decides. It is written for one example, and the engine vectorises it."""

from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, Protocol

import jax.numpy as jnp
from jax import Array

from ...common.ranges import check_fields
from ...common.shapes import Bool, Float, Int, Key
from ..backbone import State
from ..ops.draw import Choice
from ..ops.softmax import Belief


class View(NamedTuple):
    """What a sampler sees after one pass. The reference answer is not part of it."""

    step: Int[Array, ""]  # Passes over this canvas before this one.
    canvas: Int[Array, "canvas"]  # The input to this pass.
    free: Bool[Array, "canvas"]  # Positions that the prompt does not give away.
    belief: Belief
    doubt: Float[Array, ""]
    state: State
    noise: Int[Array, "canvas"]  # A fresh canvas of noise.
    alphabet: Int[Array, ""]  # How many tokens uniform noise draws from.
    key: Key[Array, ""]
    stop_tokens: Any = ()
    drawn: Choice | None = None  # See `choice`.
    limited: Bool[Array, "canvas"] | None = None  # Where a schema has narrowed that choice.

    @property
    def choice(self) -> Choice:
        """The likeliest tokens, or what the request's temperature, top-p and schema give."""
        return self.drawn or Choice(self.belief.top_tokens[:, 0], self.belief.top_probs[:, 0])

    @property
    def masked(self) -> Bool[Array, "canvas"]:
        """Under masking noise, the positions that are still hidden."""
        return self.free & (self.canvas == self.noise)

    def after_stop(self, tokens: Int[Array, "canvas"]) -> Bool[Array, "canvas"]:
        """The positions that follow a stop token, and so are no part of the answer."""
        stops = jnp.isin(tokens, jnp.asarray(self.stop_tokens, jnp.int32))
        return jnp.cumsum(stops) > stops


class Move(NamedTuple):
    canvas: Int[Array, "canvas"]  # The input to the next pass.
    answer: Int[Array, "canvas"]  # The canvas to commit, if done.
    done: Bool[Array, ""]
    memory: Any  # The sampler's own, given back to it after the next pass.
    state: State  # The backbone's, for the next pass.


class Sampler(Protocol):
    """A frozen, hashable rule. Its methods are traced, so they branch with `jnp.where`.

    Reinforcement learning can replay one whose only draws are `view.choice`, if it also has a
    method `decisive(view)`. That marks the positions whose draws `move` reads, revealed or not.

    One with a true `hides_prompt` also has a method `is_prompt_hidden(memory)`, which says whether
    the next pass runs without the prompt.
    """

    ranks: ClassVar[int]
    """How many of each position's likeliest tokens it looks at."""
    masking: ClassVar[bool | None]
    """Whether it needs masking noise (True), uniform noise (False), or takes either."""
    greedy: ClassVar[bool] = False
    """A promise not to read `belief.sample`."""
    steerable: ClassVar[bool] = False
    """A promise to write only `view.choice` or `belief.sample`, which a request can then steer."""

    if TYPE_CHECKING:  # A real property would keep a dataclass from setting its field.

        @property
        def steps(self) -> int:
            """The most passes over one canvas. The engine commits the answer after the last."""

    def __post_init__(self) -> None:
        check_fields(self)

    def start(self, canvas: Int[Array, "canvas"], state: State) -> Any:
        """Its memory before the first pass."""
        return ()

    def temperature_at(self, step: Int[Array, ""]) -> Float[Array, ""]:
        return jnp.float32(1)

    def move(self, view: View, memory: Any) -> Move: ...


def is_confident(entropy: Float[Array, "canvas"], limit: float | None) -> Bool[Array, ""]:
    """Early stopping by mean entropy. None never stops."""
    return jnp.bool(False) if limit is None else entropy.mean() <= limit


def hides_prompt(sampler: object) -> bool:
    """Whether some of its passes run without the prompt. Most samplers have no such field."""
    return getattr(sampler, "hides_prompt", False)
