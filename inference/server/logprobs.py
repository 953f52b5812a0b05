"""The log-probabilities of a completion's tokens, in OpenAI's form."""

import numpy as np

from ...common.trees import Json
from ...data.tokenizing.tokenizer import Tokenizer
from ...model.engine.requests import Completion
from ...model.likelihood import Span
from ...model.likelihood.spans import EXACT
from ..asking.answerer import Answerer
from ..asking.question import Question


def logprobs(
    answerer: Answerer, question: Question, done: Completion | None, *, ranks: int, echo: bool
) -> Json:
    """Lists the answer's tokens and, with `echo`, the prompt's before them.

    The figures are the encoder's, at a temperature of 1, whichever sampler wrote the answer. A stop
    token is listed too, since lm-evaluation-harness expects one token after an echoed prompt.
    """
    tokenizer, request = answerer.evaluator.ds.loaded_tokenizer, question.request
    tokens = [*request.prompt.tolist(), *(done.tokens if done else ())]
    if done and done.stop_token is not None:
        tokens.append(done.stop_token)
    first = 0 if echo else len(request.prompt)
    span = Span(np.array(tokens, np.int32), max(first, 1))
    (scores,) = answerer.likelihoods.of_tokens([span], max(ranks, 1))

    tops: list[Json | None] = [None] * (first == 0)  # Nothing predicts a text's first token.
    for token, own, others, theirs in zip(span.targets, *(x.tolist() for x in scores), strict=True):
        pairs = [*zip(others[:ranks], theirs, strict=False), (token, own)]
        top: Json = {}
        for each, value in pairs:  # Of two tokens with one spelling, the likelier stands.
            top.setdefault(_spelling(tokenizer, each), value)
        tops.append(top)
    return {
        "tokens": [_spelling(tokenizer, token) for token in tokens[first:]],
        "token_logprobs": [None] * (first == 0) + scores.log_probs.tolist(),
        "top_logprobs": tops,
        "text_offset": _offsets(tokenizer, tokens, first),
        "likelihood": EXACT,
    }


def _spelling(tokenizer: Tokenizer, token: int) -> str:
    """A token that is not whole characters is written as OpenAI does, like `bytes:\\xe2\\x80`."""
    if token >= len(tokenizer.pieces):  # A model may have more rows than its tokenizer.
        return f"token_id:{token}"
    if tokenizer.pieces[token] in tokenizer.controls:
        return tokenizer.pieces[token]
    try:
        return tokenizer.spellings[token].decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in tokenizer.spellings[token])


def _offsets(tokenizer: Tokenizer, tokens: list[int], first: int) -> list[int]:
    """Returns where each token from `first` on begins, in the text of those tokens."""
    texts = (tokenizer.decode(tokens[:count]) for count in range(first, len(tokens)))
    sizes = [len(text.rstrip("\N{REPLACEMENT CHARACTER}")) for text in texts]
    return [size - sizes[0] for size in sizes]
