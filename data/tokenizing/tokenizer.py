"""The interface that all tokenizers share."""

import abc
import copy
import dataclasses
import functools
import hashlib
import json
import re
from collections.abc import Mapping, Sequence
from typing import Any, Self

from etils import epath

from ...common.errors import UserError
from ...common.special_tokens import BUILT_IN_MASK, SpecialTokens

_STOPS = ("<turn|>", "<end_of_turn>", "<|tool_response>")
GEMMA_CONTROL = re.compile(
    r"<(pad|eos|bos|unk|mask|/?s|unused\d+|(start|end)_of_\w+|\w+_soft_token|\|[^<>]+|[^<>]+\|)>"
)


class Tokenizer(abc.ABC):
    """Converts between text and token ids.

    A subclass implements `pieces`, `encode`, `decode` and `save`. The special ids default to those
    of the built-in tokenizers, so it also sets any that differ. `SpecialTokens` explains each one.
    """

    pad: int = 0
    eos: int = 1
    bos: int | None = 2
    mask: int | None = BUILT_IN_MASK
    other_stops: tuple[int, ...] = ()  # Stop tokens besides `eos` and Gemma's end-of-turn tokens.
    chat_template: str | None = None  # The Jinja source.

    @property
    @abc.abstractmethod
    def pieces(self) -> Sequence[str]:
        """The string of every token, indexed by token id."""

    @abc.abstractmethod
    def encode(self, text: str) -> list[int]:
        """Tokenizes without adding BOS or EOS. Text such as `<eos>` becomes that control token."""

    @abc.abstractmethod
    def decode(self, tokens: Sequence[int]) -> str: ...

    @abc.abstractmethod
    def save(self, folder: epath.Path) -> str:
        """Saves any files into `folder`. Returns the main file's name, or a built-in's name."""

    @functools.cached_property
    def controls(self) -> dict[str, int]:
        return {p: i for i, p in enumerate(self.pieces) if GEMMA_CONTROL.fullmatch(p)}

    @functools.cached_property
    def spellings(self) -> list[bytes]:
        """The bytes that each token adds to a text. A grammar needs them."""
        found = (re.fullmatch("<?0x([0-9A-F]{2})>?", piece) for piece in self.pieces)
        pairs = zip(found, self.pieces, strict=True)
        return [bytes.fromhex(byte[1]) if byte else piece.encode() for byte, piece in pairs]

    @functools.cached_property
    def splits_at_spaces(self) -> bool:
        """Whether a space between two ASCII letters or digits always starts a new token."""
        return not re.search("[0-9A-Za-z][ ▁Ġ]", "\0".join(self.pieces))

    @property
    def start(self) -> int:
        """The token that a text's first token is predicted from, as in lm-evaluation-harness."""
        return self.eos if self.bos is None else self.bos

    @property
    def stop_tokens(self) -> tuple[int, ...]:
        named = (self.controls[name] for name in _STOPS if name in self.controls)
        return tuple(dict.fromkeys((self.eos, *named, *self.other_stops)))

    @property
    def special_ids(self) -> SpecialTokens:
        return SpecialTokens(
            bos=self.bos, eos=self.eos, pad=self.pad, mask=self.mask, stop_tokens=self.stop_tokens
        )

    @property
    def named_tokens(self) -> dict[str, str]:
        """The special tokens' strings under their Hugging Face names, such as `eos_token`."""
        ids = {"bos": self.bos, "eos": self.eos, "pad": self.pad, "mask": self.mask}
        return {f"{role}_token": self.pieces[i] for role, i in ids.items() if i is not None}

    @property
    def fingerprint(self) -> str:
        return hashlib.sha256(json.dumps([self.bos, self.eos, *self.pieces]).encode()).hexdigest()

    def with_special(self, changes: Mapping[str, Any]) -> Self:
        """Returns a copy with other special tokens (ids or strings). `stop_tokens` are added."""
        roles = [field.name for field in dataclasses.fields(SpecialTokens)]
        changed = copy.copy(self)
        for role, token in changes.items():
            if role not in roles:
                raise UserError(
                    f"There is no special token {role!r}; there are {', '.join(roles)}."
                )
            if role == "stop_tokens":
                listed = token if isinstance(token, list | tuple) else [token]
                changed.other_stops = (*self.other_stops, *(self._id(role, t) for t in listed))
            else:
                absent = token is None and role in ("bos", "mask")
                setattr(changed, role, None if absent else self._id(role, token))
        return changed

    def _id(self, role: str, token: Any) -> int:
        if isinstance(token, str) and token in self.pieces:
            return self.pieces.index(token)
        if isinstance(token, int) and 0 <= token < len(self.pieces):
            return token
        raise UserError(
            f"special_tokens gives {token!r} as {role}; the tokenizer has no such token."
        )
