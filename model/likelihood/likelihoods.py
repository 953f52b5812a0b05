"""Which likelihoods a model has, and the calls that compute them."""

import functools
from collections.abc import Callable, Iterator, Sequence

import jax
import numpy as np

from ...common.errors import UserError
from ...common.limits import MAX_INPUT_TOKENS
from ...common.phases import Phase
from ...common.ranges import Count, Integer, check_value
from ..backbone import Backbone, Params, abilities_of
from ..noise import Noise
from ..sharding import Mesh
from . import bound, exact
from .passes import Passes
from .spans import BOUND, EXACT, KINDS, LogLikelihood, Span, TokenScores

DRAWS = 128  # For each canvas, as in LLaDA's evaluation.


class Likelihoods:
    """Scores spans of tokens. A span's figure does not depend on the others.

    Args:
      weights: returns them. It is called after the first request has been checked.
      trained_encoder: whether the encoder has learnt to predict the next token.
    """

    def __init__(
        self,
        backbone: Backbone,
        weights: Callable[[], Params],
        *,
        noise: Noise,
        canvas_size: int,
        trained_encoder: bool = True,
        mesh: Mesh | None = None,
    ) -> None:
        self._backbone, self._weights, self._mesh = backbone, weights, mesh or Mesh()
        self._noise, self._canvas_size = noise, canvas_size
        self._trained_encoder = trained_encoder and abilities_of(backbone).is_causal

    @property
    def longest(self) -> int:
        """The most tokens that a context and its continuation may have together."""
        learned = abilities_of(self._backbone).positions
        return min(learned.context, MAX_INPUT_TOKENS) if learned else MAX_INPUT_TOKENS

    @property
    def kinds(self) -> list[str]:
        """Those that the model has, unless it has a layout."""
        has = {EXACT: self._trained_encoder, BOUND: self._noise.visible}
        return [kind for kind in KINDS if has[kind]]

    def kind(self, wanted: str | None = None, draws: int = DRAWS) -> str:
        """Refuses a kind that the model lacks. The default is the exact one, if it has that."""
        if wanted not in (None, *KINDS):
            raise UserError(f"A likelihood is {' or '.join(map(repr, KINDS))}, not {wanted!r}.")
        check_value("draws", draws, Count)
        if draws % 2:
            raise UserError(
                f"draws must be even, since pairs give the standard error: not {draws}."
            )
        if self._backbone.layout:
            raise UserError("A model with a layout gives no likelihood of a text.")
        kind = wanted or (EXACT if self._trained_encoder else BOUND)
        if kind == EXACT and not abilities_of(self._backbone).is_causal:
            raise UserError(
                f"A {type(self._backbone).__name__} model has no causal encoder, and so no exact "
                "likelihood or log-probability for each token. It has only the bound."
            )
        if kind == EXACT and not self._trained_encoder:
            raise UserError(
                "This model's encoder was not trained to predict tokens, so it has no exact "
                "likelihood."
            )
        if kind == BOUND and not self._noise.visible:
            raise UserError(
                f"The bound holds for masking noise, and this model has "
                f"{type(self._noise).__name__}."
            )
        return kind

    def of(
        self,
        spans: Sequence[Span],
        kind: str | None = None,
        *,
        draws: int = DRAWS,
        seed: int = 0,
        greedy: bool = True,
    ) -> list[LogLikelihood]:
        """Returns each continuation's log-likelihood.

        Args:
          draws: the most noisy copies of each canvas that a bound takes.
          greedy: if False, a bound saves a pass for each token, and has no `is_greedy`.
        """
        kind = self.kind(kind, draws)
        check_value("seed", seed, Integer)
        # A shifted denoiser predicts a canvas of one token just as its encoder does.
        is_causal = self._canvas_size == 1 and abilities_of(self._backbone).joint_passes

        def scored(some: list[Span]) -> Iterator[tuple[int, LogLikelihood]]:
            if kind == BOUND and not is_causal:
                mask = int(self._noise.sample(jax.random.key(0), (), self._backbone))
                options = {"draws": draws, "seed": seed, "greedy": greedy}
                yield from bound.bounds(self._passes, some, self._canvas_size, mask, **options)
                return
            for index, each in exact.token_scores(self._passes, some, 1):
                nats, is_greedy = each.log_probs.sum(dtype=float), bool(each.is_likeliest.all())
                yield index, LogLikelihood(nats, kind, 0.0, len(each.log_probs), is_greedy)

        return _in_order(spans, scored, LogLikelihood(0.0, kind))

    def of_tokens(self, spans: Sequence[Span], ranks: int) -> list[TokenScores]:
        """Returns the encoder's figure for each token, with its `ranks` likeliest alternatives."""
        self.kind(EXACT)
        empty = TokenScores(np.zeros(0), np.zeros((0, ranks), int), np.zeros((0, ranks)))
        return _in_order(spans, lambda some: exact.token_scores(self._passes, some, ranks), empty)

    @functools.cached_property
    def _passes(self) -> Passes:
        return Passes(self._backbone, self._weights(), self._mesh)


def _in_order[T](
    spans: Sequence[Span], score: Callable[[list[Span]], Iterator[tuple[int, T]]], empty: T
) -> list[T]:
    """Gives `score` the spans that have targets. The others get `empty`."""
    places, found = [i for i, span in enumerate(spans) if len(span.targets)], [empty] * len(spans)
    if places:
        with Phase("scoring", len(places), "texts") as phase:
            for index, result in phase.each(score([spans[i] for i in places])):
                found[places[index]] = result
    return found
