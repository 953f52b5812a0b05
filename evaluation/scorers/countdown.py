"""Countdown's metrics."""

import dataclasses
from collections.abc import Sequence
from typing import Any

from ...data.countdown import checker
from ...data.countdown.problem import Problem
from ...data.examples import Examples
from .scores import Scorer, Scores, rate_with_interval


@dataclasses.dataclass(frozen=True)
class CountdownScorer(Scorer):
    """Accepts any answer whose arithmetic solves the problem. A wrong row records its `fault`."""

    def score(self, examples: Examples, texts: Sequence[str]) -> Scores:
        problems = list(map(Problem.parse, examples.inputs))
        faults = list(map(checker.fault, problems, texts))
        correct, sizes = [fault is None for fault in faults], [len(p.numbers) for p in problems]
        metrics = rate_with_interval("accuracy", correct) | {"count": len(correct)}
        for size in sorted(set(sizes)):
            hits = [hit for hit, own in zip(correct, sizes, strict=True) if own == size]
            metrics |= rate_with_interval(f"accuracy_{size}_numbers", hits)
            metrics[f"count_{size}_numbers"] = len(hits)
        rows = [
            {"prompt": prompt, "response": answer, "prediction": text}
            | {"correct": fault is None, "fault": fault}
            for prompt, answer, text, fault in zip(
                examples.inputs, examples.answers, texts, faults, strict=True
            )
        ]
        return Scores(metrics, rows)

    def show(self, row: dict[str, Any]) -> str:
        verdict = f"    NOT SOLVED: {row['fault']}" if row["fault"] else ""
        return super().show({"prediction": row["prediction"] + verdict})
