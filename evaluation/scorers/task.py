"""A scorer that calls `Task.is_correct`, so that a new task needs no scorer of its own."""

import dataclasses
from collections.abc import Sequence
from typing import Any, ClassVar

from ...data.examples import Examples
from ...data.task import Task
from .scores import Scorer, Scores, rate_with_interval


@dataclasses.dataclass(frozen=True)
class TaskScorer(Scorer):
    """Reports the share of answers that `task.is_correct` accepts for at least one reference."""

    keeps_text: ClassVar[bool] = True
    task: Task

    def score(self, examples: Examples, texts: Sequence[str]) -> Scores:
        rows: list[dict[str, Any]] = []
        columns = examples.inputs, examples.answers, examples.references(), texts
        for prompt, answer, references, text in zip(*columns, strict=True):
            correct = any(self.task.is_correct(prompt, text, each) for each in references)
            example = dict(zip(self.task.features, (prompt, answer), strict=True))
            rows.append(example | {"prediction": text, "correct": correct})
        accuracy = rate_with_interval("accuracy", [row["correct"] for row in rows])
        return Scores(accuracy | {"count": len(rows)}, rows)
