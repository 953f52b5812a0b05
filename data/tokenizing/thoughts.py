"""Gemma 4 may think before it answers, in a block `<|channel>thought\\n…<channel|>`."""

from collections.abc import Sequence
from typing import NamedTuple

from .tokenizer import Tokenizer


class Reply(NamedTuple):
    answer: str
    thought: str | None  # None if the tokenizer has no channel tokens.


def read_reply(tokenizer: Tokenizer, tokens: Sequence[int]) -> Reply:
    """Splits generated tokens into the answer and the thought.

    An unclosed thought runs to the end. One that is closed but never opened began in the prompt.
    """
    opens, closes = map(tokenizer.controls.get, ("<|channel>", "<channel|>"))
    if opens is None or closes is None:
        return Reply(tokenizer.decode(tokens), None)
    marks = [token for token in tokens if token in (opens, closes)]
    answer: list[int] = []
    blocks: list[list[int]] = [[]]
    current = blocks[0] if marks[:1] == [closes] else answer
    for token in tokens:
        if token == opens:
            blocks.append(current := [])
        elif token == closes:
            current = answer
        else:
            current.append(token)
    texts = (tokenizer.decode(block).removeprefix("thought").strip() for block in blocks)
    return Reply(tokenizer.decode(answer), "\n".join(filter(None, texts)))
