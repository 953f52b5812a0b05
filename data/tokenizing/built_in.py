"""The tokenizers that need no file."""

import abc
import re
from collections.abc import Sequence

from etils import epath

from ...common.errors import UserError
from .tokenizer import Tokenizer

_SPECIALS = ("<pad>", "<eos>", "<bos>", "<unk>", "<mask>", "<|turn>", "<turn|>")


class _BuiltIn(Tokenizer):
    name: str
    splits_at_spaces = False  # Turns off the word cache, which would be slower than encoding.
    _CONTROL = re.compile(f"({'|'.join(map(re.escape, _SPECIALS))})")

    def encode(self, text: str) -> list[int]:
        tokens: list[int] = []
        for index, part in enumerate(self._CONTROL.split(text)):
            tokens += [_SPECIALS.index(part)] if index % 2 else self._encode_plain(part)
        return tokens

    def save(self, folder: epath.Path) -> str:
        return self.name

    @abc.abstractmethod
    def _encode_plain(self, text: str) -> list[int]: ...


class ByteTokenizer(_BuiltIn):
    """One token for each UTF-8 byte."""

    name = "bytes"
    pieces = (*_SPECIALS, *(f"0x{byte:02X}" for byte in range(256)))

    def _encode_plain(self, text: str) -> list[int]:
        return [byte + len(_SPECIALS) for byte in text.encode()]

    def decode(self, tokens: Sequence[int]) -> str:
        values = (token - len(_SPECIALS) for token in tokens)
        return bytes(value for value in values if 0 <= value < 256).decode(errors="replace")


class CellTokenizer(_BuiltIn):
    """One token for each character, and none for a space between digits: a grid is 81 tokens."""

    name = "cells"
    pieces = (
        *_SPECIALS,
        *"0123456789abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ",
        *" \n.,:;!?'\"-+=*/()[]{}<>|_#%",
    )
    _IDS = {piece: index for index, piece in enumerate(pieces)}  # noqa: RUF012

    def _encode_plain(self, text: str) -> list[int]:
        try:
            return [self._IDS[char] for char in re.sub(r"(?<=\d) (?=\d)", "", text)]
        except KeyError as error:
            raise UserError(f"The cells tokenizer has no token for {error}; use bytes.") from None

    def decode(self, tokens: Sequence[int]) -> str:
        text = "".join(self.pieces[t] for t in tokens if len(_SPECIALS) <= t < len(self.pieces))
        return re.sub(r"(?<=\d)(?=\d)", " ", text)


class NumberTokenizer(_BuiltIn):
    """One token for each number below 200, and for each other character that `cells` has.

    A larger number takes a token for every two digits or so.
    """

    name = "numbers"
    pieces = (*CellTokenizer.pieces, *(f"{number:02}" for number in range(200)))
    _IDS = {piece: index for index, piece in enumerate(pieces)}  # noqa: RUF012
    _PIECE = re.compile(r"1[0-9]{2}|[0-9]{2}|.", re.DOTALL)

    def _encode_plain(self, text: str) -> list[int]:
        try:
            return [self._IDS[piece] for piece in self._PIECE.findall(text)]
        except KeyError as error:
            raise UserError(f"The numbers tokenizer has no token for {error}; use bytes.") from None

    def decode(self, tokens: Sequence[int]) -> str:
        return "".join(self.pieces[t] for t in tokens if len(_SPECIALS) <= t < len(self.pieces))


BUILT_IN = {"cells": CellTokenizer, "bytes": ByteTokenizer, "numbers": NumberTokenizer}
