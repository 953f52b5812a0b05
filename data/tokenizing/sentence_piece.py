"""SentencePiece tokenizers, loaded through `gm.text`."""

import functools
from collections.abc import Sequence
from typing import Any

from etils import epath

from ...common import files
from ...common.errors import UserError
from .tokenizer import Tokenizer


class GemmaTokenizer(Tokenizer):
    """A `gm.text` tokenizer."""

    def __init__(self, inner: Any) -> None:
        self._inner = inner
        ids = inner.special_tokens
        self.bos, self.eos = int(ids.BOS), int(ids.EOS)
        self.pad, self.mask = int(ids.PAD), int(ids.MASK)

    @functools.cached_property
    def pieces(self) -> Sequence[str]:
        return self._inner.tokens

    def encode(self, text: str) -> list[int]:
        return self._inner.encode(text)

    def decode(self, tokens: Sequence[int]) -> str:
        # A model's embedding table may have more rows than the tokenizer has tokens.
        return self._inner.decode([token for token in tokens if token < len(self.pieces)])

    def save(self, folder: epath.Path) -> str:
        files.copy(self._inner.path, folder / "tokenizer.model")
        return "tokenizer.model"


def from_file(path: epath.Path) -> Tokenizer:
    """Loads a SentencePiece file with its own special tokens. `gm.text` would assume Gemma's."""
    import sentencepiece
    from gemma import gm

    model = sentencepiece.SentencePieceProcessor()
    try:
        model.LoadFromSerializedProto(path.read_bytes())
    except RuntimeError:
        raise UserError(f"{path} is not a SentencePiece model.") from None
    if model.eos_id() < 0:  # SentencePiece gives -1 for a token that it lacks.
        raise UserError(f"{path} has no EOS token, so a model could not end its answers.")
    tokenizer = GemmaTokenizer(gm.text.Gemma4Tokenizer(path=path))
    tokenizer.eos = model.eos_id()
    tokenizer.bos = model.bos_id() if model.bos_id() >= 0 else None
    tokenizer.pad = model.pad_id() if model.pad_id() >= 0 else tokenizer.eos
    tokenizer.mask = tokenizer.controls.get("<mask>")
    return tokenizer
