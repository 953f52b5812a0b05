"""Metrics for free text."""

import dataclasses
import re
from collections.abc import Callable, Hashable, Sequence
from typing import Any, ClassVar

import regex

from ...common.errors import UserError
from ...data.conversations import transcript
from ...data.examples import Examples
from ...data.thoughts import split_thought
from .final_answers import final_answer, marks_final_answer, same_final_answer
from .scores import Scorer, Scores, Unfinished, rate_with_interval

_RATES = _EXACT, _FINAL = "exact_match", "final_number_match"
_DIGIT = re.compile("[0-9]")
_HAN = r"\p{Han}\p{Hiragana}\p{Katakana}"  # In these scripts, each character counts as a word.
_WORD = regex.compile(rf"[{_HAN}]|[[\p{{L}}\p{{M}}\p{{N}}]--[{_HAN}]]+", regex.VERSION1)


@dataclasses.dataclass(frozen=True)
class TextScorer(Scorer):
    """Reports exact match, final-answer match, ROUGE-L, chrF and BLEU, against all references.

    Attributes:
      headline: the main metric, "exact_match" or "final_number_match". It decides `correct` too.
        By default it is the second if most references mark a final answer.
    """

    keeps_text: ClassVar[bool] = True
    headline: str | None = None

    def __post_init__(self) -> None:
        if self.headline not in (None, *_RATES):
            raise UserError(f"headline must be {' or '.join(_RATES)}, not {self.headline!r}.")

    def score(self, examples: Examples, texts: Sequence[str]) -> Scores:
        references = [
            tuple(split_thought(x).answer for x in each) for each in examples.references()
        ]
        pairs = list(zip(texts, references, strict=True))
        headline = self.headline or (_FINAL if _mostly(marks_final_answer, references) else _EXACT)
        hits = {_EXACT: [text.strip() in map(str.strip, each) for text, each in pairs]}
        if headline == _FINAL or _mostly(_DIGIT.search, references, share=0.9):
            hits[_FINAL] = [
                not isinstance(text, Unfinished)
                and (exact or any(same_final_answer(text, reference) for reference in each))
                for exact, (text, each) in zip(hits[_EXACT], pairs, strict=True)
            ]

        metrics: dict[str, float] = {}
        for name in (headline, *hits):
            metrics |= rate_with_interval(name, hits[name])
        rows: list[dict[str, Any]] = [
            {"prompt": transcript(examples.turns(i)), "response": answer, "prediction": str(text)}
            for i, (answer, text) in enumerate(zip(examples.answers, texts, strict=True))
        ]
        several = any(len(each) > 1 for each in references)
        for row, (text, each), hit in zip(rows, pairs, hits[headline], strict=True):
            if headline == _FINAL:
                row["final_answer"] = None if isinstance(text, Unfinished) else final_answer(text)
            row |= {"references": len(each), "correct": hit} if several else {"correct": hit}
        return Scores(metrics | _overlaps(texts, references) | {"text_count": len(rows)}, rows)

    def vote(self, row: dict[str, Any]) -> Hashable:
        return row["final_answer"] if "final_answer" in row else super().vote(row)


def _mostly(
    holds: Callable[[str], object], references: list[tuple[str, ...]], share: float = 0.5
) -> bool:
    return sum(any(map(holds, each)) for each in references) > share * len(references)


class _Words:
    """Splits any script into words. `rouge_score`'s own agrees on a-z, but drops other letters."""

    def tokenize(self, text: str) -> list[str]:
        return _WORD.findall(text.lower())


def _overlaps(texts: Sequence[str], references: list[tuple[str, ...]]) -> dict[str, float]:
    """Returns ROUGE-L, chrF and BLEU, each on a scale from 0 to 100."""
    import sacrebleu
    from rouge_score import rouge_scorer

    rouge = rouge_scorer.RougeScorer(["rougeL"], tokenizer=_Words())
    best = [
        rouge.score_multi(each, text)["rougeL"].fmeasure
        for text, each in zip(texts, references, strict=True)
    ]
    most = max(map(len, references))
    columns: Any = [
        [each[i] if i < len(each) else None for each in references] for i in range(most)
    ]
    return {
        "rouge_l": 100 * sum(best) / len(best),
        "chrf": sacrebleu.corpus_chrf(list(texts), columns).score,
        "bleu": sacrebleu.corpus_bleu(list(texts), columns, force=True).score,
    }
