"""Metrics for free text."""

import dataclasses
import decimal
import re
from collections.abc import Hashable, Sequence
from typing import Any

import regex

from ...common.errors import UserError
from ...data.conversations import transcript
from ...data.examples import Examples
from .scores import Scorer, Scores, rate_with_interval

_RATES = ("exact_match", "final_number_match")
_NUMBER = re.compile(
    r"(?P<sign>(?<![\w)])[-\u2212]\$?)?"  # A sign, not a subtraction: "3-5" ends with 5.
    r"(?P<frac>\\[dt]?frac\{)?(?P<digits>\d+(?:,\d{3}(?!\d))*(?:\.\d+)?|\.\d+)"
    r"(?:(?(frac)\}\{|/)(?P<under>[1-9]\d*))?"
)
_MARKED = re.compile(rf"(?:####|\\boxed\{{)[ \\$]{{0,9}}?{_NUMBER.pattern}")
_HAN = r"\p{Han}\p{Hiragana}\p{Katakana}"  # In these scripts, each character counts as a word.
_WORD = regex.compile(rf"[{_HAN}]|[[\p{{L}}\p{{M}}\p{{N}}]--[{_HAN}]]+", regex.VERSION1)


@dataclasses.dataclass(frozen=True)
class TextScorer(Scorer):
    """Reports exact match, final-number match, ROUGE-L, chrF and BLEU, against all references.

    Attributes:
      headline: the main metric, "exact_match" or "final_number_match". It decides `correct` too.
    """

    headline: str = "exact_match"

    def __post_init__(self) -> None:
        if self.headline not in _RATES:
            raise UserError(f"headline must be {' or '.join(_RATES)}, not {self.headline!r}.")

    def score(self, examples: Examples, texts: Sequence[str]) -> Scores:
        references = examples.references()
        pairs = list(zip(texts, references, strict=True))
        numbers = [set(map(final_number, each)) - {None} for each in references]
        hits = {"exact_match": [text.strip() in map(str.strip, each) for text, each in pairs]}
        if all(numbers) or self.headline == "final_number_match":
            found = zip(map(final_number, texts), numbers, strict=True)
            hits["final_number_match"] = [number in right for number, right in found]

        metrics: dict[str, float] = {}
        for name in (self.headline, *hits):
            metrics |= rate_with_interval(name, hits[name])
        rows: list[dict[str, Any]] = [
            {"prompt": transcript(examples.turns(i)), "response": answer, "prediction": text}
            for i, (answer, text) in enumerate(zip(examples.answers, texts, strict=True))
        ]
        several = any(len(each) > 1 for each in references)
        for row, each, hit in zip(rows, references, hits[self.headline], strict=True):
            row |= {"references": len(each), "correct": hit} if several else {"correct": hit}
        return Scores(metrics | _overlaps(texts, references) | {"text_count": len(rows)}, rows)

    def vote(self, row: dict[str, Any]) -> Hashable:
        by_number = self.headline == "final_number_match"
        return final_number(row["prediction"]) if by_number else super().vote(row)


def final_number(text: str) -> decimal.Decimal | None:
    """Returns the last number marked by `####` or `\\boxed`, or else the text's last number."""
    if not (found := list(_MARKED.finditer(text)) or list(_NUMBER.finditer(text))):
        return None
    last = found[-1]
    value = decimal.Decimal(("-" if last["sign"] else "") + last["digits"].replace(",", ""))
    under = last["under"]
    return decimal.Context(traps=[]).divide(value, decimal.Decimal(under)) if under else value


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
