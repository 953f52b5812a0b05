"""A recurrent denoiser built for Sudoku, with one small state for each (cell, digit) candidate."""

import dataclasses
import functools
from typing import ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ...common.errors import UserError
from ...common.ranges import Count, check_fields
from ...common.shapes import Float, Int, Key
from ...layout import Layout
from ..arrays import Lengths, Tokens
from ..backbone import Abilities, Cache, Capable, Denoised, Params, State
from ..ops.projection import Weight, project
from ..ops.readout import Readout
from ..sharding import by_example

# Inside a pass, arrays are [channel, candidate], and the candidates are in the order of `_AXES`.
# With the batch last, every sum over a unit is a sum of whole vectors.
_AXES = (9, 3, 3, 3, 3, -1)  # Digit, band, row, stack, column, batch.
_POOLS = ((3, 4), (1, 2), (2, 4), (0,))  # Row, column, box and cell.

type Channels = Float[Array, "channels candidates"]

# XLA's CPU code for `exp` and `log` is several times slower once a reshape is fused into it.
_unfused = jax.lax.optimization_barrier


@dataclasses.dataclass(frozen=True, kw_only=True)
class Lattice(Capable):
    """A recurrent message-passing backbone over Sudoku's 729 (cell, digit) candidates.

    A candidate's rivals are the eight that it excludes in each of its row, column, box and cell.
    All candidates share all weights, so the network is equivariant to relabelling the digits.

    Attributes:
      layout: the task's layout, which must be Sudoku's.
      vocab_size: the tokenizer's vocabulary size. Only the nine digits are ever written.
      channels: the size of a candidate's state.
      messages: the number of learned features that a candidate pools from each group of rivals.
      hidden: the width of a layer's MLP.
      layers, rounds: a pass applies the same `layers` layers `rounds` times. Shared layers learn
        better than as many separate ones. Four rounds between guesses take less compute in total
        than two or six.
    """

    layout: Layout
    vocab_size: Count
    channels: Count = 16
    messages: Count = 4
    hidden: Count = 32
    layers: Count = 2
    rounds: Count = 4
    dtype: ClassVar[str] = "float32"

    def __post_init__(self) -> None:
        check_fields(self)
        row, column = np.divmod(np.arange(81), 9)
        sudoku = [row, column, row // 3 * 3 + column // 3]
        if (
            self.layout is None
            or not np.array_equal(self.layout.coordinates, sudoku)
            or len(self.layout.answer_tokens) != 9
        ):
            raise UserError("The lattice needs Sudoku's layout: rows, columns, boxes and 9 digits.")

    @property
    def abilities(self) -> Abilities:
        return Abilities(layers=self.layers)

    def init(self, key: Key[Array, ""]) -> Params:
        keys = iter(jax.random.split(key, 2 + 4 * self.layers))
        channels, pooled = self.channels, len(_POOLS) * self.messages

        def normal(outputs: int, inputs: int, gain: float = 1.0) -> Float[Array, "outputs inputs"]:
            return jax.random.normal(next(keys), (outputs, inputs)) * (gain * inputs**-0.5)

        return {
            "marks": normal(channels, 3),
            "outputs": normal(2, channels, 0.3),
            **{
                f"layer_{i}": {
                    "send": normal(pooled, channels),
                    "own": normal(self.hidden, channels),
                    "heard": normal(self.hidden, pooled, 0.5),
                    "bias": jnp.zeros(self.hidden),
                    "update": normal(channels, self.hidden, 0.5),
                }
                for i in range(self.layers)
            },
        }

    def input_axes(self, path: str) -> tuple[int, ...]:
        return (-1,) if path.startswith("layer_") and not path.endswith("bias") else ()

    def encode(
        self, params: Params, tokens: Tokens, count: Lengths, cache: Cache | None = None
    ) -> tuple[Float[Array, "batch length 9"], Cache]:
        """Caches nothing, because the clues are already on the canvas."""
        length = count if cache is None else cache.length + count
        return jnp.zeros((*tokens.shape, 9)), Cache(length, ())

    def start(self, batch: int, canvas_size: int) -> State:
        return jnp.zeros((batch, 9, self.channels, 3, 3, 3, 3))

    @jax.named_scope("denoiser")
    def denoise(
        self, params: Params, canvas: Int[Array, "batch 81"], cache: Cache, state: State
    ) -> Denoised:
        return by_example(self._pass, params, canvas, state)

    def feed_back(self, state: State, expected: Float[Array, "batch 81 9"]) -> State:
        return state

    def readout(self, params: Params) -> Readout:
        return Readout(jnp.eye(9), jnp.array(sorted(self.layout.answer_tokens)), None)

    def _pass(self, params: Params, canvas: Int[Array, "batch 81"], state: State) -> Denoised:
        digits = jnp.array(sorted(self.layout.answer_tokens))
        written = digits[:, None, None] == canvas.T
        # A candidate's input says whether its cell holds this digit, another, or none.
        kinds = jnp.where(written, 0, jnp.where(written.any(0), 1, 2)).ravel()
        marks = 2 * params["marks"] @ _unfused(jax.nn.one_hot(kinds, 3, axis=0))
        shape = state.shape  # A transpose is faster with its cells as one axis.
        state = state.reshape(*shape[:3], 81).transpose(2, 1, 3, 0).reshape(self.channels, -1)
        for _ in range(self.rounds):
            x = state + marks
            for index in range(self.layers):
                x += _layer(params[f"layer_{index}"], x)
            state = _unfused(_normalise(x))
        logits, doubts = _mix(params["outputs"], x).reshape(2, 9, 81, -1)
        doubt = jax.nn.logsumexp(doubts, (0, 1), b=1 / 729)  # One candidate can raise it alone.
        state = state.reshape(self.channels, 9, 81, -1).transpose(3, 1, 0, 2).reshape(shape)
        return Denoised(logits.T, state, doubt)


def _layer(params: Params, x: Channels) -> Channels:
    own = _normalise(x)
    sent = jnp.exp(jnp.minimum(_mix(params["send"], own), 20))
    # This is a log-mean-exp over the eight rivals. It leaves in a trace of the candidate's own
    # message, so that rounding cannot make the difference negative.
    received = jnp.log((_pool_totals(sent) - 0.9999 * sent) / 8 + 1e-6)
    hidden = _mix(params["own"], own) + _mix(params["heard"], received)
    return _mix(params["update"], jax.nn.relu(hidden + params["bias"][:, None]))


@jax.custom_vjp
def _pool_totals(sent: Float[Array, "messages candidates"]) -> Float[Array, "messages candidates"]:
    """Sums one quarter of the messages over each of a candidate's row, column, box and cell."""
    parts = _unfused(sent).reshape(len(_POOLS), len(sent) // len(_POOLS), *_AXES)
    totals = [
        functools.reduce(_sum, [axis + 1 for axis in axes], part)
        for part, axes in zip(parts, _POOLS, strict=True)
    ]
    spread = [jnp.broadcast_to(total, parts.shape[1:]) for total in _unfused(totals)]
    return _unfused(jnp.concatenate(spread)).reshape(sent.shape)


# The pooling is a symmetric linear map, so it is its own transpose.
_pool_totals.defvjp(lambda sent: (_pool_totals(sent), None), lambda _, g: (_pool_totals(g),))


def _normalise(x: Channels) -> Channels:
    return x * jax.lax.rsqrt(_mix(jnp.full((1, len(x)), 1 / len(x)), x * x) + 1e-6)


def _sum(x: Float[Array, "*shape"], axis: int) -> Float[Array, "*kept"]:
    """Sums a short axis with `keepdims`. Adding slices is faster than XLA's reduction."""
    return functools.reduce(jnp.add, jnp.split(x, x.shape[axis], axis))


def _mix(w: Weight, x: Float[Array, "inputs candidates"]) -> Float[Array, "outputs candidates"]:
    return project(jnp.eye(len(x)), w, (-1,)).T @ x  # `project` accepts any form of weight.
