"""Tokenizes contexts with their continuations, for a likelihood. They get no template."""

from collections.abc import Sequence

import numpy as np

from ...common.errors import UserError
from ...common.host_arrays import continues
from ...common.limits import MAX_RECORD_BYTES, check_length, check_text
from ...data.tokenizing.template import Template
from ...data.tokenizing.tokenizer import Tokenizer
from ...model.likelihood import Span


def admit_pairs(
    tokenizer: Tokenizer, contexts: Sequence[str], continuations: Sequence[str], limit: int
) -> list[Span]:
    """Refuses them all if a pair has over `limit` tokens together."""
    if isinstance(contexts, str | bytes) or isinstance(continuations, str | bytes):
        raise UserError("Give two lists, even for one pair: log_likelihood([context], [text]).")
    if len(contexts := list(contexts)) != len(continuations := list(continuations)):
        raise UserError(
            f"There are {len(contexts):,} contexts and {len(continuations):,} continuations. Each "
            "continuation needs its own context, which may be empty."
        )
    plain, spans = Template(tokenizer, "{text}"), []
    for index, pair in enumerate(zip(contexts, continuations, strict=True)):
        where = f"contexts[{index}] with its continuation"
        if not all(isinstance(text, str) for text in pair):
            raise UserError(f"{where}: both must be text.")
        check_length(where, "input", sum(map(len, pair)), MAX_RECORD_BYTES, "characters")
        check_text(where, "".join(pair))
        spans.append(span := _span(plain, *pair))
        check_length(where, "input", len(span.tokens), limit)
    return spans


def _span(plain: Template, context: str, continuation: str) -> Span:
    """Tokenizes the two together, as the model would have met them in training.

    A space at the context's end often belongs to the continuation's first token. If a token spans
    the boundary in any other way, the two are tokenized apart.
    """
    whole = plain.encode(context + continuation)
    for text in (context, context.rstrip()) if continuation else ():
        if continues(whole, given := plain.encode(text)):
            break
    else:
        whole = np.r_[given := plain.encode(context), plain.encode_further(continuation)]
    if not len(given):
        return Span(np.r_[plain.tokenizer.start, whole].astype(np.int32), 1)
    return Span(whole.astype(np.int32), len(given))
