"""Tokenizes examples and checks their lengths. A long example is refused, never truncated."""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from ...common.errors import UserError
from ...common.limits import (
    MAX_INPUT_TOKENS,
    MAX_RECORD_BYTES,
    TooLongError,
    check_length,
    too_long,
)
from ...common.shapes import Int
from ..examples import Examples, concatenate
from . import chat
from .replies import Replies
from .template import Prompt, Template
from .tokenizer import Tokenizer


@dataclasses.dataclass(frozen=True)
class Admitted:
    """Examples, with the token ids of their prompts and answers."""

    examples: Examples
    prompts: list[Int[np.ndarray, "length"]]  # Each includes the template and any BOS.
    answers: list[Int[np.ndarray, "length"]]
    left_out: Sequence[int] = ()  # The original indices of the examples skipped as too long.

    @property
    def too_long(self) -> int:
        return len(self.left_out)

    def take(self, rows: Sequence[int]) -> "Admitted":
        prompts, answers = ([tokens[i] for i in rows] for tokens in (self.prompts, self.answers))
        return Admitted(self.examples.take(rows), prompts, answers)


class Admission:
    """Tokenizes examples, and refuses those whose prompt or answer is over its token limit.

    It needs only a tokenizer, so bad input is found before any weights load. An `answer_len` of
    None sets no limit.
    """

    def __init__(
        self,
        tokenizer: Tokenizer,
        template: Prompt | str,
        *,
        prompt_len: int,
        answer_len: int | None,
    ) -> None:
        self.prompt_limit = min(prompt_len, MAX_INPUT_TOKENS)
        self.answer_limit = answer_len
        longest = max(self.prompt_limit, answer_len or 0)
        if (length := len(tokenizer.encode("1 a " * (longest + 1)))) <= longest:
            raise UserError(
                f"The tokenizer cut a long text to {length} tokens. Turn its truncation off: "
                "input is refused, never cut."
            )
        self.prompt_template = Template(tokenizer, template)
        self.replies = Replies(tokenizer, self.prompt_template.prompt)

    def encode(self, examples: Examples, *, answers: bool = True) -> Admitted:
        """Tokenizes without enforcing the token limits, so that a caller can measure lengths.

        Args:
          answers: if False, the answers get no tokens. A sampler needs only the prompts.
        """
        for what, texts in (("input", examples.inputs), ("answer", examples.answers)):
            for i, text in enumerate(texts):
                if len(text) > MAX_RECORD_BYTES:
                    check_length(examples.where(i), what, len(text), MAX_RECORD_BYTES, "characters")
        examples, tokens = (
            self.replies.without_ends(examples),
            [np.zeros(0, np.int32)] * len(examples),
        )
        if answers:
            tokens = self.replies.encode(examples.answers, examples.thoughts)
        return Admitted(examples, self._prompts(examples), tokens)

    def _prompts(self, examples: Examples) -> list[Int[np.ndarray, "length"]]:
        if not examples.earlier:
            return self.prompt_template.encode_all(examples.inputs)
        prompts = []
        for i in range(len(examples)):
            try:
                prompts.append(chat.encode_turns(self.prompt_template, examples.turns(i)))
            except UserError as error:
                raise UserError(f"{examples.where(i)}: {error}") from None
        return prompts

    def encode_plain(self, text: str, where: str) -> Int[np.ndarray, "length"]:
        """Tokenizes a text to be continued, with no template. `check` must still admit it."""
        check_length(where, "input", len(text), MAX_RECORD_BYTES, "characters")
        return self._plain.encode(text)

    def check(self, where: str, prompt: Int[np.ndarray, "length"]) -> None:
        if self.too_long(len(prompt), 0):
            raise self.refusal(where, len(prompt), 0)

    @functools.cached_property
    def _plain(self) -> Template:
        return Template(self.prompt_template.tokenizer, "{text}")

    def too_long(self, prompts: Any, answers: Any) -> Any:
        """Whether lengths are over the limits. It takes numbers or arrays."""
        return (prompts > self.prompt_limit) | (answers > (self.answer_limit or math.inf))

    def refusals(self, encoded: Admitted) -> dict[int, TooLongError]:
        lengths = zip(map(len, encoded.prompts), map(len, encoded.answers), strict=True)
        return {
            i: self.refusal(encoded.examples.where(i), prompt, answer)
            for i, (prompt, answer) in enumerate(lengths)
            if self.too_long(prompt, answer)
        }

    def refusal(self, where: str, prompt: int, answer: int) -> TooLongError:
        if prompt <= self.prompt_limit:
            return too_long(where, "response", answer, self.answer_limit or 0)
        unit = "tokens or more" if prompt > chat.ENOUGH_TO_REFUSE else "tokens"
        return too_long(where, "prompt", prompt, self.prompt_limit, unit)

    def admit(
        self,
        examples: Examples | Iterable[Examples],
        on_skip: Callable[[str], None] | None = None,
        *,
        answers: bool = True,
    ) -> Admitted:
        """Tokenizes examples. One that is too long raises, or is skipped if `on_skip` is given."""
        chunks = [examples] if isinstance(examples, Examples) else examples
        parts, left_out, offered = [], list[int](), 0
        for part in (part for chunk in chunks for part in chunk.in_parts()):
            refused = self.refusals(encoded := self.encode(part, answers=answers))
            for error in refused.values():
                if on_skip is None:
                    raise error
                on_skip(str(error))
            count = len(encoded.prompts)
            if refused:
                encoded = encoded.take([i for i in range(count) if i not in refused])
                left_out += [offered + i for i in refused]
            parts.append(encoded)
            offered += count
        if len(parts) == 1 and not left_out:
            return parts[0]
        return Admitted(
            concatenate([part.examples for part in parts]),
            [prompt for part in parts for prompt in part.prompts],
            [answer for part in parts for answer in part.answers],
            left_out,
        )
