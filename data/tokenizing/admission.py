"""The complete-input rule: an example is tokenized once, and runs whole or is refused."""

import dataclasses
from collections.abc import Callable, Sequence

import numpy as np

from ...common.errors import UserError
from ...common.limits import MAX_INPUT_TOKENS, MAX_RECORD_BYTES, TooLongError, check_length
from ...common.shapes import Int
from ..task import Examples
from .template import Prompt, Template
from .tokenizer import Tokenizer


@dataclasses.dataclass(frozen=True)
class Admitted:
    examples: Examples
    prompts: list[Int[np.ndarray, "length"]]  # Whole: BOS, if any, the template and the text.
    answers: list[Int[np.ndarray, "length"]]

    def take(self, rows: Sequence[int]) -> "Admitted":
        prompts, answers = ([tokens[i] for i in rows] for tokens in (self.prompts, self.answers))
        return Admitted(self.examples.take(rows), prompts, answers)


class Admission:
    """Needs only a tokenizer, so it can run before any weights load."""

    def __init__(
        self, tokenizer: Tokenizer, template: Prompt | str, *, prompt_len: int, answer_len: int
    ) -> None:
        self.prompt_limit = min(prompt_len, MAX_INPUT_TOKENS)
        self.answer_limit = answer_len
        longest = max(self.prompt_limit, answer_len)
        if (length := len(tokenizer.encode("1 a " * (longest + 1)))) <= longest:
            raise UserError(
                f"The tokenizer cut a long text to {length} tokens. Turn its truncation off: "
                "input is refused, never cut."
            )
        self.prompt_template = Template(tokenizer, template)
        self.plain_template = Template(tokenizer, Prompt("{text}", bos=False))

    def encode(self, examples: Examples) -> Admitted:
        """Tokenizes without judging lengths, for `check` to measure them."""
        for what, texts in (("input", examples.inputs), ("answer", examples.answers)):
            for i, text in enumerate(texts):
                if len(text) > MAX_RECORD_BYTES:
                    check_length(examples.where(i), what, len(text), MAX_RECORD_BYTES, "characters")
        return Admitted(
            examples,
            self.prompt_template.encode_all(examples.inputs),
            self.plain_template.encode_all(examples.answers),
        )

    def refusals(self, encoded: Admitted) -> dict[int, TooLongError]:
        refused = {}
        for i, (prompt, answer) in enumerate(zip(encoded.prompts, encoded.answers, strict=True)):
            if len(prompt) > self.prompt_limit or len(answer) > self.answer_limit:
                where = encoded.examples.where(i)
                try:
                    check_length(where, "prompt", len(prompt), self.prompt_limit)
                    check_length(where, "response", len(answer), self.answer_limit)
                except TooLongError as error:
                    refused[i] = error
        return refused

    def admit(self, examples: Examples, on_skip: Callable[[str], None] | None = None) -> Admitted:
        """Raises for the first example that is too long or, given `on_skip`, leaves those out."""
        encoded = self.encode(examples)
        if not (refused := self.refusals(encoded)):
            return encoded
        for error in refused.values():
            if on_skip is None:
                raise error
            on_skip(str(error))
        return encoded.take([i for i in range(len(examples)) if i not in refused])
