"""The special token ids. They come from the tokenizer, and no other code assumes their values."""

import dataclasses

BUILT_IN_MASK = 4  # In `cells`, `numbers` and `bytes`, as in Gemma's tokenizer.


@dataclasses.dataclass(frozen=True, kw_only=True)
class SpecialTokens:
    """The ids of one vocabulary.

    Attributes:
      bos: starts every prompt. None if the model expects no such token.
      eos: ends an answer, and fills the rest of its last canvas.
      pad: fills arrays past their length. It may equal `eos`, so lengths are never read from it.
      mask: stands for a hidden token under masking noise. None if the vocabulary has none.
      stop_tokens: an answer ends before the first of these, which include `eos`.
    """

    bos: int | None
    eos: int
    pad: int
    mask: int | None
    stop_tokens: tuple[int, ...]
