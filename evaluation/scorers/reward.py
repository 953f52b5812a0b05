"""Rewards, for reinforcement learning and for scoring what it has learnt."""

import dataclasses
import functools
import inspect
import json
import math
import numbers
import pkgutil
import traceback
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import numpy as np

from ...common.errors import UserError, first_line
from ...common.plugins import look_in_current_folder
from ...data.conversations import transcript
from ...data.examples import Examples
from ...data.importing.formats.rows import column_key
from ...data.task import Task
from ...data.thoughts import split_thought
from .final_answers import marks_final_answer, same_final_answer
from .scores import Scorer, Scores, Unfinished, printable, rate_with_interval

CHECKER, FINAL_ANSWER, OFF = BUILT_IN = "checker", "final_answer", "none"
_SHOWN = 500  # Characters of a prompt or an answer, in an error.


class RewardError(UserError):
    """A reward has raised, or has returned something else than a finite number."""


def is_off(name: str | None) -> bool:
    return name in (OFF, "None", None)


def is_users(name: str | None) -> bool:
    """Whether a reward's name is that of a user's function."""
    return name not in BUILT_IN and not is_off(name)


@dataclasses.dataclass(frozen=True)
class Reward:
    """Gives each answer a number.

    Attributes:
      name: "checker", "final_answer", "none", or `MODULE:FUNCTION`. That function is called as
        `function(prompt, answer, row)`.
    """

    name: str | None
    task: Task

    def __call__(
        self, examples: Examples, texts: Sequence[str], group: int = 1
    ) -> list[float | None]:
        """`texts` has `group` answers for each example. An unfinished one gets None."""
        references = examples.references()
        return [
            None
            if isinstance(text, Unfinished)
            else self._checked(examples, i // group, text, references[i // group])
            for i, text in enumerate(texts)
        ]

    def check(self, examples: Examples) -> None:
        """Refuses a reward that cannot be found, or that lacks what it compares answers with."""
        if is_users(self.name):
            self._function  # noqa: B018
        elif self.name == FINAL_ANSWER or (self.name == CHECKER and self.task.needs_references):
            for i in (i for i, answer in enumerate(examples.answers) if not answer.strip()):
                raise UserError(
                    f"The reward {self.name} compares with a reference, and {examples.where(i)} "
                    "has none. Give data with answers, or --cfg.aux.reward=MODULE:FUNCTION."
                )

    @functools.cached_property
    def _function(self) -> Callable[[str, str, dict[str, Any]], Any]:
        look_in_current_folder()
        try:
            function = pkgutil.resolve_name(str(self.name))
            inspect.signature(function).bind("prompt", "answer", "row")
        except Exception as error:  # Importing runs the user's module.
            raise UserError(
                f"The reward {self.name} is not {', '.join(BUILT_IN)} or a MODULE:FUNCTION of the "
                f"prompt, the answer and the row ({first_line(error)})."
            ) from None
        return function

    def _checked(self, examples: Examples, i: int, text: str, references: Sequence[str]) -> float:
        try:
            value = self._value(examples, i, text, references)
            if isinstance(value, numbers.Real | np.bool_) or getattr(value, "shape", None) == ():
                value = float(value)
            if isinstance(value, float) and math.isfinite(value):
                return value
            fault = f"returned {value!r:.80}, which is no finite number"
        except (Exception, SystemExit) as error:
            frame = traceback.extract_tb(error.__traceback__)[-1]
            where = f"{frame.filename}, line {frame.lineno}"
            fault = f"raised {type(error).__name__}: {first_line(error)} ({where})"
        raise RewardError(
            f"The reward {self.name} {fault}.\n  Example: {examples.where(i)}\n"
            f"  Prompt: {_shown(examples.inputs[i])}\n  Answer: {_shown(text)}"
        )

    def _value(self, examples: Examples, i: int, text: str, references: Sequence[str]) -> Any:
        prompt = examples.inputs[i]
        if is_users(self.name):
            row = dict(zip(self.task.features, (prompt, examples.answers[i]), strict=True))
            whole = examples.rows[i] if examples.rows else ""
            return self._function(prompt, text, _Row(json.loads(whole) if whole else row))
        if is_off(self.name):
            return 0
        return any(self._matches(prompt, text, split_thought(x).answer) for x in references)

    def _matches(self, prompt: str, text: str, reference: str) -> bool:
        """As in `TextScorer`, a worked solution is matched by the final answer that it marks."""
        is_plain = type(self.task).is_correct is Task.is_correct
        if self.name == FINAL_ANSWER or (is_plain and marks_final_answer(reference)):
            return text.strip() == reference.strip() or same_final_answer(text, reference)
        return self.task.is_correct(prompt, text, reference)


class _Row(dict[str, Any]):
    """Readers normalise the names of columns. This finds them by the file's spelling too."""

    def __missing__(self, name: str) -> Any:
        if (key := column_key(str(name))) not in self:
            raise KeyError(f"{name}; the row has {', '.join(self)}")
        return self[key]

    def get(self, name: str, default: Any = None) -> Any:
        return self[name] if column_key(str(name)) in self else super().get(name, default)


def _shown(text: str) -> str:
    return printable(text[:_SHOWN]) + ("…" if len(text) > _SHOWN else "")


def earned(rewards: Sequence[float | None]) -> list[float]:
    """An unfinished answer earns 0. If others earn less, it gets the least of theirs."""
    least = min([0.0, *(each for each in rewards if each is not None)])
    return [least if each is None else each for each in rewards]


@dataclasses.dataclass(frozen=True)
class RewardScorer(Scorer):
    """Reports the mean of a `Reward`, and the share of answers that earn at least 1."""

    keeps_text: ClassVar[bool] = True
    reward: str
    task: Task = dataclasses.field(default_factory=Task)

    def score(self, examples: Examples, texts: Sequence[str]) -> Scores:
        rewards = np.array(earned(Reward(self.reward, self.task)(examples, texts)))
        mean, error = float(rewards.mean()), 1.96 * float(rewards.std()) / math.sqrt(len(rewards))
        metrics = {"reward": mean, "reward_low": mean - error, "reward_high": mean + error}
        if np.isin(rewards, (0, 1)).all():
            metrics = rate_with_interval("reward", rewards > 0)
        rows = [
            {"prompt": transcript(examples.turns(i)), "prediction": str(text)}
            | {"reward": reward, "correct": reward >= 1}
            for i, (text, reward) in enumerate(zip(texts, rewards.tolist(), strict=True))
        ]
        metrics |= rate_with_interval("accuracy", rewards >= 1)
        return Scores(metrics | {"count": len(rows)}, rows)
