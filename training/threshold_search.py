"""Chooses a trained model's default threshold, on prompts that are held out of its job."""

import dataclasses
import statistics
from typing import Any

import numpy as np

from ..common.errors import UserError
from ..common.phases import Phase
from ..common.ranges import Share, check_fields, check_value
from ..data.batching.tokenized import TokenizedDataset
from ..data.store.source import EmptySplitError
from ..data.tokenizing.admission import Admitted
from ..evaluation.predictor import Predictor
from ..model.backbone import Params
from .logs.messages import say


@dataclasses.dataclass(frozen=True, kw_only=True)
class ThresholdSearch:
    """Finds the lowest threshold that leaves nearly all answers as the highest one gives them.

    It needs no references, and bounds the change in any score by `1 - agreement` on its prompts.

    Attributes:
      evaluator: the one whose sampler gets the threshold.
      thresholds: those to choose from. The search bisects them.
      agreement: the share of answers that must stay the same.
    """

    evaluator: str = "diffusion"
    thresholds: tuple[float, ...] = (1.0, 0.98, 0.95, 0.9, 0.8, 0.7, 0.6, 0.5)
    agreement: Share = 0.98

    def __post_init__(self) -> None:
        check_fields(self)
        if not isinstance(self.thresholds, tuple | list) or not self.thresholds:
            raise UserError(f"thresholds must list some numbers, not {self.thresholds!r}.")
        for each in self.thresholds:
            check_value("ThresholdSearch.thresholds", each, Share)

    def held_out(self, train_ds: TokenizedDataset, evaluator: Any) -> Admitted | None:
        """Returns the prompts of the training data's `eval` split that are not scored."""
        if not hasattr(getattr(evaluator, "sampler", None), "threshold"):
            raise UserError(
                f"threshold_search needs an evaluator {self.evaluator!r} whose sampler has a "
                "threshold. Turn it off with --cfg.threshold_search=None."
            )
        ds = dataclasses.replace(train_ds.whole(train_ds.bagz_path), training=False)
        if all(source.is_split for source in train_ds.source.sources) and (own := _admitted(ds)):
            scored = _admitted(evaluator.ds)
            taken = ds.task.prompt_keys(scored.examples) if scored else ()
            if rows := np.flatnonzero(~np.isin(ds.task.prompt_keys(own.examples), taken)).tolist():
                return own.take(rows)
        say(f"Warning: no prompts are held out, so {self.evaluator} keeps its threshold.")
        return None

    def choose(self, evaluator: Predictor, params: Params, request: Admitted) -> float:
        weights = evaluator.weights(params)  # Merged once, for all thresholds.
        evaluator = evaluator.replace(samples=1, fuse_lora=False, quantize=None)

        def answers(threshold: float) -> list[list[int]]:
            each = with_threshold(evaluator, threshold)
            with Phase(f"trying threshold {threshold:g}"):
                done = each.completions(each.driver(weights, request), request, None)
            return [answer.tokens for answer in done]

        falling = sorted(self.thresholds, reverse=True)
        safest, good, bad, same = answers(falling[0]), 0, len(falling), 1.0
        while bad - good > 1:
            middle = (good + bad) // 2
            share = statistics.fmean(map(list.__eq__, answers(falling[middle]), safest))
            if share >= self.agreement:
                good, same = middle, share
            else:
                bad = middle
        say(
            f"{self.evaluator} gets the threshold {falling[good]:g}. On {len(safest):,} held-out "
            f"prompts, {same:.1%} of its answers are those of the threshold {falling[0]:g}."
        )
        return falling[good]


def _admitted(ds: TokenizedDataset) -> Admitted | None:
    try:
        return ds.request()
    except EmptySplitError:
        return None


def with_threshold[T: Predictor](evaluator: T, threshold: float) -> T:
    sampler: Any = evaluator.sampler
    return evaluator.replace(sampler=dataclasses.replace(sampler, threshold=threshold))
