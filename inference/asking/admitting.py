"""Checks and tokenizes prompts, and makes a `Question` of each. It needs no weights."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from ...common.errors import UserError
from ...common.limits import RESERVED_ANSWER_TOKENS, check_text
from ...data.conversations import is_turns
from ...data.examples import Examples
from ...data.task import Prompt, in_list, turns_of
from ...data.thoughts import Reply
from ...evaluation.predictor import Predictor
from ...evaluation.scorers.scores import Unfinished
from ...model.backbone import abilities_of
from ...model.engine.requests import Request
from .options import Options
from .question import Question
from .skeleton import Skeleton

if TYPE_CHECKING:
    from .schema import Schemas

_CONTEXT = 8  # The last tokens of a prompt, which are decoded with their continuation.
_SLACK = 8  # A skeleton's text can take more tokens once the model has written a part of it.


class Admitter:
    """Every prompt is admitted before any runs. One that is too long is refused, never skipped."""

    def __init__(self, evaluator: Predictor) -> None:
        self._evaluator, self._ds = evaluator, evaluator.ds
        self._admission, self._replies = evaluator.ds.admission, evaluator.ds.admission.replies
        self._backbone = evaluator.base_cfg.model.backbone

    def prompts(self, prompts: Sequence[Prompt], options: Options) -> list[Question]:
        """Puts each into the run's template. A last assistant turn is continued."""
        request = self._requests(options)
        split = [self._split(prompt, in_list(i)) for i, prompt in enumerate(prompts)]
        asked, openings = zip(*split, strict=True)
        admitted = self._admission.admit(self._ds.task.examples_of(asked), answers=False)
        questions = []
        for i, (prompt, opening) in enumerate(zip(admitted.prompts, openings, strict=True)):
            question = self._question(request(prompt), options, admitted.examples.take([i]))
            if self._ds.task.is_raw_text and not options.is_guided:
                question = self._following(question, prompt[-_CONTEXT:].tolist())
            questions.append(
                self._continued(question, opening, in_list(i)) if opening else question
            )
        return questions

    def texts(self, prompts: Sequence[str | list[int]], options: Options) -> list[Question]:
        """Admits texts or token ids to be continued, with no template.

        A model that knows no text but its task's gets the run's template all the same.
        """
        task, pretrained = self._ds.task, self._evaluator.base_cfg.model.pretrained
        is_general = task.is_raw_text or (pretrained and task.is_free_text)
        if not is_general and all(isinstance(prompt, str) for prompt in prompts):
            return self.prompts(prompts, options)
        request, questions = self._requests(options, in_a_turn=False), []
        for i, prompt in enumerate(prompts):
            tokens = self._plain_tokens(prompt, in_list(i))
            question = self._question(request(tokens), options, None)
            questions.append(self._following(question, tokens[-_CONTEXT:].tolist()))
        return questions

    def _requests(self, options: Options, *, in_a_turn: bool = True) -> Callable[[Any], Request]:
        """Checks the options. Returns a function from a prompt's tokens to its request."""
        evaluator = self._evaluator.replace(**options.of_evaluator())
        evaluator.decoder()  # It refuses what the model or the sampler cannot do.
        fields: dict[str, Any] = {"ignore_eos": options.ignore_eos}
        if options.json_schema is not None:
            fields["guide"] = self._schemas.guide(options.json_schema)
        if options.skeleton is not None:
            skeleton = Skeleton(options.skeleton, self._replies, in_a_turn=in_a_turn)
            skeleton.check_spelling()
            limit = evaluator.max_tokens or evaluator.most_tokens
            if skeleton.tokens > limit:
                raise UserError(
                    f"The skeleton has {skeleton.tokens:,} tokens with its gaps, and an answer can "
                    f"have {limit:,}."
                )
            most = skeleton.tokens + 1 + _SLACK * len(skeleton.gaps)
            if skeleton.tokens < RESERVED_ANSWER_TOKENS:
                most = min(most, RESERVED_ANSWER_TOKENS)
            fields |= {"guide": skeleton.guide, "max_tokens": min(most, limit)}
        return functools.partial(evaluator.request, **fields)

    @functools.cached_property
    def _schemas(self) -> "Schemas":
        from .schema import Schemas

        return Schemas(self._ds.loaded_tokenizer, self._replies, self._backbone.vocab_size)

    def _split(self, prompt: Prompt, where: str) -> tuple[Prompt, str]:
        """Returns a prompt that the task takes, and the beginning of its answer."""
        if not is_turns(prompt):
            check_text(where, prompt if isinstance(prompt, str) else "")
            return prompt, ""
        turns, opening = turns_of(prompt, where), ""
        check_text(where, "".join(turn.content for turn in turns))
        if len(turns) > 1 and turns[-1].role == "assistant":
            prompt, opening, turns = prompt[:-1], turns[-1].content, turns[:-1]
        if self._ds.task.is_free_text:
            return prompt, opening
        if [turn.role for turn in turns] != ["user"]:
            raise UserError(f"{where}: this model takes one problem, as the user's only turn.")
        return turns[0].content, opening

    def _plain_tokens(self, prompt: str | list[int], where: str) -> np.ndarray:
        if isinstance(prompt, str):
            tokens = self._admission.encode_plain(prompt, where)
        elif all(0 <= token < self._backbone.vocab_size for token in prompt):
            tokens = np.array(prompt, np.int32)
        else:
            raise UserError(f"{where}: tokens must lie in 0 to {self._backbone.vocab_size - 1}.")
        if not len(tokens):
            raise UserError(f"{where} is empty, and this model has no token to begin a text with.")
        self._admission.check(where, tokens)
        return tokens

    def _question(self, request: Request, options: Options, example: Examples | None) -> Question:
        replies, scorer = self._replies, self._evaluator.scorer
        question = Question(
            request=request,
            decode=replies.decode,
            decode_unfinished=replies.decode_unfinished,
            stop=options.stop,
            is_complete=self._ds.task.is_complete,
        )
        if options.is_guided:
            return _decoding(question, replies.decode_plain)
        if example is None or getattr(scorer, "keeps_text", False):
            return question

        def usual_form(text: str, is_finished: bool) -> str:
            (row,) = scorer.score(example, [text if is_finished else Unfinished(text)]).rows
            found = row.get("prediction")  # It is no text if the scorer cannot read the model's.
            return str(found) if isinstance(found, str) else text

        return dataclasses.replace(question, usual_form=usual_form)

    def _continued(self, question: Question, opening: str, where: str) -> Question:
        if (request := question.request).guide:
            raise UserError(f"{where}: a last assistant turn goes with no skeleton or schema.")
        skeleton = Skeleton([opening, request.max_tokens], self._replies)
        whole = np.r_[request.prompt, skeleton.opening].astype(np.int32)
        self._admission.check(where, whole)
        question = self._following(question, whole[-_CONTEXT:].tolist())
        if (abilities := abilities_of(self._backbone)).joint_passes or not abilities.is_causal:
            return dataclasses.replace(question, request=dataclasses.replace(request, prompt=whole))
        # Any other model has only ever read an answer in whole canvases, so the text goes on those.
        if request.ignore_eos:
            raise UserError(f"{where}: this model cannot continue a turn with ignore_eos.")
        if (given := len(skeleton.opening)) >= (most := self._evaluator.most_tokens):
            raise UserError(
                f"{where}: the last turn fills the {most} tokens that an answer can have."
            )
        limit = min(skeleton.tokens, most)
        request = dataclasses.replace(request, guide=skeleton.guide, max_tokens=limit)
        return dataclasses.replace(question, request=request, given=given)

    def _following(self, question: Question, context: list[int]) -> Question:
        """The answer is the text that follows these tokens, as it is."""
        question = dataclasses.replace(question, usual_form=None)
        return _decoding(question, functools.partial(self._replies.spell, after=context))


def _decoding(question: Question, spell: Callable[[Sequence[int]], str]) -> Question:
    def decode(tokens: Sequence[int]) -> Reply:
        return Reply(spell(tokens), None)

    return dataclasses.replace(question, decode=decode, decode_unfinished=decode)
