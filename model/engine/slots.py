"""The device side of sampling: a batch of slots, each denoising its own canvas at its own step."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, ClassVar, cast

import jax
import jax.numpy as jnp
from jax import Array

from ...common.errors import UserError
from ...common.shapes import Bool, Float, Int, Key
from ..arrays import CanvasHidden, Lengths, Tokens
from ..backbone import (
    BOS_ONLY,
    IDLE,
    UNKNOWN,
    Backbone,
    Cache,
    Denoised,
    Params,
    abilities_of,
    by_row,
    known_tokens,
    pin,
    reads_prompt_from_cache,
    widened,
)
from ..chips import Kind
from ..noise import Noise, alphabet_size
from ..ops.draw import EVERY, Choice, draw
from ..ops.readout import Readout
from ..ops.softmax import Belief, summarize
from ..samplers.recorder import Recorder
from ..samplers.sampler import Sampler, View, hides_prompt
from .drafting import Drafting
from .state import (
    OWN_TEMPERATURE,
    Allowed,
    Opening,
    Orders,
    Seeds,
    Seen,
    Settings,
    Slots,
    Status,
    one_slot,
    with_slot,
)

type Stepped = tuple[Slots, Int[Array, "slots fields"]]  # With their packed `Status`.


@dataclasses.dataclass(frozen=True)
class Reader:
    """The encoder's programs, for a batch of one. No sampler affects them, so all share them."""

    backbone: Backbone

    def prefill(self, capacity: int, params: Params, tokens: Tokens, count: Lengths) -> Cache:
        """Encodes a prompt into a new cache with room for `capacity` tokens."""
        return widened(self.backbone.encode(params, tokens, count)[1], capacity)

    def extend(self, params: Params, tokens: Tokens, count: Lengths, cache: Cache) -> Cache:
        return self.backbone.encode(params, tokens, count, cache)[1]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Decoder:
    """How a model is sampled. Its methods are the pure functions that the engine compiles.

    Attributes:
      stop_tokens: an answer ends before the first of these.
      max_tokens: the most that a request may ask for, if that is less than the canvases hold. A
        stop token counts.
      answer_tokens: if given, logits are computed for these tokens alone.
      steerable: whether requests may have a temperature or a guide. It enlarges the programs.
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
    steerable: bool = False

    def __post_init__(self) -> None:
        if self.sampler.masking not in (None, self.noise.visible):
            raise UserError(
                f"The {type(self.sampler).__name__} sampler does not work on a model trained with "
                f"{type(self.noise).__name__}. Choose another sampler or evaluator."
            )
        if self.sampler.steps < 1:
            raise UserError(f"A sampler needs at least one step, not {self.sampler.steps}.")
        if hides_prompt(self.sampler) and not reads_prompt_from_cache(self.backbone):
            raise UserError("hides_prompt needs a causal encoder and no layout. Set it to False.")
        if hides_prompt(self.sampler) and self.num_canvases > 1:
            raise UserError(
                "hides_prompt needs answers of one canvas. Set it to False, or train with one "
                "larger canvas."
            )

    @property
    def reader(self) -> Reader:
        return Reader(self.backbone)

    @property
    def answer_limit(self) -> int:
        return self.max_tokens or self.num_canvases * self.canvas_size

    @functools.cached_property
    def mask_token(self) -> int:
        """The mask's id. It has a meaning only under masking noise."""
        return int(self._noise(jax.random.key(0))[0])

    @property
    def guidable(self) -> bool:
        """A guide needs the whole vocabulary, and a canvas that the prompt does not fill."""
        return self.steerable and not self.backbone.layout and not self.answer_tokens

    @property
    def positions(self) -> int:
        """How many tokens a pass predicts for each slot."""
        return self.canvas_size

    @property
    def turns(self) -> bool:
        """Whether `turn` encodes a finished canvas."""
        return self.num_canvases > 1 and self._has_joint_passes

    @property
    def advances(self) -> bool:
        """Whether `advance` does."""
        return self.num_canvases > 1 and not self._has_joint_passes

    @property
    def room(self) -> int:
        """The cache space needed after the prompt. `turn` needs room for one more canvas."""
        return (self.num_canvases - 1 + self.turns) * self.canvas_size

    @property
    def rereads(self) -> bool:
        """Whether every pass reads the finished canvases, so that `advance` computes nothing."""
        return False

    def canvas_length(self, start: Any, end: Any, xp: Any = jnp) -> Any:
        """Returns how many positions of a canvas belong to the answer.

        Args:
          start, end: where the canvas begins and the answer must end, counting the prompt.
        """
        return self.canvas_size

    def reach(self, program: str, end: int) -> int | None:
        """Returns a program's width for sequences of up to `end` tokens, if it depends on that."""
        return None

    def at_width(self, slots: int, kind: Kind) -> "Decoder":
        """Returns the decoder whose passes suit a batch of so many slots."""
        return self

    def drafting(self, slots: int, kind: Kind) -> Drafting | None:
        """Returns a new account, if passes at this width have drafts that they may do without."""
        return None

    def record(self, slots: Slots) -> Any:
        """Returns what a replay needs of each slot's canvas: the `Draws` of a `Recorder`."""
        return slots.memory[0]

    def fresh(self, params: Params, cache: Cache, opening: Opening) -> Slots:
        """Returns slots at the start of a canvas."""
        known = known_tokens(self.backbone.layout, opening.prompt, self.canvas_size)
        canvas = pin(jax.vmap(self._noise)(opening.key), known)
        state = self.backbone.start(len(canvas), self.canvas_size)
        return Slots(
            active=jnp.ones(len(canvas), bool),
            step=jnp.zeros(len(canvas), jnp.int32),
            key=opening.key,
            settings=opening.settings,
            known=known,
            canvas=canvas,
            answer=canvas,
            written=jnp.full(len(canvas), self.canvas_size, jnp.int32),
            cache=cache,
            state=state,
            memory=jax.vmap(self.sampler.start)(canvas, state),
            seen=Seen.nothing(*canvas.shape, self.sampler.ranks),
        )

    def insert(
        self, params: Params, slots: Slots, index: Int[Array, ""], cache: Cache, opening: Opening
    ) -> Stepped:
        """Begins an answer in a slot."""
        after = with_slot(slots, index, self.fresh(params, cache, opening))
        return after, Status.packed(after)

    def advance(self, params: Params, slots: Slots, index: Int[Array, ""], key: Seeds) -> Stepped:
        """Has the encoder read a slot's finished canvas, and begins the next one."""
        one = one_slot(slots, index)
        cache = self.reader.extend(params, one.answer, one.written, one.cache)
        return self.insert(params, slots, index, cache, _next_opening(one.settings, key))

    def turn(self, params: Params, slots: Slots, orders: Orders) -> Stepped:
        """Runs one pass in which the turning slots encode a finished canvas and begin the next.

        The other slots take an ordinary step, so all share one read of the weights.
        """
        finished, key = slots.answer, jnp.where(orders.turning[:, None], orders.key, slots.key)
        slots = self._obey(params, self._begin(params, slots, orders.turning, key), orders)
        denoised, cache = cast(Any, self.backbone).denoise_next(
            params,
            finished,
            orders.turning * self.canvas_size,
            slots.canvas,
            live_cache(slots),
            **self._look_ahead(slots),
        )
        after = self._move(params, slots._replace(cache=cache), denoised, allowed_by(orders))
        return after, Status.packed(after)

    def run(self, params: Params, slots: Slots, orders: Orders, limit: Int[Array, ""]) -> Stepped:
        """Denoises until a slot finishes its canvas, for at most `limit` passes."""
        slots = self._obey(params, slots, orders)

        def unfinished(carry: tuple[Int[Array, ""], Slots]) -> Bool[Array, ""]:
            return (carry[0] < limit) & (carry[1].active == slots.active).all()

        def once_more(carry: tuple[Int[Array, ""], Slots]) -> tuple[Int[Array, ""], Slots]:
            return carry[0] + 1, self.step(params, carry[1], allowed_by(orders))

        after = jax.lax.while_loop(unfinished, once_more, (jnp.int32(0), slots))[1]
        return after, Status.packed(after)

    def step(self, params: Params, slots: Slots, allowed: Allowed | None) -> Slots:
        """One pass. Idle slots skip the experts and the readout, and keep their answer and step."""
        cache = live_cache(slots)
        if hides_prompt(self.sampler):
            is_hidden = jax.vmap(cast(Any, self.sampler).is_prompt_hidden)(slots.memory)
            cache = cache._replace(
                length=jnp.where(is_hidden & slots.active, BOS_ONLY, cache.length)
            )
        inputs = params, slots.canvas, cache, slots.state
        denoised = cast(Any, self.backbone).denoise(*inputs, **self._look_ahead(slots))
        return self._move(params, slots, denoised, allowed)

    @property
    def _has_joint_passes(self) -> bool:
        return abilities_of(self.backbone).joint_passes

    def _obey(self, params: Params, slots: Slots, orders: Orders) -> Slots:
        slots = slots._replace(active=slots.active & ~orders.drop)
        if not (guidance := orders.guidance):
            return slots
        slots = self._begin(params, slots, guidance.guided & guidance.restart, slots.key)
        guided = guidance.guided[:, None]
        return slots._replace(
            known=jnp.where(guided, guidance.known, slots.known),
            canvas=jnp.where(guided, pin(slots.canvas, guidance.canvas), slots.canvas),
        )

    def _begin(self, params: Params, slots: Slots, rows: Bool[Array, "slots"], key: Seeds) -> Slots:
        """Puts some slots at the start of a canvas."""
        bare = slots._replace(cache=Cache(slots.cache.length, ()))  # `where` would copy the layers.
        fresh = self.fresh(params, bare.cache, _next_opening(slots.settings, key))
        return by_row(rows, fresh, bare)._replace(cache=slots.cache)

    def _look_ahead(self, slots: Slots) -> dict[str, Bool[Array, "slots"]]:
        """An adapted decoder must be told of the rows that have fixed text after a mask."""
        if not (self.guidable and self._has_joint_passes):
            return {}
        after_a_mask = jnp.cumsum(slots.canvas == abilities_of(self.backbone).mask_token, 1) > 0
        return {"look_ahead": (after_a_mask & (slots.known != UNKNOWN)).any(1)}

    def _move(
        self, params: Params, slots: Slots, denoised: Denoised, allowed: Allowed | None
    ) -> Slots:
        # Each slot gets three keys per pass: for the model's sample, fresh noise and the sampler.
        keys = jax.vmap(lambda key, step: jax.random.split(jax.random.fold_in(key, step + 1), 3))(
            slots.key, slots.step
        )
        temperature = jax.vmap(self.sampler.temperature_at)(slots.step)
        belief = self._believe(
            params, denoised.hidden, temperature, keys[:, 0], self.sampler.ranks, slots.active
        )
        drawn = None
        if self.steerable:
            belief, drawn = self._steered(params, slots, denoised.hidden, belief, allowed)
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
            stop_tokens=tuple(
                jnp.where(slots.settings.stops, x, UNKNOWN) for x in self.stop_tokens
            ),
            drawn=drawn,
            limited=_is_limited(allowed, slots.canvas.shape),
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

    def _believe(
        self,
        params: Params,
        hidden: CanvasHidden,
        temperature: Float[Array, "slots"],
        keys: Seeds,
        ranks: int,
        live: Bool[Array, "slots"],
    ) -> Belief:
        readout, greedy = self._readout(params), getattr(self.sampler, "greedy", False)
        return summarize(readout, hidden, temperature, keys, ranks, live, greedy=greedy)

    def _permitted(self, allowed: Allowed | None) -> Allowed | None:
        """Returns the tokens that a draw may give."""
        return allowed

    def _steered(
        self,
        params: Params,
        slots: Slots,
        hidden: CanvasHidden,
        belief: Belief,
        allowed: Allowed | None,
    ) -> tuple[Belief, Choice]:
        """Returns the belief with the tokens that the requests ask for, and their choice."""
        likeliest = Choice(belief.top_tokens[..., 0], belief.top_probs[..., 0])
        # A masked position keeps its random numbers. With new ones in every pass, a sampler that
        # waits for a likely draw would in effect lower the temperature.
        keeps = self.noise.visible and not isinstance(self.sampler, Recorder)
        first = jnp.zeros_like(slots.step) if keeps else slots.step * self.canvas_size
        token, prob = self._choose(params, slots, hidden, first, allowed, lambda: likeliest)
        limited = _is_limited(allowed, token.shape)
        asked = limited | (slots.settings.temperature != OWN_TEMPERATURE)[:, None]
        belief = belief._replace(
            sample=jnp.where(asked, token, belief.sample),
            top_tokens=belief.top_tokens.at[..., 0].set(jnp.where(limited, token, likeliest.token)),
        )
        return belief, Choice(pin(token, slots.known), jnp.where(slots.known == UNKNOWN, prob, 1))

    def _choose(
        self,
        params: Params,
        slots: Slots,
        hidden: CanvasHidden,
        first: Int[Array, "slots"],
        allowed: Allowed | None,
        likeliest: Callable[[], Choice],
    ) -> Choice:
        """Draws as the requests ask. The positions' random numbers are numbered from `first`."""
        if not self.steerable:
            return likeliest()
        temperature, top_p = slots.settings[:2]

        def keys(key: Key[Array, ""], first: Int[Array, ""]) -> Key[Array, "positions"]:
            numbered = functools.partial(jax.random.fold_in, jax.random.fold_in(key, 0))
            return jax.vmap(numbered)(first + jnp.arange(hidden.shape[1]))

        def drawn() -> Choice:
            own = jax.vmap(keys)(slots.key, first)
            readout, permitted = self._readout(params), self._permitted(allowed)
            return draw(readout, hidden, temperature * slots.active, top_p, own, permitted)

        needed = (temperature > 0) | _is_limited(allowed, hidden.shape[:2]).any(1)
        return jax.lax.cond((needed & slots.active).any(), drawn, likeliest)

    def _readout(self, params: Params) -> Readout:
        readout = self.backbone.readout(params)
        if self.answer_tokens and not self.backbone.layout:
            return readout.only(self.answer_tokens)
        return readout

    def _noise(self, key: Key[Array, ""]) -> Int[Array, "canvas"]:
        return self.noise.sample(key, (self.canvas_size,), self.backbone)


def _next_opening(settings: Settings, key: Seeds) -> Opening:
    """Only a layout reads the prompt, and it has no second canvas."""
    return Opening(jnp.zeros((len(key), 0), jnp.int32), key, settings, None)


def live_cache(slots: Slots) -> Cache:
    return slots.cache._replace(length=jnp.where(slots.active, slots.cache.length, IDLE))


def allowed_by(orders: Orders) -> Allowed | None:
    return orders.guidance.allowed if orders.guidance else None


def _is_limited(allowed: Allowed | None, shape: tuple[int, ...]) -> Bool[Array, "slots positions"]:
    return jnp.zeros(shape, bool) if allowed is None else (allowed != jnp.uint32(EVERY)).any(-1)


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
