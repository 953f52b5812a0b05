"""SentencePiece tokenizers: a `gm.text` object from a config, or a file."""

import functools
from collections.abc import Sequence
from typing import Any

from etils import epath

from ...common.errors import UserError
from ...common.storage import files
from .tokenizer import Tokenizer


class _ModelFile(Tokenizer):
    _path: epath.PathLike

    def save(self, folder: epath.Path) -> str:
        files.copy(self._path, folder / "tokenizer.model")
        return "tokenizer.model"

    def _known(self, tokens: Sequence[int]) -> list[int]:
        """A model's embedding table may have more rows than the tokenizer has tokens."""
        return [token for token in tokens if token < len(self.pieces)]


class GemmaTokenizer(_ModelFile):
    """A `gm.text` tokenizer."""

    def __init__(self, inner: Any) -> None:
        self._inner, self._path = inner, inner.path
        ids = inner.special_tokens
        self.bos, self.eos = int(ids.BOS), int(ids.EOS)
        self.pad, self.mask = int(ids.PAD), int(ids.MASK)

    @functools.cached_property
    def pieces(self) -> Sequence[str]:
        return self._inner.tokens

    def encode(self, text: str) -> list[int]:
        return self._inner.encode(text)

    def decode(self, tokens: Sequence[int]) -> str:
        return self._inner.decode(self._known(tokens))


class SentencePiece(_ModelFile):
    """A file, with its own special tokens. `gm.text` would assume Gemma's, and needs TensorFlow."""

    def __init__(self, path: epath.Path) -> None:
        import sentencepiece

        self._path, self._model = path, (model := sentencepiece.SentencePieceProcessor())
        try:
            model.LoadFromSerializedProto(path.read_bytes())
        except RuntimeError:
            raise UserError(f"{path} is not a SentencePiece model.") from None
        if model.eos_id() < 0:  # SentencePiece gives -1 for a token that it lacks.
            raise UserError(f"{path} has no EOS token, so a model could not end its answers.")
        self.eos = model.eos_id()
        self.bos = model.bos_id() if model.bos_id() >= 0 else None
        self.pad = model.pad_id() if model.pad_id() >= 0 else self.eos
        self.mask = self.controls.get("<mask>")

    @functools.cached_property
    def pieces(self) -> Sequence[str]:
        pieces = self._model.IdToPiece(list(range(self._model.GetPieceSize())))
        return [piece.replace("▁", " ") for piece in pieces]

    def encode(self, text: str) -> list[int]:
        return self._model.EncodeAsIds(text)

    def decode(self, tokens: Sequence[int]) -> str:
        return self._model.DecodeIds(self._known(tokens))
