"""Formats the denoising passes of one answer, as plain data or as lines for a terminal."""

import collections
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from ..data.batching.tokenized import TokenizedDataset
from ..model.engine.trace import Pass
from .scorers.scores import printable

LEGEND = "· masked, [revealed], {changed}, ○ masked again"
_MARKS = {"masked": "·", "remasked": "○", "revealed": "[{}]", "changed": "{{{}}}"}
_SHOWN = 12

type Step = dict[str, Any]


def as_data(passes: Iterable[Pass], ds: TokenizedDataset) -> list[Step]:
    tokenizer, replies = ds.loaded_tokenizer, ds.admission.replies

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


def some_of(steps: Sequence[Step]) -> list[Step]:
    """Returns up to `_SHOWN` steps, evenly spaced from the first to the last."""
    return [steps[i] for i in np.unique(np.linspace(0, len(steps) - 1, _SHOWN).round().astype(int))]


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
