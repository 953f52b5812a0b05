"""Metrics for free text."""

import dataclasses
from collections.abc import Sequence

from ..data.task import Examples
from .scores import Scorer, Scores, rate_with_interval


@dataclasses.dataclass(frozen=True)
class TextScorer(Scorer):
    """Exact match, ignoring white space at either end, and `sacrebleu`'s corpus BLEU (0 to 100)."""

    def score(self, examples: Examples, texts: Sequence[str]) -> Scores:
        import sacrebleu

        rows = [
            {"prompt": p, "response": r, "prediction": text, "correct": text.strip() == r.strip()}
            for p, r, text in zip(examples.inputs, examples.answers, texts, strict=True)
        ]
        metrics = rate_with_interval("exact_match", [bool(row["correct"]) for row in rows])
        bleu = sacrebleu.corpus_bleu(list(texts), [list(examples.answers)], force=True).score
        return Scores(metrics | {"bleu": bleu, "text_count": len(rows)}, rows)
