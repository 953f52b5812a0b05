"""Tokenizers behind one interface: two built in, `gm.text`'s, and any `tokenizer.json`."""

import abc
import functools
import hashlib
import json
import re
from collections.abc import Sequence
from typing import Any

from etils import epath

from ...common import files
from ...common.errors import UserError
from ...common.hub import download, is_hub_id

PAD, EOS, BOS, UNK, MASK = range(5)
_SPECIALS = ("<pad>", "<eos>", "<bos>", "<unk>", "<mask>", "<|turn>", "<turn|>")
_STOPS = ("<turn|>", "<end_of_turn>", "<|tool_response>")
_GEMMA_CONTROL = re.compile(
    r"<(pad|eos|bos|unk|mask|/?s|unused\d+|(start|end)_of_\w+|\w+_soft_token|\|[^<>]+|[^<>]+\|)>"
)


class Tokenizer(abc.ABC):
    """Token 0 is always padding."""

    bos, eos = BOS, EOS

    @property
    @abc.abstractmethod
    def pieces(self) -> Sequence[str]:
        """Every token's spelling."""

    @abc.abstractmethod
    def encode(self, text: str) -> list[int]:
        """Adds no BOS or EOS, and turns a control token's spelling into that token."""

    @abc.abstractmethod
    def decode(self, tokens: Sequence[int]) -> str: ...

    @abc.abstractmethod
    def save(self, folder: epath.Path) -> str:
        """Copies what it needs into `folder`; returns a built-in's name or the file's."""

    @functools.cached_property
    def controls(self) -> dict[str, int]:
        return {p: i for i, p in enumerate(self.pieces) if _GEMMA_CONTROL.fullmatch(p)}

    @functools.cached_property
    def splits_at_spaces(self) -> bool:
        """Whether a space between two ASCII letters or digits always starts a new token."""
        return not re.search("[0-9A-Za-z][ ▁Ġ]", "\0".join(self.pieces))

    @property
    def stop_tokens(self) -> tuple[int, ...]:
        return (self.eos, *(self.controls[name] for name in _STOPS if name in self.controls))

    @property
    def fingerprint(self) -> str:
        return hashlib.sha256(json.dumps([self.bos, self.eos, *self.pieces]).encode()).hexdigest()


class _BuiltIn(Tokenizer):
    name: str
    splits_at_spaces = False  # Looking a word up would cost more than encoding it.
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


class GemmaTokenizer(Tokenizer):
    """A `gm.text` tokenizer."""

    def __init__(self, inner: Any) -> None:
        self._inner = inner
        self.bos, self.eos = int(inner.special_tokens.BOS), int(inner.special_tokens.EOS)

    @functools.cached_property
    def pieces(self) -> Sequence[str]:
        return self._inner.tokens

    def encode(self, text: str) -> list[int]:
        return self._inner.encode(text)

    def decode(self, tokens: Sequence[int]) -> str:
        # A model's table may have more rows than the tokenizer has tokens.
        return self._inner.decode([token for token in tokens if token < len(self.pieces)])

    def save(self, folder: epath.Path) -> str:
        files.copy(self._inner.path, folder / "tokenizer.model")
        return "tokenizer.model"


class JsonTokenizer(Tokenizer):
    """A `tokenizer.json`, with any truncation or padding that it asks for turned off."""

    def __init__(self, path: epath.Path) -> None:
        import tokenizers

        self._path = path
        try:
            self._inner = tokenizers.Tokenizer.from_str(path.read_text())
        except Exception as error:  # The library raises nothing narrower.
            raise UserError(f"{path} is not a valid tokenizer: {error}") from None
        self._inner.no_truncation()
        self._inner.no_padding()
        settings_path = path.with_name("tokenizer_config.json")
        settings = json.loads(settings_path.read_text()) if settings_path.exists() else {}

        def special(role: str, default: int) -> int:
            name = settings.get(f"{role}_token") or f"<{role}>"
            token = self._inner.token_to_id(name["content"] if isinstance(name, dict) else name)
            if token is None and default not in self.controls.values():
                raise UserError(f"{path} has no <{role}>, and no {settings_path.name} names one.")
            return default if token is None else token

        if not re.fullmatch(r"<.+>|\[.+]|", self.pieces[PAD]):
            raise UserError(f"Token 0 of {path} is the text {self.pieces[PAD]!r}, not padding.")
        self.bos, self.eos = special("bos", BOS), special("eos", EOS)

    @functools.cached_property
    def pieces(self) -> Sequence[str]:
        by_id = {token: piece for piece, token in self._inner.get_vocab().items()}
        return [by_id.get(token, "") for token in range(max(by_id) + 1)]

    @functools.cached_property
    def controls(self) -> dict[str, int]:
        return {
            added.content: token
            for token, added in self._inner.get_added_tokens_decoder().items()
            if added.special or _GEMMA_CONTROL.fullmatch(added.content)
        }

    def encode(self, text: str) -> list[int]:
        return self._inner.encode(text, add_special_tokens=False).ids

    def decode(self, tokens: Sequence[int]) -> str:
        return self._inner.decode(list(tokens))

    def save(self, folder: epath.Path) -> str:
        files.copy(self._path, folder / "tokenizer.json")
        names = {"bos_token": self.pieces[self.bos], "eos_token": self.pieces[self.eos]}
        (folder / "tokenizer_config.json").write_text(json.dumps(names))
        return "tokenizer.json"


BUILT_IN = {"cells": CellTokenizer, "bytes": ByteTokenizer}


def load_tokenizer(source: Any) -> Tokenizer:
    """From `cells`, `bytes`, a file, a checkpoint's folder or Hub id, or a `gm.text` tokenizer."""
    if isinstance(source, Tokenizer):
        return source
    if hasattr(source, "special_tokens"):
        return GemmaTokenizer(source)
    if source in BUILT_IN:
        return BUILT_IN[source]()  # type: ignore[abstract]
    path = epath.Path(download(source, ["tokenizer*"]) if is_hub_id(str(source)) else source)
    if path.is_dir():
        found = [*path.glob("tokenizer.json"), *sorted(path.glob("*.model"))]
        path = found[0] if found else path / "tokenizer.json"
    if not path.exists():
        raise UserError(
            f"There is no tokenizer at {source}. Set --cfg.aux.tokenizer to a tokenizer.json, a "
            "SentencePiece file, `cells` or `bytes`."
        )
    if path.suffix == ".json":
        return JsonTokenizer(path)
    from gemma import gm

    tokenizer = GemmaTokenizer(gm.text.Gemma4Tokenizer(path=path))
    try:
        tokenizer.encode("")
    except RuntimeError:
        raise UserError(f"{path} is not a SentencePiece model.") from None
    return tokenizer
