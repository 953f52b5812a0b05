"""Decides how wide a speculative pass is, so that drafting never costs more time than it saves.

A pass reads the weights once, and then computes on each of its tokens. Its time is taken to be
proportional to `ridge + tokens`, where the two costs are equal at `ridge` tokens. Nothing here
reads a clock, so every process decides alike, and so does a repeated run.
"""

from ..chips import Kind

_CPU_RIDGE, _ACCELERATOR_RIDGE = 32, 128
_NARROWEST = 4  # Fewer positions leave no room for a draft and the masks that make the next.
_RESERVE = 32  # The most passes that earlier gains can pay for.
_TRIAL = 4  # A new trial begins with a credit of so many passes.
_EXPLORING = 0.02  # The share of the time that failed trials may take.


def _ridge(kind: Kind) -> int:
    return _CPU_RIDGE if kind is Kind.CPU else _ACCELERATOR_RIDGE


def pass_time(tokens: int, kind: Kind) -> float:
    """A CPU multiplies by a single token with another kernel, which is nearly twice as fast."""
    return (_ridge(kind) + tokens) / (1.8 if tokens == 1 and kind is Kind.CPU else 1)


def span_for(slots: int, positions: int, kind: Kind) -> int:
    """Returns how many of its `positions` each slot gets in a pass. 1 leaves no room to draft."""
    room = 2 * _ridge(kind) // slots
    return min(room, positions) if room >= _NARROWEST else 1


class Drafting:
    """Keeps account of what drafts have gained at one width of the batch, counted in plain passes.

    A plain pass gives each slot one token. When the credit is spent, passes are plain until they
    have saved up for another trial.

    Attributes:
      is_on: whether the next passes should draft.
    """

    def __init__(self, slots: int, span: int, kind: Kind) -> None:
        self._cost = pass_time(slots * span, kind) / pass_time(slots, kind)
        self._credit, self.is_on = _RESERVE / 2, True

    @property
    def passes(self) -> int:
        """How many passes may run before the next `add`."""
        if self.is_on:
            return max(2, int(self._credit / max(self._cost - 1, 1 / _RESERVE)))
        return 1 + int((_TRIAL - self._credit) / _EXPLORING)

    def add(self, passes: int, tokens: float) -> None:
        """Takes note of some passes, in which a running slot gained so many tokens on average."""
        if self.is_on:
            self._credit = min(self._credit + tokens - passes * self._cost, _RESERVE)
            self.is_on = self._credit >= 0
        else:
            self._credit += _EXPLORING * passes
            self.is_on = self._credit >= _TRIAL
