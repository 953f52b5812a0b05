"""How likely a model finds a text: exactly by its encoder, or as a bound by its denoiser."""

from .likelihoods import DRAWS, Likelihoods
from .spans import LogLikelihood, Span, TokenScores

__all__ = ["DRAWS", "Likelihoods", "LogLikelihood", "Span", "TokenScores"]
