"""The device side of sampling: a batch of slots, each denoising its own canvas at its own step."""

import dataclasses
from typing import Any, ClassVar, NamedTuple, cast

import jax
import jax.numpy as jnp
from jax import Array

from ...common.errors import UserError
from ...common.shapes import Bool, Float, Int, Key
from ..arrays import Lengths, Tokens
from ..backbone import (
    IDLE,
    UNKNOWN,
    Backbone,
    Cache,
    Denoised,
    Params,
    State,
    by_row,
    known_tokens,
    pin,
    widened,
)
from ..noise import Noise, alphabet_size
from ..ops.readout import Readout
from ..ops.softmax import Belief, summarize
from ..samplers.sampler import Sampler, View

type Seeds = Int[Array, "slots 2"]  # See `Slots.key`.
type Status = Int[Array, "slots 2+canvas"]  # See `Decoder.run`.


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
    key: Int[Array, "slots 2"]  # Raw key data, which the host can make without the device.
    known: Int[Array, "slots canvas"]  # See `known_tokens`.
    canvas: Int[Array, "slots canvas"]  # The input to the next pass.
    answer: Int[Array, "slots canvas"]  # What would be committed now.
    cache: Cache
    state: State  # The backbone's.
    memory: Any  # The sampler's.
    seen: Seen


@dataclasses.dataclass(frozen=True)
class Reader:
    """The encoder's programs, for a batch of one. No sampler affects them, so all share them."""

    backbone: Backbone
    answer_tokens: tuple[int, ...] | None

    def prefill(self, capacity: int, params: Params, tokens: Tokens, count: Lengths) -> Cache:
        """Encodes a prompt into a new cache with room for `capacity` tokens."""
        return widened(self.backbone.encode(params, tokens, count)[1], capacity)

    def extend(self, params: Params, tokens: Tokens, count: Lengths, cache: Cache) -> Cache:
        return self.backbone.encode(params, tokens, count, cache)[1]

    def readout(self, params: Params) -> Readout:
        readout = self.backbone.readout(params)
        if self.answer_tokens and not self.backbone.layout:
            return readout.only(self.answer_tokens)
        return readout


