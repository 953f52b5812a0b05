"""Single answers: all the wrong ones that the page has room for, and one pass by pass."""

import collections
import dataclasses
import functools
import math
from collections.abc import Callable, Iterable
from typing import Any

from ...scorers.scores import printable
from ..charts import NEUTRAL, Axis, Chart, Point, Series
from ..runs import Evaluation, clues_of
from ..sets import Group
from .curves import over_time


@dataclasses.dataclass(frozen=True)
class Answer:
    """`number` is its line in the file of predictions. A field of None is one that is missing."""

    number: int
    facts: str
    fields: dict[str, str | None]


@dataclasses.dataclass
class Listing:
    """An evaluation's wrong answers. `drawn` has the first of them, as HTML."""

    evaluation: Evaluation
    drawn: list[str] = dataclasses.field(default_factory=list)

    @functools.cached_property
    def wrong(self) -> list[int]:
        return [i for i, row in enumerate(self.evaluation.rows) if not row["correct"]]


def fill(listings: Iterable[Listing], draw: Callable[[Answer], str], room: int) -> None:
    """They take turns to add an answer, so that a long one leaves room for the others."""
    waiting = collections.deque(each for each in listings if each.wrong)
    while waiting:
        listing = waiting.popleft()
        html = draw(answer(listing.evaluation, listing.wrong[len(listing.drawn)]))
        if (size := len(html.encode())) <= room:
            room -= size
            listing.drawn.append(html)
            if len(listing.drawn) < len(listing.wrong):
                waiting.append(listing)


def answer(evaluation: Evaluation, index: int) -> Answer:
    row = dict(evaluation.rows[index])
    facts = [f"{row['steps']:,} pass{'es' * (row['steps'] != 1)}"]
    if row.pop("finish_reason", None) == "length":
        facts.append("cut at the length limit")
    example = evaluation.examples[index] if evaluation.examples else ()
    fields: dict[str, Any] = {}
    if evaluation.is_sudoku:
        facts.insert(0, f"{clues_of(row)} clues")
        fields = {"Puzzle": row.pop("puzzle"), "Reference": row.pop("solution")}
        row.pop("valid", None)
    elif example:
        fields = {"Prompt": example[0], "Reference": example[1]}
    fields["Prediction"] = row.pop("prediction", None)
    if example[2:]:
        fields["Other references"] = list(example[2:])
    # The rest keep the scorer's names, unless they only repeat the example.
    for key, value in row.items():
        repeats = key not in ("majority", "thought", "final_answer") and value in example[:2]
        if key not in ("correct", "steps") and value is not None and not repeats:
            fields[key] = value
    texts = {title: None if value is None else _text(value) for title, value in fields.items()}
    return Answer(index + 1, ", ".join(facts), texts)


def _text(value: object) -> str:
    """Escapes the characters that a browser would hide, or obey."""
    text = "\n".join(map(str, value)) if isinstance(value, list) else str(value)
    return "\n".join(map(printable, text.split("\n"))).encode(errors="backslashreplace").decode()


@dataclasses.dataclass(frozen=True)
class Trace:
    """One answer's passes. If its canvases are Sudoku grids, `side` is their size."""

    evaluation: Evaluation
    answer: Answer
    correct: bool
    passes: list[dict[str, Any]]
    side: int | None
    charts: list[Chart]


def trace_of(group: Group) -> Trace | None:
    """A result has the trace of its first evaluator."""
    traced = [
        each
        for each in group.evaluations
        if each.name == next(iter(each.result.sampled))
        and each.result.details["trace"].get("row", math.inf) < len(each.rows)
    ]
    if not traced:
        return None
    evaluation = traced[0]
    trace = evaluation.result.details["trace"]
    row = evaluation.rows[trace["row"]]
    passes = list(map(_pass, trace["steps"]))
    cells = len(passes[0]["positions"])
    is_grid = evaluation.is_sudoku and cells == len(row["puzzle"])
    return Trace(
        evaluation=evaluation,
        answer=answer(evaluation, trace["row"]),
        correct=row["correct"],
        passes=passes,
        side=math.isqrt(cells) if is_grid else None,
        charts=_course(trace["course"], evaluation.run.colour),
    )


def _pass(step: dict[str, Any]) -> dict[str, Any]:
    positions = zip(map(_text, step["tokens"]), step["states"], step["confidence"], strict=True)
    return {"number": step["step"], "text": _text(step["text"]), "positions": list(positions)}


def _course(course: Iterable[dict[str, Any]], colour: str) -> list[Chart]:
    def draw(title: str, y: Axis, names: list[str], caption: str) -> list[Chart]:
        lines = [
            Series(name, own, [Point(x["step"], x[name]) for x in course if x[name] is not None])
            for name, own in zip(names, (colour, *NEUTRAL), strict=False)
        ]
        return over_time(title, Axis("Pass"), y, lines, caption)

    return [
        *draw("Tokens in each pass", Axis("Tokens"), ["masked", "revealed", "changed"], ""),
        *draw(
            "How sure it was",
            Axis("Probability", percent=True),
            ["confidence", "doubt"],
            "Confidence is the mean over masked and new tokens. Doubt, if the model has it, is its "
            "own estimate that the canvas holds a wrong token.",
        ),
    ]
