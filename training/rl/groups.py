"""Compares the attempts at each prompt: which to make likelier, and which to imitate."""

import dataclasses
from collections.abc import Sequence
from typing import Any, Self

import numpy as np

from ...common.shapes import Bool, Float, Int
from ...evaluation.scorers.reward import earned
from .attempts import Attempt
from .settings import Reinforcement

type ByAttempt = Float[np.ndarray, "prompts group"]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Groups:
    """What a step's attempts have earned.

    Attributes:
      surprisals, draws: the negative log-probability of each attempt's draws, and their number.
    """

    settings: Reinforcement
    rewards: ByAttempt
    finished: Bool[np.ndarray, "prompts group"]
    passes: Int[np.ndarray, "prompts group"]
    tokens: Int[np.ndarray, "prompts group"]
    surprisals: ByAttempt
    draws: Int[np.ndarray, "prompts group"]

    @classmethod
    def of(
        cls, attempts: Sequence[Attempt], rewards: Sequence[float | None], settings: Reinforcement
    ) -> Self:
        """A reward of None marks an unfinished attempt."""
        size, probs = settings.group, [x.draws.prob[x.draws.decisive] for x in attempts]
        fields: dict[str, Any] = {
            "rewards": [earned(rewards[i : i + size]) for i in range(0, len(rewards), size)],
            "finished": [each is not None for each in rewards],
            "passes": [each.completion.passes for each in attempts],
            "tokens": [len(each.completion.tokens) for each in attempts],
            "surprisals": [-np.log(each).sum() for each in probs],
            "draws": list(map(len, probs)),
        }
        return cls(settings=settings, **{k: np.reshape(x, (-1, size)) for k, x in fields.items()})

    @property
    def charged(self) -> ByAttempt:
        return self.rewards - self.settings.pass_cost * self.passes

    @property
    def entropy(self) -> float:
        """A draw's mean surprisal, which estimates it."""
        return float(self.surprisals.sum() / self.draws.sum())

    @property
    def advantages(self) -> ByAttempt:
        """Each attempt's return less the mean of the others'. Equal returns give exactly 0.

        It is not divided by the group's spread, which would weigh the prompts unequally.
        """
        returns, own = self.charged, self.settings
        if self.entropy < own.entropy_floor:
            returns = returns + own.entropy_bonus * self.surprisals * self.finished
        return (returns[..., None] - returns[:, None]).sum(-1) / (own.group - 1)

    @property
    def best(self) -> list[int | None]:
        """The index of each prompt's attempt to imitate. It must earn above 0, or above another."""
        worthy = self.finished & (self.rewards > np.minimum(self.rewards.min(1, keepdims=True), 0))
        firsts = np.arange(0, worthy.size, self.settings.group)
        places = firsts + np.where(worthy, self.charged, -np.inf).argmax(1)
        return [int(place) if worthy.flat[place] else None for place in places]

    @property
    def figures(self) -> dict[str, float]:
        figures = {
            "reward": self.rewards.mean(),
            "entropy": self.entropy,
            "answer_tokens": self.tokens.mean(),
            "passes": self.passes.mean(),
            "unfinished": 1 - self.finished.mean(),
            "groups_without_signal": (np.ptp(self.charged, 1) == 0).mean(),
        }
        return {f"metrics/{name}": float(value) for name, value in figures.items()}

    def extremes(self, texts: Sequence[str]) -> tuple[int, list[dict[str, object]]]:
        """Returns the prompt whose rewards differ most, with its best and its worst attempt."""
        row = int(np.ptp(self.rewards, 1).argmax())
        order = np.argsort(-self.rewards[row], stable=True) + row * self.settings.group
        shown = {"reward": self.rewards, "passes": self.passes, "finished": self.finished}
        return row, [
            {"answer": str(texts[i])} | {name: x.flat[i].item() for name, x in shown.items()}
            for i in order[[0, -1]]
        ]