@dataclasses.dataclass(frozen=True, kw_only=True)
class Decoder:
    """How a model is sampled. Its methods are the pure functions that the engine compiles.

    Attributes:
      stop_tokens: an answer ends before the first of these.
      max_tokens: cuts an answer before the end of its last canvas. A stop token counts.
      answer_tokens: if given, logits are computed for these tokens alone.
    """

    token_by_token: ClassVar[bool] = False  # Whether the prompt's pass gives a first token.
    backbone: Backbone
    noise: Noise
    sampler: Sampler
    canvas_size: int
    num_canvases: int = 1
    max_tokens: int | None = None
    stop_tokens: tuple[int, ...] = ()
    answer_tokens: tuple[int, ...] | None = None

    def __post_init__(self) -> None:
        if self.sampler.masking not in (None, self.noise.visible):
            raise UserError(
                f"The {type(self.sampler).__name__} sampler does not work on a model trained with "
                f"{type(self.noise).__name__}. Choose another sampler or evaluator."
            )
        if self.sampler.steps < 1:
            raise UserError(f"A sampler needs at least one step, not {self.sampler.steps}.")

    @property
    def reader(self) -> Reader:
        return Reader(self.backbone, self.answer_tokens)

    @property
    def answer_limit(self) -> int:
        return self.max_tokens or self.num_canvases * self.canvas_size

    @property
    def mask_token(self) -> int:
        """The mask's id. It has a meaning only under masking noise."""
        return int(self._noise(jax.random.key(0))[0])

    @property
    def commits(self) -> int:
        """The most pieces in which the host collects one answer."""
        return self.num_canvases

    @property
    def turns(self) -> bool:
        """Whether `turn` takes the place of the encoder's pass between two canvases."""
        return self.commits > 1 and getattr(self.backbone, "joint_passes", False)

    @property
    def room(self) -> int:
        """The cache space needed after the prompt. `turn` needs room for one more canvas."""
        return (self.num_canvases - 1 + self.turns) * self.canvas_size

    def fresh(self, cache: Cache, prompt: Int[Array, "slots prompt"], seeds: Seeds) -> Slots:
        """Returns slots at the start of a canvas."""
        known = known_tokens(self.backbone.layout, prompt, self.canvas_size)
        canvas = pin(jax.vmap(self._noise)(seeds), known)
        state = self.backbone.start(len(canvas), self.canvas_size)
        return Slots(
            active=jnp.ones(len(canvas), bool),
            step=jnp.zeros(len(canvas), jnp.int32),
            key=seeds,
            known=known,
            canvas=canvas,
            answer=canvas,
            cache=cache,
            state=state,
            memory=jax.vmap(self.sampler.start)(canvas, state),
            seen=Seen.nothing(*canvas.shape, self.sampler.ranks),
        )

    def idle(self, count: int, tree: Any, rows: tuple[tuple[tuple[int, ...], Any], ...]) -> Slots:
        """Returns `count` empty slots, given their treedef and each leaf's row shape and dtype."""
        return tree.unflatten([jnp.zeros((count, *shape), dtype) for shape, dtype in rows])

    def insert(
        self,
        slots: Slots,
        index: Int[Array, ""],
        cache: Cache,
        prompt: Int[Array, "1 prompt"],
        seeds: Seeds,
    ) -> Slots:
        return jax.tree.map(
            lambda old, new: jax.lax.dynamic_update_slice_in_dim(old, new, index, 0),
            slots,
            self.fresh(cache, prompt, seeds),
        )

    def extract(self, slots: Slots, index: Int[Array, ""]) -> Cache:
        return jax.tree.map(lambda x: jax.lax.dynamic_slice_in_dim(x, index, 1), slots.cache)

    def narrow(self, slots: Slots, kept: Int[Array, "fewer"]) -> Slots:
        return jax.tree.map(lambda x: x[kept], slots)

    def turn(
        self, params: Params, slots: Slots, turning: Bool[Array, "slots"], seeds: Seeds
    ) -> tuple[Slots, Status]:
        """Runs one pass in which the `turning` slots encode a finished canvas and begin the next.

        The other slots take an ordinary step, so all share one read of the weights. See `run`.
        """
        finished, cache, backbone = slots.answer, slots.cache, cast(Any, self.backbone)
        bare = slots._replace(cache=Cache(cache.length, ()))  # `where` would copy the layers.
        fresh = self.fresh(bare.cache, finished[:, :0], seeds)  # Only a layout reads the prompt.
        slots = by_row(turning, fresh, bare)
        cache = cache._replace(length=jnp.where(slots.active, cache.length, IDLE))
        count = turning * self.canvas_size
        denoised, cache = backbone.denoise_next(params, finished, count, slots.canvas, cache)
        after = self._move(params, slots._replace(cache=cache), denoised)
        return after, _status(after)

    def run(self, params: Params, slots: Slots, limit: Int[Array, ""]) -> tuple[Slots, Status]:
        """Denoises until a slot finishes its canvas, for at most `limit` passes.

        It also returns each slot's active flag, step count and answer. They form one array, so that
        the host needs only one transfer.
        """

        def unfinished(carry: tuple[Int[Array, ""], Slots]) -> Bool[Array, ""]:
            return (carry[0] < limit) & (carry[1].active == slots.active).all()

        def advance(carry: tuple[Int[Array, ""], Slots]) -> tuple[Int[Array, ""], Slots]:
            return carry[0] + 1, self.step(params, carry[1])

        after = jax.lax.while_loop(unfinished, advance, (jnp.int32(0), slots))[1]
        return after, _status(after)

    def step(self, params: Params, slots: Slots) -> Slots:
        """One pass. Idle slots skip the experts and the readout, and keep their answer and step."""
        cache = slots.cache._replace(length=jnp.where(slots.active, slots.cache.length, IDLE))
        denoised = self.backbone.denoise(params, slots.canvas, cache, slots.state)
        return self._move(params, slots, denoised)

    def _move(self, params: Params, slots: Slots, denoised: Denoised) -> Slots:
        readout = self.reader.readout(params)
        # Each slot gets three keys per pass: for the model's sample, fresh noise and the sampler.
        keys = jax.vmap(lambda key, step: jax.random.split(jax.random.fold_in(key, step + 1), 3))(
            slots.key, slots.step
        )
        temperature = jax.vmap(self.sampler.temperature_at)(slots.step)
        ranks, greedy = self.sampler.ranks, getattr(self.sampler, "greedy", False)
        belief = summarize(
            readout, denoised.hidden, temperature, keys[:, 0], ranks, slots.active, greedy=greedy
        )
        view = View(
            step=slots.step,
            canvas=slots.canvas,
            free=slots.known == UNKNOWN,
            belief=_certain_where_known(belief, slots.known),
            doubt=denoised.doubt,
            state=self.backbone.feed_back(denoised.state, belief.expected),
            noise=jax.vmap(self._noise)(keys[:, 1]),
            alphabet=jnp.full_like(slots.step, alphabet_size(self.backbone)),
            key=keys[:, 2],
            stop_tokens=tuple(jnp.full_like(slots.step, token) for token in self.stop_tokens),
        )
        move = jax.vmap(self.sampler.move)(view, slots.memory)
        return slots._replace(
            active=slots.active & ~move.done & (slots.step + 1 < self.sampler.steps),
            step=slots.step + slots.active,
            canvas=pin(move.canvas, slots.known),
            answer=jnp.where(slots.active[:, None], pin(move.answer, slots.known), slots.answer),
            state=move.state,
            memory=move.memory,
            seen=jax.tree.map(
                lambda old, new: new.astype(old.dtype),
                slots.seen,
                Seen(view.belief.top_tokens, view.belief.top_probs, view.doubt),
            ),
        )

    def _noise(self, key: Key[Array, ""]) -> Int[Array, "canvas"]:
        return self.noise.sample(key, (self.canvas_size,), self.backbone)


def _status(slots: Slots) -> Status:
    return jnp.column_stack([slots.active, slots.step, slots.answer])


def _certain_where_known(belief: Belief, known: Int[Array, "slots canvas"]) -> Belief:
    """Makes known positions certain, since the model is not trained to predict them."""
    free = known == UNKNOWN
    certain = jnp.arange(belief.top_probs.shape[-1]) == 0
    return belief._replace(
        sample=pin(belief.sample, known),
        entropy=belief.entropy * free,
        top_tokens=pin(belief.top_tokens, known[..., None]),
        top_probs=jnp.where(free[..., None], belief.top_probs, certain),
    )
