"""The harness's interface to a model. It admits every request before it answers any."""

import collections
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
from lm_eval import utils
from lm_eval.api.instance import Instance
from lm_eval.api.model import TemplateLM
from lm_eval.models.utils import normalize_gen_kwargs

from ...common.errors import UserError
from ...common.limits import MAX_RECORD_BYTES, TooManyTokensError, check_length, check_text
from ...common.phases import Phase
from ...data.conversations import Turn
from ...data.tokenizing import chat
from ...data.tokenizing.template import CUT, Template
from ...model.engine.requests import Completion
from ...model.likelihood import DRAWS, LogLikelihood, Span
from ..asking.answerer import Answerer
from ..asking.options import Options
from ..asking.question import Question

_CUT = "\ue000\ue001"  # Stands for `CUT` in a rendered chat, which the harness writes as UTF-8.
_IDLE = {"top_k": (0, -1), "num_beams": (1,), "repetition_penalty": (1,), "min_p": (0,)}


class Backend(TemplateLM):
    """Tokenizes as the harness's `hf` does, but never cuts an input.

    Args:
      kind, draws: as in `Run.log_likelihood`.
      in_chat: whether the harness applies the chat template.
      upcoming: returns all requests that the harness is going to make.

    Attributes:
      scored, completed: each task's likelihoods and generated answers.
    """

    def __init__(
        self,
        answerer: Answerer,
        *,
        kind: str | None = None,
        draws: int = DRAWS,
        in_chat: bool = False,
        upcoming: Callable[[], Iterable[Instance]] = tuple,
    ) -> None:
        super().__init__()
        self._answerer, self._kind, self._draws = answerer, kind, draws
        self._in_chat, self._upcoming = in_chat, upcoming
        self._admission, self._tokenizer = (
            answerer.evaluator.ds.admission,
            answerer.evaluator.ds.loaded_tokenizer,
        )
        self._plain = Template(self._tokenizer, "{text}")
        self._admitted: dict[int, tuple[Instance, Any]] = {}  # By the request's `id`.
        self.scored = collections.defaultdict[str, list[LogLikelihood]](list)
        self.completed = collections.defaultdict[str, list[Completion]](list)

    @property
    def eot_token_id(self) -> int:
        return self._tokenizer.eos

    @property
    def prefix_token_id(self) -> int:
        return self._tokenizer.start

    @property
    def tokenizer_name(self) -> str:
        return self._tokenizer.fingerprint

    def chat_template(self, chat_template: bool | str = False) -> str | None:
        prompt = self._admission.prompt_template.prompt
        return (prompt.from_chat and self._tokenizer.chat_template) or prompt.template

    def apply_chat_template(
        self, chat_history: list[dict[str, str]], add_generation_prompt: bool = True
    ) -> str:
        """Renders the run's own prompt. Without a generation prompt, the last turn is continued."""
        template, opening = self._admission.prompt_template, ""
        turns = tuple(Turn(each["role"], each["content"]) for each in chat_history)
        if not add_generation_prompt:
            before = (template.prompt.reply or "").partition("{text}")[0]
            turns, opening = turns[:-1], before + template.protect(turns[-1].content)
        return (chat.spelled(template, turns) + opening).replace(CUT, _CUT)

    def tok_encode(self, string: str, add_special_tokens: Any = None, **_: Any) -> list[int]:
        """Only the template's own text gives control tokens."""
        if self._in_chat:
            template = self._admission.prompt_template
            return template.encode_protected(string.replace(_CUT, CUT)).tolist()
        return self._plain.encode(string).tolist()

    def loglikelihood(
        self, requests: list[Instance], disable_tqdm: bool = False
    ) -> list[tuple[float, bool]]:
        found = self._score(requests, greedy=True)
        return [(float(each), each.is_greedy) for (each,) in found]

    def loglikelihood_rolling(
        self, requests: list[Instance], disable_tqdm: bool = False
    ) -> list[float]:
        return list(map(math.fsum, self._score(requests, greedy=False)))

    def generate_until(self, requests: list[Instance], disable_tqdm: bool = False) -> list[str]:
        questions: list[Question] = self._admit(requests)
        done = self._answerer.complete(questions)
        for request, each in zip(requests, done, strict=True):
            self.completed[request.task_name].append(each)
        return [answer.text for answer in map(Question.answer, questions, done)]

    def _loglikelihood_tokens(self, requests: Any, **_: Any) -> Any:
        raise NotImplementedError("`loglikelihood` takes the place of this.")

    def _score(self, requests: Sequence[Instance], *, greedy: bool) -> list[list[LogLikelihood]]:
        groups: list[list[Span]] = self._admit(requests)
        spans, evaluator = [span for group in groups for span in group], self._answerer.evaluator
        options: Any = {"draws": self._draws, "seed": evaluator.seed, "greedy": greedy}
        found = iter(self._answerer.likelihoods.of(spans, self._kind, **options))
        results = [[next(found) for _ in group] for group in groups]
        for request, own in zip(requests, results, strict=True):
            self.scored[request.task_name] += own
        return results

    def _admit(self, requests: Sequence[Instance]) -> list[Any]:
        """Returns each request's spans or question. The first call admits the upcoming ones too."""
        new = {id(x): x for x in (*self._upcoming(), *requests) if id(x) not in self._admitted}
        refused = collections.defaultdict[str, list[str]](list)
        with Phase("admitting", len(new), "requests") as phase:
            for key, request in phase.each(new.items()):
                where = f"{request.task_name}, document {request.doc_id}"
                try:
                    self._admitted[key] = request, self._prepared(request, where)
                except TooManyTokensError as error:
                    refused[request.task_name].append(str(error))
        if refused:
            counts = ", ".join(f"{len(each):,} of {task}" for task, each in refused.items())
            raise TooManyTokensError(
                f"{sum(map(len, refused.values())):,} of {len(new):,} requests are too long "
                f"({counts}), so none has run. The first is {next(iter(refused.values()))[0]}\n"
                "Give fewer examples with --num_fewshot, or leave that task out of --tasks."
            )
        return [self._admitted[id(request)][1] for request in requests]

    def _prepared(self, request: Instance, where: str) -> list[Span] | Question:
        text = "".join(each for each in request.args if isinstance(each, str))
        check_text(where, text)
        if request.request_type == "loglikelihood_rolling":
            return self._windows(text)
        check_length(where, "input", len(text), MAX_RECORD_BYTES, "characters")
        if request.request_type == "loglikelihood":
            span = self._span(*request.args, where=where)
            check_length(where, "input", len(span.tokens), self._answerer.likelihoods.longest)
            return [span]
        tokens = self.tok_encode(request.args[0]) or [self.prefix_token_id]
        self._admission.check(where, np.array(tokens))
        return self._answerer.admit.texts([tokens], self._options(request.args[1], where))[0]

    def _span(self, context: str, continuation: str, *, where: str) -> Span:
        self._answerer.likelihoods.kind(self._kind, self._draws)
        if not continuation:
            raise UserError(f"{where}: the text to score is empty, and would be certain.")
        if self._in_chat:
            continuation = self._plain.protect(continuation)
        if context:
            given, scored = self._encode_pair(context, continuation)
        else:
            given, scored = [], self._without_bos(continuation)
        if not scored:  # All of it has merged into the context's last token.
            given, scored = (
                self.tok_encode(context),
                self._plain.encode_further(continuation).tolist(),
            )
        given = given or [self.prefix_token_id]
        return Span(np.array(given + scored, np.int32), len(given))

    def _windows(self, text: str) -> list[Span]:
        """Each token is scored once. A last, shorter window gets a full context."""
        likelihoods = self._answerer.likelihoods
        likelihoods.kind(self._kind, self._draws)
        tokens = self._without_bos(self._plain.protect(text))
        windows = utils.get_rolling_token_windows(
            tokens, self.prefix_token_id, likelihoods.longest, context_len=1
        )
        pairs = map(utils.make_disjoint_window, windows)
        return [Span(np.array(given + scored, np.int32), len(given)) for given, scored in pairs]

    def _without_bos(self, protected: str) -> list[int]:
        return self._plain.encode_protected(protected).tolist()[self._tokenizer.bos is not None :]

    def _options(self, given: dict[str, Any], where: str) -> Options:
        """Follows a task's `generation_kwargs`, which are greedy unless they say otherwise."""
        settings: dict[str, Any] = dict(normalize_gen_kwargs(given))
        is_drawn, temperature = settings.pop("do_sample"), settings.pop("temperature", 1.0)
        top_p = settings.pop("top_p", None)
        is_steerable = self._answerer.decoder.steerable
        options = Options(
            max_tokens=min(settings.pop("max_gen_toks"), self._answerer.evaluator.most_tokens),
            stop=list(filter(None, settings.pop("until"))),
            temperature=temperature if is_drawn else 0.0 if is_steerable else None,
            top_p=top_p if is_drawn else 1.0,
        )
        for name, value in settings.items():
            if value is not None and value not in _IDLE.get(name, ()):
                raise UserError(f"{where}: the generation setting {name}={value} is not supported.")
        return options
