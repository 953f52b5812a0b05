"""Formats the denoising passes of one answer, as plain data or as lines for a terminal."""

import collections
import functools
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from ..data.batching.tokenized import TokenizedDataset
from ..model.engine.trace import Pass
from .scorers.scores import printable

LEGEND = "· masked, [revealed], {changed}, ○ masked again"
_MARKS = {"masked": "·", "remasked": "○", "revealed": "[{}]", "changed": "{{{}}}"}

type Step = dict[str, Any]


def as_data(passes: Iterable[Pass], ds: TokenizedDataset) -> list[Step]:
    tokenizer, replies = ds.loaded_tokenizer, ds.admission.replies

    @functools.cache
    def spell(token: int) -> str:
        """Names any token, even a control token or an id beyond the tokenizer's vocabulary."""
        pieces = tokenizer.pieces
        return (tokenizer.decode([token]) or pieces[token]) if token < len(pieces) else f"<{token}>"

    return [
        {
            "step": each.step,
            "canvas": each.canvas,
            "text": replies.decode(each.answer).answer,
            "tokens": list(map(spell, each.tokens.tolist())),
            "states": each.states,
            "confidence": [
                None if math.isnan(p) else round(p, 4) for p in each.confidence.tolist()
            ],
            "doubt": each.doubt,
        }
        for each in passes
    ]


def instructive(rows: Sequence[dict[str, Any]]) -> list[int]:
    """Picks a right answer that took more passes than most, and a typical wrong one."""
    by_effort = sorted(range(len(rows)), key=lambda index: rows[index]["steps"])
    right = [index for index in by_effort if rows[index]["correct"]]
    wrong = [index for index in by_effort if not rows[index]["correct"]]
    return right[len(right) * 9 // 10 :][:1] + wrong[len(wrong) // 2 :][:1]


def stored(steps: Sequence[Step]) -> dict[str, Any]:
    """Returns a trace in a form whose size grows only with what the passes change.

    A pass has the `size` of the answer so far, with its earlier canvases. Its `changes` list each
    position that differs from the pass before, as `[place, token, state, confidence]`.
    """
    passes, canvas = [], 0
    committed: list[tuple] = []
    before: list[tuple] = []
    for step in steps:
        if step["canvas"] != canvas:
            committed, canvas = [(token, "kept", None) for token, _, _ in before], step["canvas"]
        sure = (None if p is None else round(p, 2) for p in step["confidence"])
        after = [*committed, *zip(step["tokens"], step["states"], sure, strict=True)]
        changes = [[i, *x] for i, x in enumerate(after) if i >= len(before) or x != before[i]]
        passes.append({"step": step["step"], "size": len(after), "changes": changes})
        before = after
    return {"course": list(map(summary, steps)), "passes": passes}


def summary(step: Step) -> dict[str, Any]:
    """Counts positions by state, and averages the confidence of masked and new tokens."""
    counts = collections.Counter[str](step["states"])
    sure = [
        p
        for p, state in zip(step["confidence"], step["states"], strict=True)
        if p is not None and state not in ("given", "kept")
    ]
    return {
        "step": step["step"],
        "masked": counts["masked"] + counts["remasked"],
        "revealed": counts["revealed"],
        "changed": counts["changed"],
        "confidence": round(float(np.mean(sure)), 4) if sure else None,
        "doubt": step["doubt"],
    }


def lines(steps: Sequence[Step]) -> Iterator[str]:
    """Yields two lines per pass: its statistics, and its canvas with new tokens' confidence."""
    for step in steps:
        figures = summary(step)
        words = [f"{figures[name]} {name}" for name in ("masked", "revealed", "changed")]
        words += [
            f"{n} {figures[n]:.0%}" for n in ("confidence", "doubt") if figures[n] is not None
        ]
        canvas = f" (canvas {step['canvas'] + 1})" if steps[-1]["canvas"] else ""
        yield f"pass {step['step']}{canvas}: {', '.join(words)}"
        yield "  " + " ".join(map(_marked, step["tokens"], step["states"], step["confidence"]))


def _marked(token: str, state: str, confidence: float | None) -> str:
    text = printable(token).replace(" ", "␣")
    if state in _MARKS and confidence is not None:
        text += f" {confidence:.0%}"
    return _MARKS.get(state, "{}").format(text)
