"""What is scored, and what comes back."""

from typing import Any, NamedTuple, Self

import numpy as np

from ...common.shapes import Float, Int

EXACT, BOUND = KINDS = "exact", "bound"


class Span(NamedTuple):
    """A context, followed by the continuation to score."""

    tokens: Int[np.ndarray, "length"]
    given: int  # The context's length, which is at least 1.

    @property
    def targets(self) -> Int[np.ndarray, "targets"]:
        return self.tokens[self.given :]


class TokenScores(NamedTuple):
    """Each target's log-probability, and the likeliest tokens in its place, the best first."""

    log_probs: Float[Any, "targets"]
    top_tokens: Int[Any, "targets ranks"]
    top_log_probs: Float[Any, "targets ranks"]

    @property
    def is_likeliest(self) -> Any:
        return self.log_probs >= self.top_log_probs[:, 0]

    def take(self, rows: Any) -> "TokenScores":
        return TokenScores(*(field[rows] for field in self))


class LogLikelihood(float):
    """A continuation's log-likelihood in nats. It is a `float` that says how it was found.

    Attributes:
      kind: "exact" is the encoder's figure, from left to right. "bound" estimates a lower bound on
        the denoiser's.
      standard_error: that of the estimate. It is 0 if nothing was left to chance.
      tokens: how many tokens were scored.
      is_greedy: whether greedy decoding from left to right would write the continuation.
    """

    kind: str
    standard_error: float
    tokens: int
    is_greedy: bool

    def __new__(
        cls,
        nats: float,
        kind: str = EXACT,
        standard_error: float = 0.0,
        tokens: int = 0,
        is_greedy: bool = True,
    ) -> Self:
        made = super().__new__(cls, nats)
        made.kind, made.standard_error = kind, standard_error
        made.tokens, made.is_greedy = tokens, is_greedy
        return made

    def __repr__(self) -> str:
        error = f", standard_error={self.standard_error:.2g}" if self.kind == BOUND else ""
        return f"LogLikelihood({float(self):.6g}, kind={self.kind!r}{error})"

    def __str__(self) -> str:
        """Gives the plain number, which is what `csv` and `print` write."""
        return str(float(self))
