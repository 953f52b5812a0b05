"""One evaluator's long-lived engine."""

import collections
import dataclasses
from collections.abc import Callable, Sequence

from ...common.limits import RESERVED_ANSWER_TOKENS
from ...common.phases import Phase
from ...evaluation.predictor import Predictor, likelihoods_of
from ...model.backbone import Params
from ...model.engine.driver import Driver
from ...model.engine.engine import Engine
from ...model.engine.requests import Completion
from ...model.engine.slots import Decoder
from .admitting import Admitter
from .question import Answer, Question

_PIECES = (16, 32, 256)  # Prompts of every length are encoded in pieces of these.
_WHOLE_PROMPT = 128  # If no prompt can be longer, all are padded to the limit instead.


class Answerer:
    """Answers any prompt with the same compiled programs.

    Args:
      weights: returns those that the evaluator samples from. It is called after admission.

    Attributes:
      admit: makes the questions.
      decoder: its `answer_limit` is the longest answer that the engine has room for.
      likelihoods: scores text with the same weights and arithmetic.
    """

    def __init__(self, evaluator: Predictor, weights: Callable[[], Params]) -> None:
        self.evaluator, self.admit, self._weights = evaluator, Admitter(evaluator), weights
        self.decoder = self._decoder(max(evaluator.answer_limit, RESERVED_ANSWER_TOKENS))
        self._driver: Driver | None = None
        self.likelihoods = likelihoods_of(
            evaluator.base_cfg, self.decoder.backbone, weights, evaluator.ds.canvas_size
        )

    def answer(self, questions: Sequence[Question]) -> list[Answer]:
        return list(map(Question.answer, questions, self.complete(questions)))

    def complete(self, questions: Sequence[Question]) -> list[Completion]:
        """At a temperature, each copy of a prompt gets a draw of its own."""
        copies, requests = collections.Counter[bytes](), []
        for each in questions:
            key = each.request.prompt.tobytes()
            requests.append(each.asked(copies[key] if each.request.temperature else 0))
            copies[key] += 1
        self.make_room(questions)
        driver = self.driver(len(questions))
        with Phase("sampling", len(questions), "answers") as phase:
            done = {each.index: each for each in phase.each(driver.stream(requests))}
        return [done[index] for index in range(len(questions))]

    def make_room(self, questions: Sequence[Question]) -> None:
        """Checks them, and starts a larger engine if one asks for more than this has reserved."""
        longest = max(each.request.max_tokens or 0 for each in questions)
        if longest > self.decoder.answer_limit:
            self.decoder, self._driver = self._decoder(1 << (longest - 1).bit_length()), None
        for each in questions:
            each.request.check(self.decoder)

    def driver(self, requests: int | None = None) -> Driver:
        """Returns the engine, compiled for so many requests at once. By default, for all slots."""
        with Phase("preparing the sampler"):
            self._driver = self._driver or self._start()
            self._driver.engine.prepare(requests)
        return self._driver

    def _decoder(self, tokens: int) -> Decoder:
        evaluator = self.evaluator
        decoder = evaluator.replace(max_tokens=min(tokens, evaluator.most_tokens)).decoder()
        return dataclasses.replace(
            decoder, steerable=getattr(evaluator.sampler, "steerable", False)
        )

    def _start(self) -> Driver:
        evaluator, weights = self.evaluator, self._weights()
        longest = evaluator.ds.admission.prompt_limit
        engine = Engine(
            self.decoder,
            weights,
            slots=evaluator.slots_for(weights, evaluator.ds.batch_size),
            buckets=[longest] if longest <= _WHOLE_PROMPT else {min(n, longest) for n in _PIECES},
            longest=longest,
            shared_prefix=evaluator.shared_prefix(),
            mesh=evaluator.base_cfg.mesh,
        )
        return Driver(engine, weights)
