"""A scorer that calls `Task.is_correct`, so that a new task needs no scorer of its own."""

import dataclasses
from collections.abc import Sequence

from ...data.examples import Examples
from ...data.task import Task
from .scores import Scorer, Scores, rate_with_interval


@dataclasses.dataclass(frozen=True)
class TaskScorer(Scorer):
    """Reports the share of answers that `task.is_correct` accepts for at least one reference."""

    task: Task

    def score(self, examples: Examples, texts: Sequence[str]) -> Scores:
        pairs = list(zip(examples.inputs, examples.answers, strict=True))
        correct = [
            any(self.task.is_correct(prompt, text, reference) for reference in references)
            for (prompt, _), text, references in zip(
                pairs, texts, examples.references(), strict=True
            )
        ]
        rows = [
            dict(zip(self.task.features, pair, strict=True)) | {"prediction": text, "correct": ok}
            for pair, text, ok in zip(pairs, texts, correct, strict=True)
        ]
        return Scores(rate_with_interval("accuracy", correct) | {"count": len(rows)}, rows)
