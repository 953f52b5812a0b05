"""Holds an answer to a JSON schema, with `llguidance`."""

import functools
import json
import string
import subprocess
import sys
from collections.abc import Callable
from typing import Any

import llguidance
import numpy as np

from ...common.errors import UserError
from ...common.limits import MAX_SCHEMA_CHARS, check_length
from ...data.tokenizing.replies import Replies
from ...data.tokenizing.tokenizer import Tokenizer
from ...model.backbone import UNKNOWN
from ...model.engine.requests import Guide, Mask
from . import schema_process

# These override a schema's own `x-guidance`, by which it could have keywords ignored. With free
# white space, a model can go on writing it until its limit.
_FORM: Any = {
    "whitespace_flexible": False,
    "whitespace_pattern": None,
    "item_separator": r",\x20?",
    "key_separator": r":\x20?",
    "lenient": False,
    "coerce_one_of": False,
}
_LIMITS = llguidance.LLParserLimits(verbose_errors=False)
_FORCED_BYTES = 2**13  # They are tokenized again at every token, while other requests wait.
_SPECIAL = b"\xff"  # It begins the spelling of a token that is never text.


class Schemas:
    """Makes guides for one model's tokenizer."""

    def __init__(self, tokenizer: Tokenizer, replies: Replies, vocab_size: int) -> None:
        wrapper = llguidance.TokenizerWrapper(_Vocabulary(tokenizer, replies, vocab_size))
        self._tokenizer = llguidance.LLTokenizer(
            wrapper, slices=llguidance.LLTokenizer.json_slices()
        )
        self._matcher = functools.lru_cache(maxsize=16)(self._compile)

    def guide(self, schema: Any) -> Callable[[], Guide]:
        """Checks a schema, and returns a function that starts an answer to it."""
        if not isinstance(schema, dict):
            raise UserError(f"A JSON schema is a dict, not {schema!r:.60}.")
        try:
            text = json.dumps(schema, allow_nan=False)
        except (TypeError, ValueError, RecursionError) as error:
            raise UserError(f"The schema is not JSON: {error}") from None
        check_length("json_schema", "schema", len(text), MAX_SCHEMA_CHARS, "characters")
        matcher = self._matcher(text)
        return lambda: _Matching(matcher.deep_copy(), self._tokenizer.eos_token)

    def _compile(self, text: str) -> llguidance.LLMatcher:
        try:
            grammar = llguidance.LLMatcher.grammar_from_json_schema(text, overrides=_FORM)
        except ValueError as error:
            raise _refusal(str(error)) from None
        command = [sys.executable, "-P", schema_process.__file__]
        if subprocess.run(command, input=grammar.encode(), capture_output=True).returncode:
            raise _refusal("it takes too much time or memory to compile")
        matcher = llguidance.LLMatcher(self._tokenizer, grammar, log_level=0, limits=_LIMITS)
        _Matching(matcher, self._tokenizer.eos_token).allowed()
        if warnings := matcher.get_grammar_warnings():  # A keyword would be followed only roughly.
            raise _refusal(warnings[0])
        return matcher


class _Vocabulary:
    """A tokenizer as `llguidance` reads one."""

    bos_token_id = None

    def __init__(self, tokenizer: Tokenizer, replies: Replies, vocab_size: int) -> None:
        special = {*tokenizer.controls.values(), *replies.stop_tokens}
        spellings = (tokenizer.spellings + [b""] * vocab_size)[:vocab_size]
        self.tokens = [
            spelling if spelling and token not in special else _SPECIAL + b"<%d>" % token
            for token, spelling in enumerate(spellings)
        ]
        self.eos_token_id, self._encode = replies.end, replies.encode_part
        self._of_byte = {x[0]: token for token, x in enumerate(self.tokens) if len(x) == 1}
        if lacking := set(string.digits + string.punctuation).difference(map(chr, self._of_byte)):
            raise UserError(f"This model cannot write JSON: it has no token for {min(lacking)!r}.")

    def __call__(self, text: bytes) -> list[int]:
        """A tokenizer may normalise a text, and a schema's own text must stay as it is."""
        tokens = self._encode(text.decode())
        if b"".join(self.tokens[token] for token in tokens) == text:
            return tokens
        return [self._of_byte[byte] for byte in text if byte in self._of_byte]


class _Matching:
    """One answer's way through a schema. It is a `Guide`."""

    def __init__(self, matcher: llguidance.LLMatcher, end: int) -> None:
        self._matcher, self._end, self._has_ended = matcher, end, False

    def allowed(self) -> Mask:
        if len(self._matcher.compute_ff_bytes()) > _FORCED_BYTES:
            raise _refusal(f"it dictates over {_FORCED_BYTES:,} bytes in a row")
        mask = np.frombuffer(self._matcher.compute_bitmask(), np.uint32)
        self._check()
        return mask

    def forced(self) -> int | None:
        if self._matcher.is_stopped():
            return self._end
        return next(iter(self._matcher.compute_ff_tokens()), None)

    def ahead(self, count: int) -> list[int]:
        return [UNKNOWN] * count

    def push(self, token: int) -> bool:
        if token == self._end:
            self._has_ended = self._matcher.is_accepting()
            return self._has_ended
        accepted = self._matcher.try_consume_tokens([token]) == 1
        self._check()
        return accepted

    def pop(self, count: int) -> None:
        self._matcher.rollback(count - self._has_ended)
        self._has_ended = False
        self._check()

    def overrule(self, token: int) -> None:
        """The next pass chooses again, under the mask."""

    def _check(self) -> None:
        if self._matcher.is_error():
            raise _refusal(self._matcher.get_error())


def _refusal(cause: str) -> UserError:
    cause = cause.strip().partition("\n")[0].partition(" Enable '")[0]
    cause = cause.replace("NoExtensionBias", "no text can satisfy it")
    return UserError(f"The JSON schema cannot be followed: {cause:.300}")
