"""Single answers: all that the page has room for, and a few pass by pass."""

import collections
import dataclasses
import functools
import json
import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from ...scorers.scores import printable
from ..axes import Axis
from ..charts import NEUTRAL, Chart, Point, Series
from ..runs import Evaluation, Run, clues_of
from ..sets import ExampleSet
from .curves import over_time

STATES = ("given", "masked", "revealed", "changed", "remasked", "kept")


@dataclasses.dataclass(frozen=True)
class Answer:
    """`number` is its line in the file of predictions. A field of None is one that is missing."""

    number: int
    facts: str
    fields: dict[str, str | None]


@dataclasses.dataclass
class Listing:
    """An evaluation's right or wrong answers. `drawn` has the first of them, as HTML."""

    evaluation: Evaluation
    correct: bool
    drawn: list[str] = dataclasses.field(default_factory=list)

    @functools.cached_property
    def rows(self) -> list[int]:
        every = enumerate(self.evaluation.rows)
        return [index for index, row in every if bool(row["correct"]) == self.correct]


def listings(examples: ExampleSet, *, correct: bool) -> list[Listing]:
    """A solved Sudoku shows nothing that its reference does not, so it is not listed."""
    found = [Listing(each, correct) for own in examples.evaluations for each in own.members]
    return [x for x in found if x.rows and not x.evaluation.is_sudoku] if correct else found


def fill(listings: Iterable[Listing], draw: Callable[[Answer], str], room: int) -> int:
    """They take turns to add an answer, so that a long one leaves room for the others.

    Returns the bytes that they took.
    """
    waiting, used = collections.deque(each for each in listings if each.rows), 0
    while waiting:
        listing = waiting.popleft()
        html = draw(answer(listing.evaluation, listing.rows[len(listing.drawn)]))
        if used + (size := len(html.encode())) <= room:
            used += size
            listing.drawn.append(html)
            if len(listing.drawn) < len(listing.rows):
                waiting.append(listing)
    return used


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


def attempts(run: Run) -> list[Answer]:
    """Returns the samples of a run's reinforcement learning. Their numbers are steps."""

    def fields(row: dict[str, Any]) -> Iterator[tuple[str, str]]:
        yield "Prompt", _text(row["prompt"])
        for rank, each in zip(("Best", "Worst"), row["attempts"], strict=True):
            cut = "" if each["finished"] else ", unfinished"
            yield f"{rank}: reward {each['reward']:g}{cut}", _text(each["answer"])

    return [Answer(row["step"], "", dict(fields(row))) for row in run.attempts]


def _text(value: object) -> str:
    """Escapes the characters that a browser would hide, or obey."""
    text = "\n".join(map(str, value)) if isinstance(value, list) else str(value)
    return "\n".join(map(printable, text.split("\n"))).encode(errors="backslashreplace").decode()


@dataclasses.dataclass
class Trace:
    """One answer's passes.

    Attributes:
      passes: for the page's script. It is emptied if the page has no room for it.
      side: the size of its canvas, if that is a Sudoku grid.
    """

    evaluation: Evaluation
    answer: Answer
    correct: bool
    passes: list[list[Any]]
    side: int | None
    charts: list[Chart]


def traces(examples: ExampleSet) -> Iterator[Trace]:
    """Yields a right and a wrong answer of each model, from the first seed that has one."""
    for model in examples.models:
        found: dict[bool, Trace] = {}
        for each in (each for own in model.current for each in own.members):
            # A result has the traces of its first evaluator only.
            if len(found) < 2 and each.name == next(iter(each.result.sampled)):
                for stored in (x for x in each.result.traces() if x["row"] < len(each.rows)):
                    if (correct := bool(each.rows[stored["row"]]["correct"])) not in found:
                        found[correct] = _trace(each, stored)
        yield from found.values()


def fit(traces: Iterable[Trace], room: int) -> None:
    for each in traces:
        if (size := len(json.dumps(each.passes, separators=(",", ":")))) <= room:
            room -= size
        else:
            each.passes = []


def _trace(evaluation: Evaluation, stored: dict[str, Any]) -> Trace:
    def packed(each: dict[str, Any]) -> list[Any]:
        """Gives `[number, size, place, token, state, per cent, place, ...]`, which is compact."""
        changes = (
            (place, spell(token), STATES.index(state), None if sure is None else round(100 * sure))
            for place, token, state, sure in each["changes"]
        )
        return [each["step"], each["size"], *(x for change in changes for x in change)]

    row, spell = evaluation.rows[stored["row"]], functools.cache(_text)
    sizes = {each["size"] for each in stored["passes"]}
    is_grid = evaluation.is_sudoku and sizes == {len(row["puzzle"])}
    return Trace(
        evaluation=evaluation,
        answer=answer(evaluation, stored["row"]),
        correct=row["correct"],
        passes=list(map(packed, stored["passes"])),
        side=math.isqrt(len(row["puzzle"])) if is_grid else None,
        charts=_course(stored["course"], evaluation.run.colour),
    )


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
